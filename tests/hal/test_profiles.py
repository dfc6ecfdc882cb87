import json
from dataclasses import replace

import pytest

from uniorch.builtin.cpu import CpuBackend
from uniorch.core.cluster import Node
from uniorch.core.host.folders import cache_folder
from uniorch.hal import profiles
from uniorch.hal.interpreters import Interpreters
from uniorch.hal.inventory import numbered


@pytest.mark.parametrize(("idle_cores_wanted", "kept"), [(0, True), (10_000, False)], ids=["idle", "busy"])
async def test_a_profile_from_a_busy_machine_is_soon_taken_again(tmp_path, monkeypatch, idle_cores_wanted, kept):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(profiles, "MIN_IDLE_CORES", idle_cores_wanted)
    backend = CpuBackend()
    node, interpreters = (
        Node("local", numbered("local", [replace(backend.discover()[0], backend="cpu")])),
        Interpreters({"cpu": backend}),
    )
    first = await profiles.profiled(node, {}, interpreters, refresh=False)
    assert await profiles.profiled(node, {}, interpreters, refresh=False) == first

    [path] = (cache_folder() / "profiles").iterdir()
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"measured_at": stored["measured_at"] - 2 * 3600}))
    assert (await profiles.profiled(node, {}, interpreters, refresh=False) == first) == kept
