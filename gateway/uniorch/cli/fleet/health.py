"""``uniorch health``, for a container's or a service manager's check."""

from __future__ import annotations

import socket
import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from uniorch.core.errors import InputError, UnavailableError, UniOrchError, suggest
from uniorch.core.host.folders import state_folder

if TYPE_CHECKING:
    from uniorch.rpc.state import StateFolder

SERVICES = ("gateway", "hhem", "tccl", "hal")
ANSWER_SECONDS = 5.0


def health(
    service: Annotated[
        str, typer.Argument(metavar="[SERVICE]", help="gateway, hhem, tccl, hal or all.", show_default=False)
    ] = "all",
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="The services' state folder.")] = None,
    alive: Annotated[bool, typer.Option("--alive", help="Only whether it answers, for a probe that restarts.")] = False,
) -> None:
    """Exit with 0 if a service on this machine is well. Without a name: each that has started with the state folder."""
    from uniorch.rpc.state import StateFolder

    service, folder = service.lower(), StateFolder((state or state_folder()).absolute())
    if service not in (*SERVICES, "all"):
        raise InputError(f"there is no service '{service:.80}'; {suggest(service, SERVICES)}")
    wanted = SERVICES if service == "all" else (service,)
    # An agent announces itself as hal-NODE.
    names = sorted(path.stem for path in folder.path.glob("*.address") if path.stem.partition("-")[0] in wanted)
    if not names:
        raise UnavailableError(f"nothing of that name runs with {folder.path}; start 'uniorch serve {service}'")
    problems: dict[str, str] = {}
    for name in names:
        found = _problems_of(folder, name)
        if alive or not found:
            print(f"{name} is serving")
        else:
            problems = dict.fromkeys(found, name) | problems
    if problems:
        raise UniOrchError("\n".join(f"{name}: {problem}" for problem, name in problems.items()))


def _problems_of(state: StateFolder, name: str) -> list[str]:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from uniorch.rpc.channels import TLS_PREFIX, bearer, open_channel, split_address
    from uniorch.rpc.server import PROBLEM_TRAILER
    from uniorch.rpc.state import AGENT_NAME

    address = state.address(name)
    try:
        if name.startswith("hal-") and address.startswith(TLS_PREFIX):
            channel = open_channel(grpc, address, _agent_certificate(*split_address(address)), name=AGENT_NAME)
        else:
            channel = open_channel(grpc, address, state.authority())
        with channel:
            answer, call = health_pb2_grpc.HealthStub(channel).Check.with_call(
                health_pb2.HealthCheckRequest(), metadata=bearer(state.token()), timeout=ANSWER_SECONDS
            )
    except (OSError, grpc.RpcError) as error:
        reason = error.details() if isinstance(error, grpc.RpcError) else error
        raise UnavailableError(f"{name} at {address} does not answer: {reason}") from None
    problems = [text.decode(errors="replace") for key, text in call.trailing_metadata() if key == PROBLEM_TRAILER]
    if answer.status != answer.SERVING and not problems:
        raise UnavailableError(f"{name} at {address} is shutting down")
    return problems


def _agent_certificate(host: str, port: int) -> bytes:
    """It is in no file. Like a listener on loopback, one on an address of this machine is taken at its word."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as own:
        own.bind((host, 0))  # Fails for an address that a killed agent left behind, and another machine now has.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((host, port), ANSWER_SECONDS) as plain, context.wrap_socket(plain) as secured:
        return ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True) or b"").encode()
