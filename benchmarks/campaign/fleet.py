"""A head and nodes with four devices in all, in network namespaces on one bridge, with a small disk that they share."""

import json
import os
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.runs import UNIORCH
from uniorch.core.errors import UniOrchError
from uniorch.sdk import Client

NODES = {name: f"10.79.0.{index}" for index, name in enumerate("abcd", 2)}
HEAD = "10.79.0.1"
PORT = 7460
DEVICES = 4
DISK_MIB = 256


def run(line):
    subprocess.run(line.split(), check=True)


class Fleet:
    """Needs an enclosure, whose end takes all of this with it."""

    def __init__(self, folder, devices_per_node):
        self._devices = [{"chip": "cpu", "count": devices_per_node}]
        self.folder, self.disk, self.hangs = folder, folder / "disk", folder / "hangs"
        self.processes = {}
        self._state = folder / "head"
        for path in (self.disk, self.hangs, Path("/run/netns")):
            path.mkdir(exist_ok=True)
        run(f"mount -t tmpfs -o size={DISK_MIB}m disk {self.disk}")
        run("mount -t tmpfs names /run/netns")
        self._wire()
        self._uniorch("certs", "--host", HEAD)
        self._uniorch("token", "create", "nodes", "--role", "agent", "--to", folder / "agent.token")
        for name in ("head", *list(NODES)[: DEVICES // devices_per_node]):
            self.start(name)
            self.ask(lambda client: name == "head" or name in [node.name for node in client.nodes()])  # noqa: B023

    def start(self, name):
        if name == "head":
            command = [UNIORCH, "serve", "all", "--no-devices", "--listen", f"0.0.0.0:{PORT}"]
        else:
            cluster = self.folder / f"{name}.json"
            cluster.write_text(json.dumps({"nodes": [{"name": name, "devices": self._devices}]}))
            command = ["ip", "netns", "exec", name, UNIORCH, "serve", "hal", "--cluster", cluster]
            command += ["--head", f"{HEAD}:{PORT}", "--token-file", self.folder / "agent.token"]
            command += ["--ca", self._state / "tls/ca.pem"]
        hooks = {"PYTHONPATH": str(Path(__file__).with_name("site")), "CAMPAIGN_HANGS": str(self.hangs)}
        with (self.folder / f"{name}.log").open("a") as log:
            command += ["--state", self.folder / name]
            self.processes[name] = psutil.Popen(command, env=os.environ | hooks, stdout=log, stderr=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def ask(self, question, patience_seconds=120):
        """Asks until there is a head, and its answer is true."""
        deadline, refusal = time.monotonic() + patience_seconds, None
        while time.monotonic() < deadline:
            try:
                with Client(state=self._state) as client:
                    if answer := question(client):
                        return answer
            except UniOrchError as error:
                refusal = error
            time.sleep(0.5)
        raise SystemExit(f"the head gave no answer in {patience_seconds} s ({refusal}); see {self.folder}")

    def _uniorch(self, *arguments):
        subprocess.run([UNIORCH, *arguments, "--state", self._state], check=True, stdout=subprocess.DEVNULL)

    def _wire(self):
        run("ip link add switch up type bridge")
        run(f"ip address add {HEAD}/24 dev switch")
        for name, address in NODES.items():
            run(f"ip netns add {name}")
            run(f"ip link add to-{name} up master switch type veth peer name wire netns {name}")
            for line in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                run(f"ip -n {name} {line}")
