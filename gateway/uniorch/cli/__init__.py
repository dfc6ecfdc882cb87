"""The ``uniorch`` command. ``main`` lists the commands, and each subject has a module or a package.

It is the top layer: it may import the SDK and every service, which ``embedded`` runs in its own process. It never
imports torch, and nothing imports it.
"""
