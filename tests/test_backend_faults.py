"""What a job does to its files, and what a file server does to them, holds up no other job."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from asyncrunner import Config, Runner
from asyncrunner.backends.base import LogFile, Unreachable
from asyncrunner.backends.shell import logs, remote_logs
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.backends.supervised import queue_files
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.catalogue import Authority
from asyncrunner.model.clock import Clock
from tests.support.helpers import (
    PATIENCE_S,
    column,
    evidence,
    job,
    run_all,
    run_one,
    until,
    until_problem,
    until_state,
    write,
)
from tests.support.simulated_slurm import Fate

HOUR = 3600
NO_RULES = {"resubmit": []}
FAILS = Fate("FAILED", 3, stderr="MemoryError\n")
PIPELINE = "zcat in | sort"
HIDES_A_FAILURE = Fate(codes=" pipeline=1:0\n", stderr="MemoryError\n")
FOLDER = "${ASYNCRUNNER_EXIT_CODES_FILE%/*}"
RECORD = "${ASYNCRUNNER_EXIT_CODES_FILE%.codes}.exit"
CODES = "$ASYNCRUNNER_EXIT_CODES_FILE"
HARMS = {
    "deletes its folder": f"rm -rf {FOLDER}",
    "makes its record a FIFO": f"rm {RECORD}; mkfifo {RECORD}",
    "makes its record a folder": f"rm {RECORD}; mkdir {RECORD}",
    "makes its record huge": f"truncate -s 100G {RECORD}",
    "makes its codes a FIFO": "mkfifo $ASYNCRUNNER_EXIT_CODES_FILE",
    "makes its codes huge": "seq 100000 > $ASYNCRUNNER_EXIT_CODES_FILE",
    "makes its codes a loop of links": f"ln -s {CODES} {CODES}",
    # As on a full disk, where a new file stays empty while the record still has room in its block.
    "cannot write its codes": f"ln -s /dev/full {CODES}; false | true && rm {CODES} && exit",
}


def harming(troubles, fates):
    """The job `bad` brings trouble on its folder as it starts."""

    def fate(task):
        if task.name == "bad":
            troubles.add(task.options["chdir"])
        return fates.get(task.name, Fate(after=30))

    return fate


@pytest.mark.parametrize(("trouble", "patience"), [("closed", 200), ("hung", HOUR)])
async def test_a_folder_that_cannot_be_read_holds_up_no_other_job(slurm, trouble, patience):
    slurm.fate = harming(getattr(slurm, trouble), {"bad": FAILS})
    async with Runner(slurm.config(d=NO_RULES)) as runner:
        await runner.submit_many([job("bad"), job("mate"), job("later", memory="1G")])
        await asyncio.sleep(100)
        assert [(await runner.get(name)).state for name in ("mate", "later")] == ["succeeded"] * 2
        assert (await runner.backends())[0].problem is None
        await asyncio.sleep(patience)
        record = await runner.get("bad")
        assert (record.state, column(record, "exit_code")) == ("failed", [3])


@pytest.mark.parametrize("trouble", ["closed", "hung"])
async def test_a_pipeline_whose_record_cannot_be_read_is_no_success(slurm, trouble):
    slurm.fate = harming(getattr(slurm, trouble), {"bad": HIDES_A_FAILURE})
    record = await run_one(slurm.config(d=NO_RULES), name="bad", command=PIPELINE)
    assert column(record, "cause") == ["lost"]
    assert "exit record" in evidence(record.attempts[0])


async def test_nor_is_one_whose_record_never_appears(slurm):
    slurm.once["records"] += [lambda usual: slurm.files.clear() or usual()]
    assert column(await run_one(slurm.config(d=NO_RULES), command=PIPELINE), "cause") == ["lost"]


@pytest.mark.parametrize("trouble", ["closed", "hung"])
async def test_an_outage_of_the_whole_workdir_is_no_verdict(slurm, trouble):
    slurm.fate = lambda task: Fate() if task.name == "plain" else HIDES_A_FAILURE
    getattr(slurm, trouble).add("/jobs")
    async with Runner(slurm.config(d=NO_RULES)) as runner:
        await runner.submit_many([job(command=PIPELINE), job("doomed", command=PIPELINE), job("plain", memory="1G")])
        await asyncio.sleep(3 * HOUR)
        assert [(await runner.get(name)).state for name in ("j", "plain")] == ["running", "succeeded"]
        assert "cannot read the exit records" in (await runner.backends())[0].problem
        await runner.cancel("doomed")
        assert (await runner.wait("doomed")).state != "succeeded"
        getattr(slurm, trouble).clear()
        assert column(await runner.wait("j"), "cause") == ["memory"]
        await asyncio.sleep(60)
        assert (await runner.backends())[0].problem is None


async def test_the_outage_of_a_workdir_ends_when_no_record_is_wanted_any_more(slurm):
    slurm.fate = lambda task: FAILS
    slurm.closed.add("/jobs")
    async with Runner(slurm.config(d=NO_RULES)) as runner:
        await runner.submit(job())
        await until_problem(runner, "cannot read the exit records")
        task = slurm.tasks[0]
        task.state, task.end, task.frozen, task.restarts = "RUNNING", None, True, 1  # the site has requeued it
        await asyncio.sleep(60)
        assert (await runner.backends())[0].problem is None


async def test_a_job_whose_log_hangs_is_diagnosed_without_it(slurm):
    def fate(task):
        if task.name == "bad":
            slurm.hung.add(f"{task.files}.err")
        return FAILS

    slurm.fate, began = fate, time.time()
    bad, mate = await run_all(slurm.config(d=NO_RULES), [job("bad"), job("mate")])
    assert (column(bad, "cause"), column(mate, "cause")) == (["error"], ["memory"])
    assert "stderr: it could not be read in time" in evidence(bad.attempts[0])
    assert time.time() - began < 120


async def test_logs_that_hang_one_poll_after_another_delay_no_other_diagnosis(slurm):
    def fate(task):
        if task.name != "mate":
            slurm.hung.add(f"{task.files}.err")
        return Fate("FAILED", 3, stderr="MemoryError\n", after=20 if task.name == "mate" else 2 * task.index + 2)

    slurm.fate = fate
    async with Runner(slurm.config({"poll": "1s"}, d=NO_RULES)) as runner:
        await runner.submit_many([*(job(f"bad{n}") for n in range(8)), job("mate")])
        assert column(await runner.wait("mate"), "cause") == ["memory"]
        assert time.time() - slurm.of("mate")[0].end < 10


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["a pipeline failed", "only its record tells of it"])
async def test_a_success_that_rests_on_a_log_that_hangs_is_none(slurm, is_forgotten):
    def fate(task):
        slurm.hung.add(f"{task.files}.err")
        return Fate() if is_forgotten else HIDES_A_FAILURE

    slurm.fate = fate
    if is_forgotten:
        slurm.has_accounting, slurm.min_job_age = False, 0
    record = await run_one(slurm.config(d=NO_RULES), command=PIPELINE)
    assert column(record, "cause") == ["lost" if is_forgotten else "error"]


def hangs(usual):
    return asyncio.sleep(HOUR)


def is_cut(usual):
    raise Unreachable("the connection broke")


def lacks_awk(usual):
    return 127, "", "awk: not found"


@pytest.mark.parametrize(
    ("searches", "if_healthy", "if_killed"),
    [
        ([hangs] * 2, "lost", "lost"),
        ([hangs], None, "memory"),
        ([is_cut, lambda usual: usual()] * 3, None, "memory"),
        ([lacks_awk], None, "memory"),
    ],
    ids=["hangs", "hangs once", "is cut off", "fails"],
)
@pytest.mark.parametrize("was_killed", [False, True])
async def test_a_success_needs_all_of_a_log_searched(slurm, searches, if_healthy, if_killed, was_killed):
    """Only its exit record tells of the attempt, so the scheduler's words in its log count."""
    killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=101.0.\n" * was_killed
    slurm.fate = lambda task: Fate(stderr=killed + "all is well\n" * 20_000)
    slurm.has_accounting, slurm.min_job_age = False, 0
    slurm.once["excerpts"] += [lambda usual: usual(), *searches]
    record = await run_one(slurm.config(d=NO_RULES))
    assert column(record, "cause") == [if_killed if was_killed else if_healthy]
    assert ("only its end could be read in time" in evidence(record.attempts[0])) == (if_healthy == "lost")


@pytest.mark.parametrize("harm", HARMS)
async def test_a_local_job_that_harms_its_files_ends_and_hides_no_failure(harm):
    config = Config(backends={"here": {"type": "local", "max_active": 2}}, destinations={"d": NO_RULES})
    jobs = [job("bad", command=f"{HARMS[harm]}; false | true", pipefail=True), job("other", memory="1G")]
    bad, other = await asyncio.wait_for(run_all(config, jobs), PATIENCE_S)
    assert (bad.state, other.state) == ("failed", "succeeded")


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC], ids=["read-only", "full"])
async def test_a_local_job_is_cancelled_though_its_folder_takes_no_new_file(number, machine, monkeypatch):
    def refuse_orders(path, mode):
        if mode == "ab":
            raise OSError(number, os.strerror(number))
        return open(path, mode)

    async with Runner() as runner:
        await runner.submit(job(command="touch ready; sleep 600"))
        await until(Path("ready").exists)
        monkeypatch.setattr(queue_files, "open", refuse_orders, raising=False)
        await runner.cancel("j")
        await until_state(runner, "j", "cancelled")
    await until(lambda: not machine.jobs())


@pytest.mark.parametrize(("levels", "cause"), [(0, None), (1, "lost")], ids=["its own", "workdir"])
async def test_a_local_job_is_not_taken_for_gone_while_it_runs_in_a_deleted_folder(levels, cause):
    """Its supervisor sees its exit, and tells of that in the workdir."""
    config = Config(backends={"here": {"type": "local", "max_active": 2}}, destinations={"d": NO_RULES})
    async with Runner(config) as runner:
        await runner.submit(job(command="until [ -e go ]; do sleep 0.05; done"))
        try:
            await until_state(runner, "j", "running")
            shutil.rmtree(Path((await runner.get("j")).attempts[0].stderr).parents[levels])
            await runner.submit(job("other"))
            await runner.wait("other")
            assert (await runner.get("j")).state == "running"
        finally:
            write("go", "")
        assert column(await runner.wait("j"), "cause") == [cause]


async def test_a_local_job_whose_folder_another_has_deleted_spends_no_attempt(monkeypatch):
    monkeypatch.setattr("asyncrunner.policy.lifecycle.AFTER_FALSE_STARTS", (0.1,))
    monkeypatch.setattr("asyncrunner.engine.stages.diagnose.LOOKS_AGAIN", ())
    jobs = [job("bad", command=f"rm -rf {FOLDER}; exit 3", cores=1000), job("other", cores=1000)]
    monkeypatch.setattr("asyncrunner.backends.local.processes.usable_cores", lambda: 2)
    bad, other = await asyncio.wait_for(run_all(Config(destinations={"d": NO_RULES}), jobs), PATIENCE_S)
    assert (column(bad, "exit_code"), column(other, "exit_code")) == ([3], [0])


@pytest.fixture
def mount():
    """Dead until it is set."""
    yield (is_back := threading.Event())
    is_back.set()


async def test_a_local_workdir_that_hangs_is_shown_and_is_no_verdict(mount, monkeypatch):
    hung = []

    def hanging(path, mode):
        if mode == "rb":
            hung.append(path)
            mount.wait(PATIENCE_S)
        return open(path, mode)

    monkeypatch.setattr(queue_files, "open", hanging, raising=False)
    monkeypatch.setattr("asyncrunner.backends.local.backend.LocalBackend.patience_s", 0.1)
    async with Runner() as runner:
        await runner.submit(job())
        await until(lambda: hung)
        await until_problem(runner, "do not answer")
        await asyncio.sleep(0.5)
        assert (len(hung), (await runner.get("j")).state) == (1, "queued")
        mount.set()
        assert (await runner.wait("j")).state == "succeeded"


@pytest.mark.parametrize("size", [10, 2 * logs.FIRST_LOOK], ids=["on a dead mount", "slow to search"])
async def test_a_local_log_is_read_at_once_behind_many_that_take_for_ever(mount, monkeypatch, size):
    usual = scanner.inspect_file
    monkeypatch.setattr(
        scanner, "inspect_file", lambda path, *rest: ("slow" in path and mount.wait(PATIENCE_S), usual(path, *rest))[1]
    )
    paths = [*(write(f"slow{n}", "x" * size) for n in range(40)), write("small", "MemoryError\n")]
    results = logs.LocalLogs().inspect([LogFile(path, Authority.PROGRAM) for path in paths])
    position, clues = await anext(results)
    await results.aclose()
    assert (position, clues.finding.cause) == (40, "memory")


def test_a_local_log_that_hangs_is_given_up_and_delays_no_exit():
    program = """if True:
        import asyncio, threading
        from asyncrunner.backends.shell import logs
        from asyncrunner.backends.base import LogFile
        logs.TIME_LIMIT = 0.1
        logs.scanner.inspect_file = lambda *_: threading.Event().wait()
        async def main():
            print([clues is logs.TOO_SLOW async for _, clues in logs.LocalLogs().inspect([LogFile("log", 0)])])
        asyncio.run(main())"""
    write("log", "MemoryError\n")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.stdout, result.stderr) == ("[True]\n", "")


async def test_a_remote_log_that_hangs_has_a_time_limit_of_its_own(monkeypatch):
    """In a real shell, whose `tail` hangs on one file."""
    os.chmod(write("bin/tail", '#!/bin/sh\ncase $* in *dead*) sleep 600 ;; esac; exec /usr/bin/tail "$@"'), 0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(remote_logs, "TIME_LIMIT", 3)
    files = [LogFile(write(name, "MemoryError\n"), Authority.PROGRAM) for name in ("dead", "it's fine")]
    results = remote_logs.RemoteLogs(DirectTransport((), PATIENCE_S, Clock())).inspect(files)
    seen = [(position, bool(clues.why_unread), bool(clues.finding)) async for position, clues in results]
    assert seen == [(1, False, True), (0, True, False)]
