"""`make soak`: a real sidecar on the real schedulers, through kills, outages and a full disk."""

import asyncio
import json
import random
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from asyncrunner import Client, Runner, StateError
from asyncrunner.backends.slurm.commands import Commands
from asyncrunner.backends.slurm.watcher import STALE_ACCOUNT
from tests.support.beds import Local
from tests.support.helpers import (
    FIRST_ATTEMPT_SLEEPS,
    PATIENCE_S,
    background,
    column,
    job,
    lines_of,
    sidecar,
    until,
    write,
)

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1500)]

OUTAGE_S = 75  # longer than a job may be missing before it counts as lost


class Campaign:
    """Jobs that count their own runs. Every tenth fails once, and nothing else may."""

    def __init__(self, bed, state=".asyncrunner"):
        self.bed, self.state, self.tally, self.names = bed, state, bed.folder / "tally", []
        again = "exit_code == 7 or cause == 'node_failure' or cause == 'lost'"
        destination = bed.destination(resubmit=[{"condition": again}], memory="64M")
        backend = bed.backend(max_active=24, timeout="15s")
        write("asyncrunner.yaml", json.dumps({"backends": {"hpc": backend}, "destinations": {"d": destination}}))

    async def submit(self, client, count):
        line = f'run="$ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT"; echo "$run" >> {self.tally}; sleep 2; '
        line += 'case $run in *"0 1") exit 7; esac'
        self.names += (names := [f"j{len(self.names) + n}" for n in range(count)])
        await client.submit_many([job(name, command=line) for name in names])

    async def until_more_have_run(self, count, patience=PATIENCE_S):
        enough = len(lines_of(self.tally)) + count
        await until(lambda: len(lines_of(self.tally)) >= enough, patience)

    async def check(self, client):
        expected = {name: ["error", None] if name.endswith("0") else [None] for name in self.names}
        assert {name: [each.cause for each in (await client.wait(name)).attempts] for name in self.names} == expected
        runs = [f"{name} {n + 1}" for name, causes in expected.items() for n in range(len(causes))]
        assert Counter(lines_of(self.tally)) == Counter(runs)
        await until(lambda: not self.bed.jobs())


@pytest.mark.parametrize("scheduler", ["cluster", "pool", "kube"])
async def test_twenty_kills(request, scheduler):
    campaign, chance = Campaign(request.getfixturevalue(scheduler)), random.Random()
    async with Client(patience=None) as client:
        submissions = []
        for _ in range(20):
            submissions.append(asyncio.create_task(campaign.submit(client, 15)))
            with background("serve"):  # which ends with kill -9: as it starts, as it takes the jobs, or later
                await asyncio.sleep(chance.uniform(0.5, 6))
        with sidecar():
            await asyncio.gather(*submissions)
            await campaign.check(client)


@contextmanager
def frozen(*processes):
    with ExitStack() as stack:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(_thaw, process)
        yield


def _thaw(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


def slurm_daemon(bed, name):
    """With sshd, the connections that it serves."""
    daemon = psutil.Process(int(bed.testbed("pid", name)))
    return [daemon, *(each for each in daemon.children(recursive=True) if each.name() == name)]


def api_server(bed):
    node = psutil.Process(int((bed.home / "pid").read_text()))
    return next(each for each in node.children(recursive=True) if each.name() == "kube-apiserver")


OUTAGES = {
    **{
        f"{name} stopped": ("cluster", lambda bed, name=name: bed.stopped(name))
        for name in ("sshd", "slurmctld", "slurmdbd")
    },
    **{
        f"{name} frozen": ("cluster", lambda bed, name=name: frozen(*slurm_daemon(bed, name)))
        for name in ("sshd", "slurmctld", "slurmdbd")
    },
    "schedd stopped": ("pool", lambda bed: bed.crashed()),
    "schedd frozen": ("pool", lambda bed: frozen(bed.schedd())),
    "API server stopped": ("kube", lambda bed: bed.outage()),
    "API server frozen": ("kube", lambda bed: frozen(api_server(bed))),
}


@pytest.mark.parametrize(("scheduler", "outage"), OUTAGES.values(), ids=OUTAGES)
async def test_an_outage_in_mid_run(request, scheduler, outage):
    campaign = Campaign(bed := request.getfixturevalue(scheduler))
    with sidecar():
        async with Client() as client:
            await campaign.submit(client, 40)
            await campaign.until_more_have_run(8)
            with outage(bed):
                await campaign.submit(client, 10)
                await asyncio.sleep(OUTAGE_S)
                assert "trying again" in Path("serve.log").read_text(), "the outage was not noticed"
            await campaign.check(client)


@pytest.fixture
def small_disk():
    (disk := Path("disk")).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("scheduler", ["cluster", "pool", "kube"])
async def test_a_full_disk_under_the_state(request, scheduler, small_disk):
    campaign = Campaign(request.getfixturevalue(scheduler), state := str(small_disk / "state"))
    with sidecar(state=state):
        async with Client(state=state) as client, Client(state=state, patience=0) as impatient:
            await campaign.submit(client, 60)
            await campaign.until_more_have_run(8)
            with pytest.raises(OSError, match="No space"), open(small_disk / "filler", "wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))
            await until(lambda: "disk is full" in Path("serve.log").read_text())
            with pytest.raises(StateError, match="disk is full"):
                await impatient.submit(job("refused"))
            await asyncio.sleep(10)
            (small_disk / "filler").unlink()
            await campaign.check(client)


async def test_a_controller_that_is_killed_runs_no_attempt_twice(cluster):
    """It forgets its last seconds, so it may end a job that it does not know to run. That job gets another attempt."""
    campaign = Campaign(cluster)
    with sidecar():
        async with Client() as client:
            await campaign.submit(client, 90)
            for _ in range(3):
                # Accounting may go on showing a job that the controller has forgotten, and that is waited out.
                await campaign.until_more_have_run(8, patience=STALE_ACCOUNT + PATIENCE_S)
                slurm_daemon(cluster, "slurmctld")[0].kill()
                with cluster.stopped("slurmd"):  # which would be drained by the job ids that are given out again
                    await asyncio.sleep(5)
            # If it has forgotten a job's end, it shows the job as running until the node registers without it, at
            # least BatchStartTimeout and MessageTimeout later. Left alone, a node registers every half hour or so.
            await asyncio.sleep(30)
            with cluster.stopped("slurmd"):
                pass
            records = [await client.wait(name) for name in campaign.names]
    assert set(Counter(lines_of(campaign.tally)).values()) == {1}
    assert {record.state for record in records} == {"succeeded"}
    await until(lambda: not cluster.jobs())


async def test_a_controller_that_has_forgotten_a_release_loses_no_job(cluster, monkeypatch):
    log, release, while_held = cluster.folder / "log", Commands.release, []

    async def save_and_release(*arguments):
        if not while_held:
            with cluster.stopped("slurmctld"):
                while_held.append(cluster.saved_jobs.read_bytes())
            await asyncio.sleep(3)  # so that this restart is not taken for the later one
        return await release(*arguments)

    monkeypatch.setattr(Commands, "release", save_and_release)
    line = f"echo $ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT >> {log}; {FIRST_ATTEMPT_SLEEPS}"
    async with Runner(cluster.config()) as runner:
        await runner.submit_many(job(name, command=line) for name in "ab")
        await until(lambda: len(lines_of(log)) == 2)
        with cluster.stopped("slurmctld"):
            cluster.saved_jobs.write_bytes(while_held[0])
        assert [column(await runner.wait(name), "cause") for name in "ab"] == [["node_failure", None]] * 2
    assert sorted(lines_of(log)) == ["a 1", "a 2", "b 1", "b 2"]


@pytest.mark.parametrize("scheduler", ["cluster", "pool"])
async def test_bundles_through_kills_and_cancellations(request, scheduler):
    """The runner and supervisors get kill -9, and bundles are cancelled, all at random moments."""
    bed, chance = request.getfixturevalue(scheduler), random.Random()
    destination = {"memory": "64M", "bundle": {"cores": 4, "memory": "1G"}, "resubmit": []}
    write(
        "asyncrunner.yaml",
        json.dumps({"backends": {"hpc": bed.backend(max_active=3)}, "destinations": {"d": destination}}),
    )
    # A job's lock is held by all its processes, so a second attempt that overlaps with the first fails.
    line = f"exec 9>{bed.folder}/$ASYNCRUNNER_JOB; flock -n 9 || exit 9; "
    line += f"echo $ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT >> {bed.folder}/tally; sleep 0.$((RANDOM % 4))"
    jobs, submissions, cancelled = [job(f"j{n}", command=line) for n in range(3000)], [], []
    async with Client(patience=None) as client:
        for start in range(0, len(jobs), 100):
            submissions.append(asyncio.create_task(client.submit_many(jobs[start : start + 100])))
            with background("serve"):
                await asyncio.sleep(chance.uniform(0.5, 4))
                if (harm := chance.random()) < 0.4 and (bundles := bed.jobs()):
                    with suppress(AssertionError):  # it may have ended
                        cancelled.append(chance.choice(bundles).split()[0])
                        bed.cancel(cancelled[-1])
                elif harm < 0.7 and (supervisors := Local.jobs(bed)):
                    with suppress(psutil.NoSuchProcess):
                        chance.choice(supervisors).kill()
                await asyncio.sleep(chance.uniform(0, 2))
        with sidecar():
            await asyncio.gather(*submissions)
            records = [await client.wait(each.name) for each in jobs]
            await until(lambda: not bed.jobs())
    runs = Counter(lines_of(bed.folder / "tally"))
    assert set(runs.values()) == {1}
    for record in records:
        last = record.attempts[-1]
        if record.state == "cancelled":  # it had gone as a plain job, and was taken for a bundle
            assert (last.bundle, any(last.external_id.startswith(each.partition("[")[0]) for each in cancelled)) == (
                None,
                True,
            )
        else:
            assert (record.state, f"{record.name} {last.number}" in runs) == ("succeeded", True)
    interrupted = [attempt for record in records for attempt in record.attempts[:-1]]
    assert {(attempt.cause, attempt.memory_mb) for attempt in interrupted} == {("preempted", 64)}
    assert max(Counter(attempt.bundle for attempt in interrupted).values()) <= 4  # all that one runs at once
