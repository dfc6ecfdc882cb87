"""Errands in real processes, which meet their deadline and their memory limit."""

import asyncio
import os
import signal
import time
from contextlib import aclosing
from functools import partial

import psutil
import pytest

from tests.support.commands import alive
from uniorch.core.errors import InputError, UnavailableError, UniOrchError
from uniorch.hhem.errands import PLANS_AT_ONCE, Bounds, OverdueError
from uniorch.hhem.errands.processes import ErrandProcesses


async def test_an_errand_that_oversteps_ends_alone():
    async with aclosing(ErrandProcesses(Bounds(0.5, 60, 512 << 20), [])) as errands:
        runner = psutil.Process(await errands.plan("red", "asking", os.getpid))
        with pytest.raises(OverdueError, match="sleeping took over"):
            await errands.read("red", "sleeping", partial(time.sleep, 60))
        with pytest.raises(InputError, match="growing needs over 512 MiB"):
            await errands.plan("red", "growing", partial(bytearray, 1 << 30))
        with pytest.raises(UnavailableError, match="dying was cut short"):
            await errands.plan("red", "dying", partial(signal.raise_signal, signal.SIGKILL))
        with pytest.raises(UniOrchError, match="a fault in the head") as fault:
            await errands.plan("red", "parsing", partial(int, "a secret"))
        assert "secret" not in str(fault.value)
        assert not alive([runner])

        crowd = [errands.plan("red", "sleeping", partial(time.sleep, 60)) for _ in range(2 * PLANS_AT_ONCE)]
        crowd = asyncio.gather(*crowd)
        assert await errands.plan("blue", "adding", partial(sum, [1, 2])) == 3
        (parent,) = (each for each in psutil.Process().children() if "errands.runner" in " ".join(each.cmdline()))
        parent.kill()
        with pytest.raises(UnavailableError):
            await crowd
        assert await errands.plan("blue", "adding", partial(sum, [3, 4])) == 7
