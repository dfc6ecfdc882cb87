"""Each accelerator's rank runs on the cores near it."""

import os

import pytest

from tests.needs import need
from tests.vendors.fleet import three_vendors
from uniorch.core.chip import chip_backends
from uniorch.core.errors import InputError
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.resources import Script
from uniorch.hal import affinity
from uniorch.hal.agent import Agent
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.inventory import discover
from uniorch.hal.orders import Order

SOCKETS = {*range(16), *range(32, 48)}, {*range(16, 32), *range(48, 64)}


def two_sockets(machine, first="0-15,32-47", second="16-31,48-63"):
    """Each vendor has its first device on the first socket, and its second on the other."""
    by_vendor = three_vendors(machine)
    machine.patch.setattr(affinity, "PCI_FOLDER", machine.folder / "pci")
    for bus, cores in {"10": first, "11": second, "c1": first, "c2": second, "2a": second}.items():
        machine.write(f"pci/0000:{bus}:00.0/local_cpulist", f"{cores}\n")
    return by_vendor


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (range(64), SOCKETS),
        (range(4, 28), (range(4, 16), range(16, 28))),
        (range(27), (range(16), None)),
        (range(16), (None, None)),
    ],
)
def test_ranks_get_the_nearby_cores_of_the_inherited_mask_if_those_are_enough(machine, allowed, expected):
    by_vendor = two_sockets(machine)
    machine.patch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    devices = [device for pair in by_vendor.values() for device in pair]
    found = affinity.nearby_cores(devices, chip_backends(Plugins.installed()))
    for pair in by_vendor.values():
        assert [found.get(device.id) for device in pair] == [cores and sorted(cores) for cores in expected]


def test_it_can_be_switched_off_and_unknown_cores_bind_nothing(machine):
    devices, backends = two_sockets(machine, second="")["nvidia"], chip_backends(Plugins.installed())
    machine.patch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert list(affinity.nearby_cores(devices, backends)) == [devices[0].id]
    machine.patch.setenv(affinity.VARIABLE, "off")
    assert affinity.nearby_cores(devices, backends) == {}
    machine.patch.setenv(affinity.VARIABLE, "maybe")
    with pytest.raises(InputError, match="on or off"):
        affinity.nearby_cores(devices, backends)


async def test_an_agent_starts_each_rank_on_its_cores(machine, tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    need(len(cores) == 2, "needs two cores")
    devices, backends = two_sockets(machine, *cores)["rocm"], chip_backends(Plugins.installed())
    machine.patch.setattr(affinity, "MIN_CORES_PER_RANK", 0)
    interpreters = Interpreters(backends, {"rocm": machine.python("rocm")})
    agent = Agent(discover("local", backends), backends, tmp_path, interpreters)
    script = Script(command=("sh", "-c", f"grep Cpus_allowed_list /proc/self/status > {tmp_path}/rank$RANK"))
    attempt = await agent.start(Order("job", 1, script, tuple(devices), "127.0.0.1", 0, "127.0.0.1", "team"))
    await attempt.ended.wait()
    assert [(tmp_path / f"rank{rank}").read_text().split()[1] for rank in (0, 1)] == [str(core) for core in cores]
