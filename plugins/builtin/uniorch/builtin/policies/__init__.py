"""The built-in scheduling policies, one a module.

They are pure functions, and import only ``core``.
"""

from __future__ import annotations

from uniorch.core.hooks import hookimpl
from uniorch.core.scheduling import Policy


@hookimpl
def uniorch_policies() -> list[Policy]:
    from uniorch.builtin.policies.fifo import Fifo
    from uniorch.builtin.policies.gavel import Gavel
    from uniorch.builtin.policies.hadar import Hadar
    from uniorch.builtin.policies.hadar_e import HadarE
    from uniorch.builtin.policies.hare import Hare, Hlas
    from uniorch.builtin.policies.hhem import Hhem
    from uniorch.builtin.policies.zhou import Zhou

    return [Hhem(), Zhou(), Hare(), Hlas(), Hadar(), HadarE(), Fifo(), Gavel()]
