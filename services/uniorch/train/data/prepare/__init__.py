"""The process that turns a job's data into samples. It never imports torch."""
