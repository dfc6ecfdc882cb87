"""The commands that run and use a shared fleet: services, tokens, jobs and nodes.

Of the other commands it imports only ``plan``'s text.
"""
