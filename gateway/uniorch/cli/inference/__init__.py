"""`uniorch generate` and `uniorch eval`."""
