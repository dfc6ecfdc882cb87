"""The head as the hub for machines that share no disk: it keeps their inputs, and holds their runs."""
