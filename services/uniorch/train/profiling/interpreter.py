"""Describes this interpreter to an agent.

``python -m uniorch.train.profiling.interpreter DEVICES_AS_JSON``, with devices that are all of one backend.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from uniorch.core.chip import ChipBackend, chip_backends
from uniorch.core.cluster import Device
from uniorch.core.host.deadline import explain
from uniorch.core.host.plugin_loader import Plugins
from uniorch.core.host.python_env import ANSWER_PREFIX, Environment


def probe(devices: Sequence[Device]) -> Environment:
    environment, name = Environment.own(), devices[0].backend
    if "torch" not in environment.packages:
        return environment
    plugins = Plugins.installed()
    if (backend := chip_backends(plugins).get(name)) is None:
        reasons = "".join(f" ({plugin}: {reason})" for plugin, reason in plugins.failures.items())
        return replace(environment, problem=f"{sys.executable} has no working {name} plugin{reasons}; install it there")
    try:
        import torch
    except (Exception, SystemExit) as error:  # torch loads torch_npu, which may exit.
        return replace(environment, problem=f"torch does not load in {sys.executable} ({explain(error)}); mend that")
    environment.packages["torch"] = torch.__version__
    try:
        environment = replace(environment, runtime=backend.runtime())
    except Exception as error:
        return replace(environment, problem=explain(error))
    return replace(environment, devices=tuple(_inspected(backend, device) for device in devices))


def _inspected(backend: ChipBackend, device: Device) -> Device:
    try:
        return replace(backend.inspect(device), problem="")
    except Exception as error:
        return replace(device, problem=explain(error).removeprefix(f"{device.id}: "))


if __name__ == "__main__":
    answer = TypeAdapter(Environment).dump_json(probe(TypeAdapter(list[Device]).validate_json(sys.argv[1])))
    print(f"\n{ANSWER_PREFIX}{answer.decode()}", flush=True)
    os._exit(0)
