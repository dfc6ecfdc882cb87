"""What is known of a job's data without reading it: its files, its cache entry, and who prepares it."""
