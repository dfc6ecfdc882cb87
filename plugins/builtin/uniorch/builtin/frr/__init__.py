"""The fabric driver for Linux hosts: FRR speaks BGP EVPN, and the kernel's VXLAN carries the traffic.

``driver`` joins the checks in ``underlay``, the ``switch`` and the ``router``. It imports only ``core``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from uniorch.core.hooks import hookimpl

if TYPE_CHECKING:
    from uniorch.core.fabric import FabricDriver


@hookimpl
def uniorch_fabric_drivers() -> list[FabricDriver]:
    from uniorch.builtin.frr.driver import FrrDriver

    return [FrrDriver()]
