"""What a fabric driver implements: one node's part of the teams' networks, and what the node reports.

``file`` is the fabric file. It imports only the core.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from uniorch.core.caller import checked_team
from uniorch.core.cluster import checked_node_name
from uniorch.core.formats.schema import Whole

# The outer IPv4, UDP and VXLAN headers, and the inner Ethernet header.
VXLAN_OVERHEAD_BYTES = 20 + 8 + 8 + 14
MAX_VNI = (1 << 24) - 1


def _checked_address(text: str) -> str:
    host, slash, length = text.partition("/")
    try:
        address = IPv4Address(host)
    except ValueError:
        address = None
    if address is None or (slash and not length.isdigit()):
        raise ValueError(f"'{text:.80}' is not an IPv4 address; write one such as 10.0.0.11")
    if address.is_loopback or address.is_multicast or address.is_unspecified or address.is_reserved:
        raise ValueError(f"other nodes cannot reach {address}; use the node's address in the cluster's network")
    return str(address)


# Drivers write these into commands and configs, so the agent checks them again as they arrive.
Address = Annotated[str, AfterValidator(_checked_address)]
NodeName = Annotated[str, AfterValidator(checked_node_name)]
TeamName = Annotated[str, AfterValidator(checked_team)]
Asn = Annotated[Whole, Field(ge=1, lt=(1 << 32) - 1)]
Mtu = Annotated[Whole, Field(ge=1280, le=65535)]
Port = Annotated[Whole, Field(ge=1, le=65535)]
PrefixLength = Annotated[Whole, Field(ge=8, le=30)]
Vni = Annotated[Whole, Field(ge=1, le=MAX_VNI)]


@dataclass(frozen=True)
class Neighbor:
    name: NodeName
    address: Address
    spine: bool
    leaf: bool


@dataclass(frozen=True)
class Overlay:
    """A team's network, with the ``address`` that its workers have on this node."""

    team: TeamName
    vni: Vni
    address: Address
    prefix_length: PrefixLength

    @property
    def subnet(self) -> IPv4Network:
        return IPv4Network((self.address, self.prefix_length), strict=False)


@dataclass(frozen=True)
class NodePlan:
    """What one node is to have of the fabric.

    ``mtu`` is the underlay's, and ``vteps`` are the other leaves. A node that is only a spine has no overlays.
    """

    driver: str
    driver_options: dict[str, Any]
    address: Address
    spine: bool
    asn: Asn
    mtu: Mtu
    bgp_port: Port
    vxlan_port: Port
    neighbors: tuple[Neighbor, ...]
    overlays: tuple[Overlay, ...]
    vteps: tuple[Address, ...]

    @property
    def overlay_mtu(self) -> int:
        return self.mtu - VXLAN_OVERHEAD_BYTES


@dataclass(frozen=True)
class Session:
    """A BGP session. ``state`` is BGP's own word, and ``seconds`` how long the session has been up, or down."""

    neighbor: str
    address: str
    state: str
    seconds: float
    routes_received: int

    @property
    def established(self) -> bool:
        return self.state == "Established"


@dataclass(frozen=True)
class Attachment:
    """An overlay as it is on this node: the path of its network namespace, and the leaves that it does not reach."""

    team: str
    address: str
    namespace: str
    unreached: tuple[str, ...]


@dataclass(frozen=True)
class Route:
    """An EVPN route. EVPN's type 2 announces a MAC address, and type 3 a leaf that takes part in the overlay."""

    vni: int
    evpn_type: int
    mac: str
    vtep: str


@dataclass(frozen=True)
class NodeReport:
    name: str = ""
    problem: str = ""
    changes: tuple[str, ...] = ()
    sessions: tuple[Session, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    routes: tuple[Route, ...] = ()


@dataclass(frozen=True)
class Network:
    team: str
    vni: int
    subnet: str
    mtu: int


@dataclass(frozen=True)
class FabricStatus:
    """The fabric's networks and nodes, as the head reports them.

    ``outside`` are the nodes that have devices but are no leaves.
    """

    networks: tuple[Network, ...] = ()
    nodes: tuple[NodeReport, ...] = ()
    outside: tuple[str, ...] = ()


class FabricDriver(ABC):
    """Builds one node's part. Each agent calls the hook for an instance of its own.

    All methods but ``namespace`` may block, and are called one at a time. They fail with a ``UniOrchError``.
    """

    name: str

    @abstractmethod
    def program(self, plan: NodePlan, *, dry_run: bool) -> list[str]:
        """Makes the node match the plan, and lists the changes. It is called every few seconds, mostly for none."""

    @abstractmethod
    def clear(self, *, dry_run: bool) -> list[str]:
        """Removes what ``program`` made and nothing else, and lists the changes. Also called when the agent stops."""

    @abstractmethod
    def inspect(self, *, routes: bool) -> NodeReport:
        """The sessions and attachments as they are now, and the routes if they are wanted."""

    @abstractmethod
    def namespace(self, team: str) -> str | None:
        """The path of the network namespace in which the interface ``overlay0`` has the team's address."""
