"""What all commands need of a terminal: tables, JSON, plot files and signals. It imports no command."""
