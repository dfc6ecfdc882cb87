"""The head's files, as a team and as the nodes of its jobs meet them."""

import asyncio
import hashlib
import os
import pwd
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.needs import need_root
from uniorch.core.caller import Caller
from uniorch.core.cluster import Node
from uniorch.core.errors import (
    InputError,
    LimitError,
    NotFoundError,
    PermissionDeniedError,
    StaleAttemptError,
    UniOrchError,
)
from uniorch.core.job import Job
from uniorch.core.status import JobStatus
from uniorch.core.transfer.inputs import sample_of, stamp_of
from uniorch.core.transfer.names import proof_name
from uniorch.hhem.errands import Errands
from uniorch.hhem.files.hub import Hub
from uniorch.hhem.files.relay import Relay
from uniorch.hhem.state.jobs import Jobs
from uniorch.hhem.state.member import Member
from uniorch.hhem.state.store import JobStore
from uniorch.hhem.state.teams import Teams
from uniorch.hhem.state.transitions import JobState
from uniorch.rpc.channels import AgentAccess
from uniorch.rpc.convert import job_to_message
from uniorch.v1 import files_pb2 as pb
from uniorch.v1 import hhem_pb2, job_pb2

DATA = b"some rows\n" * 10_000


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def described(path):
    with path.open("rb") as file:
        return pb.InputFile(
            path=str(path), bytes=path.stat().st_size, stamp=stamp_of(path.stat()), sample=sample_of(file.fileno())
        )


class Head:
    """Nodes 'a' and 'b' have joined. Jobs run on 'a'."""

    def __init__(self, folder, store):
        self.folder, self.jobs, self.data = folder, Jobs(store), folder / "rows.txt"
        self.job = Job(model="org/model", data=str(self.data), global_batch_size=1)
        self.restart()

    def restart(self):
        members = {name: Member(Node(name, ()), access=AgentAccess("", f"token-{name}")) for name in "ab"}
        teams = Teams(self.folder / "teams.yaml", required=False)
        self.hub = Hub(self.folder / "files", self.jobs, teams, Errands())
        self.relay = Relay(self.hub, self.jobs, SimpleNamespace(members=members), teams)

    async def offer(self, file=None, team="red", output="/elsewhere", **fields):
        fields = {
            "proof": "unseen",
            "proof_folder": "/",
            "inputs": file and [pb.Input(name=str(self.data), files=[file])],
            **fields,
        }
        offer = pb.OfferFilesRequest(output=str(output), **fields)
        return await self.hub.offer(Caller("ada", team, "member"), self.job, offer)

    async def offer_shared(self, output, file=None):
        folder = next(each for each in (output, *output.parents) if each.exists())
        (proof := folder / proof_name("secret")).touch()
        try:
            return await self.offer(file, output=output, proof="secret", proof_folder=str(folder))
        finally:
            proof.unlink()

    async def put(self, data, team="red", start=0, end=None, digest=None):
        chunk = job_pb2.UploadChunk(
            id=digest or sha256(data), total_bytes=len(data), offset_bytes=start, data=data[start:end]
        )
        return (await self.hub.store.put(team, chunk)).received_bytes

    async def start(self, answer):
        placement, job_id = self.hub.by_id(answer.files), f"job{len(self.hub.placements)}"
        await self.hub.prepare(job_id, placement)
        status = JobStatus(job_id, "name", "queued", placement.output, team=placement.team, request_id=job_id)
        self.jobs.add(hhem_pb2.SubmitJobRequest(job=job_to_message(self.job)), self.job, status)
        self.hub.placements[job_id] = placement
        self.entry = self.jobs.entries[job_id]
        self.entry.note(attempt=1, devices=("a/cpu:0",))
        return self.hub.home_of(status)

    def end(self):
        self.jobs.update(self.entry, state=JobState.CANCELLED, devices=(), ended_at=time.time())

    def call(self, node="a", attempt=1, token=None):
        return pb.NodeCall(job_id=self.entry.status.id, attempt=attempt, node=node, node_token=token or f"token-{node}")

    async def write(self, name, data, start=0, end=None, digest=None, **call):
        piece = {"total_bytes": len(data), "offset_bytes": start, "data": data[start:end]}
        return await self.relay.write(
            pb.WriteRunRequest(call=self.call(**call), name=name, sha256=digest or sha256(data), **piece)
        )

    async def read(self, call=None, **file):
        return await self.relay.read(pb.ReadFileRequest(call=call or self.call(), **file))

    async def names(self, *names):
        return [
            each.name for each in (await self.relay.listing(pb.ListRunRequest(call=self.call(), names=names))).files
        ]

    async def change(self, name, to="", **call):
        await self.relay.change(pb.ChangeRunRequest(call=self.call(**call), name=name, to=to))


@pytest.fixture
def head(tmp_path):
    with closing(JobStore(tmp_path / "jobs.sqlite")) as store:
        yield Head(tmp_path, store)


def in_a_loop(test):
    def run(head, tmp_path, monkeypatch):
        arguments = {"head": head, "tmp_path": tmp_path, "monkeypatch": monkeypatch}
        asyncio.run(test(*(arguments[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount])))

    return run


@in_a_loop
async def test_a_file_is_shared_only_by_its_content_and_a_hash_gives_nothing(head):
    head.data.write_bytes(DATA)
    same = described(head.data)
    assert (await head.offer(same)).files
    copy = pb.InputFile(path=same.path, bytes=same.bytes, stamp="another file", sample=same.sample)
    assert (await head.offer(copy)).missing == [same.path]
    copy.sha256 = sha256(DATA)
    assert (await head.offer(copy)).files
    other = DATA[:5000] + b"!" + DATA[5001:]  # Between two of the sampled blocks.
    copy.sha256 = sha256(other)
    assert (await head.offer(copy)).missing == [same.path]

    hearsay = pb.InputFile(path=same.path, bytes=same.bytes, stamp=same.stamp, sha256=sha256(DATA))
    await head.put(DATA, team="blue")
    assert (await head.offer(hearsay)).missing == [same.path]

    await head.put(other)
    await head.start(await head.offer(copy))
    assert await head.read(path=same.path) == other
    with pytest.raises(NotFoundError):
        await head.read(path=str(head.folder / "jobs.sqlite"))

    await head.start(await head.offer(same))
    (file,) = (await head.relay.job_files(head.call(), [same.path])).inputs[0].files
    assert (file.sha256, await head.read(path=same.path)) == (sha256(DATA), DATA)
    head.data.unlink()
    head.data.symlink_to(head.folder / "jobs.sqlite")
    with pytest.raises(InputError, match="has changed or gone"):
        await head.read(path=same.path)


@in_a_loop
async def test_uploads_resume_are_verified_and_stay_within_the_limit(head, monkeypatch):
    assert await head.put(DATA, end=1000) == 1000
    head.restart()
    assert await head.put(DATA, start=5000) == await head.put(DATA, end=1000) == 1000
    assert await head.put(DATA, start=1000) == len(DATA)
    assert head.hub.store.path("red", sha256(DATA)).read_bytes() == DATA
    assert await head.put(b"") == 0 and head.hub.store.has("red", sha256(b""), 0)
    with pytest.raises(InputError, match="does not match"):
        await head.put(b"flipped", digest=sha256(b"Flipped"))

    monkeypatch.setenv("UNIORCH_TEAM_FILES_GB", str(1.5 * len(DATA) / (1 << 30)))
    head.restart()
    larger = pb.InputFile(path=str(head.data), bytes=len(DATA), sha256=sha256(DATA[::-1]))
    for refused in (head.offer(larger), head.put(DATA[::-1])):
        with pytest.raises(LimitError, match="UNIORCH_TEAM_FILES_GB"):
            await refused
    assert await head.put(DATA[::-1], team="blue") == len(DATA)
    os.utime(head.hub.store.path("red", sha256(DATA)), (0, time.time() - 3600))
    assert (await head.offer(larger)).missing
    await head.start(await head.offer())
    await head.write("first", DATA)
    with pytest.raises(LimitError):
        await head.write("second", DATA)
    await head.change("first")
    await head.write("second", DATA)


@in_a_loop
async def test_only_the_newest_attempt_on_the_jobs_nodes_adds_to_a_run(head):
    home = await head.start(await head.offer())
    assert await head.write(".staging/shard", DATA, end=1000) == 1000
    assert await head.names() == [".uniorch-lock"]
    with pytest.raises(InputError, match="does not match"):
        await head.write(".staging/other", DATA, digest=sha256(b""))
    assert await head.write(".staging/shard", DATA, start=1000) == len(DATA)
    assert await head.write(".staging/shard", DATA, start=1000) == len(DATA)
    await head.write(".staging/late", DATA, end=1000)
    for _ in range(2):
        await head.change(".staging", "checkpoints/step-1")
    assert await head.names("checkpoints", "absent") == ["checkpoints/step-1/shard"]
    assert await head.read(name="checkpoints/step-1/shard") == DATA

    with pytest.raises(StaleAttemptError):
        await head.read(head.call("b"), name="checkpoints/step-1/shard")
    with pytest.raises(PermissionDeniedError):
        await head.read(head.call("a", token="token-b"), name="checkpoints/step-1/shard")
    head.entry.note(attempt=2)
    for stale in (head.write(".staging/late", DATA, start=1000), head.change("checkpoints")):
        with pytest.raises(StaleAttemptError):
            await stale
    await head.write("status.json", b"", attempt=2)
    assert sorted(path.name for path in home.iterdir()) == [".uniorch-lock", "checkpoints", "status.json"]


@in_a_loop
async def test_no_name_or_link_leads_out_of_a_shared_output(head, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    answer = await head.offer_shared(output := tmp_path / "runs/new")
    assert head.hub.offered("red", answer.files, str(tmp_path / "runs/next"))[0].home == str(tmp_path / "runs/next")
    for team, other in (("blue", output), ("red", outside), ("red", tmp_path / "runs/../outside")):
        with pytest.raises(NotFoundError):
            head.hub.offered(team, answer.files, str(other))
    assert not answer.keeps_run and await head.start(answer) == output
    assert os.access((await head.relay.job_files(head.call(), ())).marker, os.F_OK)
    await head.write("plan.json", b"{}")
    (output / "folder").symlink_to(outside)
    (output / "file").symlink_to(outside / "secret")
    os.mkfifo(output / "pipe")
    assert await head.names() == await head.names("", "folder", "file") == [".uniorch-lock", "plan.json"]
    for name in ("../../outside/secret", str(outside / "secret"), "folder/secret", "", "a/./b", "a\0"):
        for refused in (head.read(name=name), head.write(name, b"x"), head.change("plan.json", name or "/")):
            with pytest.raises(UniOrchError):
                await refused
    append = pb.WriteRunRequest(call=head.call(), name="file", offset_bytes=6, data=b"x", append=True)
    for refused in (head.read(name="file"), head.read(name="pipe"), head.relay.write(append)):
        with pytest.raises(UniOrchError):
            await refused
    await head.change("folder/secret")
    await head.change("folder")
    await head.write("file", b"x")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": "secret"}

    await head.start(await head.offer_shared(outside))
    with pytest.raises(InputError, match="already holds other files"):
        await head.write("secret", b"x")
    assert (await head.offer(output=outside, proof="guess", proof_folder=str(outside))).keeps_run
    assert not head.hub.by_id((await head.offer(output=outside, proof="")).files).home


@in_a_loop
async def test_what_no_job_or_kept_run_needs_is_pruned(head):
    def age():
        for path in (head.folder / "files").rglob("*"):
            os.utime(path, (0, 0))

    await head.put(DATA)
    await head.put(b"unneeded")
    home = await head.start(await head.offer(pb.InputFile(path=str(head.data), bytes=len(DATA), sha256=sha256(DATA))))
    with pytest.raises(InputError, match="still needs"):
        await head.hub.drop(head.entry.status)
    head.end()
    head.restart()
    age()
    await head.hub.sweep()
    await head.hub.prune_uploads()
    uploads = head.hub.store.path("red", sha256(DATA)).parent
    assert home.exists() and [path.name for path in uploads.iterdir()] == [sha256(DATA)]
    resumed = {"resume": True, "resumed_job": head.entry.status.id}
    assert head.hub.by_id((await head.offer(**resumed)).files).home == str(home)
    assert (await head.offer(team="blue", **resumed)).needs_run
    assert (await head.offer(output="/a-copy", **resumed)).needs_run
    head.hub.store.keep_seconds = 0
    for _ in range(2):
        age()
        await head.hub.sweep()
        await head.hub.prune_uploads()
    assert not [path for path in (head.folder / "files").rglob("*") if path.is_file()]


@in_a_loop
async def test_a_head_that_is_root_has_only_the_rights_of_the_teams_user(head, tmp_path):
    need_root()
    (tmp_path / "teams.yaml").write_text("teams: [{name: red, unix_user: nobody}]")
    with tempfile.TemporaryDirectory() as name:
        (public := Path(name)).chmod(0o777)
        head.data = public / "rows.txt"
        head.job = head.job.model_copy(update={"data": str(head.data)})
        head.data.write_bytes(DATA)
        head.data.chmod(0o640)
        assert (await head.offer(described(head.data))).missing
        assert not head.hub.by_id((await head.offer()).files).inputs
        head.data.chmod(0o644)
        await head.start(await head.offer_shared(public / "run"))
        assert await head.read(path=str(head.data)) == DATA
        await head.write("model/config.json", b"{}")
        assert {path.stat().st_uid for path in (public / "run").rglob("*")} == {pwd.getpwnam("nobody").pw_uid}
        (public / "run/roots").touch(0o640)
        with pytest.raises(UniOrchError, match="Permission denied"):
            await head.read(name="roots")
        assert await head.relay.run("job", (public / "run/roots").read_bytes) == b""


async def test_a_placement_of_a_newer_release_is_refused(head):
    await head.start(await head.offer())
    (record,) = head.folder.glob("files/jobs/*.json")
    record.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="has format version 2"):
        head.restart()
