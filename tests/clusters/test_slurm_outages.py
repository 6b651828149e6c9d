"""The real Slurm, with parts of it stopped or frozen."""

import os
import signal

import pytest

from asyncrunner import Runner
from tests.support.helpers import column, job, lines_of, until, until_problem, until_reason, until_state


@pytest.mark.parametrize(("daemon", "words"), [("sshd", "127.0.0.1"), ("slurmdbd", "database")])
async def test_an_outage_is_shown_and_fails_no_job(cluster, daemon, words):
    go, log = cluster.folder / "go", cluster.folder / "log"
    async with Runner(cluster.config()) as runner:
        await runner.submit_many(
            job(name, command=f"echo {name} >> {log}; until [ -e {go}.{name} ]; do sleep 0.1; done") for name in "ab"
        )
        await until_state(runner, "b", "running")
        with cluster.stopped(daemon):
            go.with_suffix(".a").touch()
            await runner.submit(job("c", command=f"echo c >> {log}"))
            await until_problem(runner, words)
            assert (await runner.get("b")).state == "running"
        go.with_suffix(".b").touch()
        assert [column(await runner.wait(name), "cause") for name in "abc"] == [[None]] * 3
    assert sorted(lines_of(log)) == ["a", "b", "c"]


async def test_a_named_cluster_that_is_down_is_no_refusal(cluster):
    async with Runner(cluster.config(params={"clusters": "testbed"})) as runner:
        with cluster.stopped("slurmctld"):
            await runner.submit(job())
            await until_problem(runner, "can't be reached now")
        assert column(await runner.wait("j"), "cause") == [None]


async def test_sbatch_times_out_on_a_frozen_controller_that_queues_the_job_later(cluster):
    log, controller = cluster.folder / "log", int(cluster.testbed("pid", "slurmctld"))
    async with Runner(cluster.config()) as runner:
        await runner.submit(job("first"))
        await runner.wait("first")
        os.kill(controller, signal.SIGSTOP)
        try:
            await runner.submit(job(command=f"echo ran >> {log}"))
            await until_problem(runner, "Socket timed out")
        finally:
            os.kill(controller, signal.SIGCONT)
        assert column(await runner.wait("j"), "cause") == [None]
        await until(lambda: cluster.admin("squeue", "-h", "-t", "pending") == "")
    assert lines_of(log) == ["ran"]


async def test_a_job_that_slurm_restarts_is_followed(cluster):
    async with Runner(cluster.config()) as runner:
        await runner.submit(job(command='echo run; [ -n "$SLURM_RESTART_COUNT" ] || sleep 600'))
        await until_state(runner, "j", "running")
        job_id = (await runner.get("j")).attempts[0].external_id
        await until(lambda: list(cluster.folder.glob("jobs/*/0.exit")))
        cluster.admin("scontrol", "update", f"job={job_id}", "requeue=1")
        cluster.admin("scontrol", "requeue", job_id)
        await until_state(runner, "j", "queued")
        cluster.admin("scontrol", "update", f"job={job_id}", "starttime=now")
        record = await runner.wait("j")
    assert (column(record, "cause"), column(record, "restarts")) == ([None], [1])


async def test_a_controller_that_has_forgotten_a_start_does_not_run_the_command_again(cluster):
    """It saves its state seconds late, so a crash takes it back to when the job waited."""
    config = cluster.config(params={"begin": "now+1hour"})
    async with Runner(config) as runner:
        await runner.submit(job(command="echo ran; exit 7"))
        await until_state(runner, "j", "queued")
        await until(lambda: "BeginTime" in cluster.admin("squeue", "-h", "-o%r"))
        job_id = (await runner.get("j")).attempts[0].external_id
    with cluster.stopped("slurmctld"):
        while_it_waited = cluster.saved_jobs.read_bytes()

    async def start():
        cluster.admin("scontrol", "update", f"job={job_id}", "starttime=now")
        await until(lambda: not cluster.jobs())

    await start()
    with cluster.stopped("slurmctld"):
        cluster.saved_jobs.write_bytes(while_it_waited)
    await start()
    async with Runner(config) as runner:
        [attempt] = (await runner.wait("j")).attempts
    assert (attempt.cause, attempt.exit_code, lines_of(attempt.stdout)) == ("error", 7, ["ran"])


async def test_a_job_that_is_held_again_after_a_restart_of_the_controller_is_removed(cluster, monkeypatch):
    monkeypatch.setattr("asyncrunner.backends.slurm.releases.SAVED_WITHIN", 3600)
    monkeypatch.setattr("asyncrunner.backends.slurm.releases.SETTLES_WITHIN", 0)
    async with Runner(cluster.config(params={"begin": "now+1hour"}, resubmit=[])) as runner:
        await runner.submit_many([job("j"), job("other")])
        await until_reason(runner, "j", "BeginTime")
        job_id = (await runner.get("j")).attempts[0].external_id.partition("_")[0]
        with cluster.stopped("slurmctld"):
            pass
        cluster.admin("scontrol", "uhold", job_id)  # which is all that shows of a forgotten release
        records = [await runner.wait(name) for name in ("j", "other")]
    assert ([column(record, "cause") for record in records], cluster.jobs()) == ([["node_failure"]] * 2, [])
