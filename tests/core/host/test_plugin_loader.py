from types import SimpleNamespace

import pytest

from uniorch.core.chip import chip_backends
from uniorch.core.family import ModelFamily, model_families
from uniorch.core.hooks import hookimpl
from uniorch.core.host.plugin_loader import Plugins

HANGING_HOOK = """
import time
from uniorch.core.hooks import hookimpl

@hookimpl
def uniorch_chips():
    time.sleep(60)
"""


def test_the_built_ins_arrive_through_the_hooks():
    plugins = Plugins.installed()
    assert "cpu" in chip_backends(plugins)
    assert {"llama", "mistral", "qwen2", "glm", "gpt2", "bloom"} <= model_families(plugins).keys()
    assert not plugins.failures


def test_a_hook_that_raises_disables_only_its_plugin():
    def broken():
        raise OSError("no driver")

    plugins = Plugins.installed()
    plugins.register(SimpleNamespace(uniorch_model_families=hookimpl(broken)), "broken")
    plugins.register(SimpleNamespace(uniorch_model_families=hookimpl(lambda: [ModelFamily("New", ("new",))])), "new")
    assert {"llama", "new"} <= model_families(plugins).keys()
    assert plugins.failures == {"broken": "OSError: no driver"}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_vendor_module", "ModuleNotFoundError"),
        ("raise SystemExit('no CANN')", "SystemExit: no CANN"),
        ("import time; time.sleep(60)", "no answer within"),
        (HANGING_HOOK, "no answer within"),
    ],
    ids=["raises", "exits", "hangs", "hook_hangs"],
)
def test_p5_a_plugin_that_fails_disables_only_itself(tmp_path, monkeypatch, request, source, reason):
    name = f"bad_{request.node.callspec.id}"
    (tmp_path / f"{name}.py").write_text(source)
    (info := tmp_path / "bad-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bad\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[uniorch]\n{name} = {name}\n")
    chip_backends(Plugins.installed())  # The good ones are loaded, so the short deadline is safe for them.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("UNIORCH_PLUGIN_SECONDS", "1")
    for _ in range(2):
        plugins = Plugins.installed()
        assert "cpu" in chip_backends(plugins)
        assert list(plugins.failures) == [name] and reason in plugins.failures[name]
