"""A TCP proxy on loopback that damages what it carries."""

import contextlib
import random
import socket
import threading

connect = socket.create_connection


class Proxy:
    """Does ``harm`` ("flip", "cut" or "stall") in each direction about once in ``every_bytes``, ``times`` in all."""

    def __init__(self, harm, every_bytes, times=10**9):
        self.harm, self.every_bytes, self.left = harm, every_bytes, times
        self.done = 0
        self._random = random.Random(0)
        self._stalled = []

    def create_connection(self, address, *arguments):
        """In place of socket's own."""
        far = connect(address, *arguments)
        far.settimeout(None)
        with socket.create_server(("127.0.0.1", 0)) as server:
            mine = connect(server.getsockname(), *arguments)
            near, _ = server.accept()
        for source, target in ((near, far), (far, near)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._carry, args=(source, target), daemon=True).start()
        return mine

    def _gap(self):
        return self._random.randrange(2 * self.every_bytes)

    def _carry(self, source, target):
        gap = self._gap()
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 18)):
                if gap < len(data) and self.left > 0:
                    self.left, self.done = self.left - 1, self.done + 1
                    if self.harm == "stall":
                        self._stalled += [source, target]
                        return
                    if self.harm == "cut":
                        target.sendall(data[:gap])
                        break
                    data[gap] ^= 1 << self._random.randrange(8)
                    gap += self._gap() + len(data)
                gap -= len(data)
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
