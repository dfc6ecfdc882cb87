"""A seeded campaign of mixed faults against running jobs."""
