"""One job under faults, on a fleet of its own: python -m benchmarks.campaign.trial FOLDER LAYOUT SEED KIND..."""

import itertools
import json
import random
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.campaign.faults import MIX, Scene, damage_checkpoint
from benchmarks.campaign.fleet import DEVICES, Fleet
from benchmarks.rigs.enclosure import enclose
from benchmarks.rigs.progress import Progress, StuckError
from benchmarks.runs import Bench
from uniorch.sdk import LogLine

LAYOUTS = {
    "data": {"layout": {"dp": 4}},
    "pipelines": {"layout": {"dp": 2, "pp": 2}},
    "sharded": {"layout": {"dp": 4}, "sharding": "full"},
    "tensor": {"layout": {"dp": 2, "tp": 2}},
    "lora": {"layout": {"dp": 2, "pp": 2}, "lora": {"rank": 4, "dropout": 0}},
}
MODEL = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
JOB = {"global_batch_size": 8, "shuffle": True, "precision": "fp32", "checkpoint_every": 8, "tensorboard": False}
OPTIMIZER = {"optimizer": {"lr": 1e-4, "schedule": "constant"}}
KINDS = {fault.__name__: fault for fault in MIX}
REPORT = "report.json"


@dataclass(frozen=True)
class Result:
    """Of one fault."""

    kind: str
    lost_steps: int
    restarted_survivors: int
    copy_lived: bool


def rows_of_many_lengths(vocabulary):
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(vocabulary), k=draw.randint(8, 32))} for _ in range(1000)]


def repeated(rows):
    return sum(max(0, earlier["step"] + 1 - later["step"]) for earlier, later in itertools.pairwise(rows))


class Trial:
    """One job under faults."""

    def __init__(self, fleet, settings, name):
        self._fleet, self._settings = fleet, settings
        self._progress = Progress(fleet.disk / name, poll_seconds=0.5)
        self._id = fleet.ask(lambda client: client.submit(settings, self._progress.output, request_id=name)).id

    def suffer(self, fault, draw):
        progress, before = self._progress, self._whole()
        progress.pass_time(draw.uniform(0, 2))
        first = len(progress.rows) - 1
        with fault(Scene(self._fleet, progress, before, draw.choice(before.workers), draw)) as harmed:
            self._training(lambda status: not harmed or status.attempt > before.attempt)
        after, rows = self._whole(), progress.rows[first:]
        return Result(
            fault.__name__,
            repeated(rows),
            len({w.pid for w in before.workers if w not in harmed} - {w.pid for w in after.workers}),
            fault is not damage_checkpoint,
        )

    def finish(self):
        """It is stopped, and resumed for a few last steps. Returns the rows that it left."""
        fleet, output = self._fleet, self._progress.output
        fleet.ask(lambda client: client.cancel(self._id))
        settings = self._settings | {"steps": fleet.ask(lambda client: client.wait(self._id)).step + 3}
        self.keep_log()
        self._id = fleet.ask(lambda client: client.submit(settings, output, resume=True)).id
        if (status := fleet.ask(lambda client: client.wait(self._id))).state != "succeeded":
            raise StuckError(f"the job {status.explanation}")
        return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]

    def abandon(self):
        self._fleet.ask(lambda client: client.cancel(self._id, force=True))
        self.keep_log()

    def keep_log(self):
        events = self._fleet.ask(lambda client: [*client.logs(self._id)])
        lines = [f"{event.node}: {event.text}\n" for event in events if isinstance(event, LogLine)]
        (self._fleet.folder / f"{self._progress.output.name}.log").write_text("".join(lines))

    def _whole(self):
        return self._training(lambda status: len(status.workers) == len(status.plan.devices) == DEVICES)

    def _training(self, wanted):
        """Waits for such a status, in an attempt that has since taken two steps."""

        def reached():
            time.sleep(0.5)
            status = self._fleet.ask(lambda client: client.status(self._id))
            if status.ended:
                raise StuckError(f"the job {status.explanation}")
            if status.state != "running" or not wanted(status):
                return None
            steps = since.setdefault(status.attempt, len(self._progress.rows))
            return status if len(self._progress.rows) >= steps + 2 else None

        since = {}
        return self._progress.until(reached)


def worst_difference(rows, expected):
    """Infinite unless each step is there once, with the same tokens."""
    if [(row["step"], row["tokens"]) for row in rows] != [(row["step"], row["tokens"]) for row in expected]:
        return float("inf")
    return max(abs(row["loss"] / other["loss"] - 1) for row, other in zip(rows, expected, strict=True))


def main():
    folder, layout, seed, *kinds = sys.argv[1:]
    enclose()
    folder, draw, settings = Path(folder), random.Random(seed), JOB | OPTIMIZER | LAYOUTS[layout]
    fleet = Fleet(folder, devices_per_node=settings["layout"].get("tp", 1))
    bench = Bench(folder, 10**6, rows_of_many_lengths, **MODEL)
    trial, results, difference = Trial(fleet, bench.job | settings, layout), [], None
    try:
        for kind in kinds:
            results.append(trial.suffer(KINDS[kind], draw))
            print(f"{layout}: {results[-1]}", flush=True)
        rows = trial.finish()
        alone = {key: value for key, value in settings.items() if key not in ("layout", "sharding")}
        difference = worst_difference(rows, bench.uniorch([1], **alone, steps=rows[-1]["step"]).rows)
        print(f"{layout}: {len(rows)} steps, at most {difference:.1e} off one device's loss", flush=True)
    except StuckError as error:
        print(f"{layout}, after {len(results)} faults: {error}", flush=True)
        trial.abandon()
    left = sum("uniorch.train.worker" in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    report = {"results": list(map(asdict, results)), "difference": difference, "workers_left": left}
    (folder / REPORT).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
