"""The blocking client."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import grpc

from uniorch.core.errors import UnavailableError
from uniorch.core.plan import Plan
from uniorch.core.status import JobEvent, JobStatus, NodeStatus, Problem, Pruned, QuotaUse, Usage
from uniorch.rpc.channels import CALL_SECONDS, SLOW_CALL_SECONDS, bearer, open_channel
from uniorch.rpc.convert import from_message
from uniorch.rpc.errors import calling
from uniorch.sdk import calls
from uniorch.sdk.arguments import request_of
from uniorch.sdk.calls import ClusterSource, JobSource, Patience
from uniorch.sdk.files import sending
from uniorch.sdk.files.link import Connection, OnProgress
from uniorch.sdk.files.transfers import Transfers, fetch_run
from uniorch.v1 import hhem_pb2 as pb
from uniorch.v1 import hhem_pb2_grpc


class Client:
    """Talks to a gateway. Without arguments it finds the one that ``uniorch serve`` started on this machine."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        state: str | Path | None = None,
        ca: str | Path | None = None,
        on_transfer: OnProgress | None = None,
    ) -> None:
        endpoint = calls.locate(address, token, state, ca)
        self._name, self._metadata = endpoint.name, bearer(endpoint.token)
        self._channel = open_channel(grpc, endpoint.address, endpoint.authority)
        self._stub = hhem_pb2_grpc.HhemServiceStub(self._channel)
        self._files = Transfers(Connection(endpoint, self._channel), on_transfer)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def nodes(self) -> list[NodeStatus]:
        pages = self._pages(self._stub.ListNodes, pb.ListNodesRequest())
        return [from_message(node, NodeStatus) for page in pages for node in page.nodes]

    def quotas(self) -> list[QuotaUse]:
        pages = self._pages(self._stub.ListQuotas, pb.ListQuotasRequest())
        return [from_message(quota, QuotaUse) for page in pages for quota in page.quotas]

    def drain(self, node: str, *, reason: str = "", evict: bool = False) -> NodeStatus:
        """The node gets no new job. With ``evict``, its preemptible jobs save and move."""
        return self._drain(node=node, reason=reason, action="ACTION_EVICT" if evict else "ACTION_DRAIN")

    def undrain(self, node: str) -> NodeStatus:
        return self._drain(node=node, action="ACTION_RESUME")

    def remove_node(self, node: str) -> NodeStatus:
        """Forgets a node that is down."""
        return self._drain(node=node, action="ACTION_REMOVE")

    def release(self, device: str) -> NodeStatus:
        """Gives jobs again to a device that was set aside, or to all of the node with that name."""
        request = request_of(pb.ReleaseDeviceRequest, device=device)
        return from_message(self._call(self._stub.ReleaseDevice, request), NodeStatus)

    def problems(self) -> list[Problem]:
        """What is wrong with the head."""
        health = self._call(self._stub.GetHealth, pb.GetHealthRequest())
        return [from_message(each, Problem) for each in health.problems]

    def usage(self, *, since: float = 0.0, until: float = 0.0) -> list[Usage]:
        """By team, user and chip, between two times in seconds since 1970. An ``until`` of 0 is now."""
        answer = self._call(self._stub.GetUsage, request_of(pb.GetUsageRequest, since=since, until=until))
        return [from_message(each, Usage) for each in answer.usage]

    def prune(
        self,
        *,
        logs_seconds: float | None = None,
        jobs_seconds: float | None = None,
        uploads_seconds: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Removes the logs, records and uploads that are older. None stands for the head's own retention."""
        request = calls.prune_request(logs_seconds, jobs_seconds, uploads_seconds, dry_run)
        return from_message(self._call(self._stub.Prune, request, SLOW_CALL_SECONDS), Pruned)

    def plan(self, job: JobSource, *, described: ClusterSource | None = None) -> Plan:
        """How the job would be split. ``job`` is a path, a dict with the job file's keys, or a ``Job``.

        ``described`` is a cluster file, whose nodes are planned for together with those that have joined.
        """
        request = calls.plan_request(job := calls.as_job(job), described)
        if self._files.sending:
            sending.add_planning_files(self._files.link(0), job, request)
        return from_message(self._call(self._stub.PlanJob, request, SLOW_CALL_SECONDS), Plan)

    def submit(
        self, job: JobSource, output: str | Path, *, resume: bool = False, team: str = "", request_id: str | None = None
    ) -> JobStatus:
        """Sends the files that the head does not see.

        Repeating a call with the same ``request_id`` returns the first job and starts no other.
        """
        submission = calls.training(job := calls.as_job(job), output, resume, team, request_id)
        if self._files.is_ready(job, submission.request):
            with self._files.unless_forgotten():
                return self._submit(submission)
        return from_message(sending.submit(self._files.link(), job, submission.request), JobStatus)

    def fetch(self, output: str | Path, *, job_id: str | None = None, drop: bool = False) -> JobStatus | None:
        """Brings into ``output`` what the head keeps of its run, which ``drop`` then removes there.

        Returns the job's status, or None if there was nothing to fetch. Following a job to its end fetches too.
        With a ``job_id``, ``output`` may be a new folder on any machine.
        """
        return fetch_run(self._files.link(), output, job_id, drop)

    def run(
        self,
        command: Sequence[str],
        *,
        folder: str | Path | None = ".",
        exclude: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        output: str | Path | None = None,
        name: str = "",
        scheduling: Mapping[str, Any] | None = None,
        team: str = "",
        request_id: str | None = None,
    ) -> JobStatus:
        """Queues ``command``, which starts once per device in a copy of ``folder``, or in an empty one for None."""
        return self._submit(
            calls.script(command, folder, exclude, environment, output, name, scheduling, team, request_id)
        )

    def status(self, job_id: str) -> JobStatus:
        return from_message(self._call(self._stub.GetJob, calls.job_request(job_id)), JobStatus)

    def why(self, job_id: str) -> str:
        return f"job {job_id} {self.status(job_id).explanation}"

    def jobs(self, *, unfinished_only: bool = False) -> list[JobStatus]:
        """Oldest first, and without their plans."""
        return list(self.each_job(unfinished_only=unfinished_only))

    def each_job(self, *, unfinished_only: bool = False) -> Iterator[JobStatus]:
        """The same, as they arrive."""
        pages = self._pages(self._stub.ListJobs, request_of(pb.ListJobsRequest, unfinished_only=unfinished_only))
        return (from_message(job, JobStatus) for page in pages for job in page.jobs)

    def queue(self) -> list[JobStatus]:
        return self.jobs(unfinished_only=True)

    def logs(self, job_id: str, *, follow: bool = False) -> Iterator[JobEvent]:
        """The job's events so far, or with ``follow`` until it ends. A restart of the head loses none."""
        with closing(self._files.follower()) as follower, closing(self._events(job_id, follow)) as events:
            for event in events:
                if follow and follower.note(event):
                    follower.finish()
                yield event

    def _events(self, job_id: str, follow: bool) -> Generator[JobEvent, None, None]:
        request, patience = calls.watch_request(job_id, follow), Patience(0)
        while True:
            responses = self._stub.WatchJob(request, metadata=self._metadata)
            try:
                with calling(self._name):
                    for response in responses:
                        request.after_sequence, patience = (
                            response.last_sequence,
                            Patience(calls.WATCH_PATIENCE_SECONDS),
                        )
                        yield from calls.events_of(response)
                return
            except UnavailableError as error:
                time.sleep(patience.pause_seconds(error))
            finally:
                responses.cancel()

    def watch(self, job_id: str) -> Iterator[JobEvent]:
        return self.logs(job_id, follow=True)

    def wait(self, job_id: str) -> JobStatus:
        return [event for event in self.watch(job_id) if isinstance(event, JobStatus) and event.ended][-1]

    def cancel(self, job_id: str, *, force: bool = False) -> JobStatus:
        """Asks the job to save and stop, or with ``force`` just to stop. ``wait`` returns when it has."""
        request = calls.cancel_request(job_id, force)
        return from_message(self._call(self._stub.CancelJob, request), JobStatus)

    def _drain(self, **fields: Any) -> NodeStatus:
        return from_message(self._call(self._stub.DrainNode, request_of(pb.DrainNodeRequest, **fields)), NodeStatus)

    def _submit(self, submission: calls.Submission) -> JobStatus:
        received, patience = None, Patience(calls.SUBMIT_PATIENCE_SECONDS)
        while True:
            try:
                while chunk := submission.chunk(received):
                    received = self._call(self._stub.PutUpload, chunk, SLOW_CALL_SECONDS).received_bytes
                return from_message(self._call(self._stub.SubmitJob, submission.request, SLOW_CALL_SECONDS), JobStatus)
            except UnavailableError as error:
                time.sleep(patience.pause_seconds(error))

    def _call(self, method: Any, request: Any, timeout: float = CALL_SECONDS) -> Any:
        with calling(self._name):
            return method(request, metadata=self._metadata, timeout=timeout)

    def _pages(self, method: Any, request: Any) -> Iterator[Any]:
        request.page_size = calls.PAGE_SIZE
        while True:
            yield (page := self._call(method, request))
            request.page_token = page.next_page_token
            if not request.page_token:
                return
