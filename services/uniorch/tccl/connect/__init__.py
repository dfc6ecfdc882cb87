"""Start-up: rendezvous, measuring links, handshakes, and the context that holds what they made.

It imports ``engine``, and knows no algorithm. Transports use ``handshake`` and ``listener``, and agents ``probe``, so
these three import no torch.
"""
