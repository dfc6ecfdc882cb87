"""Which host this process is on, and at which address its peers can reach it."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

from uniorch.core.errors import SettingError, suggest

INTERFACE_SETTING = "UNIORCH_INTERFACE"
LOOPBACK = "127.0.0.1"


def host_id() -> str:
    """A name that is equal for the processes that can share memory.

    Ranks hand each other their segments over an abstract Unix socket, and those reach as far as the network namespace.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = Path("/proc/self/ns/net").stat().st_ino
    except OSError:
        return socket.gethostname()
    return f"{socket.gethostname()}-{hashlib.sha256(f'{boot}/{namespace}'.encode()).hexdigest()[:8]}"


def advertised_address(head_host: str) -> str:
    """The address of the interface that reaches the head node, unless ``UNIORCH_INTERFACE`` names another."""
    chosen = os.environ.get(INTERFACE_SETTING, "").strip()
    if chosen:
        return _address_of(chosen)
    try:
        found = socket.getaddrinfo(head_host.strip("[]") or LOOPBACK, 1, type=socket.SOCK_DGRAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(target)  # Only looks the route up: a datagram socket sends nothing when it connects.
            return str(route.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise SettingError(
            f"no interface reaches the head node '{head_host}' ({error}); "
            f"check that name, or set {INTERFACE_SETTING} to the interface to use"
        ) from error


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def listen(address: str) -> socket.socket:
    """A TCP listener on a free port of that one address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise SettingError(
            f"cannot listen on {address} ({error}); set {INTERFACE_SETTING} to an interface of this host"
        ) from error


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in _interfaces().items() if address in addresses), None)


def _interfaces() -> dict[str, list[str]]:
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def _address_of(chosen: str) -> str:
    """``chosen`` is the name of an interface, or one of this host's addresses."""
    interfaces = _interfaces()
    if interfaces.get(chosen):
        return interfaces[chosen][0]
    if interface_of(chosen):
        return chosen
    usable = [name for name, addresses in interfaces.items() if addresses]
    raise SettingError(
        f"{INTERFACE_SETTING}={chosen} is not an interface with an address on this host; {suggest(chosen, usable)}"
    )
