"""A head, a spine and two leaves in network namespaces, run with the commands that an administrator would use."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.hhem.fabric.lab import ADDRESSES, DESCRIPTION, LEAVES, bgp_cut, reaches, run_in, spine_and_leaves
from tests.support.commands import UNIORCH, alive, descendants, started, wait_for
from tests.support.jobs import job_settings, read_metrics, read_status, write_json
from tests.support.reference import assert_same_curve, train_plainly

# Says which of the given ports it can reach, and from where.
SCAN = """
import psutil, socket, sys
def reaches(host, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((host, int(port))) == 0
found = [target for target in sys.argv[1:] if reaches(*target.split(":"))]
print(f"from {psutil.net_if_addrs()['overlay0'][0].address} open: {found}")
"""


class Cluster:
    def __init__(self, hosts, folder, stack):
        self.hosts, self.folder, self.stack, self.state = hosts, folder, stack, ("--state", folder / "head")
        self.uniorch("certs", "--host", ADDRESSES["spine"])
        self.uniorch("token", "create", "nodes", "--role", "agent", "--to", folder / "agent.token")
        nodes = [{"name": name, "devices": [{"chip": "cpu", "count": 2}]} for name in LEAVES]
        self.file = write_json(folder / "cluster.json", {"nodes": nodes})
        self.serve("spine", "all", "--listen", "0.0.0.0:7460", "--no-devices", "--stall-seconds", 300, *self.state)
        self.agents = {name: self.start_agent(name) for name in hosts}
        for agent in self.agents.values():
            wait_for(lambda agent=agent: "has joined" in agent.stdout.readline())

    def serve(self, host, *arguments):
        return self.stack.enter_context(started("serve", *arguments, inside=self.hosts[host].command()))

    def start_agent(self, name):
        head = ("--head", f"{ADDRESSES['spine']}:7460", "--ca", self.folder / "head/tls/ca.pem")
        own = ("--node", name, "--token-file", self.folder / "agent.token", "--state", self.folder / name)
        return self.serve(name, "hal", *head, *own, *(("--cluster", self.file) if name in LEAVES else ["--no-devices"]))

    def uniorch(self, *arguments, command=(), expect=0):
        words = self.hosts["spine"].command(UNIORCH, *map(str, (*arguments, *self.state, *command)))
        result = subprocess.run(words, capture_output=True, text=True, timeout=200)
        assert result.returncode == expect and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stdout + result.stderr * bool(expect)

    def fabric(self, *arguments):
        return json.loads(self.uniorch("fabric", *arguments, "--json"))


def routers(agent):
    return [each for each in alive(descendants(agent)) if each.name() in ("zebra", "bgpd")]


def test_a_job_trains_in_its_overlay_out_of_another_teams_reach_and_outlasts_a_cut_bgp_session(tmp_path):
    layout = [{"samples": 4, "stages": [{"layers": 4, "devices": [f"{leaf}/0"]}]} for leaf in LEAVES]
    settings = job_settings(tmp_path, layout=layout, steps=30, optimizer={"name": "sgd", "lr": 0.05})
    job, output = write_json(tmp_path / "job.json", settings), tmp_path / "out"
    description = write_json(tmp_path / "fabric.json", DESCRIPTION)
    with spine_and_leaves() as hosts, ExitStack() as stack:
        cluster = Cluster(hosts, tmp_path, stack)
        planned = cluster.uniorch("fabric", "apply", description, "--dry-run")
        assert "type vxlan id 10001 local 10.0.0.12" in planned and "10.0.0.11 route-reflector-client" in planned
        assert not any(map(routers, cluster.agents.values()))
        assert cluster.fabric("apply", description, "--wait", 120)["ready"]

        # An agent that is killed leaves nothing behind, and its successor gets the same overlays.
        old = routers(cluster.agents["leaf2"])
        folder = Path(old[0].cwd())
        cluster.agents["leaf2"].kill()
        wait_for(lambda: not alive(old) and not folder.exists())
        cluster.agents["leaf2"] = cluster.start_agent("leaf2")
        wait_for(lambda: "has joined" in cluster.agents["leaf2"].stdout.readline())

        submitted = json.loads(cluster.uniorch("submit", job, "--output", output, "--team", "red", "--json"))
        wait_for(lambda: read_metrics(output), 200)
        workers = [psutil.Process(worker["pid"]) for worker in read_status(output)["workers"]]
        workers[1].suspend()  # So that the job cannot end before the session is cut.
        stack.callback(lambda: [each.resume() for each in alive(workers)])
        red = [f"/proc/{worker.pid}/ns/net" for worker in workers]
        assert all("mtu 8950" in run_in(each, "ip link show overlay0") for each in red)
        ports = [line.split()[3] for each in red for line in run_in(each, "ss -Hltn").splitlines()]
        assert {port.split(":")[0] for port in ports} == {"10.200.0.1", "10.200.0.2"}
        targets = [(host, int(port)) for host, port in (each.split(":") for each in ports)]
        assert all(reaches(red[0], target, 20) for target in targets)
        scan = ("--", sys.executable, "-c", SCAN, *ports)
        scanned = cluster.uniorch("run", "--team", "blue", "--no-upload", command=scan)
        assert re.search(r"from 10\.200\.1\.[12] open: \[\]", scanned), scanned
        assert "running jobs of red" in cluster.uniorch("fabric", "down", expect=1)

        with bgp_cut(hosts["spine"], hosts["leaf2"]):
            wait_for(lambda: not reaches(red[0], targets[-1], 2))
            assert "no BGP session with spine" in cluster.uniorch("fabric", "status")
            workers[1].resume()
            time.sleep(0.5)
            steps = len(read_metrics(output))
            _, expected = train_plainly(settings)
            assert len(read_metrics(output)) == steps < settings["steps"]
        cluster.uniorch("logs", submitted["id"], "--follow")
        assert read_status(output)["state"] == "succeeded"
        assert {row["attempt"] for row in read_metrics(output)} == {1}
        assert_same_curve(read_metrics(output), expected)

        assert "02:00:0a:c8:00:02" in cluster.uniorch("fabric", "routes", "leaf1")
        assert all(node["changes"] for node in cluster.fabric("down")["nodes"])
        assert not any(map(routers, cluster.agents.values()))
