import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from uniorch.core.host.gc_freeze import gc_frozen_imports

# Several processes share each core here, so a pool's threads would only spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Hypothesis also draws on the constants of whichever of our modules are loaded, so that no run would repeat another.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps the tests' device profiles and state away from the user's. Downloaded models stay shared."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or f"{cache}/huggingface")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # The tests count on CPU devices. Those of real hardware restore the masks.
        for name, mask in {
            "CUDA_VISIBLE_DEVICES": "",
            "HIP_VISIBLE_DEVICES": "-1",
            "ASCEND_RT_VISIBLE_DEVICES": "",
        }.items():
            patch.setenv(name, mask)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with gc_frozen_imports():
        return (yield)
