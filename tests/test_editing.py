"""Changing jobs that are known: `replace`, `retry` with other resources, and `forget`."""

import asyncio

import pytest

from asyncrunner import InputError, Runner, StateFolder, UnknownJob
from asyncrunner.engine.changes import Resubmission
from tests.support.doors import through_a_client
from tests.support.helpers import column, job, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate

FAILURE = Fate("FAILED", 1)


@pytest.fixture(params=[Runner, through_a_client], ids=["runner", "client"])
def door(request, either_database):
    return request.param


async def outcome(runner, spec, **how):
    await runner.submit(spec, **how)
    return await runner.wait(spec.name)


@pytest.mark.parametrize("change", [{"command": "mended"}, {"cwd": "/x"}, {"env": {"A": "1"}}, {"memory": "2G"}])
async def test_a_failed_job_runs_again_once_it_has_changed(slurm, door, change):
    slurm.fate = lambda task: FAILURE if task.attempt == 1 else SUCCESS
    async with door(slurm.config()) as runner:
        await outcome(runner, job())
        assert (await outcome(runner, job(), replace=True)).state == "failed"
        record = await runner.submit(job(**change), replace=True)
        assert record.reason == "it has changed and had failed: running it again"
        record = await runner.wait("j")
    assert (record.state, column(record, "cause")) == ("succeeded", ["error", None])
    assert column(record, "command") == ["true" if "command" in change else None, None]
    assert {key: getattr(record.job, key) for key in change} == change


async def test_a_changed_job_is_refused_in_flight_and_after_a_success_and_then_nothing_is_submitted(slurm, door):
    slurm.fate = lambda task: FOREVER if task.name == "runs" else SUCCESS
    async with door(slurm.config()) as runner:
        await runner.submit_many([job("runs"), job("done")])
        await runner.wait("done")
        for name, again, words in (
            ("runs", False, "cancel it"),
            ("runs", True, "cancel it"),
            ("done", False, "--again"),
        ):
            with pytest.raises(InputError, match=words):
                await runner.submit_many([job("new"), job(name, command="other")], replace=True, again=again)
        assert [(each.name, each.job.command) for each in await runner.jobs()] == [("runs", "true"), ("done", "true")]
        record = await outcome(runner, job("done", command="other"), replace=True, again=True)
        assert column(record, "command") == ["true", None]


async def test_a_waiting_job_starts_as_it_is_now(slurm, door):
    async with door(slurm.config()) as runner:
        await runner.submit_many([job("first"), job(after=["first"])])
        await outcome(runner, job(after=["first"], env={"A": "new"}), replace=True)
        async for event in runner.events():
            if event.reason == "it has changed and had not started: running it as it is now":
                break
    assert [task.env["A"] for task in slurm.of("j")] == ["new"]


async def test_a_job_that_takes_off_while_it_is_replaced_does_not_pass_for_the_new_one(slurm, monkeypatch):
    monkeypatch.setattr(Resubmission, "check", lambda *_: None)  # as if it had still been waiting then
    async with Runner(slurm.config()) as runner:
        await runner.submit(job(env={"A": "old"}))
        await until_state(runner, "j", "queued")
        assert (await outcome(runner, job(env={"A": "new"}), replace=True)).state == "succeeded"
    assert [task.env["A"] for task in slurm.of("j")] == ["old", "new"]


async def test_a_script_that_is_edited_during_its_submission_runs_as_it_is_now(slurm):
    async def too_slowly(usual):
        await asyncio.sleep(20)
        return usual()

    slurm.once["sbatch"].append(too_slowly)
    async with Runner(slurm.config()) as runner:
        old, new = [await runner.add_script(f"#!/bin/sh\n{text}") for text in ("true", "false")]
        await runner.submit(job(command=["s"], script=old, env={"SLURM_MARK": "old"}))
        await asyncio.sleep(10)
        assert (await runner.get("j")).state == "waiting"
        record = await outcome(runner, job(command=["s"], script=new, env={"SLURM_MARK": "new"}), replace=True)
    assert (record.state, [task.env["SLURM_MARK"] for task in slurm.of("j") if task.start]) == ("succeeded", ["new"])


async def test_those_after_a_mended_job_go_on_although_they_are_not_submitted_again(slurm):
    slurm.fate = lambda task: FAILURE if (task.name, task.attempt) == ("j", 1) else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job(), job("merge", after=["j"])])
        assert (await runner.wait("merge")).state == "paused"
    async with Runner(slurm.config(), resume=False) as runner:
        await runner.submit(job(command="mended"), replace=True)
        assert (await runner.wait("merge")).state == "succeeded"


async def test_a_rejected_job_is_tried_again_only_under_a_changed_destination(slurm, door):
    slurm.refuse = lambda options, size: "Invalid partition name specified" if options["partition"] == "mian" else None
    slurm.fate = lambda task: FAILURE if task.name == "ran" else SUCCESS
    for partition, attempts in (("mian", 1), ("mian", 1), ("main", 2), ("other", 2)):
        async with door(slurm.config(d={"params": {"partition": partition}})) as runner:
            record = await outcome(runner, job(), replace=True)
            assert (len(record.attempts), record.state) == (attempts, "failed" if attempts == 1 else "succeeded")
            if attempts == 2:
                assert len((await outcome(runner, job("ran"), replace=True)).attempts) == 1


async def test_a_retry_above_the_limits_is_refused_and_leaves_no_trace(slurm, door):
    slurm.fate = lambda task: OUT_OF_MEMORY
    async with door(slurm.config(d={"memory": "1G", "limits": {"memory": "1G"}})) as runner:
        before = await outcome(runner, job())
        with pytest.raises(InputError, match="memory 2G is over the limit of 1G on destination 'd'; ask for less"):
            await runner.retry("j", memory="2G")
        assert await runner.get("j") == before
    async with door(slurm.config(d={"memory": "1G", "limits": {"memory": "2G"}})) as runner:
        await runner.retry("j", memory="2G")
        assert column(await runner.wait("j"), "memory_mb") == [1024, 2048]


@pytest.mark.parametrize("limits", [{"memory": "1G"}, {}], ids=["by the limits", "by the scheduler"])
async def test_a_size_that_was_rejected_does_not_stick(slurm, limits):
    slurm.fate = lambda task: FAILURE if task.attempt == 1 else SUCCESS
    slurm.refuse = lambda options, size: "Invalid qos specification" if options["mem"] != "500M" else None
    async with Runner(slurm.config(d={"memory": "500M", "limits": limits})) as runner, StateFolder() as folder:
        await outcome(runner, job())
        for resources in ({"memory": "2G"}, {}):
            await folder.retry("j", **resources)
            record = await runner.wait("j")
    assert (column(record, "memory_mb"), column(record, "cause")) == ([500, 2048, 500], ["error", "rejected", None])


async def test_forget_takes_only_ended_jobs_that_none_comes_after(slurm, door):
    slurm.fate = lambda task: FOREVER if task.name == "runs" else SUCCESS
    async with door(slurm.config()) as runner:
        await runner.submit_many([job("runs"), job("a"), job("b", after=["a"]), job("c", after=["b"]), job()])
        await runner.wait("c")
        assert await runner.forget(["runs", "a", "j"]) == ["j"]
        with pytest.raises(UnknownJob):
            await runner.forget(["c", "j"])
        assert await runner.forget(["a", "b", "c"]) == ["a", "b", "c"]
        assert sum((await runner.counts()).values()) == 1
        del slurm.runs["a", 1]
        assert column(await outcome(runner, job("a", command="other")), "number") == [1]
        slurm.finish(slurm.of("runs")[0], SUCCESS)
        assert (await asyncio.wait_for(runner.wait("runs"), 600)).state == "succeeded"
