"""What a poll has seen is not lost, patience goes by the monotonic clock, and each call is logged."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import pytest
from aiohttp import web

from asyncrunner import Runner, backends
from asyncrunner.backends.base import Ended, LogFile, Over, Unreachable
from asyncrunner.backends.kubernetes import logs as pod_logs
from asyncrunner.backends.kubernetes.objects import Job, Metadata, Pod
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.backends.kubernetes.watcher import Watcher
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.slurm import verdict
from asyncrunner.backends.slurm.settings import SlurmSettings
from asyncrunner.backends.slurm.watcher import LOST
from asyncrunner.backends.tracker import DUPLICATE_WATCH
from asyncrunner.diagnosis.catalogue import Authority
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.resources import NOTHING
from asyncrunner.model.state import Batch
from tests.support.helpers import job, run_one
from tests.support.simulated_slurm import FOREVER, SUCCESS, Task
from tests.test_kubernetes_objects import say_hello, scripted_api

HOUR = 3600


def batch_of(size, key="key"):
    placement = Placement(ResolvedDestination(name="d", backend="b", rules=(), max_attempts=1))
    return Batch(
        key=key, backend="b", size=size, folder=f"/jobs/{key}", placement=placement, request=NOTHING, external_id="7"
    )


@asynccontextmanager
async def watching(slurm, size):
    """The backend alone, with an array that runs."""
    backend, slurm.fate = (
        backends.create(SlurmSettings(ssh=SshSettings(host="login")), Path(), Clock()),
        lambda _: FOREVER,
    )
    for index in range(size):
        env = {"ASYNCRUNNER_JOB": f"j{index}", "ASYNCRUNNER_ATTEMPT": "1"}
        slurm.tasks.append(Task(7, index, {"chdir": "/jobs/key", "job-name": "asyncrunner-key"}, env))
        slurm.start(slurm.tasks[-1])
    backend.watch(batch_of(size), range(size))
    assert len((await backend.poll()).changes) == size
    yield backend
    await backend.close()


def ended(result):
    return [index for _, index, seen in result.changes if isinstance(seen, Ended)]


async def test_a_slurm_poll_that_raises_half_way_loses_no_end(slurm):
    async with watching(slurm, 100) as backend:
        for task in slurm.tasks:
            slurm.finish(task, SUCCESS)
        with (
            mock.patch.object(verdict, "is_false_start", side_effect=[False, False, ZeroDivisionError]),
            pytest.raises(ZeroDivisionError),
        ):
            await backend.poll()
        assert (sorted(ended(await backend.poll())), backend.is_idle) == (list(range(100)), True)


async def test_a_slurm_poll_that_is_cancelled_loses_no_end(slurm):
    async with watching(slurm, 2) as backend:
        for task in slurm.tasks:
            slurm.finish(task, SUCCESS)
        slurm.once["sacct"].append(lambda usual: asyncio.sleep(5, usual()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(backend.poll(), 1)
        await asyncio.sleep(10)
        assert not backend.is_idle
        assert ended(await backend.poll()) == [0, 1]


async def test_a_kubernetes_poll_that_raises_half_way_loses_no_end():
    watcher = Watcher(None, KubernetesSettings(), Clock())
    with mock.patch.object(Watcher, "start"), mock.patch.object(Watcher, "is_current", True):
        for key in "ab":
            watcher.watch(batch_of(1, key))
            watcher.traces[key].job = Job()
        gone = Ended(Outcome(exit_code=0))
        with mock.patch.object(watcher, "_observe", side_effect=[gone, ZeroDivisionError, gone]):
            with pytest.raises(ZeroDivisionError):
                await watcher.poll()
            assert sorted((await watcher.poll()).changes) == [("a", 0, gone), ("b", 0, gone)]


@pytest.mark.parametrize("unanswered", ["the warnings", "the question about one attempt"])
async def test_a_kubernetes_request_that_keeps_failing_holds_up_no_other_attempt(unanswered):
    watcher, gone = Watcher(None, KubernetesSettings(), Clock()), Ended(Outcome(exit_code=0))

    async def observe(key):
        asked.append(key)
        if key == asked[0] and not failing:
            raise Unreachable("Kubernetes answered 503")
        return gone

    warnings = mock.AsyncMock(side_effect=Unreachable("Kubernetes answered 503"))
    failing = {"_look_around": warnings} if unanswered == "the warnings" else {}
    asked = []
    with mock.patch.multiple(Watcher, start=mock.Mock(), is_current=True, **failing):
        watcher._observe = observe
        for key in "ab":
            watcher.watch(batch_of(1, key))
            watcher.traces[key].job = Job()
        polls = [await watcher.poll() for _ in range(2)]
    assert sum(len(poll.changes) for poll in polls) == (2 if failing else 1)
    assert all(poll.problem for poll in polls)


async def seconds_until(condition, jump):
    """The wall clock jumps after five of them."""
    usual, seconds = time.time, 0
    with mock.patch.object(time, "time", lambda: usual() + jump * (seconds > 5)):
        while not await condition():
            await asyncio.sleep(1)
            seconds += 1
    return seconds


@pytest.mark.parametrize("jump", [-HOUR, 0, HOUR])
async def test_setting_the_clock_does_not_change_how_long_a_job_may_be_missing(slurm, jump):
    async def is_lost():
        return ended(await backend.poll())

    async with watching(slurm, 2) as backend:
        slurm.tasks[0].in_queue = slurm.tasks[0].in_accounting = False
        assert LOST - 3 <= await seconds_until(is_lost, jump) <= LOST


@pytest.mark.parametrize("jump", [-HOUR, HOUR])
async def test_nor_how_long_it_may_be_pending_in_vain(slurm, jump):
    async def is_rejected():
        return any(isinstance(seen, Over) for *_, seen in (await backend.poll()).changes)

    async with watching(slurm, 2) as backend:
        task = slurm.tasks[0]
        task.state, task.reason, task.start = "PENDING", "PartitionTimeLimit", None
        assert await seconds_until(is_rejected, jump) == 10


@pytest.mark.parametrize("jump", [-HOUR, HOUR])
async def test_nor_how_long_a_duplicate_is_looked_for(slurm, jump):
    async def is_idle():
        return backend.is_idle

    backend = backends.create(SlurmSettings(ssh=SshSettings(host="login")), Path(), Clock())
    await backend.find(batch_of(1))
    assert DUPLICATE_WATCH - 1 <= await seconds_until(is_idle, jump) <= DUPLICATE_WATCH


async def test_a_pod_s_log_that_hangs_has_a_time_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(pod_logs, "TIME_LIMIT", 1)
    is_over, is_server_up = asyncio.Event(), True

    async def serve(request):
        if "hung" in request.path:
            await is_over.wait()
        if not request.path.endswith("/log"):
            return web.json_response({}, status=200 if is_server_up else 503)
        return web.Response(text="MemoryError\n")

    async with scripted_api(serve) as api:
        logs, copy = pod_logs.PodLogs(api, Path.cwd()), str(Path("key/0.err").absolute())
        await logs.keep(Pod(metadata=Metadata(name="hung")), copy)
        files = [LogFile(path, Authority.PROGRAM) for path in ("pods/hung/main", "pods/fine/main", copy)]
        seen = [(position, bool(clues.why_unread)) async for position, clues in logs.inspect(files)]
        is_server_up = False
        with pytest.raises(Unreachable):
            await logs.keep(Pod(metadata=Metadata(name="hung")), copy)
        is_over.set()
    assert (sorted(seen[:2]), seen[2]) == ([(1, False), (2, True)], (0, True))


async def test_each_command_is_logged_without_the_job_s_variables(slurm, caplog):
    caplog.set_level(logging.DEBUG, "asyncrunner")
    await run_one(slurm.config(), env={"TOKEN": "secret"})
    for command in ("sbatch --", "release 101 (exit status 0, 0.010 s)", "squeue ", "sacct "):
        assert any(line.startswith("on login: ") and command in line for line in caplog.messages)
    assert "secret" not in caplog.text
    assert "unset" not in caplog.text


async def test_a_command_that_gets_no_answer_is_logged_too(slurm, caplog):
    caplog.set_level(logging.DEBUG, "asyncrunner")
    slurm.once["squeue"].append(lambda usual: asyncio.sleep(HOUR))
    async with Runner(slurm.config()) as runner:
        await runner.wait((await runner.submit(job())).name)
    assert "(no answer, 90.000 s)" in caplog.text


async def test_each_request_to_kubernetes_is_logged_without_its_body(caplog):
    caplog.set_level(logging.DEBUG, "asyncrunner")
    async with scripted_api(say_hello) as api:
        await api.call("POST", "jobs", {"env": "secret"})
    [line] = [record.getMessage() for record in caplog.records if record.name == "asyncrunner"]
    assert (line.startswith("POST "), "/namespaces/default/jobs (HTTP 200, " in line, "secret" in line) == (
        True,
        True,
        False,
    )
