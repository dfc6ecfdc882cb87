"""The calls with which a client moves files. They block, and outlast a restart of the head."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import grpc

from uniorch.core.errors import LimitError, UnavailableError, UniOrchError
from uniorch.rpc.channels import SLOW_CALL_SECONDS, bearer, open_channel
from uniorch.rpc.errors import calling
from uniorch.sdk.calls import Endpoint, Patience
from uniorch.sdk.files.standing import StandingOffer
from uniorch.v1 import files_pb2_grpc, hhem_pb2_grpc

# Is told what is being done ("Reading", "Sending" or "Fetching"), the bytes so far, and the bytes in all.
OnProgress = Callable[[str, int, int], None]

RATE_PAUSE_SECONDS = 0.1


class StoppedError(UniOrchError):
    """The end of a transfer that nobody waits for any more."""


class Link:
    """One transfer's way to the gateway, which ``stop`` cuts from any thread."""

    def __init__(self, connection: Connection, patience_seconds: float, on_progress: OnProgress | None) -> None:
        self.connection, self.endpoint, self.patience_seconds = connection, connection.endpoint, patience_seconds
        self._on_progress, self._stopped = on_progress, threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def tell(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        self._pause(0)
        if self._on_progress and total_bytes:
            self._on_progress(doing, done_bytes, total_bytes)

    def call(self, method: str, request: Any, *, paced: bool = False) -> Any:
        """A ``paced`` call is one of many, and waits for the gateway's limit of rate."""
        patience, metadata = Patience(self.patience_seconds), bearer(self.endpoint.token)
        while True:
            self._pause(0)
            try:
                with calling(self.endpoint.name):
                    return self.connection.methods[method](request, metadata=metadata, timeout=SLOW_CALL_SECONDS)
            except UnavailableError as error:
                self._pause(patience.pause_seconds(error))
            except LimitError as error:
                if not (paced and "calls a second" in str(error)):
                    raise
                self._pause(RATE_PAUSE_SECONDS)
            except ValueError:  # gRPC's word for a channel that was closed meanwhile.
                self._pause(0)
                raise

    def _pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise StoppedError("the transfer was stopped")


class Connection:
    """A blocking channel to the gateway: the one that is given, or else its own, opened at the first call."""

    def __init__(self, endpoint: Endpoint, channel: grpc.Channel | None = None) -> None:
        self.endpoint, self._channel = endpoint, channel
        self.standing: StandingOffer | None = None

    @cached_property
    def methods(self) -> dict[str, Any]:
        self._channel = self._channel or open_channel(grpc, self.endpoint.address, self.endpoint.authority)
        return vars(files_pb2_grpc.FileServiceStub(self._channel)) | vars(hhem_pb2_grpc.HhemServiceStub(self._channel))

    def close(self) -> None:
        if self._channel:
            self._channel.close()
