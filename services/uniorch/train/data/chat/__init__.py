"""Finds the assistant's turns in the text that a chat template writes."""
