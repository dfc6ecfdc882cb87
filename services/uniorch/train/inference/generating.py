"""Continuous batching, on a replica's leader: finished rows leave their micro-batch, and waiting prompts join it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

from uniorch.core.job_keys.inference import reserved_tokens
from uniorch.core.plan import Replica
from uniorch.train.inference.backlog import Backlog, Board
from uniorch.train.inference.conveyor import Conveyor
from uniorch.train.inference.decoder import Decoder, Order

# After this many answers, their mean length is what further ones are expected to have.
_TELLING_ANSWERS = 8


@dataclass(frozen=True)
class Endings:
    """An answer ends with one of the ``stops``, after ``new_tokens``, or when its row fills the ``context``.

    A row is read again when it has ``reread_at`` tokens, since LongRoPE then changes the keys of all before.
    """

    stops: Collection[int]
    new_tokens: int
    context: int
    reread_at: int = 0


@dataclass
class _Row:
    index: int
    tokens: list[int]
    prompt_tokens: int
    most_tokens: int

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]


class Generating:
    """Puts each answer on the board under its row's index. With ``streams``, also what it has of it so far."""

    def __init__(
        self,
        replica: Replica,
        conveyor: Conveyor,
        decoder: Decoder,
        backlog: Backlog,
        board: Board,
        prompt_of: Callable[[int], list[int]],
        endings: Endings,
        *,
        streams: bool,
    ) -> None:
        assert replica.forward_only is not None
        self._conveyor, self._decoder, self._backlog, self._board = conveyor, decoder, backlog, board
        self._prompt_of, self._endings, self._streams = prompt_of, endings, streams
        self._most_rows = replica.microbatch_size if decoder.way == "shared" else 1
        self._most_read, self._cache_tokens = replica.microbatch_tokens, replica.forward_only.cache_tokens
        self._lanes: list[dict[int, _Row]] = [{} for _ in range(replica.forward_only.in_flight)]
        self._waiting: _Row | None = None
        self._answers = self._answer_tokens = 0

    def run(self) -> None:
        """Until there is no row left for this replica. After a stop, the unfinished answers are dropped."""
        idle, flying = deque(range(len(self._lanes))), deque[Order]()
        timed_at = time.perf_counter()
        while True:
            self._note_work()
            for _ in range(0 if self._backlog.is_stopped else len(idle)):
                order = self._order(idle.popleft())
                if order.continued or order.started:
                    self._conveyor.send(self._decoder, order)
                    flying.append(order)
                else:
                    idle.append(order.lane)
            if not flying:
                return
            order = flying.popleft()
            self._extend(self._lanes[order.lane], self._conveyor.result())
            idle.append(order.lane)
            started, timed_at = timed_at, time.perf_counter()
            self._backlog.timed(timed_at - started, sum(map(len, order.started.values())), len(order.continued))

    def _order(self, lane: int) -> Order:
        rows = self._lanes[lane]
        again = {index: row.tokens for index, row in rows.items() if len(row.tokens) == self._endings.reread_at}
        continued = {index: row.tokens[-1] for index, row in rows.items() if index not in again}
        started, read = again, 0
        while len(rows) < self._most_rows and (row := self._waiting or self._take()):
            self._waiting, held = row, [each for rows in self._lanes for each in rows.values()]
            is_full = held and sum(reserved_tokens(each.most_tokens) for each in (*held, row)) > self._cache_tokens
            if is_full or (read and read + row.prompt_tokens > self._most_read):
                break
            rows[row.index], started[row.index], self._waiting = row, row.tokens, None
            read += row.prompt_tokens
            if len(rows) > min(map(len, self._lanes)) + max(1, self._most_rows // 4):
                break  # The other micro-batches are to have their part.
        return Order(lane, continued, started)

    def _take(self) -> _Row | None:
        if (index := self._backlog.take()) is None:
            return None
        tokens = self._prompt_of(index)
        return _Row(index, tokens, len(tokens), min(len(tokens) + self._endings.new_tokens, self._endings.context))

    def _extend(self, rows: dict[int, _Row], tokens: dict[int, int]) -> None:
        self._board.add("tokens", len(tokens))
        for index, token in tokens.items():
            (row := rows[index]).tokens.append(token)
            if token in self._endings.stops:
                self._finish(rows.pop(index), "stop")
            elif len(row.tokens) >= row.most_tokens:
                self._finish(rows.pop(index), "length" if len(row.answer) == self._endings.new_tokens else "context")
            elif self._streams:
                self._board.put(f"part/{len(row.tokens) - row.prompt_tokens}", [token])

    def _finish(self, row: _Row, reason: str) -> None:
        self._board.put(f"answer/{row.index}", [row.prompt_tokens, row.answer, reason])
        self._answers += 1
        self._answer_tokens += len(row.answer)
        if self._answers >= _TELLING_ANSWERS:
            self._backlog.new_tokens = self._answer_tokens / self._answers

    def _note_work(self) -> None:
        """A row that is already longer than was expected is taken to go on for half as long again."""
        expected, waiting = self._backlog.new_tokens, self._waiting
        left = sum(
            min(row.most_tokens - len(row.tokens), max(expected / 2, row.prompt_tokens + expected - len(row.tokens)))
            for rows in self._lanes
            for row in rows.values()
        )
        self._backlog.note(waiting.prompt_tokens if waiting else 0, left + (expected if waiting else 0))
