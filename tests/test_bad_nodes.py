"""Transient faults, and nodes that fail what others run."""

import asyncio
import random
import time
from collections import Counter

import pytest

from asyncrunner import Runner, StateFolder
from tests.support.helpers import cli, column, evidence, job, run_all, run_one
from tests.support.simulated_slurm import Fate

NODES = {"n1": 2, "n2": 2, "n3": 2}
AT_ONCE = Fate("FAILED", 1, after=0, stderr="no such library\n")
STALE = Fate("FAILED", 1, stderr="OSError: [Errno 116] Stale file handle\n")


def jobs(count, **fields):
    return [job(f"j{n}", **fields) for n in range(count)]


def break_nodes(slurm, *bad, nodes=NODES, seconds=20):
    slurm.nodes, slurm.fate = dict(nodes), lambda task: AT_ONCE if task.node in bad else Fate(after=seconds)


async def bad_nodes(source):
    return [node.name for health in await source.backends() for node in health.bad_nodes]


async def test_a_passing_fault_is_retried_twice_after_a_delay_and_elsewhere(slurm):
    slurm.nodes, slurm.fate = NODES, lambda task: STALE
    record = await run_one(slurm.config())
    assert (record.state, column(record, "cause"), column(record, "node")) == ("failed", ["transient"] * 3, [*NODES])
    assert [attempt.decision.changes.get("delay_s") for attempt in record.attempts] == [30, 60, None]
    assert "Stale file handle" in record.reason


@pytest.mark.parametrize(("condition", "attempts"), [("tool_detected_failure", 2), ("unknown_error", 1)])
async def test_galaxy_s_conditions_take_a_passing_fault_for_the_tool_s_failure(slurm, condition, attempts):
    slurm.fate = lambda task: STALE
    assert (
        len((await run_one(slurm.config(d={"resubmit": [{"condition": condition, "times": 1}]}))).attempts) == attempts
    )


@pytest.mark.parametrize(("nodes", "second"), [(NODES, "n3"), ({"n1": 1, "n2": 1}, "n1")])
async def test_a_retry_keeps_off_its_node_and_the_user_s_unless_that_leaves_none(slurm, nodes, second):
    slurm.nodes, slurm.fate = nodes, lambda task: Fate("NODE_FAIL", None) if task.attempt == 1 else Fate()
    record = await run_one(slurm.config(d={"params": {"exclude": "n2"}}))
    assert (record.state, column(record, "node")) == ("succeeded", ["n1", second])


async def test_a_queued_retry_takes_its_old_node_once_the_others_are_gone(slurm):
    slurm.nodes, slurm.fate = {"n1": 1, "n2": 0}, lambda task: STALE if task.attempt == 1 else Fate()
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await asyncio.sleep(600)
        assert (await runner.get("j")).state == "queued"
        del slurm.nodes["n2"]
        await asyncio.sleep(200)
        assert (await runner.get("j")).state == "succeeded"


@pytest.mark.parametrize("seconds", [20, 1000], ids=["others succeed", "others run on"])
@pytest.mark.parametrize("max_active", [6, 5000])
async def test_a_node_that_fails_every_job_is_avoided_and_its_victims_are_run_again(slurm, seconds, max_active):
    break_nodes(slurm, "n1", seconds=seconds)
    backend = {"max_active": max_active, "avoid_bad_nodes": "7d", "poll": f"{seconds // 50 + 5}s"}
    async with Runner(slurm.config(backend)) as runner:
        records = [await runner.wait(each.name) for each in await runner.submit_many(jobs(40))]
        [[bad]] = [health.bad_nodes for health in await runner.backends()]
    assert Counter(record.state for record in records) == {"succeeded": 40}
    victims = [record.attempts[0] for record in records if len(record.attempts) > 1]
    starts = [task.start for task in slurm.tasks if task.node == "n1"]
    assert (bad.name, 3 <= len(victims) == len(starts) < 30, max(starts) < bad.since + 1) == ("n1", True, True)
    assert {(attempt.cause, attempt.certainty) for attempt in victims} == {("transient", "probable")}
    assert "node n1 fails jobs" in evidence(victims[0])


async def test_it_is_shown_lasts_over_a_restart_and_expires_also_for_queued_jobs(slurm):
    break_nodes(slurm, "n1", seconds=300)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(jobs(80))
        await asyncio.sleep(200)
        assert 'asyncrunner_bad_nodes{backend="hpc"} 1.0' in await runner.metrics()
    assert "Avoiding node n1 of hpc until" in cli("status").stdout
    break_nodes(slurm, seconds=300)
    mended_at = time.time()
    async with Runner(slurm.config()) as runner:
        assert await bad_nodes(runner) == ["n1"]
        await runner.submit(job("late"))
        await asyncio.sleep(3700)
        assert await bad_nodes(runner) == []
    assert (
        min(task.start for task in slurm.tasks if task.node == "n1" and (task.start or 0) > mended_at) - mended_at
        > 3300
    )


async def test_with_no_runner_it_is_not_shown_beyond_its_end(slurm):
    break_nodes(slurm, "n1")
    await run_all(slurm.config(), jobs(20))
    async with StateFolder() as folder:
        before = await bad_nodes(folder)
        await asyncio.sleep(3600)
        assert (before, await bad_nodes(folder)) == (["n1"], [])


@pytest.mark.parametrize(("share", "avoided"), [("20%", 1), ("50%", 2)])
async def test_only_a_share_of_the_nodes_is_avoided(slurm, share, avoided):
    break_nodes(slurm, "n1", "n2", nodes={"n1": 2, "n2": 2, "n3": 20, "n4": 20})
    async with Runner(slurm.config({"max_bad_nodes": share})) as runner:
        await runner.submit_many(jobs(100))
        states = {(await runner.wait(f"j{n}")).state for n in range(100)}
        assert (states, len(await bad_nodes(runner))) == ({"succeeded"}, avoided)


async def test_it_can_be_turned_off(slurm):
    break_nodes(slurm, "n1")
    records = await run_all(slurm.config({"avoid_bad_nodes": "never"}), jobs(20))
    assert ({len(record.attempts) for record in records}, slurm.calls["update"]) == ({1}, 0)


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
async def test_jobs_that_fail_everywhere_condemn_no_node(slurm, share):
    doomed = {f"j{n}" for n in range(300) if random.Random(n).random() < share}
    slurm.nodes, slurm.fate = NODES, lambda task: AT_ONCE if task.name in doomed else Fate(after=8)
    records = await run_all(slurm.config(), jobs(300))
    assert {record.name for record in records if record.state == "failed"} == doomed
    assert ({len(record.attempts) for record in records}, slurm.calls["update"]) == ({1}, 0)


async def test_a_tool_that_fails_wherever_it_runs_is_not_like_one_that_succeeds(slurm):
    slurm.nodes, slurm.fate = {"n1": 10, "n2": 10}, lambda task: AT_ONCE if task.name[0] == "j" else Fate()
    records = await run_all(slurm.config(), [*jobs(10, tool="bad"), *(job(f"k{n}", tool="good") for n in range(10))])
    assert [(record.state, len(record.attempts)) for record in records[:10]] == [("failed", 1)] * 10


async def test_a_node_is_cleared_when_its_victims_fail_elsewhere_too(slurm):
    slurm.nodes, slurm.fate = {"n1": 5, "n2": 20}, lambda task: AT_ONCE if int(task.name[1:]) < 5 else Fate()
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(jobs(25))
        records = [await runner.wait(f"j{n}") for n in range(5)]
        assert [column(record, "cause") for record in records] == [["transient", "error"]] * 5
        assert await bad_nodes(runner) == []


async def test_a_failure_in_doubt_says_so_is_reported_within_a_minute_and_can_be_cancelled(slurm):
    slurm.nodes = {"n1": 2, "n2": 1}
    slurm.fate = lambda task: AT_ONCE if task.name in ("j0", "j1") else Fate(after=1000)
    slurm.pending_reason = lambda task: "Priority" if task.name == "j3" else None
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(jobs(4))
        await asyncio.sleep(20)
        assert "whether node n1 is at fault" in (await runner.get("j0")).reason
        await runner.cancel("j1")
        await asyncio.sleep(3)
        assert (await runner.get("j1")).state == "cancelled"
        await asyncio.sleep(50)
        assert (await runner.get("j0")).state == "failed"


async def test_victims_that_took_a_while_to_fail_are_run_again_too(slurm):
    slurm.nodes = NODES
    slurm.fate = lambda task: Fate("FAILED", 1, after=60) if task.node == "n1" else Fate(after=1000)
    assert {record.state for record in await run_all(slurm.config(), jobs(24))} == {"succeeded"}
