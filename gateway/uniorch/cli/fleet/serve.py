"""``uniorch serve``."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import socket
from collections import Counter
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from uniorch.cli.fleet.flags import age_seconds, bytes_of, seconds_of
from uniorch.cli.output.signals import on_interrupt
from uniorch.core.errors import InputError
from uniorch.core.host.folders import state_folder
from uniorch.core.host.gc_freeze import gc_frozen_imports
from uniorch.core.host.network import LOOPBACK, advertised_address, is_loopback
from uniorch.core.host.plugin_loader import Plugins
from uniorch.rpc.channels import TLS_PREFIX, join_address, split_address
from uniorch.rpc.state import CA_VARIABLE, TOKEN_VARIABLE, StateFolder, checked_token, read_certificate, read_token

if TYPE_CHECKING:
    from uniorch.hal.inventory import Inventory
    from uniorch.hhem.service import HeadSettings

DEFAULT_PORTS = {"all": 7460, "gateway": 7460, "hhem": 7461, "tccl": 7462, "hal": 7463}


@dataclass(frozen=True)
class Serving:
    """The command's flags. Each service imports only its own code, so that a restart is quick."""

    service: str
    listen: str | None
    state: Path | None
    cluster: Path | None
    node: str | None
    head: str | None
    token_file: Path | None
    ca: Path | None
    python: list[str] | None
    no_devices: bool
    hhem: str | None
    tccl: str | None
    policy: str
    teams: Path | None
    filters: Path | None
    page: str | None
    stall_seconds: float
    log_limit: str
    keep_logs: str | None
    keep_jobs: str | None
    keep_uploads: str | None
    file_timeout: str
    plan_timeout: str
    plan_memory: str

    def run(self) -> None:
        for address in filter(None, (self.listen, self.head, self.hhem, self.tccl, self.page)):
            split_address(address)
        state = self._state()
        logging.getLogger("uniorch").setLevel(logging.INFO)
        with gc_frozen_imports():
            running = self._service(state, self.listen or join_address(self._host(), DEFAULT_PORTS[self.service]))

        async def until_interrupted() -> None:
            interrupted = asyncio.Event()
            on_interrupt(interrupted.set)
            async with running as address:
                what = "gateway" if self.service == "all" else self.service
                token = "" if self.head else f"; the token is in {state.path / 'token'}"
                print(f"{what} listens on {address}{token}", flush=True)
                await interrupted.wait()

        if self.service in ("gateway", "hhem"):  # It takes an eighth off the cost of a call.
            import uvloop

            uvloop.run(until_interrupted())
        else:
            asyncio.run(until_interrupted())

    def _host(self) -> str:
        """An agent listens on the interface that reaches its head."""
        head = split_address(self.head)[0] if self.head else LOOPBACK
        return LOOPBACK if is_loopback(head) else advertised_address(head)

    def _state(self) -> StateFolder:
        addresses = {name: address for name, address in (("hhem", self.hhem), ("tccl", self.tccl)) if address}
        state = StateFolder((self.state or state_folder()).absolute(), addresses)
        if self.head:
            if self.service != "hal" or addresses:
                raise InputError("--head: is for 'uniorch serve hal', in place of --hhem and --tccl")
            token = (
                read_token(self.token_file) if self.token_file else checked_token(os.environ.get(TOKEN_VARIABLE, ""))
            )
            if not token:
                raise InputError(
                    "--head: needs --token-file, from 'uniorch token create NAME --role agent' on the head"
                )
            ca = self.ca or os.environ.get(CA_VARIABLE)
            door = TLS_PREFIX + self.head.removeprefix(TLS_PREFIX) if ca else self.head
            state = StateFolder(
                state.path, {"hhem": door, "tccl": door}, token, read_certificate(Path(ca)) if ca else None
            )
        state.create()
        return state

    def _service(self, state: StateFolder, listen: str) -> AbstractAsyncContextManager[str]:
        if self.service == "tccl":
            from uniorch.tccl.service.servicer import serve_tccl

            return serve_tccl(state, listen, self.stall_seconds)
        if self.service == "gateway":
            from uniorch.gateway.server import serve_gateway

            return serve_gateway(state, listen, Plugins.installed(), self.filters, self.page)
        if self.service == "hal":
            from uniorch.hal.servicer import serve_hal

            plugins = Plugins.installed()
            return serve_hal(state, listen, self._own_node(plugins), plugins, self._pythons())
        from uniorch.hhem.service import serve_hhem

        settings = self._head_settings()
        if self.service == "hhem":
            return serve_hhem(state, listen, Plugins.installed(), settings)
        from uniorch.cli.embedded import LocalFleet, all_services

        fleet = (
            LocalFleet(Plugins.installed(), (), None) if self.no_devices else LocalFleet.load(self.cluster, to_run=True)
        )
        return all_services(
            state, fleet, settings, listen, self.stall_seconds, self._pythons(), self.filters, self.page
        )

    def _head_settings(self) -> HeadSettings:
        from uniorch.hhem.errands import LEAST_MEMORY_BYTES, Bounds
        from uniorch.hhem.service import HeadSettings
        from uniorch.hhem.state.event_log import LEAST_LIMIT_BYTES
        from uniorch.hhem.upkeep import Retention

        bounds = Bounds(
            seconds_of("--file-timeout", self.file_timeout),
            seconds_of("--plan-timeout", self.plan_timeout),
            bytes_of("--plan-memory", self.plan_memory, LEAST_MEMORY_BYTES),
        )
        retention = Retention(
            age_seconds("--keep-logs", self.keep_logs),
            age_seconds("--keep-jobs", self.keep_jobs),
            age_seconds("--keep-uploads", self.keep_uploads),
        )
        log_limit_bytes = bytes_of("--log-limit", self.log_limit, LEAST_LIMIT_BYTES)
        return HeadSettings(
            self.policy, self.teams, bounds=bounds, retention=retention, log_limit_bytes=log_limit_bytes
        )

    def _pythons(self) -> dict[str, str]:
        if bare := next((entry for entry in self.python or () if "=" not in entry), None):
            raise InputError(f"--python: '{bare:.200}' should read VENDOR=PATH, such as nvidia=/opt/cuda/bin/python")
        return {name.lower(): path for name, path in (entry.split("=", 1) for entry in self.python or ())}

    def _own_node(self, plugins: Plugins) -> Inventory:
        from uniorch.core.chip import chip_backends
        from uniorch.core.cluster import NODE_NAME, ClusterFile
        from uniorch.hal.inventory import LOCAL_NODE, discover, provide

        name, backends, cluster = self.node, {} if self.no_devices else chip_backends(plugins), self.cluster
        if name and not re.fullmatch(NODE_NAME, name):
            raise InputError(f"--node: '{name}' is not a node name; use up to 63 letters, digits, '.', '_' or '-'")
        if cluster is None or self.no_devices:
            return discover(name or (socket.gethostname()[:63] if self.head or self.hhem else LOCAL_NODE), backends)
        specs = {each: spec for spec in ClusterFile.from_file(cluster).nodes for each in spec.names}
        name = name or (next(iter(specs)) if len(specs) == 1 else socket.gethostname())
        if name not in specs:
            raise InputError(f"{cluster}: nodes: say with --node which this machine is: {', '.join(list(specs)[:16])}")
        inventory = provide(name, specs[name], backends, Counter(), str(cluster))
        if inventory is None:
            raise InputError(
                f"{cluster}: nodes: this machine lacks devices of '{name}'; 'uniorch doctor' lists its own"
            )
        return inventory
