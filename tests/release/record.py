"""Records a release for the tests in this folder. Run it from the repository's root, with the release's Python:

    RELEASE/.venv/bin/python -m tests.release.record RELEASE

With ``--formats`` in place of the release's checkout, it adds the outline of each stored format whose version is new.
It never changes the outline of a version that is recorded.
"""

import ast
import inspect
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from importlib import metadata
from pathlib import Path

from safetensors.torch import load_file

from tests.release.surface import find, surface
from tests.release.tour import CLUSTER, Tour
from tests.support.commands import started, uniorch, wait_for
from tests.support.jobs import make_model, ragged_rows, read_metrics, write_json, write_rows

HERE = Path(__file__).parent
FORMATS = HERE / "formats.json"
# A release works in this folder while it is recorded, so that what it stores names no other.
WORKPLACE = Path("/tmp/uniorch-release")
SAVED_STEP, LAST_STEP = 3, 9
# How far another CPU's rounding may take a loss or a gradient's norm from the recorded one, as a fraction of it.
ROUNDING = 1e-3
TEXT = "".join(f"Line {number} says that {number} squared is {number**2}.\n" for number in range(12))


def mixed_rows():
    """Chats, completions and documents in one file. Some are longer than a sample."""
    for number in range(5):
        question, answer = f"{number} squared?", "So, " * 2 * number + f"{number**2}."
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield {"messages": turns * (1 + number % 2)}
        yield {"prompt": question, "completion": answer}
        yield {"prompt": turns[:1], "completion": turns[1:]}
        yield {"text": f"{question} {answer}\n" * 2}


def cluster_of(folder, name):
    return "--cluster", folder / ("pair.json" if name == "mixed" else "cluster.json")


def write_inputs(folder):
    """A tiny model and three jobs, each of which goes through its shuffled data more than once."""
    make_model(folder / "model", layers=1, hidden_size=8, intermediate_size=8, num_attention_heads=4, head_dim=2)
    write_rows(folder / "rows.jsonl", ragged_rows(22, longest=20))
    (folder / "text.txt").write_text(TEXT)
    job = {"model": "model", "sequence_length": 16, "global_batch_size": 4, "steps": LAST_STEP, "seed": 7}
    job |= {"precision": "fp32", "checkpoint_every": SAVED_STEP, "optimizer": {"lr": 0.02}}
    write_json(folder / "rows.json", {**job, "data": "rows.jsonl"})
    write_json(folder / "text.json", {**job, "data": "text.txt", "tokenizer": "bytes"})
    write_rows(folder / "mixed.jsonl", mixed_rows())
    mixed = {"data": "mixed.jsonl", "tokenizer": "bytes", "sequence_length": 64, "layout": {"dp": 2}}
    write_json(folder / "mixed.json", job | mixed)
    write_json(folder / "cluster.json", CLUSTER)
    write_json(folder / "pair.json", {"nodes": [{"name": "local", "devices": [{"chip": "cpu"}] * 2}]})


def record_run(folder, name):
    """Leaves the run as a kill after its first checkpoint does, and notes where the release went from there."""
    job, run, cluster = folder / f"{name}.json", folder / f"{name}-run", cluster_of(folder, name)
    endless = {**json.loads(job.read_text()), "steps": 10**6, "keep_checkpoints": 0}
    with started("train", write_json(folder / "endless.json", endless), "--output", run, *cluster) as process:
        wait_for(lambda: (run / f"checkpoints/step-{SAVED_STEP:08d}").exists())
        process.terminate()
        process.wait()
    for later in sorted(run.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(later)
    write_rows(run / "metrics.jsonl", read_metrics(run)[: SAVED_STEP + 1])
    resumed, exported = shutil.copytree(run, folder / "resumed"), folder / f"{name}-export"
    uniorch("export", run, "--to", exported)
    assert load_file(exported / "model.safetensors")
    uniorch("train", job, "--output", resumed, "--resume", *cluster)
    write_rows(folder / f"{name}-metrics.jsonl", read_metrics(resumed))
    shutil.rmtree(resumed)
    return [run.name, exported.name, f"{name}-metrics.jsonl"]


def record_formats(tour):
    known = json.loads(FORMATS.read_text()) if FORMATS.exists() else {}
    for name, written in tour.written().items():
        known.setdefault(name, {}).setdefault(str(written["version"]), written["outline"])
    FORMATS.write_text(json.dumps(known, indent=1) + "\n")


def imported_names(packages):
    """What the packages import from ``uniorch``, or use of a module that they import, as ``module:name``."""
    nodes = [node for each in packages for path in each.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("uniorch."))
    names = {(node.module.removeprefix("uniorch."), alias.name) for node in imports for alias in node.names}
    modules = {name: f"{module}.{name}" for module, name in names if inspect.ismodule(find(f"{module}.{name}"))}
    uses = (node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules)
    names = {each for each in names if each[1] not in modules} | {(modules[use.value.id], use.attr) for use in uses}
    return sorted(map(":".join, names))


def pack(archive, paths):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return None if "__pycache__" in member.name else member

    with tarfile.open(archive, "w:xz") as file:
        for name, path in paths.items():
            file.add(path, name, filter=anonymous)


def record_release(checkout, folder):
    (target := HERE / metadata.version("uniorch")).mkdir(exist_ok=True)
    packages = [path for path in sorted(checkout.glob("plugins/*/uniorch_*")) if path.is_dir() and "." not in path.name]
    pack(target / "plugins.tar.xz", {package.name: package for package in packages})
    (target / "surface.json").write_text(json.dumps(surface(imported_names(packages)), indent=0) + "\n")
    kept = [path.name for path in folder.iterdir()]
    kept += [path for name in ("rows", "text", "mixed") for path in record_run(folder, name)]
    tour = Tour(folder).take().diagnose()
    (target / "json_keys.json").write_text(json.dumps(sorted(tour.json_facts()), indent=0) + "\n")
    record_formats(tour)
    # The head's own token and keys stay behind. This token opens only a head that is given the recorded state.
    write_json(folder / "printed.json", {**tour.printed, "doctor": None, "conformance": None, "token": tour.token})
    with closing(sqlite3.connect(tour.state / "jobs.sqlite")) as database:
        database.execute("VACUUM")
    kept += [f"state/{name}" for name in ("jobs.sqlite", "tokens.json", "fabric.json", "audit.jsonl", "gateway.yaml")]
    pack(target / "stored.tar.xz", {name: folder / name for name in [*kept, "layer_times.json", "printed.json"]})


def main(argument):
    with tempfile.TemporaryDirectory() as private:
        os.environ.update(XDG_CACHE_HOME=private, XDG_STATE_HOME=private, CUDA_VISIBLE_DEVICES="")
        (folder := Path(private, "tour") if argument == "--formats" else WORKPLACE).mkdir()
        try:
            write_inputs(folder)
            if argument == "--formats":
                record_formats(Tour(folder).take())
            else:
                record_release(Path(argument), folder)
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
