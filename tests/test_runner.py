"""The async API and the state folder."""

import asyncio
import os
import sqlite3
import stat
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import pytest

import asyncrunner
from asyncrunner import Job, Runner, StateError, StateFolder
from asyncrunner.store.database import Database
from tests.support.helpers import job, run_one, until_state, write
from tests.support.simulated_slurm import FOREVER

DATABASE = Path(".asyncrunner/state.sqlite")


def sql(statement):
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        return connection.execute(statement).fetchone()


def test_every_public_name_is_there():
    assert [getattr(asyncrunner, name).__name__ for name in asyncrunner.__all__] == asyncrunner.__all__


async def test_simultaneous_submissions_share_commits(slurm, monkeypatch):
    commits, usual = [], Database.write

    async def slow_write(self, work):
        commits.append(work)
        await asyncio.sleep(1)
        return await usual(self, work)

    monkeypatch.setattr(Database, "write", slow_write)
    async with Runner(slurm.config()) as runner:
        await asyncio.gather(*(runner.submit(job(f"j{n}")) for n in range(100)))
        assert len(commits) <= 3
        assert sql("SELECT count(*) FROM jobs") == (100,)


@pytest.mark.parametrize("has_runner", [True, False])
async def test_a_state_folder_cancels_and_retries_with_or_without_a_runner(slurm, has_runner):
    slurm.fate = lambda task: FOREVER

    async def cancel_and_retry():
        async with StateFolder() as folder:
            assert await folder.has_runner() == has_runner
            assert [record.state for record in await folder.cancel("a")] == ["cancelled"]
            assert slurm.of("a")[0].state == "CANCELLED"
            assert [record.state for record in await folder.retry("a")] == ["waiting"]

    async with Runner(slurm.config({"max_active": 1})) as runner:
        await runner.submit_many([job("a"), job("b")])
        await until_state(runner, "a", "running")
        if has_runner:
            await cancel_and_retry()
    if not has_runner:
        await cancel_and_retry()
        assert len(slurm.tasks) == 1


async def test_a_second_runner_is_refused():
    async with Runner():
        with pytest.raises(StateError, match=f"another runner .process {os.getpid()} on .* another `--state`"):
            await Runner().__aenter__()
    assert (await run_one(None)).state == "succeeded"


async def test_the_state_is_private():
    await run_one(None)
    paths = [DATABASE.parent, DATABASE, *DATABASE.parent.glob("jobs/*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [
        0o700,
        0o600,
        0o700,
        0o700,
    ]  # a batch, and the queues


@pytest.mark.parametrize("front_door", [Runner, StateFolder])
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda: sql("UPDATE meta SET value = '99'"), "has format 99.*upgrade asyncrunner"),
        (lambda: sql("DROP TABLE jobs"), "damaged"),
        (lambda: write(DATABASE, "not a database" * 100), "damaged"),
    ],
)
async def test_a_newer_or_damaged_state_is_refused_untouched(front_door, spoil, complaint):
    await run_one(None)
    spoil()
    before = DATABASE.read_bytes()
    with pytest.raises(StateError, match=complaint):
        await front_door().__aenter__()
    assert DATABASE.read_bytes() == before


async def test_looking_makes_no_state():
    with pytest.raises(StateError, match="no jobs have been run"):
        await StateFolder().__aenter__()
    assert not DATABASE.parent.exists()


def mount_here(monkeypatch, fstype, options):
    mount = namedtuple("mount", "mountpoint fstype opts")
    mounts = [mount("/", "ext4", "rw"), mount(os.getcwd(), fstype, options)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(("fstype", "mode"), [("ext4", "wal"), ("nfs4", "delete"), ("lustre", "delete")])
async def test_no_write_ahead_log_on_a_network_file_system(monkeypatch, fstype, mode):
    await run_one(None)
    mount_here(monkeypatch, fstype, "rw,local_lock=none")
    assert (await run_one(None, name="second")).state == "succeeded"
    assert sql("PRAGMA journal_mode") == (mode,)


async def test_a_mount_whose_locks_stay_on_one_host_is_refused(monkeypatch):
    mount_here(monkeypatch, "nfs", "rw,nolock")
    with pytest.raises(StateError, match=r"mounted with nolock.*local disk"):
        await run_one(None)


async def test_another_host_does_not_open_a_database_that_is_in_write_ahead_mode(monkeypatch):
    async with Runner():
        mount_here(monkeypatch, "nfs", "rw")
        with pytest.raises(StateError, match="run this there"):
            await StateFolder().__aenter__()


async def test_a_home_that_is_not_utf_8_keeps_nothing_from_being_stored(monkeypatch):
    os.mkdir(home := os.fsdecode(os.getcwdb() + b"/caf\xe9"))
    monkeypatch.setenv("HOME", home)
    async with Runner() as runner:
        await runner.submit(job("odd", cwd="~"))
        assert (await runner.wait((await runner.submit(job(cwd="/"))).name)).state == "succeeded"


async def test_a_submission_that_overlaps_closing_leaves_no_worker_behind(slurm):
    async with Runner(slurm.config()) as runner:
        submitting = asyncio.create_task(runner.submit(job()))
        await asyncio.sleep(0)
    await submitting
    assert asyncio.all_tasks() == {asyncio.current_task()}
    async with Runner(slurm.config()) as runner:
        assert (await runner.wait("j")).state == "succeeded"


async def test_a_record_is_the_user_s_to_change(slurm):
    async with Runner(slurm.config()) as runner:
        record = await runner.submit(given := Job(name="a", command=["true"]))
        record.job.env["ADDED"] = record.job.labels["added"] = "1"
        record.job.command.append("more")
        record.job.scan.append("log")
        assert (await runner.wait("a")).job == given
        assert (await runner.submit(other := Job(name="b", command="true"))).job == other
