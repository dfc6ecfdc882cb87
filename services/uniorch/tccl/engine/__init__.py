"""The progress engine: runs calls as messages on links, with flow control, deadlines and blame.

It moves bytes and knows no tensor. It imports only the transport's interface, the reactor and the topology.
"""
