"""Getting attempts started exactly once, on the simulated scheduler."""

import asyncio
import time

import pytest

from asyncrunner import Config, InputError, Runner, StateError, StateFolder
from asyncrunner.store.database import Database
from tests.support.helpers import column, evidence, job, run_all, run_one, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, TIMED_OUT, Fate

LOST_REPLY = (1, "", f"sbatch: error: Batch job submission failed: {TIMED_OUT}\n")
POLICY = (
    "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)\n"
)


def many(count, **fields):
    return [job(f"j{n}", **fields) for n in range(count)]


def states(records):
    return {(record.state, len(record.attempts)) for record in records}


async def test_a_burst_goes_in_arrays_within_the_site_s_size(slurm):
    slurm.max_array_size = 100
    assert states(await run_all(slurm.config(), many(250))) == {("succeeded", 1)}
    assert sorted({task.job_id: task.options["array"] for task in slurm.tasks}.values()) == ["0-49", "0-99", "0-99"]


async def test_a_waiting_retry_holds_no_slot(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    assert states(await run_all(slurm.config({"max_active": 2}), many(3, memory="1G"))) == {("succeeded", 2)}
    assert slurm.most_active == 2


async def test_retries_go_before_new_jobs(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    await run_all(slurm.config({"max_active": 1}), many(2, memory="1G"))
    assert list(slurm.runs) == [("j0", 1), ("j0", 2), ("j1", 1), ("j1", 2)]


async def test_a_lost_reply_is_looked_up(slurm):
    slurm.once["sbatch"].append(lambda submit: submit() and LOST_REPLY)
    assert states(await run_all(slurm.config(), many(3))) == {("succeeded", 1)}
    assert slurm.calls["sbatch"] == 1


@pytest.mark.parametrize("late", [3, 200])
async def test_a_late_duplicate_is_never_released_and_is_removed(slurm, late):
    slurm.once["sbatch"].append(lambda submit: asyncio.get_running_loop().call_later(late, submit) and LOST_REPLY)
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        assert (await runner.wait("j")).state == "succeeded"
        await asyncio.sleep(late + 30)
    assert [(task.state, task.start is None) for task in slurm.tasks] == [("COMPLETED", False), ("CANCELLED", True)]


async def test_another_runner_s_held_batch_is_left_alone(slurm):
    slurm.down["release"] = TIMED_OUT
    slurm.once["release"].append(lambda release: release())
    async with Runner(slurm.config(), state="other") as other:
        await other.submit(job("theirs"))
        await until_state(other, "theirs", "queued")
    slurm.down.clear()
    await run_one(slurm.config())
    assert slurm.of("theirs")[0].state == "PENDING"


@pytest.mark.parametrize("tool", ["sbatch", "release"])
@pytest.mark.parametrize("takes_effect", [False, True])
async def test_a_crash_around_each_call_starts_nothing_twice(slurm, tool, takes_effect):
    reached = asyncio.Event()

    async def never_answer(call):
        if takes_effect:
            call()
        reached.set()
        await asyncio.Future()

    slurm.once[tool].append(never_answer)
    with pytest.raises(KeyError):
        async with Runner(slurm.config()) as runner:
            await runner.submit_many(many(3))
            await reached.wait()
            raise KeyError
    assert states(await run_all(slurm.config(), many(3))) == {("succeeded", 1)}
    assert len(slurm.tasks) == 3


async def test_the_key_is_on_disk_before_sbatch_and_the_id_before_the_release(slurm):
    seen = []

    async def look(call):
        async with StateFolder() as folder:
            seen.append(column(await folder.get("j"), "external_id"))
        return call()

    slurm.once["sbatch"].append(look)
    slurm.once["release"].append(look)
    await run_one(slurm.config())
    assert seen == [[None], ["101"]]


async def test_nothing_is_submitted_while_the_state_cannot_be_written(slurm, monkeypatch):
    async def disk_is_full(self, work):
        raise StateError("the disk is full")

    async with Runner(slurm.config()) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(Database, "write", disk_is_full)
            with pytest.raises(StateError, match="full"):
                await runner.submit(job())
            await asyncio.sleep(300)
            assert not slurm.tasks
        await runner.submit(job())
        assert states([await runner.wait("j")]) == {("succeeded", 1)}


async def test_a_submit_limit_spends_no_attempt_and_smaller_batches_get_through(slurm):
    def over_the_limit(options, size):
        active = sum(task.end is None for task in slurm.tasks)
        return active + size > 7 and f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}"

    slurm.refuse = over_the_limit
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(40))
        await asyncio.sleep(0.5)
        assert "QOSMaxSubmitJobPerUserLimit" in (await runner.get("j39")).reason
        assert states([await runner.wait(f"j{n}") for n in range(40)]) == {("succeeded", 1)}


@pytest.mark.parametrize(
    "complaint",
    [
        "sbatch: error: Batch job submission failed: Rate limit exceeded, please retry momentarily\n",
        "sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying\n",
        "sbatch: error: Batch job submission failed: Required partition not available (inactive or drain)\n",
        "sbatch: error: Batch job submission failed: Unable to contact slurm controller (connect failure)\n",
        f"sbatch: error: AssocGrpSubmitJobsLimit\n{POLICY}",
        "",
    ],
)
async def test_a_refusal_that_will_pass_is_waited_out(slurm, complaint):
    slurm.down["sbatch"] = complaint
    asyncio.get_running_loop().call_later(900, slurm.down.clear)
    assert states([await run_one(slurm.config())]) == {("succeeded", 1)}
    assert slurm.calls["sbatch"] < 40


async def test_a_refusal_that_will_not_pass_rejects_the_job(slurm):
    slurm.down["sbatch"] = f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}"
    record = await run_one(slurm.config())
    assert (record.state, column(record, "cause")) == ("failed", ["rejected"])
    assert "QOSMaxWallDurationPerJobLimit" in evidence(record.attempts[0])


async def test_a_busy_lane_holds_up_no_other(slurm):
    slurm.refuse = lambda options, size: "qos" in options and f"sbatch: error: QOSGrpSubmitJobsLimit\n{POLICY}"
    async with Runner(slurm.config(full={"params": {"qos": "full"}}, free={})) as runner:
        await runner.submit_many([job("blocked"), job("free", destination="free")])
        assert (await runner.wait("free")).state == "succeeded"
        assert (await runner.cancel("blocked"))[0].attempts == []


async def test_a_dead_backend_holds_up_no_other(slurm):
    slurm.once["workdir"].append(lambda _: asyncio.sleep(10**6))
    backends = {name: {"type": "slurm", "ssh": name} for name in ("dead", "alive")}
    async with Runner(Config(backends=backends)) as runner:
        began = time.time()
        await runner.submit(job("stuck", destination="dead"))
        await asyncio.sleep(1)
        await runner.submit(job(destination="alive"))
        assert (await runner.wait("j")).state == "succeeded"
        assert time.time() - began < 20
        await asyncio.sleep(90.5 - (time.time() - began))
        assert "no answer from login within 1m30s" in (await runner.backends())[1].problem
        assert (await runner.wait("stuck")).state == "succeeded"


async def test_a_failed_removal_is_repeated_and_no_successor_starts_before(slurm):
    slurm.pending_reason = lambda task: task.attempt == 1 and "PartitionTimeLimit"
    slurm.once["scancel"] += [lambda _: (8, "", TIMED_OUT), lambda _: "exits 0, but does nothing"]
    slurm.fate = lambda task: SUCCESS if slurm.tasks[0].state == "CANCELLED" else Fate("FAILED", 1)
    record = await run_one(slurm.config(d={"resubmit": [{"condition": "cause == 'rejected'"}]}))
    assert (column(record, "cause"), slurm.calls["scancel"]) == (["rejected", None], 3)


async def test_a_job_cancelled_during_its_submission_never_starts(slurm):
    async with Runner(slurm.config()) as runner:

        async def cancel_meanwhile(submit):
            await runner.cancel("j1", timeout=0)
            return submit()

        slurm.once["sbatch"].append(cancel_meanwhile)
        await runner.submit_many(many(3))
        assert [(await runner.wait(f"j{n}")).state for n in range(3)] == ["succeeded", "cancelled", "succeeded"]
    assert ("j1", 1) not in slurm.runs


async def test_a_cancel_during_an_outage_stands_across_a_restart(slurm):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await until_state(runner, "j", "running")
        slurm.down |= {"scancel": TIMED_OUT, "squeue": TIMED_OUT}
        [record] = await runner.cancel("j")
        assert (record.state, record.reason) == ("running", "being cancelled")
    slurm.down.clear()
    assert (await run_one(slurm.config())).state == "cancelled"


async def test_a_job_that_succeeded_before_the_cancel_reached_it_has_succeeded(slurm):
    async with Runner(slurm.config({"poll": "1h"})) as runner:
        await runner.submit(job())
        await asyncio.sleep(60)
        assert [record.state for record in await runner.cancel("j")] == ["succeeded"]


async def test_waiting_jobs_follow_a_changed_config(slurm):
    async with Runner(slurm.config({"max_active": 1}, d={"memory": "1G"}, gone={})) as runner:
        await runner.submit_many([*many(2), job("orphan", destination="gone")])
    async with Runner(slurm.config(d={"memory": "2G"})) as runner:
        assert [column(await runner.wait(f"j{n}"), "memory_mb") for n in range(2)] == [[1024], [2048]]
        orphan = await runner.wait("orphan")
    assert orphan.state == "paused"
    assert "no destination or tag 'gone'" in orphan.reason


async def test_without_resume_jobs_in_flight_are_followed_but_nothing_new_starts(slurm):
    config = slurm.config({"max_active": 1})
    async with Runner(config) as runner:
        await runner.submit_many(many(3))
    async with Runner(config, resume=False) as runner:
        await runner.submit(job("j2"))
        await asyncio.sleep(100)
        assert [record.state for record in await runner.jobs()] == ["succeeded", "waiting", "succeeded"]


async def test_jobs_in_flight_are_followed_without_the_config_that_started_them(slurm):
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
    with pytest.raises(InputError, match="jobs in flight as type slurm"):
        async with Runner(Config(backends={"hpc": {"type": "local"}})):
            pass
    async with Runner() as runner:
        assert (await runner.wait("j")).state == "succeeded"


async def test_a_site_s_own_words_do_not_make_a_refusal_pass(slurm):
    slurm.refuse = lambda *_: (
        "sbatch: error: Give an account and try again, or your job will be timed out.\n"
        "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified\n"
    )
    record = await run_one(slurm.config())
    assert (column(record, "cause"), "Give an account" in record.reason) == (["rejected"], True)
