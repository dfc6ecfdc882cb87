"""An agent's reports to the head: that it is there, and which ranks it watches."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from uniorch.core.errors import NotFoundError, StaleAttemptError, UnavailableError, UniOrchError
from uniorch.core.host.network import advertised_address, is_loopback
from uniorch.core.worker_protocol import HEARTBEAT_SECONDS
from uniorch.hal.agent import Agent
from uniorch.hal.training.attempt import TrainingAttempt
from uniorch.rpc.channels import TLS_PREFIX, AgentAccess, Peers, join_address, split_address
from uniorch.rpc.convert import to_message
from uniorch.rpc.state import Identity
from uniorch.rpc.vitals import Vitals
from uniorch.v1 import hhem_pb2, tccl_pb2

REGISTER_SECONDS = 3.0

log = logging.getLogger(__name__)


class Registration:
    """An agent's standing report to the head.

    While the head is away the workers carry on, so that it can adopt them when it returns.
    """

    def __init__(
        self, agent: Agent, peers: Peers, vitals: Vitals, host: str, port: int, identity: Identity | None
    ) -> None:
        self.joined, self._vitals = asyncio.Event(), vitals
        self._agent, self._peers, self._host, self._port = agent, peers, host, port
        self._token, self._certificate = peers.state.token(), identity.certificate if identity else b""
        self._head_seen_from_afar = ""

    async def keep_registered(self) -> None:
        complaint: str | None = None
        while True:
            try:
                await self._register()
                if complaint != "":
                    log.info("node '%s' has joined", self._agent.node.name)
                self.joined.set()
                complaint = ""
            except UniOrchError as error:
                if str(error) != complaint:
                    level = logging.INFO if isinstance(error, UnavailableError) else logging.ERROR
                    log.log(level, "node '%s' waits to join the head: %s", self._agent.node.name, error)
                complaint = str(error)
            await asyncio.sleep(0.5 if complaint else REGISTER_SECONDS)

    async def send_heartbeats(self) -> None:
        """Tells the TCCL service that this agent still watches its ranks, and learns from it of a deadlock."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            attempts = [each for each in self._agent.attempts.values() if isinstance(each, TrainingAttempt)]
            await asyncio.gather(*(self._beat(attempt) for attempt in attempts if attempt.ranks))

    async def _beat(self, attempt: TrainingAttempt) -> None:
        order = attempt.order
        report = tccl_pb2.ReportHeartbeatsRequest(
            job_id=order.job_id, attempt=order.attempt, ranks=attempt.ranks, overdue_ranks=attempt.overdue_ranks
        )
        try:
            answer = await self._peers.tccl().ReportHeartbeats(report, timeout=2 * HEARTBEAT_SECONDS)
        except UniOrchError as error:
            if attempt.ended.is_set() and isinstance(error, NotFoundError | StaleAttemptError):
                attempt.ranks.clear()  # Nobody asks for them any more.
        else:
            if answer.deadlocked:
                attempt.report_deadlock()

    async def _register(self) -> None:
        head, host = split_address(self._peers.state.address("hhem"))[0], self._host
        if host in ("0.0.0.0", "::", "localhost"):
            # Kept, so that a hiccup of the name service cannot take the node down.
            host = self._host = (
                await asyncio.to_thread(advertised_address, head) if not is_loopback(head) else "127.0.0.1"
            )
        # On the head's own machine, the workers need an address that other machines reach.
        beside_head = is_loopback(host) and self._head_seen_from_afar
        address, data_address = join_address(host, self._port), advertised_address(beside_head or host)
        self._agent.node = replace(self._agent.node, address=address, data_address=data_address)
        running = {job_id: each for job_id, each in self._agent.attempts.items() if not each.ended.is_set()}
        request = {
            "node": self._agent.node,
            "access": AgentAccess(
                TLS_PREFIX + address if self._certificate else address, self._token, self._certificate
            ),
            "attempts": [{"job_id": job_id, "attempt": each.order.attempt} for job_id, each in running.items()],
            "head_host": head,
            "problems": self._vitals.problems(),
        }
        answer = await self._peers.hhem().RegisterNode(to_message(request, hhem_pb2.RegisterNodeRequest), timeout=10)
        for stale in answer.stale_attempts:
            running[stale.job_id].stop()  # A later attempt has taken its own workers out of it.
        if answer.head_host != self._head_seen_from_afar:
            self._head_seen_from_afar = answer.head_host
            await self._register()
