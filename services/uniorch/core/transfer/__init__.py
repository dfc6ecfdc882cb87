"""What the submitter, the head and the nodes agree on when files travel between them."""
