"""Start-up: introduces the ranks to each other, learns the topology, and opens the transports."""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import operator
import resource
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from uniorch.core.host import network
from uniorch.core.host.plugin_loader import Plugins
from uniorch.tccl.adapter import CollectiveAdapter
from uniorch.tccl.connect.handshake import PROTOCOL_VERSION
from uniorch.tccl.connect.rendezvous import Rendezvous
from uniorch.tccl.connect.routes import Routes, open_routes
from uniorch.tccl.connect.survey import Survey
from uniorch.tccl.engine import signature
from uniorch.tccl.errors import SettingError, TcclError
from uniorch.tccl.interruption import Interruption
from uniorch.tccl.reactor import Reactor
from uniorch.tccl.settings import PREFIX, Settings, refuse
from uniorch.tccl.topology import Rank, Topology
from uniorch.tccl.transport import Setup, Transport

WANTED_DESCRIPTORS = 1 << 16


@dataclass(frozen=True)
class Configuration:
    """What the program hands over in place of what the library would find out itself."""

    topology: Topology | None = None
    secret: str | None = None
    plugins: Plugins | None = None
    interruption: Interruption = field(default_factory=Interruption)


@dataclass(frozen=True)
class Connections:
    """What start-up made: the topology, a route to each peer, and this rank's library.

    The library is ``asynchronous`` only if it is so on every rank that has it, whose plugins may differ in age.
    """

    topology: Topology
    routes: Routes
    adapter: CollectiveAdapter | None
    adapter_cards: list[str]
    asynchronous: bool

    @property
    def transports(self) -> dict[int, str]:
        return self.routes.transports


def connect(
    rendezvous: Rendezvous, configuration: Configuration, reactor: Reactor, announce: Callable[[int], None]
) -> Connections:
    _raise_descriptor_limit()
    plugins = configuration.plugins or Plugins.installed()
    transports = {transport.name: transport for transport in plugins.collect("uniorch_transports")}
    card: dict[str, Any] | Exception
    try:
        settings = Settings.from_environment()
        _check_transport_names(settings, transports)
        adapter, card = _introduce(rendezvous, configuration, settings, plugins)
        address = card["rank"]["address"]
    except Exception as error:
        card = error
    survey = Survey(rendezvous, configuration.topology)
    outline = rendezvous.agree("card", card, lambda cards: _summary(cards) | survey.read_cards(cards))
    secret = (configuration.secret or settings.secret or outline["secret"]).encode()
    topology = survey.finish(outline, address, secret)

    setup = Setup(rendezvous.rank, (), topology, secret, settings, reactor, rendezvous.timeout_seconds, announce)
    routes = open_routes(rendezvous, setup, transports)
    library = topology.ranks[rendezvous.rank].library
    asynchronous = bool(library) and library not in outline["blocking_libraries"]
    return Connections(topology, routes, adapter if library else None, outline["adapter_cards"], asynchronous)


def _raise_descriptor_limit() -> None:
    """An all-to-all, or the root of a gather, links to every member, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _check_transport_names(settings: Settings, transports: dict[str, Transport]) -> None:
    if settings.transport not in ("auto", *transports):
        raise refuse("TRANSPORT", settings.transport, ["auto", *transports])
    bridges = [name for name in transports if name != "shm"]
    if settings.bridge not in bridges:
        raise refuse("BRIDGE", settings.bridge, bridges)


def _introduce(
    rendezvous: Rendezvous, configuration: Configuration, settings: Settings, plugins: Plugins
) -> tuple[CollectiveAdapter | None, dict[str, Any]]:
    given = configuration.topology
    if given is None:
        me = Rank(rendezvous.rank, network.host_id(), network.advertised_address(rendezvous.head_host))
    elif len(given.ranks) == rendezvous.size:
        me = given.ranks[rendezvous.rank]
    else:
        raise SettingError(f"configure() got a topology of {len(given.ranks)} ranks for a job of {rendezvous.size}")

    adapter = _choose_adapter(settings.library or me.library, plugins)
    if adapter is None:
        me = dataclasses.replace(me, library="", library_version="")
    else:
        try:
            me = dataclasses.replace(me, library=adapter.name, library_version=adapter.version())
        except Exception as error:
            raise SettingError(f"the {adapter.name} library cannot be used: {error}") from error
    secret = configuration.secret or settings.secret
    return adapter, {
        "rank": dataclasses.asdict(me),
        "adapter": adapter.card() if adapter else "",
        "asynchronous": bool(adapter and adapter.asynchronous),
        "device": adapter.device_identity() if adapter else "",
        "secret": secrets.token_hex(32) if rendezvous.rank == 0 and not secret else "",
        "shared": {
            "TCCL's protocol version": PROTOCOL_VERSION,
            f"{PREFIX}TRANSPORT": settings.transport,
            f"{PREFIX}BRIDGE": settings.bridge,
            "the digest of the topology given to configure()": given and _digest(given),
            "the digest of the job's secret": hmac.new(secret.encode(), b"tccl", "sha256").hexdigest()[:4],
        },
    }


def _digest(topology: Topology) -> int:
    columns = [operator.attrgetter(name) for name in ("host", "address", "library", "library_version")]
    return signature.digest(["\n".join(map(column, topology.ranks)) for column in columns], topology.ring)


def _choose_adapter(name: str, plugins: Plugins) -> CollectiveAdapter | None:
    adapters = {adapter.name: adapter for adapter in plugins.collect("uniorch_collective_adapters")}
    if name == "none":
        return None
    if not name:
        return next((adapter for adapter in adapters.values() if adapter.is_default()), None)
    if name not in adapters:
        raise refuse("LIBRARY", name, ["none", *adapters])
    return adapters[name]


def _summary(cards: list[dict[str, Any]]) -> dict[str, Any]:
    """What every rank needs to know of all the cards. Raises if they disagree."""
    for rank, card in enumerate(cards):
        for name, value in cards[0]["shared"].items():
            if card["shared"].get(name) != value:
                raise TcclError(
                    f"{name} is {value} on rank 0 but {card['shared'].get(name)} on rank {rank}; make it the same",
                    (0, rank),
                )
    return {
        "secret": cards[0]["secret"],
        "adapter_cards": [card["adapter"] for card in cards],
        "blocking_libraries": [*{card["rank"]["library"] for card in cards if not card["asynchronous"]}],
    }
