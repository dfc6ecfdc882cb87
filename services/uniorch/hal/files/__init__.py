"""The agent's part when a node does not see a job's files: it ``relay``s its workers' calls, and has them ``sweep``."""
