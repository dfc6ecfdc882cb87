"""What a process finds on its own machine: addresses, namespaces, control groups, folders, packages and plugins.

It imports only the core's errors, hooks and cluster types.
"""
