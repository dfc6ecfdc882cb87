"""The head's side of the teams' networks: what is allocated, and keeping the nodes in line with it.

It talks to the nodes through their agents. Of HHEM it may import only ``state``.
"""
