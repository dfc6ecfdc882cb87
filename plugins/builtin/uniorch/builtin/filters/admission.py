"""Refuses jobs by rules in CEL."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from uniorch.builtin.filters.rules import MAX_EXPRESSION_CHARACTERS, Condition
from uniorch.core.caller import team_of
from uniorch.core.cluster import MAX_DEVICES
from uniorch.core.errors import PermissionDeniedError
from uniorch.core.formats.schema import Settings
from uniorch.core.job import Job, most_devices
from uniorch.core.resources import Script
from uniorch.gateway.filter import Call, Filter, FilterOptions, Outcome

# HHEM may still store a job whose caller has just given up.
SETTLE_SECONDS = 1.0
_UNSETTLED = ("CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE")
_FOREVER_SECONDS = 1 << 62


def _compiles(source: str) -> str:
    return Condition(source).source


Expression = Annotated[
    str,
    Field(min_length=1, max_length=MAX_EXPRESSION_CHARACTERS),
    BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value),
    AfterValidator(_compiles),
]


class Rule(Settings):
    when: Expression = "true"
    require: Expression
    message: Annotated[str, Field(max_length=500)] = ""


class AdmissionOptions(FilterOptions):
    rules: Annotated[tuple[Rule, ...], Field(max_length=1000)]


@dataclass(frozen=True)
class Ceiling:
    """The most that a job could ever hold. Without ``chips`` it may use any, also one that joins the fleet later."""

    devices: int
    chips: Sequence[str]

    def of(self, chip: str) -> int:
        """``a100`` stands for ``a100-40gb`` and ``a100-80gb`` too."""
        asked = f"{chip.strip().lower()}-"
        usable = any(f"{each}-".startswith(asked) or asked.startswith(f"{each}-") for each in self.chips)
        return self.devices if usable or not self.chips else 0


class Admission(Filter):
    """The filter that judges submissions by rules.

    While a rule counts a team's jobs, that team's submissions take turns, so each one counts those before it.
    """

    name = "admission"
    Options = AdmissionOptions

    def __init__(self, options: AdmissionOptions, state_folder: Path) -> None:
        super().__init__(options, state_folder)
        self._rules = [(rule, Condition(rule.when), Condition(rule.require)) for rule in options.rules]
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._held: dict[Call, asyncio.Lock] = {}

    async def check(self, call: Call) -> None:
        if call.method != "SubmitJob":
            return
        request, work = call.message(), call.work()
        team = team_of(call.caller, request.team)
        asked = Ceiling(min(most_devices(work) or MAX_DEVICES, MAX_DEVICES), work.scheduling.chips)
        variables, ceilings = _variables(call, team, work, asked), [asked]

        async def holds(condition: Condition) -> bool:
            if condition.counts_the_team and call not in self._held:
                await self._turns[team].acquire()
                self._held[call] = self._turns[team]
                ceilings.extend(await _other_jobs(call, team, request.request_id))
            try:
                return condition.holds(variables, _functions(ceilings))
            except ValueError as error:
                raise PermissionDeniedError(
                    f"the admission rule `{condition.source:.200}` cannot be evaluated for this job ({error}); "
                    "tell the gateway's administrator"
                ) from None

        for rule, when, require in self._rules:
            if await holds(when) and not await holds(require):
                raise PermissionDeniedError(_explanation(rule, asked))

    def finish(self, call: Call, outcome: Outcome) -> None:
        if turn := self._held.pop(call, None):
            if outcome.code in _UNSETTLED:
                asyncio.get_running_loop().call_later(SETTLE_SECONDS, turn.release)
            else:
                turn.release()


async def _other_jobs(call: Call, team: str, request_id: str) -> list[Ceiling]:
    """A request that is sent again is the job that it made the first time."""
    return [
        Ceiling(job.max_devices or MAX_DEVICES, job.chips)
        for job in await call.listed("ListJobs", team, unfinished_only=True)
        if not request_id or job.request_id != request_id
    ]


def _variables(call: Call, team: str, work: Job | Script, asked: Ceiling) -> dict[str, Any]:
    scheduling = work.scheduling
    return {
        "user": call.caller.user,
        "team": team,
        "role": call.caller.role,
        "now": datetime.now(timezone.utc),
        "job.name": work.name.replace("\0", "\ufffd"),  # The library would cut it short there.
        "job.model": (work.model or "") if isinstance(work, Job) else "",
        "job.command": list(work.command) if isinstance(work, Script) else [],
        "job.is_script": isinstance(work, Script),
        "job.devices": asked.devices,
        "job.chips": list(asked.chips),
        "job.priority": scheduling.priority,
        "job.preemptible": isinstance(work, Job) if scheduling.preemptible is None else scheduling.preemptible,
        "job.budget_seconds": round(scheduling.budget_seconds or _FOREVER_SECONDS),
    }


def _functions(ceilings: Sequence[Ceiling]) -> dict[str, Callable[..., int]]:
    """The first of ``ceilings`` is the new job's."""
    return {
        "job_devices": ceilings[0].of,
        "team_devices": lambda chip=None: sum(each.devices if chip is None else each.of(chip) for each in ceilings),
        "team_jobs": lambda: len(ceilings),
    }


def _explanation(rule: Rule, asked: Ceiling) -> str:
    text = f"the job is refused: {rule.message or f'it must satisfy `{rule.require}`'}"
    if "devices" not in rule.require:
        return text
    count = "any number of devices" if asked.devices == MAX_DEVICES else f"{asked.devices:,} device(s)"
    chips = " or ".join(asked.chips) or "any chip"
    return f"{text} (it could take {count} of {chips}; narrow that with scheduling's devices and chips)"
