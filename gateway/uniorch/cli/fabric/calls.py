"""The work of ``uniorch fabric``."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import grpc

from uniorch.cli.connection import Connection
from uniorch.cli.fabric.text import print_changes, print_networks, print_routes, print_status, warn_of_outside_nodes
from uniorch.cli.output.terminal import print_json
from uniorch.core.errors import UniOrchError
from uniorch.core.fabric import FabricStatus
from uniorch.core.fabric.file import FabricFile
from uniorch.core.formats.files import read_settings
from uniorch.rpc.channels import SLOW_CALL_SECONDS, bearer, open_channel
from uniorch.rpc.convert import from_message, to_message
from uniorch.rpc.errors import calling
from uniorch.v1 import fabric_pb2 as pb
from uniorch.v1 import fabric_pb2_grpc

POLL_SECONDS = 0.5


def run_apply(
    connection: Connection, file: Path, wait_seconds: int, *, dry_run: bool, force: bool, as_json: bool
) -> None:
    request = to_message(
        {"spec": read_settings(file, FabricFile), "dry_run": dry_run, "force": force}, pb.ApplyFabricRequest
    )
    with _service(connection) as call:
        status = call("ApplyFabric", request)
        if not dry_run:
            status = _settled(call, status, wait_seconds)
    if as_json:
        _print_document(status)
    else:
        print_networks(status)
        print_changes(status, dry_run=dry_run)
    warn_of_outside_nodes(status)
    if unready := len(_unready(status)):
        stored = "nothing was changed" if dry_run else "the head keeps trying; see 'uniorch fabric status'"
        raise UniOrchError(f"{unready} of the fabric's nodes {'is' if unready == 1 else 'are'} not ready; {stored}")


def run_status(connection: Connection, routes_of: str, *, as_json: bool) -> None:
    with _service(connection) as call:
        status = call("GetFabric", pb.GetFabricRequest(routes_of=routes_of))
    (_print_document if as_json else print_routes if routes_of else print_status)(status)
    warn_of_outside_nodes(status)


def run_down(connection: Connection, *, dry_run: bool, force: bool, as_json: bool) -> None:
    with _service(connection) as call:
        status = call("DeleteFabric", pb.DeleteFabricRequest(dry_run=dry_run, force=force))
    if as_json:
        _print_document(status)
    elif status.nodes:
        print_changes(status, dry_run=dry_run)
    else:
        print("There is no fabric to remove.")


@contextmanager
def _service(connection: Connection) -> Iterator[Callable[[str, Any], FabricStatus]]:
    endpoint = connection.endpoint()
    with open_channel(grpc, endpoint.address, endpoint.authority) as channel, calling(endpoint.name):
        stub, metadata = fabric_pb2_grpc.FabricServiceStub(channel), bearer(endpoint.token)

        def call(method: str, request: Any) -> FabricStatus:
            return from_message(
                getattr(stub, method)(request, metadata=metadata, timeout=SLOW_CALL_SECONDS), FabricStatus
            )

        yield call


def _settled(call: Callable[[str, Any], FabricStatus], applied: FabricStatus, wait_seconds: float) -> FabricStatus:
    """Each node with its changes, once those that could be programmed are ready or the time is up."""
    deadline, hopeless = time.monotonic() + wait_seconds, _unready(applied)
    while _unready(status := call("GetFabric", pb.GetFabricRequest())) - hopeless and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    now = {node.name: node for node in status.nodes}
    return replace(applied, nodes=tuple(replace(now.get(n.name, n), changes=n.changes) for n in applied.nodes))


def _unready(status: FabricStatus) -> set[str]:
    return {node.name for node in status.nodes if node.problem}


def _print_document(status: FabricStatus) -> None:
    print_json({"ready": bool(status.nodes) and not _unready(status), **asdict(status)})
