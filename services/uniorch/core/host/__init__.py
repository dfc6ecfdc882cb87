"""What a process finds on its own machine: addresses, control groups, folders, Python packages and plugins.

It imports only the core's errors, hooks and cluster types.
"""
