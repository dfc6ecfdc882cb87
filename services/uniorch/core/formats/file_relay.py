"""How a worker asks its agent to relay files between it and the head.

It opens a further connection to the agent's socket and sends the greeting. Each request and each answer is then a line
of JSON, followed by as many bytes of a file as its ``data_bytes`` says.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from uniorch.core import errors

GREETING = b"files\n"
CHUNK_BYTES = 2 << 20


def frame(fields: Mapping[str, Any], data: bytes = b"") -> bytes:
    return json.dumps({**fields, "data_bytes": len(data)}).encode() + b"\n" + data


def refusal(error: errors.UniOrchError) -> dict[str, Any]:
    return {"error": str(error), "error_type": type(error).__name__}


def raise_refusal(answer: Mapping[str, Any]) -> None:
    if "error" in answer:
        raise getattr(errors, answer["error_type"], errors.UniOrchError)(answer["error"])
