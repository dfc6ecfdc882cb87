"""The gateway's built-in filters.

They import only ``core`` and the gateway's ``filter``.
"""

from __future__ import annotations

from collections.abc import Sequence

from uniorch.core.hooks import hookimpl


@hookimpl
def uniorch_gateway_filters() -> Sequence[type]:
    from uniorch.builtin.filters.admission import Admission
    from uniorch.builtin.filters.audit import Audit
    from uniorch.builtin.filters.limits import RateLimit, SizeLimit
    from uniorch.builtin.filters.routing import Routing

    return [Audit, RateLimit, SizeLimit, Routing, Admission]
