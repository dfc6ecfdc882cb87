"""The import path that released vendor plugins use for :mod:`uniorch.core.host.network`."""

from uniorch.core.host.network import (
    INTERFACE_SETTING,
    LOOPBACK,
    advertised_address,
    host_id,
    interface_of,
    is_loopback,
    listen,
)

__all__ = ["INTERFACE_SETTING", "LOOPBACK", "advertised_address", "host_id", "interface_of", "is_loopback", "listen"]
