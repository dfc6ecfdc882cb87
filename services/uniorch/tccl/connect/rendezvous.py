"""How ranks find each other: rounds through torch's store, in which all write to rank 0 and it answers once."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from uniorch.core.errors import UniOrchError
from uniorch.core.host import network
from uniorch.tccl.errors import TcclError, name_ranks
from uniorch.tccl.interruption import Interruption

LONGEST_NAP_SECONDS = 0.05
LAST_WORD_SECONDS = 2.0
RANKS_PER_REQUEST = 64


class Rendezvous:
    """The ranks' exchange of values through torch's store.

    The store outlives a process group, and under torchrun also a restart, so old keys may be lying in it.

    Each start therefore works under a fresh name. Rank 0 picks it, and hands it out against each rank's fresh nonce.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout_seconds: float, interruption: Interruption | None = None
    ) -> None:
        self.interruption = interruption or Interruption()
        self.rank = rank
        self.size = size
        self.timeout_seconds = timeout_seconds
        self.head_host = _head_host(store)
        self._lobby = dist.PrefixStore("tccl", store)
        self._name = secrets.token_hex(8)
        self._admitting = rank == 0

    @functools.cached_property
    def store(self) -> dist.Store:
        """This start's own part of the store. Asking for it waits for rank 0's first round."""
        name = self._name if self.rank == 0 else self.interruption.interruptibly(self._ask_for_name)
        return dist.PrefixStore(name, self._lobby)

    def agree(self, topic: str, mine: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """What ``decide`` makes, on rank 0, of every rank's value. All of these travel as JSON.

        A rank that hands in an exception makes all of them raise, and so does a ``TcclError`` from ``decide``.
        """
        return self.interruption.interruptibly(functools.partial(self._agree, self.store, topic, mine, decide))

    def _agree(self, store: dist.Store, topic: str, mine: Any, decide: Callable[[list[Any]], Any]) -> Any:
        failed, key = isinstance(mine, Exception), f"{topic}/answer"
        try:
            store.set(f"{topic}/{self.rank}", json.dumps({"error": str(mine)} if failed else {"value": mine}))
            if self.rank == 0:
                text = self._decide(topic, decide)
                store.set(key, text)
            else:
                store.wait([key], timedelta(seconds=self.timeout_seconds))
                text = store.get(key).decode()
        except (RuntimeError, TimeoutError) as error:
            raise (mine if failed else self._absentees(topic, error)) from error
        answer = json.loads(text)
        if "error" in answer:
            self._part()
            raise mine if failed else TcclError(answer["error"], answer["ranks"])
        return answer["value"]

    def gather(self, topic: str) -> list[dict[str, Any]]:
        """On rank 0: every rank's entry for a round."""
        keys = self._keys(topic)
        if self._admitting:
            self._admit(keys)
        self.store.wait(keys, timedelta(seconds=self.timeout_seconds))
        return [json.loads(value) for value in self.store.multi_get(keys)]

    def _decide(self, topic: str, decide: Callable[[list[Any]], Any]) -> str:
        entries = self.gather(topic)
        try:
            for rank, entry in enumerate(entries):
                if "error" in entry:
                    raise TcclError(f"rank {rank} could not start TCCL: {entry['error']}", [rank])
            return json.dumps({"value": decide([entry["value"] for entry in entries])})
        except UniOrchError as error:
            return json.dumps({"error": str(error), "ranks": getattr(error, "ranks", [0])})

    def _part(self) -> None:
        """Rank 0 may take the store with it, so it lets the others read why the start has failed."""
        with contextlib.suppress(RuntimeError):
            if self.store.add("informed", 1) == self.size:
                self.store.set("all informed", "")
            if self.rank == 0:
                self.store.wait(["all informed"], timedelta(seconds=LAST_WORD_SECONDS))

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(self.size)]

    def _ask_for_name(self) -> str:
        nonce = secrets.token_hex(8)
        try:
            self._lobby.set(f"ticket/{self.rank}", nonce)
            self._lobby.wait([f"name/{nonce}"], timedelta(seconds=self.timeout_seconds))
            return self._lobby.get(f"name/{nonce}").decode()
        except RuntimeError as error:
            raise TcclError(f"rank 0 did not join within {self.timeout_seconds:g} s", [0]) from error

    def _admit(self, keys: list[str]) -> None:
        """Answers nonces, old ones too, until every rank has written its key under the new name."""
        self._admitting = False
        started = time.monotonic()
        batches = [
            range(self.size)[first : first + RANKS_PER_REQUEST] for first in range(1, self.size, RANKS_PER_REQUEST)
        ]
        while batches := [batch for batch in batches if not self.store.check([keys[rank] for rank in batch])]:
            self.interruption.check()
            waited_seconds = time.monotonic() - started
            if waited_seconds > self.timeout_seconds:
                raise TimeoutError
            for batch in batches:
                tickets = [f"ticket/{rank}" for rank in batch]
                if not self._lobby.check(tickets):
                    tickets = [ticket for ticket in tickets if self._lobby.check([ticket])]
                if tickets:
                    names = [f"name/{nonce.decode()}" for nonce in self._lobby.multi_get(tickets)]
                    self._lobby.multi_set(names, [self._name] * len(names))  # type: ignore[attr-defined]
            time.sleep(min(waited_seconds / 4, LONGEST_NAP_SECONDS))

    def _absentees(self, topic: str, error: Exception) -> TcclError:
        try:
            missing = [rank for rank, key in enumerate(self._keys(topic)) if not self.store.check([key])] or [0]
        except RuntimeError:
            return TcclError(f"rank {self.rank} lost the store on {self.head_host} while TCCL was starting: {error}")
        return TcclError(f"{name_ranks(missing)} did not join within {self.timeout_seconds:g} s", missing)


def _head_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR", network.LOOPBACK)
