"""The CEL that admission rules are written in. Names and types are checked when a rule is compiled."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

MAX_EXPRESSION_CHARACTERS = 4000

# Each function takes this many names of chips, and returns a count.
_CHIP_ARGUMENTS = {"job_devices": (1,), "team_devices": (0, 1), "team_jobs": (0,)}


@cache
def _environment() -> Any:
    from cel_expr_python import cel

    text, whole = cel.Type.STRING, cel.Type.INT
    variables = {
        **dict.fromkeys(("user", "team", "role", "job.name", "job.model"), text),
        **dict.fromkeys(("job.devices", "job.priority", "job.budget_seconds"), whole),
        **dict.fromkeys(("job.is_script", "job.preemptible"), cel.Type.BOOL),
        **dict.fromkeys(("job.chips", "job.command"), cel.Type.List(text)),
        "now": cel.Type.TIMESTAMP,
    }
    functions = [
        cel.FunctionDecl(name, [cel.Overload(f"{name}/{count}", whole, [text] * count) for count in counts])
        for name, counts in _CHIP_ARGUMENTS.items()
    ]
    return cel.NewEnv(variables=variables, functions=functions)


class Condition:
    """A compiled CEL expression.

    Raises ``ValueError`` for an expression that does not compile, or cannot be evaluated.
    """

    def __init__(self, source: str) -> None:
        from cel_expr_python import cel

        self.source, self.counts_the_team = source, "team_devices" in source or "team_jobs" in source
        try:
            self._program = _environment().compile(source)
        except RuntimeError as error:
            raise ValueError(f"{_first_problem(error)}; docs/gateway.md lists what a rule can use") from None
        if self._program.return_type() != cel.Type.BOOL:
            raise ValueError("should be true or false; compare it with something, as in 'job.devices <= 8'")

    def holds(self, variables: Mapping[str, Any], functions: Mapping[str, Callable[..., int]]) -> bool:
        from cel_expr_python import cel

        bound = [
            cel.Function(name, [cel.Type.STRING] * count, False, functions[name], cel.Type.INT)
            for name, counts in _CHIP_ARGUMENTS.items()
            for count in counts
        ]
        result = self._program.eval(_environment().Activation(variables, functions=bound))
        if result.type() != cel.Type.BOOL:
            raise ValueError(_first_problem(result.value()))
        return bool(result.value())


def _first_problem(error: object) -> str:
    line = re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$| \(in container ''\)", "", str(error).partition("\n")[0])
    return re.sub(r"ERROR: <input>:-?\d+:(\d+)", r"column \1", line)
