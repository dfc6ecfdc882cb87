"""The fabric file: spines, leaves, and the teams that get a network of their own."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any

from pydantic import Field, JsonValue, field_validator, model_validator

from uniorch.core.fabric import MAX_VNI, Address, Asn, Mtu, NodeName, Port, PrefixLength, TeamName, Vni
from uniorch.core.formats.schema import AnyCase, Settings, refuse_repeats

MAX_SPINES = 8
MAX_LEAVES = 512
MAX_TEAMS = 128
# Of teams times leaves, so that a dry run's answer fits in one message.
MAX_ATTACHMENTS = 8192

_NOT_FOR_HOSTS = [IPv4Network(each) for each in ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")]


class Leaf(Settings):
    name: NodeName
    address: Address


class Spine(Leaf):
    external: bool = False


class FabricFile(Settings):
    """The keys of a fabric file.

    ``mtu`` is the underlay's. Each team gets a subnet of ``prefix_length`` out of ``pool``.
    """

    spines: Annotated[tuple[Spine, ...], Field(min_length=1, max_length=MAX_SPINES)]
    leaves: Annotated[tuple[Leaf, ...], Field(min_length=1, max_length=MAX_LEAVES)]
    teams: Annotated[tuple[TeamName, ...], Field(max_length=MAX_TEAMS)] = ()
    asn: Asn = 65000
    mtu: Mtu = 1500
    pool: str = "10.200.0.0/16"
    prefix_length: PrefixLength = 24
    first_vni: Vni = 10000
    bgp_port: Port = 179
    vxlan_port: Port = 4789
    driver: Annotated[str, AnyCase, Field(min_length=1, max_length=64)] = "frr"
    driver_options: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def leaves_per_subnet(self) -> int:
        return (1 << (32 - self.prefix_length)) - 2

    @property
    def agents(self) -> list[str]:
        """The nodes that UniOrch programs."""
        spines = [spine.name for spine in self.spines if not spine.external]
        return list(dict.fromkeys([*spines, *(leaf.name for leaf in self.leaves)]))

    @field_validator("teams", mode="before")
    @classmethod
    def _listed(cls, teams: Any) -> Any:
        return teams.split(",") if isinstance(teams, str) else teams

    @field_validator("teams")
    @classmethod
    def _each_team_once(cls, teams: tuple[str, ...]) -> tuple[str, ...]:
        refuse_repeats(teams, "keep one of the two")
        return teams

    @field_validator("spines", "leaves")
    @classmethod
    def _each_node_once(cls, nodes: tuple[Leaf, ...]) -> tuple[Leaf, ...]:
        refuse_repeats((node.name for node in nodes), "keep one of the two")
        refuse_repeats((node.address for node in nodes), "give each node an address of its own")
        return nodes

    @field_validator("pool")
    @classmethod
    def _network(cls, text: str) -> str:
        try:
            pool = IPv4Network(text, strict=False)
        except ValueError:
            pool = None
        if pool is None or any(map(pool.overlaps, _NOT_FOR_HOSTS)):
            raise ValueError(f"'{text:.80}' is not a range of IPv4 host addresses; write one such as 10.200.0.0/16")
        return str(pool)

    @model_validator(mode="after")
    def _consistent(self) -> FabricFile:
        pool, teams = IPv4Network(self.pool), len(self.teams)
        members = {(node.name, node.address) for node in (*self.spines, *self.leaves)}
        refuse_repeats((name for name, _ in members), "a node that is both spine and leaf has one address")
        refuse_repeats((address for _, address in members), "give each node an address of its own")
        for spine in self.spines:
            if spine.external and spine.name in self.agents:
                raise ValueError(f"spines: '{spine.name}' is a leaf too, so it cannot be external; remove 'external'")
        for name, address in sorted(members):
            if IPv4Address(address) in pool:
                raise ValueError(f"pool: {pool} holds the address of '{name}'; choose a range that no node uses")
        if self.prefix_length < pool.prefixlen or teams > 1 << (self.prefix_length - pool.prefixlen):
            raise ValueError(f"pool: {pool} has no room for {teams} subnets of /{self.prefix_length}; widen it")
        if len(self.leaves) > self.leaves_per_subnet:
            raise ValueError(f"prefix_length: a /{self.prefix_length} holds {self.leaves_per_subnet} leaves; lower it")
        if teams * len(self.leaves) > MAX_ATTACHMENTS:
            raise ValueError(f"teams: teams times leaves may be at most {MAX_ATTACHMENTS:,}; list fewer")
        if self.first_vni + teams - 1 > MAX_VNI:
            raise ValueError(f"first_vni: VNIs end at {MAX_VNI}, which leaves no room for {teams} teams; lower it")
        return self
