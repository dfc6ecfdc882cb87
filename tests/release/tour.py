"""A user's tour of the installed UniOrch, which prints every ``--json`` document and writes every stored format.

It uses only the public surface, so it runs under a release too.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.commands import started, uniorch, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"
CLUSTER = {"nodes": [{"name": "local", "devices": [{"chip": "cpu"}]}]}
GATEWAY = """\
format_version: 1
filters:
  - rate_limit: {methods: [SubmitJob], per: team, calls_per_second: 2, burst: 100}
  - audit: {keep_files: 3}
  - admission:
      rules:
        - when: team == "vision"
          require: team_devices("h100") <= 8
          message: vision gets at most 8 H100
"""
FABRIC = {
    "spines": [{"name": "spine", "address": "10.0.0.1"}],
    "leaves": [{"name": "gpu1", "address": "10.0.0.11"}, {"name": "gpu2", "address": "10.0.0.12"}],
    "teams": ["vision", "speech"],
}


class Tour:
    """``printed`` holds each command's document. ``folder`` has the inputs, and gets the head's state."""

    def __init__(self, folder):
        self.folder, self.state, self.printed = folder, folder / "state", {}
        self._cluster = self._write("cluster.json", CLUSTER)

    def take(self):
        """Plans and profiles a job, and uses a head. That writes every stored format."""
        job, cluster = self.folder / "rows.json", ("--cluster", self._cluster)
        self._json("plan", job, *cluster)
        uniorch("profile", job, "--to", self.folder / "layer_times.json", *cluster)
        self.state.mkdir(0o700)
        (self.state / "gateway.yaml").write_text(GATEWAY)
        with started("serve", "all", "--listen", "127.0.0.1:0", "--state", self.state, *cluster) as head:
            assert any("listens on" in line for line in head.stdout), "the services have ended"
            self._use_head(job)
        return self

    def diagnose(self):
        """Runs the remaining commands, which store nothing."""
        self._json("doctor", "--cluster", self._cluster)
        self._json("conformance", "cpu")
        trace = [EXAMPLES / "traces/day.csv", "--throughputs", EXAMPLES / "traces/throughputs.csv"]
        self._json("simulate", *trace, "--gpus", "a100=8,v100=8", "--policy", "fifo")
        self._json("bench collectives", "--max-bytes", "1024", "--min-bytes", "1024", "--seconds", "0.001")
        return self

    def _use_head(self, job):
        ask, output = self._ask_head, self.folder / "out"
        self.token = ask("token create", "ann", "--team", "vision")["token"]
        ask("token create", "bob")
        ask("token revoke", "bob")
        ask("token list")
        wait_for(lambda: ".nodes[].devices[].load is number" in keys_of(ask("nodes")))  # From the first health check.
        done = ask("submit", job, "--output", output / "done", "--wait")["id"]
        ask("logs", done)
        ask("why", done)
        ask("run", "--no-upload", "--", "echo", "hello")
        ask("drain", "local", "--reason", "repairs")
        ask("cancel", ask("submit", job, "--output", output / "cancelled", keep=False)["id"])
        ask("submit", job, "--output", output / "waiting", keep=False)
        ask("queue", "--all")
        # None of these nodes has joined, so the head only allocates, and no network is touched.
        fabric = self._write("fabric.json", FABRIC)
        ask("fabric apply", fabric, "--wait", "0", expect=1)
        ask("fabric status")
        ask("fabric down", "--dry-run")

    def _ask_head(self, command, *arguments, **options):
        return self._json(command, "--state", self.state, *arguments, **options)

    def _json(self, command, *arguments, expect=0, keep=True):
        document = json.loads(uniorch(*command.split(), "--json", *arguments, expect=expect).stdout)
        if keep:
            self.printed[command] = document
        return document

    def _write(self, name, document):
        (path := self.folder / name).write_text(json.dumps(document))
        return path

    def json_facts(self):
        """Each key that a command prints, with the type of its value."""
        return {
            f"{command} --json: {key}": True for command, document in self.printed.items() for key in keys_of(document)
        }

    def written(self):
        """The version of each stored format, and the outline of what was written in it."""
        from torch.distributed.checkpoint import FileSystemReader

        from uniorch.core.job_keys.inference import Inference
        from uniorch.core.worker_protocol import load_plan
        from uniorch.hhem.state.backup import copy_database
        from uniorch.sdk.files.kept import KeptRun
        from uniorch.train.inference.record import record_of

        run = self.folder / "out/done"
        checkpoint = max(run.glob("checkpoints/step-*"))
        files = {
            "checkpoint": checkpoint / "manifest.json",
            "saved plan": run / "plan.json",
            "export record": run / "model/export.json",
            "status": run / "status.json",
            "layer times": self.folder / "layer_times.json",
            "tokens": self.state / "tokens.json",
            "fabric allocations": self.state / "fabric.json",
        }
        formats = {name: _outline(json.loads(path.read_text())) for name, path in files.items()}
        # The keys inside these are the model's.
        formats["base record"] = _outline({**json.loads((run / "base.json").read_text()), "config": {}, "tensors": {}})
        placement = json.loads(min(self.state.glob("files/jobs/*.json")).read_text())
        by_path = {key: list(placement[key].values()) for key in ("inputs", "sources", "seed")}
        formats["placement"] = _outline(placement | by_path)
        KeptRun("job", "request", 1).write(self.folder)
        formats["kept run"] = _outline(json.loads((self.folder / ".uniorch-kept.json").read_text()))
        copy_database(self.state / "jobs.sqlite", self.folder / "backup")
        formats["backup"] = _outline(json.loads((self.folder / "backup/backup.json").read_text()))
        claimed = dict.fromkeys(("data", "data.columns", "tokenizer", "chat_template", "lora"))
        job = load_plan(run / "plan.json")[0].model_copy(update={"inference": Inference(task="generate")})
        formats["inference record"] = _outline(record_of(job, claimed, "weights"))
        formats["audit log"] = _outline(*map(json.loads, (self.state / "audit.jsonl").read_text().splitlines()))
        tensors = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        formats["checkpoint"]["outline"] += sorted(f"{key} {each.properties.dtype}" for key, each in tensors.items())
        with closing(sqlite3.connect(self.state / "jobs.sqlite")) as database:
            columns = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
            formats["job database"] = {
                "version": database.execute("PRAGMA user_version").fetchone()[0],
                "outline": sorted(map(" ".join, database.execute(columns))),
            }
        return formats


def keys_of(value, path=""):
    """The path of each value in a JSON document, with its type unless it is null."""
    if isinstance(value, dict):
        return {key for name, each in value.items() for key in {f"{path}.{name}", *keys_of(each, f"{path}.{name}")}}
    if isinstance(value, list):
        return {key for each in value for key in keys_of(each, f"{path}[]")}
    kind = "boolean" if isinstance(value, bool) else "text" if isinstance(value, str) else "number"
    return set() if value is None else {f"{path} is {kind}"}


def _outline(*documents):
    (version,) = {document["format_version"] for document in documents}
    return {"version": version, "outline": sorted(set().union(*map(keys_of, documents)))}
