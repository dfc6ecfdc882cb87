"""Which token may make which call."""

from __future__ import annotations

import hmac
import json
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from uniorch.core.caller import OWNER, Caller, Role
from uniorch.core.errors import AuthenticationError, PermissionDeniedError
from uniorch.rpc.state import StateFolder
from uniorch.rpc.tokens import Tokens

CALLER_HEADER = "x-uniorch-caller"

_READ: tuple[Role, ...] = ("viewer", "member", "admin")
_WRITE: tuple[Role, ...] = ("member", "admin")
# By method, or else by service. What is not listed is for the services alone.
ROLES: Mapping[str, tuple[Role, ...]] = {
    **{
        f"/uniorch.v1.HhemService/{method}": roles
        for roles, methods in (
            (_READ, "ListNodes ListLinks ListQuotas GetJob ListJobs SampleSteps WatchJob GetHealth GetUsage"),
            (_WRITE, "PlanJob PutUpload SubmitJob CancelJob"),
            (("admin",), "DrainNode ReleaseDevice Prune"),
            (("agent",), "RegisterNode"),
        )
        for method in methods.split()
    },
    **{
        f"/uniorch.v1.FileService/{method}": roles
        for roles, methods in (
            (_WRITE, "OfferFiles PutFile ListKeptRun ReadKeptRun DropKeptRun"),
            (("agent",), "GetJobFiles ReadFile ListRun WriteRun ChangeRun"),
        )
        for method in methods.split()
    },
    "/uniorch.v1.TcclService/ReportHeartbeats": ("agent",),
    "/uniorch.v1.FabricService": ("admin",),
    "/grpc.health.v1.Health": (*_READ, "agent"),
    "/grpc.reflection.v1alpha.ServerReflection": _READ,
    "/grpc.reflection.v1.ServerReflection": _READ,
}

# Set for as long as a call is served.
current_caller: ContextVar[Caller] = ContextVar("current_caller")


class Access:
    """A service's check of each call's token.

    Only the ``door``, which is the gateway, takes users' and agents' tokens: so nobody gets around its filters.
    """

    def __init__(self, state: StateFolder, *, door: bool = False) -> None:
        self._own, self._tokens, self._door = state.token().encode(), Tokens(state.path), door

    def authenticate(self, token: str) -> Caller:
        if hmac.compare_digest(token.encode(errors="replace"), self._own):
            return OWNER
        if caller := self._tokens.caller(token):
            return caller
        raise AuthenticationError(
            "the token is missing, wrong or revoked; get one from 'uniorch token create', and set UNIORCH_TOKEN or "
            "send 'authorization: Bearer <token>'"
        )

    def check(self, method: str, metadata: Mapping[str, Any]) -> Caller:
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        caller = self.authenticate(token.strip() if scheme.lower() == "bearer" else "")
        if not self._door:
            if caller is not OWNER:
                raise PermissionDeniedError("this port serves only the other services; call the gateway")
            if CALLER_HEADER in metadata:
                caller = _decoded(metadata[CALLER_HEADER])
        roles = ROLES.get(method) or ROLES.get(method.rpartition("/")[0], ())
        if caller.role != "service" and caller.role not in roles:
            needed = " or ".join(roles) or "a service"
            raise PermissionDeniedError(f"{method.rpartition('/')[2]:.80} needs the role {needed}, not {caller.role}")
        return caller


@lru_cache(maxsize=1024)
def on_behalf_of(caller: Caller) -> tuple[str, str]:
    """The header with which the gateway, under its own token, tells a service whose call it forwards."""
    return CALLER_HEADER, json.dumps(astuple(caller))


@lru_cache(maxsize=1024)
def _decoded(header: str) -> Caller:
    try:
        return Caller(*json.loads(header))
    except (ValueError, TypeError):
        raise AuthenticationError(f"{CALLER_HEADER} is for the gateway to set; leave it out") from None
