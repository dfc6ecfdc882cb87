"""The parts of a job that `core.job` puts together: sections of its file, its paths, and overrides of its keys."""
