"""Continuous batching, on a replica's leader: finished rows leave their micro-batch, and waiting prompts join it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

from uniorch.core.plan import Replica
from uniorch.train.inference.backlog import Backlog, Board
from uniorch.train.inference.conveyor import Conveyor
from uniorch.train.inference.decoder import Decoder, Order
from uniorch.train.inference.seats import Row, Seats

# Before this many answers have ended, each is expected to run to its greatest length.
_TELLING_ANSWERS = 8


@dataclass(frozen=True)
class Endings:
    """An answer ends with one of the ``stops``, after ``new_tokens``, or when its row fills the ``context``.

    A row is read again when it has ``reread_at`` tokens, since LongRoPE then changes the keys of all before. With
    dynamic scaling no row ``may_reread``, since its keys keep the frequencies of the pass that made them.
    """

    stops: Collection[int]
    new_tokens: int
    context: int
    reread_at: int = 0
    may_reread: bool = True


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
        self._most_read = replica.microbatch_tokens
        self._seats = Seats(replica.forward_only.cache_tokens, endings.may_reread)
        self._lanes: list[dict[int, Row]] = [{} for _ in range(replica.forward_only.in_flight)]
        self._waiting = deque[Row]()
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
        while rows and not self._seats.hold(self._seated()):
            self._waiting.appendleft(rows.popitem()[1])  # The newest yields its place, and is read again later.
        again = {index: row.tokens for index, row in rows.items() if len(row.tokens) == self._endings.reread_at}
        continued = {index: row.tokens[-1] for index, row in rows.items() if index not in again}
        started, read = again, 0
        while len(rows) < self._most_rows and (row := self._next_in_line()):
            if read and read + len(row.tokens) > self._most_read:
                break
            if not self._seats.will_hold([*self._seated(), row], self._backlog.new_tokens):
                break
            rows[row.index], started[row.index] = self._waiting.popleft(), row.tokens
            read += len(row.tokens)
            if len(rows) > min(map(len, self._lanes)) + max(1, self._most_rows // 8):
                break  # The other micro-batches are to have their part.
        return Order(lane, continued, started, [at for at, each in enumerate(self._lanes) if not each])

    def _seated(self) -> list[Row]:
        return [row for rows in self._lanes for row in rows.values()]

    def _next_in_line(self) -> Row | None:
        if not self._waiting and (index := self._backlog.take()) is not None:
            tokens, endings = self._prompt_of(index), self._endings
            self._waiting.append(
                Row(index, tokens, len(tokens), min(len(tokens) + endings.new_tokens, endings.context))
            )
        return self._waiting[0] if self._waiting else None

    def _extend(self, rows: dict[int, Row], tokens: dict[int, int]) -> None:
        self._board.add("tokens", len(tokens))
        self._answer_tokens += len(tokens)
        for index, token in tokens.items():
            (row := rows[index]).tokens.append(token)
            if token in self._endings.stops:
                self._finish(rows.pop(index), "stop")
            elif len(row.tokens) >= row.most_tokens:
                self._finish(rows.pop(index), "length" if len(row.answer) == self._endings.new_tokens else "context")
            elif self._streams:
                self._board.put(f"part/{len(row.tokens) - row.prompt_tokens}", [token])

    def _finish(self, row: Row, reason: str) -> None:
        self._board.put(f"answer/{row.index}", [row.prompt_tokens, row.answer, reason])
        self._answers += 1

    def _note_work(self) -> None:
        """Short answers end first. So the tokens of those that still run count towards the mean length, too."""
        if self._answers >= _TELLING_ANSWERS:
            self._backlog.new_tokens = min(self._endings.new_tokens, self._answer_tokens / self._answers)
        to_come = sum(row.tokens_to_come(self._backlog.new_tokens) for row in (*self._seated(), *self._waiting))
        self._backlog.note(sum(len(row.tokens) for row in self._waiting), to_come)
