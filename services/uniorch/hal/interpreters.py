"""Each vendor's Python. Their builds of torch cannot share an environment, so the agent only ever asks a subprocess."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from uniorch.core.chip import ChipBackend
from uniorch.core.cluster import Device, Node
from uniorch.core.errors import InputError, UniOrchError, suggest
from uniorch.core.host.python_env import ANSWER_PREFIX, Environment
from uniorch.core.job import Job
from uniorch.rpc.state import TOKEN_VARIABLE

VARIABLE_PREFIX = "UNIORCH_PYTHON_"
# Loading a vendor's torch from a network file system can take minutes.
PROBE_SECONDS = 240.0
RETRY_SECONDS = 60.0

# By interpreter and backend: what was found, for which handles, and until when it holds.
_known: dict[tuple[str, str], tuple[Environment, set[str], float]] = {}


class Interpreters:
    """The Python of each chip backend.

    ``pythons`` maps a backend's name to a path. Else ``UNIORCH_PYTHON_<NAME>`` does, else it is the agent's own.
    """

    def __init__(self, backends: Mapping[str, ChipBackend], pythons: Mapping[str, str] | None = None) -> None:
        self.backends = backends
        named = {name: os.environ.get(VARIABLE_PREFIX + name.upper().replace("-", "_"), "") for name in backends}
        named |= {name: path for name, path in (pythons or {}).items() if path}
        self._pythons = {name: self._found(name, path) for name, path in named.items() if path}
        self._probing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def python(self, device: Device) -> str:
        return self._pythons.get(device.backend, sys.executable)

    async def environment(self, devices: Sequence[Device]) -> Environment:
        """For devices of one backend. It is probed again once packages have changed, or a while after a failure."""
        name, python, handles = devices[0].backend, self.python(devices[0]), {device.handle for device in devices}
        async with self._probing[name]:
            if (python, name) in _known:
                known, covered, expires = _known[python, name]
                if handles <= covered and known.is_current and time.monotonic() < expires:
                    return known
            if name == "cpu" and python == sys.executable:  # Nothing is to be learnt that is worth loading torch.
                found = Environment.own()
            else:
                found = await _probe(python, devices, self.backends[name])
            failed = found.problem or any(device.problem for device in found.devices)
            _known[python, name] = found, handles, time.monotonic() + RETRY_SECONDS if failed else float("inf")
            return found

    async def describe(self, node: Node) -> Node:
        """Adds what only the vendor's torch knows, and a ``problem`` to the devices that it cannot use."""
        groups = by_backend(node.devices)
        found = dict(zip(groups, await asyncio.gather(*map(self.environment, groups.values())), strict=True))
        return replace(node, devices=tuple(_described(device, found[device.backend]) for device in node.devices))

    async def check(self, devices: Sequence[Device], job: Job | None) -> None:
        """Raises unless each device's Python can run the job, or without a ``job`` a user's own script."""
        needed = ["torch"]
        if job is not None:
            wanted: dict[str, object] = {"transformers": job.model, "peft": job.lora, "tensorboard": job.tensorboard}
            wanted |= {"wandb": job.wandb, "mlflow-skinny": job.mlflow}
            needed += [package for package, setting in wanted.items() if setting]
        for own in by_backend(devices).values():
            found = await self.environment(own)
            if found.packages and (problem := found.lacks(needed)):
                raise UniOrchError(f"{own[0].id}: {self.python(own[0])} {problem}")
            for device in own:
                if problem := _described(replace(device, problem=""), found).problem:
                    raise UniOrchError(f"{device.id}: {problem}")

    def _found(self, name: str, path: str) -> str:
        """Links are not followed: a virtual environment's Python is one."""
        if name not in self.backends:
            raise InputError(f"python: no chip plugin is called '{name}'; {suggest(name, self.backends)}")
        found = shutil.which(Path(path).expanduser())
        if found is None:
            raise InputError(
                f"python for {name}: {path} is not a program; give the path of an environment's bin/python"
            )
        return str(Path(found).absolute())


async def run_python(python: str, arguments: Sequence[str], environment: Mapping[str, str], seconds: float) -> str:
    """All that it printed. Raises if it cannot start, fails or takes too long, and leaves no process behind."""
    inherited = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    with tempfile.TemporaryDirectory(prefix="uniorch-") as folder, tempfile.TemporaryFile() as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *(python, *arguments),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**inherited, **environment},
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            raise UniOrchError(f"it does not start: {error.strerror}") from None
        try:
            status = await asyncio.wait_for(process.wait(), seconds)
        except asyncio.TimeoutError:
            raise UniOrchError(f"no answer within {seconds:g} s") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read().decode(errors="replace")
    if status:
        last = text.strip().rpartition("\n")[2] or "no output"
        raise UniOrchError(f"ended by signal {-status}" if status < 0 else f"{last:.500}")
    return text


async def _probe(python: str, devices: Sequence[Device], backend: ChipBackend) -> Environment:
    request = TypeAdapter(list[Device]).dump_json(list(devices)).decode()
    try:
        environment = backend.worker_environment(devices)
        text = await run_python(
            python, ["-m", "uniorch.train.profiling.interpreter", request], environment, PROBE_SECONDS
        )
        if ANSWER_PREFIX not in text:
            raise UniOrchError("it is not a Python")
        return TypeAdapter(Environment).validate_json(text.rpartition(ANSWER_PREFIX)[2].partition("\n")[0])
    except Exception as error:
        remedy = f"install this release of UniOrch and the {backend.name} plugin there, beside the vendor's torch"
        return Environment({}, {}, problem=f"{python} could not be probed ({error!s:.500}); {remedy}")


def _described(device: Device, environment: Environment) -> Device:
    seen = next((each for each in environment.devices if each.handle == device.handle), None)
    if seen is not None:
        device = replace(device, library_version=seen.library_version, native_precisions=seen.native_precisions)
    return replace(device, problem=device.problem or environment.problem or (seen.problem if seen else ""))


def by_backend(devices: Sequence[Device]) -> dict[str, list[Device]]:
    groups = defaultdict(list)
    for device in devices:
        groups[device.backend].append(device)
    return groups
