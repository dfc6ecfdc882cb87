"""How ranks find each other: rounds of exchange through torch's store."""

from __future__ import annotations

import functools
import json
import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from uniorch.core.host import network
from uniorch.tccl.errors import TcclError, name_ranks

LONGEST_NAP_SECONDS = 0.05


class Rendezvous:
    """The ranks' exchange of values through torch's store.

    The store outlives a process group, and under torchrun also a restart, so old keys may be lying in it.

    Each start therefore works under a fresh name. Rank 0 picks it, and hands it out against each rank's fresh nonce.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_seconds: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout_seconds = timeout_seconds
        self.head_host = _head_host(store)
        self._lobby = dist.PrefixStore("tccl", store)
        self._name = secrets.token_hex(8)
        self._admitting = rank == 0

    @functools.cached_property
    def store(self) -> dist.Store:
        """This start's own part of the store. Asking for it waits for rank 0's first exchange."""
        return dist.PrefixStore(self._name if self.rank == 0 else self._ask_for_name(), self._lobby)

    def exchange(self, topic: str, mine: Any) -> list[Any]:
        """Every rank's value, by rank. A rank that hands in an exception makes all of them raise."""
        failed = isinstance(mine, Exception)
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        store = self.store
        try:
            store.set(keys[self.rank], json.dumps({"error": str(mine)} if failed else {"value": mine}))
            if self._admitting:
                self._admit(keys)
            store.wait(keys, timedelta(seconds=self.timeout_seconds))
            entries = [json.loads(value) for value in store.multi_get(keys)]
        except (RuntimeError, TimeoutError) as error:
            raise (mine if failed else self._absentees(keys, error)) from error
        if failed:
            raise mine
        for rank, entry in enumerate(entries):
            if "error" in entry:
                raise TcclError(f"rank {rank} could not start TCCL: {entry['error']}", [rank])
        return [entry["value"] for entry in entries]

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
        started, outside = time.monotonic(), list(range(1, self.size))
        while outside := [rank for rank in outside if not self.store.check([keys[rank]])]:
            waited_seconds = time.monotonic() - started
            if waited_seconds > self.timeout_seconds:
                raise TimeoutError
            for rank in outside:
                if self._lobby.check([f"ticket/{rank}"]):
                    self._lobby.set(f"name/{self._lobby.get(f'ticket/{rank}').decode()}", self._name)
            time.sleep(min(waited_seconds / 4, LONGEST_NAP_SECONDS))

    def _absentees(self, keys: list[str], error: Exception) -> TcclError:
        try:
            missing = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
        except RuntimeError:
            return TcclError(f"rank {self.rank} lost the store on {self.head_host} while TCCL was starting: {error}")
        return TcclError(f"{name_ranks(missing)} did not join within {self.timeout_seconds:g} s", missing)


def _head_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR", network.LOOPBACK)
