"""The fabric's own FRR, beside any that the host runs.

zebra runs in the switch's namespace, where it sees only our devices and cannot touch the host's routes. bgpd runs in
the host's, where the neighbors are, and reaches zebra over a socket in the file system.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from dataclasses import astuple
from pathlib import Path
from typing import Any

from uniorch.builtin.frr import config
from uniorch.builtin.frr.commands import Changes, run
from uniorch.builtin.frr.daemon import Daemon, frr_user
from uniorch.core.errors import UniOrchError
from uniorch.core.fabric import NodePlan, Route, Session
from uniorch.core.host.namespaces import Namespace

# Where FRR would make the folder of a pathspace, which so is our own.
RUNTIME_FOLDER = Path("/run/frr")

_ROUTE_TARGET = re.compile(r"RT:[\d.]+:(\d+)")


class Router:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._daemons: list[Daemon] = []
        self._plan: NodePlan | None = None
        # As bgpd itself prints it, which differs between releases from what it was given.
        self._known_config = ""

    def listens_on(self, plan: NodePlan) -> bool:
        own = self._plan
        return bool(own and own.spine and (own.address, own.bgp_port) == (plan.address, plan.bgp_port))

    def program(self, plan: NodePlan, switch: Namespace | None, changes: Changes) -> None:
        reason = self._reason_to_start(plan)
        lines = config.difference(self._plan, plan) if self._plan and not reason else config.whole(plan)
        changes.lines.extend(f"frr: {line}" for line in (reason, *lines) if line)
        if changes.dry_run:
            return
        try:
            if reason:
                self._start(plan, switch)
            if lines:
                self._vtysh("configure terminal", *lines)
                self._known_config = self._running_config()
        except (UniOrchError, OSError):
            self._stop()  # So that the next pass starts afresh, and finds its port free.
            raise
        self._plan = plan

    def clear(self, changes: Changes) -> None:
        if self._folder and changes.note("frr: stop bgpd and zebra"):
            self._stop()

    def sessions(self) -> tuple[Session, ...]:
        if not self._plan:
            return ()
        peers = self._show("bgp l2vpn evpn summary").get("peers", {})
        return tuple(
            Session(
                neighbor.name,
                neighbor.address,
                peer.get("state", "Idle"),
                peer.get("peerUptimeMsec", 0) / 1000,
                peer.get("pfxRcd", 0),
            )
            for neighbor in self._plan.neighbors
            for peer in [peers.get(neighbor.address, {})]
        )

    def routes(self) -> tuple[Route, ...]:
        return _parse_routes(self._show("bgp l2vpn evpn route")) if self._plan else ()

    def _reason_to_start(self, plan: NodePlan) -> str:
        if not self._plan:
            return "start zebra and bgpd"
        if config.startup_settings(self._plan) != config.startup_settings(plan):
            return "restart zebra and bgpd with the new settings"
        if not all(daemon.alive for daemon in self._daemons):
            return "restart zebra and bgpd, since one of them has ended"
        try:
            drifted = self._running_config() != self._known_config
        except UniOrchError:
            return "restart zebra and bgpd, since bgpd does not answer"
        return "restart zebra and bgpd, since their config was changed" if drifted else ""

    def _start(self, plan: NodePlan, switch: Namespace | None) -> None:
        assert switch is not None
        self._stop()
        if not RUNTIME_FOLDER.exists():  # As FRR's own daemons would make it.
            RUNTIME_FOLDER.mkdir(0o755, exist_ok=True)
            os.chown(RUNTIME_FOLDER, frr_user().pw_uid, frr_user().pw_gid)
        self._folder = folder = Path(tempfile.mkdtemp(prefix="uniorch-", dir=RUNTIME_FOLDER))
        (folder / "vtysh.conf").touch()
        os.chown(folder, frr_user().pw_uid, frr_user().pw_gid)
        listening = (
            ["--bgp_port", str(plan.bgp_port), "--listenon", plan.address] if plan.spine else ["--bgp_port", "0"]
        )
        self._daemons.append(Daemon("zebra", folder, [], switch))
        self._daemons.append(Daemon("bgpd", folder, listening, None))

    def _stop(self) -> None:
        self._plan = None
        while self._daemons:
            self._daemons.pop().stop()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def _running_config(self) -> str:
        """Logging and debugging come before this part, and may be turned on by hand."""
        return self._vtysh("show running-config").partition("\nrouter bgp")[2]

    def _show(self, what: str) -> dict[str, Any]:
        answer = self._vtysh(f"show {what} json")
        return json.loads(answer) if answer.lstrip().startswith("{") else {}

    def _vtysh(self, *commands: str) -> str:
        own = ("--vty_socket", self._folder, "--config_dir", self._folder, "--histfile", os.devnull, "--daemon", "bgpd")
        return run(None, "vtysh", *(f"--command={command}" for command in commands), *own)


def _parse_routes(table: dict[str, Any]) -> tuple[Route, ...]:
    """The table is by route distinguisher and prefix, with counters in between. A route target ends in the VNI."""
    entries = [entry for group in table.values() if isinstance(group, dict) for entry in group.values()]
    listed = [paths for entry in entries if isinstance(entry, dict) for paths in entry.get("paths", ())]
    routes = {
        Route(int(target[1]), path["routeType"], path.get("mac", ""), path["nexthops"][0]["ip"])
        for paths in listed
        for path in (paths if isinstance(paths, list) else [paths])
        if path.get("valid") and (target := _ROUTE_TARGET.search(path.get("extendedCommunity", {}).get("string", "")))
    }
    return tuple(sorted(routes, key=astuple))
