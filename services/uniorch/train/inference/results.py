"""Rank 0's second thread: takes the results from the board, writes them into the output, and reports the progress."""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from uniorch.core.errors import UniOrchError
from uniorch.core.worker_protocol import InferenceReport
from uniorch.train.fence import HeldFolder
from uniorch.train.inference.backlog import POLL_SECONDS, Board

REPORT_SECONDS = 1.0

log = logging.getLogger(__name__)


class Results(Protocol):
    done: int

    def collect(self, board: Board) -> str:
        """Takes what has arrived. Returns the next part of an answer that is streamed."""

    def finish(self, board: Board, report: InferenceReport) -> None:
        """All rows are done."""


class Answers:
    """Appends to answers.jsonl in the prompts' order, so that its number of lines says where to go on."""

    def __init__(self, output: HeldFolder, tokenizer: Any) -> None:
        self._output, self._tokenizer = output, tokenizer
        self.done = self._filled = 0
        self._part: list[int] = []
        self._streamed = ""
        # An older attempt may still have the file open, and is left with one that has no name.
        with output.staged(output.answers) as copy:
            self._file = copy.open("wb")
            with suppress(FileNotFoundError), output.answers.open("rb") as earlier:
                for line in earlier:
                    if not _is_answer(line, self.done):
                        break
                    self._file.write(line)
                    self.done += 1
            self._file.flush()

    def collect(self, board: Board) -> str:
        before = len(self._part)
        while part := board.take(f"part/{len(self._part) + 1}"):
            self._part += part
        text = self._text(self._part).rstrip("\ufffd") if len(self._part) > before else self._streamed
        while answer := board.take(f"answer/{self.done}"):
            prompt_tokens, ids, reason = answer
            row = {"index": self.done, "output_ids": ids, "finish_reason": reason, "prompt_tokens": prompt_tokens}
            if self._tokenizer:
                row["text"] = self._text(ids)
                text = row["text"] if self._part else text
            self._output.check()
            self._file.write(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS).encode() + b"\n")
            self._file.flush()
            self._filled += reason == "context"
            self.done += 1
        if not text.startswith(self._streamed):  # A later token may change how the last ones are spelt.
            return ""
        self._streamed, news = text, text[len(self._streamed) :]
        return news

    def finish(self, board: Board, report: InferenceReport) -> None:
        self._file.close()
        if self._filled:
            log.warning(
                "%s answers end early, since with their prompts they fill the model's context", f"{self._filled:,}"
            )

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True) if self._tokenizer else ""


# JSON allows these in a string, but some readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _is_answer(line: bytes, index: int) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        return line.endswith(b"\n") and json.loads(line)["index"] == index
    return False


class Scores:
    def __init__(self, output: HeldFolder, replicas: int) -> None:
        self._output, self._replicas = output, replicas
        self.done = 0

    def collect(self, board: Board) -> str:
        self.done = board.add("scored")
        return ""

    def finish(self, board: Board, report: InferenceReport) -> None:
        sums = [board.take(f"sums/{replica}") for replica in range(self._replicas)]
        loss, correct, targets = map(math.fsum, zip(*sums, strict=True))
        if not math.isfinite(loss := loss / targets):
            raise UniOrchError("the loss is not finite; set precision to bf16 or fp32, or check the model's weights")
        scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "token_accuracy": correct / targets}
        counts = {"samples": report.total, "tokens": round(targets), "input_tokens": report.tokens}
        self._output.write_json(self._output.scores, {**scores, **counts, "seconds": report.seconds}, durable=True)


def keep_results(
    results: Results,
    board: Board,
    total: int,
    replicas: int,
    send: Callable[[InferenceReport], None],
    stops: Callable[[], bool],
) -> None:
    """Until all replicas have left. The last report has all rows done only once their results are stored."""
    began = told_at = time.monotonic()
    streamed, has_stopped = 0, False
    try:
        while True:
            is_over = board.add("left") == replicas
            text = results.collect(board)
            report = InferenceReport(min(results.done, total - 1), total, board.add("tokens"), time.monotonic() - began)
            if text:
                send(replace(report, text=text, text_offset=streamed))
                streamed += len(text)
            if is_over:
                break
            if time.monotonic() - told_at >= REPORT_SECONDS and not streamed:
                told_at = time.monotonic()
                send(report)
            if not has_stopped and (has_stopped := stops()):
                board.stop()
            time.sleep(POLL_SECONDS * (1 if total == 1 else 5))
    except BaseException:
        board.stop()
        raise
    if results.done == total:
        results.finish(board, report)
    send(replace(report, done=results.done))
