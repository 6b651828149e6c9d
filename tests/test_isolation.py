"""One job's trouble stays its own: refused batches, internal errors, a second runner and a clock that jumps."""

import asyncio
import os
import shutil
import time

import pytest

from asyncrunner import Destination, Runner, StateError, StateFolder
from asyncrunner.policy import lifecycle
from tests.support.helpers import column, job, until, until_problem, until_reason, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, TIMED_OUT, Fate
from tests.test_dispatch import POLICY, many, states
from tests.test_long_life import samples

NO_ANSWER = f"sbatch: error: Batch job submission failed: {TIMED_OUT}\n"
NOT_NOW = "sbatch: error: Batch job submission failed: Rate limit exceeded, please retry momentarily\n"
SUBMIT_LIMIT = f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}"


def refusing_size(memory, complaint):
    return lambda options, size: options.get("mem") == memory and complaint


def limit_of(slurm, most):
    return lambda options, size: sum(task.end is None for task in slurm.tasks) + size > most and SUBMIT_LIMIT


async def finished(runner, names, within):
    async with asyncio.timeout(within):
        return [await runner.wait(name) for name in names]


@pytest.mark.parametrize("complaint", [NO_ANSWER, NOT_NOW])
@pytest.mark.parametrize("max_active", [2, 100])
async def test_a_batch_that_never_gets_through_holds_up_no_other(slurm, complaint, max_active):
    slurm.refuse = refusing_size("666M", complaint)
    async with Runner(slurm.config({"max_active": max_active})) as runner:
        bad = [f"bad{n}" for n in range(300)]
        await runner.submit_many([job(name, memory="666M") for name in bad])
        await asyncio.sleep(600)
        await runner.submit_many(many(4, memory="1G"))
        assert states(await finished(runner, [f"j{n}" for n in range(4)], 400)) == {("succeeded", 1)}
        cancelled = await runner.cancel(bad, timeout=5)
        assert states(cancelled) == {("cancelled", 0)}
        slurm.refuse = lambda options, size: None
        await asyncio.sleep(300)
        assert [health.problem for health in await runner.backends()] == [None]
    assert len(slurm.tasks) == 4


async def test_a_partition_that_never_answers_holds_up_no_other(slurm):
    slurm.refuse = lambda options, size: "partition" in options and NO_ANSWER
    async with Runner(slurm.config(d={}, bad={"params": {"partition": "bad"}})) as runner:
        await runner.submit_many([job(f"bad{n}", destination="bad", memory=f"{100 + n}M") for n in range(100)])
        await asyncio.sleep(200)
        await runner.submit(job())
        assert states(await finished(runner, "j", 60)) == {("succeeded", 1)}


async def test_a_retry_for_a_cluster_that_is_away_holds_up_no_new_job(slurm, monkeypatch):
    usual = slurm._config
    monkeypatch.setattr(slurm, "_config", lambda script: (1, "", TIMED_OUT) if "away" in script else usual(script))
    slurm.fate = lambda task: Fate("FAILED", 1) if task.name == "a" else SUCCESS
    config = slurm.config(d={"resubmit": [{"destination": "far"}]}, far={"params": {"clusters": "away"}})
    async with Runner(config) as runner:
        await runner.submit(job("a"))
        await until_problem(runner, TIMED_OUT)
        await runner.submit(job())
        assert states(await finished(runner, "j", 30)) == {("succeeded", 1)}


@pytest.mark.parametrize("complaint", [NO_ANSWER, NOT_NOW])
async def test_one_job_that_is_always_turned_away_hardly_slows_the_others(slurm, complaint):
    slurm.refuse = refusing_size("666M", complaint)
    async with Runner(slurm.config({"max_active": 20, "poll": "5s"})) as runner:
        await runner.submit_many([job("bad", memory="666M"), *many(600)])
        assert states(await finished(runner, ["j599"], 2 * 600 / 20 * 7)) == {("succeeded", 1)}


async def test_a_job_that_was_turned_away_is_not_overtaken_for_ever(slurm):
    slurm.refuse = lambda options, size: NOT_NOW
    async with Runner(slurm.config({"max_active": 2})) as runner:
        await runner.submit(job("first"))
        await until(lambda: slurm.calls["sbatch"] >= 2)
        await runner.submit_many(many(100))
        slurm.refuse = lambda options, size: None
        assert states(await finished(runner, ["first"], 60)) == {("succeeded", 1)}


@pytest.mark.parametrize("seconds", [0.5, 100, 200, 230])
async def test_a_mended_config_frees_a_job_whose_batch_gets_no_answer(slurm, seconds):
    slurm.refuse = lambda options, size: "partition" in options and NO_ANSWER
    async with Runner(slurm.config(d={"params": {"partition": "bad"}})) as runner:
        await runner.submit(job())
        await asyncio.sleep(seconds)
        await runner.reload(slurm.config(d={}))
        assert states(await finished(runner, "j", 100)) == {("succeeded", 1)}


async def test_a_member_that_spoils_its_batch_ends_up_alone_and_says_why(slurm, monkeypatch):
    usual = slurm._sbatch
    monkeypatch.setattr(slurm, "_sbatch", lambda script: (1, "", NO_ANSWER) if "='j5'" in script else usual(script))
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(8))
        assert states(await finished(runner, [f"j{n}" for n in range(8) if n != 5], 600)) == {("succeeded", 1)}
        await until_reason(runner, "j5", TIMED_OUT)


async def test_a_batch_that_cannot_be_released_holds_up_no_other_and_can_be_cancelled(slurm, monkeypatch):
    usual = slurm._release
    monkeypatch.setattr(slurm, "_release", lambda script: (1, "", TIMED_OUT) if " 101" in script else usual(script))
    async with Runner(slurm.config()) as runner:
        await runner.submit(job("stuck"))
        await asyncio.sleep(100)
        await runner.submit(job())
        assert states(await finished(runner, "j", 100)) == {("succeeded", 1)}
        await until_reason(runner, "stuck", "could not release")
        assert states(await runner.cancel("stuck")) == {("cancelled", 1)}
    assert list(slurm.runs) == [("j", 1)]


@pytest.mark.parametrize("has_runner", [True, False])
async def test_a_batch_whose_members_are_all_cancelled_is_never_submitted(slurm, has_runner):
    async def cancel():
        async with StateFolder() as folder:
            assert states(await folder.cancel(["j0", "j1"], timeout=10)) == {("cancelled", 0)}

    slurm.down |= {"sbatch": NO_ANSWER, "squeue": TIMED_OUT}
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(2))
        await asyncio.sleep(100)
        if has_runner:
            await cancel()
    if not has_runner:
        await cancel()
    slurm.down.clear()
    async with Runner(slurm.config()):
        await asyncio.sleep(100)
    assert not slurm.tasks


@pytest.mark.parametrize("transition", ["batched", "accepted", "ended", "diagnosed"])
@pytest.mark.parametrize("times", [1, 3])
async def test_an_internal_error_with_one_job_is_logged_and_loses_none(slurm, monkeypatch, caplog, transition, times):
    usual, failures = getattr(lifecycle, transition), []

    def faulty(job, *arguments):
        if job.name == "j2" and len(failures) < times:
            failures.append(job)
            raise ZeroDivisionError
        usual(job, *arguments)

    monkeypatch.setattr(lifecycle, transition, faulty)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(100))
        assert states(await finished(runner, [f"j{n}" for n in range(100)], 300)) == {("succeeded", 1)}
    assert {record.exc_info[0] for record in caplog.records if record.exc_info} == {ZeroDivisionError}
    caplog.clear()


async def test_a_lasting_internal_error_with_one_job_holds_up_no_other(slurm, monkeypatch, caplog):
    usual = lifecycle.ended
    monkeypatch.setattr(lifecycle, "ended", lambda job, *rest: 1 / 0 if job.name == "j2" else usual(job, *rest))
    async with Runner(slurm.config({"max_active": 10})) as runner:
        await runner.submit_many(many(100))
        assert states(await finished(runner, [f"j{n}" for n in range(3, 100)], 400)) == {("succeeded", 1)}
    assert 1 < sum(bool(record.exc_info) for record in caplog.records) < 10
    caplog.clear()


async def test_a_job_starts_when_the_limit_lifts_though_the_retry_before_it_was_cancelled(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.name == "a" else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit(job("a", memory="1G"))
        await until_state(runner, "a", "running")
        slurm.refuse = lambda options, size: NOT_NOW
        await until_reason(runner, "a", "takes no more")
        await runner.submit(job("b"))
        await runner.cancel("a")
        slurm.refuse = lambda options, size: None
        assert states(await finished(runner, "b", 100)) == {("succeeded", 1)}


async def test_jobs_of_distinct_sizes_back_off_at_a_submit_limit_and_are_cancelled_without_a_call(slurm):
    slurm.fate, slurm.refuse = lambda task: FOREVER, limit_of(slurm, 20)
    async with Runner(slurm.config()) as runner:
        records = await runner.submit_many([job(f"j{n}", memory=f"{100 + n}M") for n in range(1000)])
        await asyncio.sleep(60)
        offers = slurm.calls["sbatch"]
        assert (len(slurm.tasks), offers - 20 < 12) == (20, True)
        assert {record.state for record in await runner.cancel([each.name for each in records])} == {"cancelled"}
        assert (slurm.calls["sbatch"], slurm.calls["scancel"]) == (offers, 20)


async def test_a_runner_whose_lock_was_deleted_stops_when_a_second_starts(slurm, caplog):
    slurm.fate = lambda task: Fate(after=100)
    config = slurm.config({"max_active": 2})
    async with Runner(config) as first:
        await first.submit_many(many(6))
        await until_state(first, "j1", "running")
        waiting, listening = asyncio.create_task(first.wait("j5")), first.events(await first.last_event_id())
        os.remove(".asyncrunner/runner.lock")
        async with Runner(config) as second:
            for call in (waiting, anext(listening), first.submit(job("more")), first.jobs()):
                with pytest.raises(StateError, match="another runner has taken over"):
                    await call
            assert states(await finished(second, [f"j{n}" for n in range(6)], 400)) == {("succeeded", 1)}
    assert "Its jobs in flight: 101_0 101_1" in caplog.text


async def test_a_write_of_a_deposed_runner_is_refused_before_it_has_noticed(slurm):
    async with Runner(slurm.config()) as first:
        os.remove(".asyncrunner/runner.lock")
        async with Runner(slurm.config()) as second:
            with pytest.raises(StateError, match="another runner has taken over"):
                await first.submit(job())
            await asyncio.sleep(60)
            assert (await second.jobs(), slurm.tasks) == ([], [])


async def test_a_command_does_not_depose_a_runner_whose_lock_was_deleted(slurm):
    slurm.fate = lambda task: Fate(after=100)
    async with Runner(slurm.config({"max_active": 1})) as runner, StateFolder() as folder:
        await runner.submit_many(many(2))
        await until_state(runner, "j0", "running")
        os.remove(".asyncrunner/runner.lock")
        assert states(await folder.cancel("j0")) == {("cancelled", 1)}
        assert states([await runner.wait("j1")]) == {("succeeded", 1)}


async def test_an_error_in_closing_a_backend_does_not_end_the_engine(slurm):
    async def fail():
        raise OSError

    async with Runner(slurm.config()) as runner:
        runner._engine._pipeline.stages_of("hpc").backend.close = fail
        with pytest.raises(OSError):
            await runner.reload(slurm.config())
        await runner.submit(job())
        assert states(await finished(runner, "j", 60)) == {("succeeded", 1)}


async def test_a_runner_whose_state_was_deleted_stops(slurm, caplog):
    async with Runner(slurm.config({"max_active": 1})) as runner:
        await runner.submit_many(many(2))
        await until_state(runner, "j0", "running")
        shutil.rmtree(".asyncrunner")
        with pytest.raises(StateError, match="was deleted"):
            await runner.wait("j1")
        await asyncio.sleep(60)
    assert (len(slurm.tasks), "Its jobs in flight: 101" in caplog.text) == (1, True)
    assert not os.path.exists(".asyncrunner")


def put_the_clock_back(monkeypatch):
    usual = time.time
    monkeypatch.setattr("asyncrunner.model.clock.Clock.now", lambda clock: usual() - 3600)


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_delay_lasts_no_longer_for_a_clock_that_is_put_back(slurm, monkeypatch, is_restarted):
    slurm.fate = lambda task: Fate("FAILED", 1) if task.attempt == 1 else SUCCESS
    config = slurm.config(d={"resubmit": [{"delay": "5s"}]})
    async with Runner(config) as runner:
        await runner.submit(job())
        await until_reason(runner, "j", "after 5s")
        began = time.time()
        put_the_clock_back(monkeypatch)
        if is_restarted:
            await runner.reload(config)
        await until(lambda: len(slurm.tasks) == 2)
    assert time.time() - began == pytest.approx(5, abs=0.5)


async def test_the_wait_for_scouts_and_for_a_resolver_lasts_no_longer_either(slurm, monkeypatch):
    slurm.fate = lambda task: FOREVER
    dynamic = {"resolver": lambda: Destination(), "debounce": "5s", "scouts": {"jobs": 1, "wait": "1m"}}
    async with Runner(slurm.config(d=dynamic)) as runner:
        began = time.time()
        await runner.submit_many(many(2, tool="t"))
        await asyncio.sleep(1)
        put_the_clock_back(monkeypatch)
        await until(lambda: len(slurm.tasks) == 2)
        await runner.submit_many([job(name, tool="other") for name in "ab"])
        await until_reason(runner, "b", "waiting for the scouts")
    assert [round(task.start - began) for task in slurm.tasks[:2]] == [5, 65]


async def test_the_peers_of_a_scout_whose_tool_is_amended_go_on(slurm):
    slurm.fate = lambda task: FOREVER if task.name == "j0" else SUCCESS
    async with Runner(slurm.config(d={"scouts": 1})) as runner:
        await runner.submit_many(many(3, tool="t"))
        await until_reason(runner, "j2", "waiting for the scouts")
        await runner.submit(job("j0", tool="other"))
        assert states(await finished(runner, ["j1", "j2"], 100)) == {("succeeded", 1)}
        assert [(await runner.counts(tool=tool))["running"] for tool in ("t", "other")] == [0, 1]


async def test_a_reload_that_is_cancelled_midway_leaves_one_config(slurm):
    slurm.once["sbatch"].append(lambda submit: asyncio.sleep(2, submit()))
    async with Runner(slurm.config(old={})) as runner:
        await runner.submit(job("first"))
        reloading = asyncio.create_task(runner.reload(slurm.config(new={"memory": "2G"})))
        await asyncio.sleep(1)
        assert not reloading.done()
        reloading.cancel()
        await asyncio.sleep(10)
        await runner.submit(job(destination="new"))
        assert column(await runner.wait("j"), "memory_mb") == [2048]


async def test_a_job_that_its_limits_reject_is_counted(slurm):
    async with Runner(slurm.config(d={"limits": {"memory": "1G"}})) as runner:
        await runner.submit(job(memory="2G"))
        await runner.wait("j")
        assert [(each.cause, each.count) for each in await runner.failures()] == [("rejected", 1)]
        assert (await samples(runner))["attempts_total", "hpc", "rejected"] == 1


async def test_a_failure_while_no_runner_lives_is_counted_at_its_own_time(slurm):
    slurm.fate = lambda task: Fate("FAILED", 1, after=100)
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
    await asyncio.sleep(7200)
    async with Runner(slurm.config()) as runner:
        await runner.wait("j")
        assert [each.start for each in await runner.failures(step=1)] == [int(slurm.tasks[0].end)]
