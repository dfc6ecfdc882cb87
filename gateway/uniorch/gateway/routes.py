"""The methods that callers may reach, and the service that owns each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from uniorch.v1 import fabric_pb2, files_pb2, hhem_pb2, tccl_pb2

# What keeps nodes and jobs alive. No filter may refuse, change or delay these.
AGENT_METHODS = ("RegisterNode", "ReportHeartbeats", "GetJobFiles", "ReadFile", "ListRun", "WriteRun", "ChangeRun")
FILE_SERVICE = "uniorch.v1.FileService"


@dataclass(frozen=True, eq=False)
class Route:
    """A method, and the service that owns it.

    ``backend`` is the name under which the state folder knows the service's address.
    """

    name: str
    service: str
    path: str
    backend: str
    streaming: bool
    request_type: Any
    response_type: Any


def _route(backend: str, method: Any) -> Route:
    service = method.containing_service.full_name
    types = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    return Route(method.name, service, f"/{service}/{method.name}", backend, method.server_streaming, *types)


ROUTES = {
    method.name: _route(backend, method)
    for backend, methods in (
        ("hhem", hhem_pb2.DESCRIPTOR.services_by_name["HhemService"].methods),
        ("hhem", fabric_pb2.DESCRIPTOR.services_by_name["FabricService"].methods),
        ("hhem", files_pb2.DESCRIPTOR.services_by_name["FileService"].methods),
        ("tccl", [tccl_pb2.DESCRIPTOR.services_by_name["TcclService"].methods_by_name["ReportHeartbeats"]]),
    )
    for method in methods
}
SERVICES = sorted({route.service for route in ROUTES.values()})
