"""The services as separate processes on loopback."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress

from tests.support.commands import started, wait_for
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens
from uniorch.sdk import Client, UnavailableError

HEAD = ("gateway", "tccl", "hhem")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _is_whole(client):
    with suppress(UnavailableError):
        return all(node.state != "down" for node in client.nodes())


class Fleet:
    """``hal`` and ``all`` have the node 'local' with two CPU devices. The gateway keeps its port when it restarts."""

    def __init__(self, folder, stack, env=None, options=()):
        self.folder, self.state, self.processes = folder, StateFolder(folder / "state"), {}
        self.address = free_address()
        self._stack, self._env, self._options = stack, env, options
        self.state.create()

    def start(self, *services):
        for service in services:
            listen = self.address if service in ("gateway", "all") else "127.0.0.1:0"
            cluster = self._cluster("local", [{}, {}])
            self._spawn(service, service, "--listen", listen, "--state", self.state.path, "--cluster", cluster)
        self._await(services)

    def join(self, inside=(), **nodes):
        """Each node, given as its number of devices or their settings, joins through the gateway as a far one would."""
        for name, devices in nodes.items():
            cluster = self._cluster(name, [{}] * devices if isinstance(devices, int) else devices)
            (token := self.folder / f"{name}.token").touch(0o600)
            token.write_text(self.token(name, role="agent"))
            joining = ["--head", self.address, "--token-file", token, "--state", self.folder / f"state-{name}"]
            self._spawn(name, "hal", "--listen", "127.0.0.1:0", "--cluster", cluster, *joining, inside=inside)
            self._await([name])
            with Client(state=self.state.path) as client:  # One after another, since that orders their ranks.
                wait_for(lambda: name in {node.name for node in client.nodes() if node.state != "down"})  # noqa: B023

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def restart(self, service):
        self.kill(service)
        self.start(service)
        with Client(state=self.state.path) as client:
            wait_for(lambda: _is_whole(client))

    def token(self, user, team="default", role="member"):
        return Tokens(self.state.path).create(user, team, role)[1]

    def client(self, token=None):
        """Waits until some node has joined."""
        client = self._stack.enter_context(Client(state=self.state.path, token=token))
        wait_for(client.nodes)
        return client

    def _cluster(self, name, devices):
        path = self.folder / f"cluster-{name}.json"
        if not path.exists():
            node = {"name": name, "devices": [{"chip": "cpu", **each} for each in devices]}
            path.write_text(json.dumps({"nodes": [node]}))
        return path

    def _spawn(self, name, *arguments, inside=()):
        command = started("serve", *arguments, *self._options, env=self._env, inside=inside)
        self.processes[name] = self._stack.enter_context(command)

    def _await(self, names):
        for name in names:
            said = ""
            while "listens on" not in (line := self.processes[name].stdout.readline()):
                assert line, f"{name} has ended:\n{said}"
                said += line


@contextmanager
def running(folder, *services, env=None, options=()):
    """``options`` go to every ``uniorch serve``."""
    with ExitStack() as stack:
        fleet = Fleet(folder, stack, env, options)
        fleet.start(*services)
        yield fleet
