"""``uniorch fabric``: its flags, its calls and its text. It imports no other command."""
