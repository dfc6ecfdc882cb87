"""Sends the head the files of a job that it does not see, and fetches the runs that it keeps."""
