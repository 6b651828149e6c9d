"""A hold after a restart of Slurm's controller: a release that it has forgotten, or a person's?"""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from asyncrunner import Runner
from asyncrunner.backends.shell.exit_record import MAX_RECORD
from tests.support.helpers import column, job, until, until_reason
from tests.support.simulated_slurm import FOREVER, Fate


@asynccontextmanager
async def just_released(slurm):
    slurm.fate, slurm.pending_reason = lambda task: FOREVER, lambda task: "Priority"
    async with Runner(slurm.config({"poll": "1s"}, d={"resubmit": []})) as runner:
        await runner.submit_many([job("a"), job("b")])
        await until(lambda: [task.reason for task in slurm.tasks] == ["Priority"] * 2)
        yield runner


def hold(*tasks, reason="JobHeldUser"):
    for task in tasks:
        task.reason = reason


async def restart(slurm, meanwhile=lambda: None, takes=30):
    slurm.down["squeue"] = "squeue: error: Unable to contact slurm controller (connect failure)\n"
    meanwhile()
    await asyncio.sleep(takes)
    slurm.booted_at = time.time()
    slurm.down.clear()


async def states_much_later(runner):
    await asyncio.sleep(3600)
    return [(await runner.get(name)).state for name in "ab"]


async def test_an_array_that_comes_back_held_is_removed_once_the_nodes_have_been_heard(slurm):
    async with just_released(slurm) as runner:
        await restart(slurm, lambda: hold(*slurm.tasks))
        records = [await runner.wait(name) for name in "ab"]
    assert [column(record, "cause") for record in records] == [["node_failure"]] * 2
    assert all(task.end >= slurm.booted_at + 59 for task in slurm.tasks)


@pytest.mark.parametrize(("codes", "cause"), [("", None), ("1 " * MAX_RECORD, "lost")], ids=["whole", "unreadable"])
async def test_a_forgotten_start_that_exited_0_is_a_success_only_with_its_whole_record(slurm, codes, cause):
    async with just_released(slurm) as runner:
        files = slurm.tasks[0].files
        slurm.files |= {f"{files}.exit": "started 1 node1\nexited 2 0\n", f"{files}.codes": codes}
        await restart(slurm, lambda: hold(*slurm.tasks))
        assert column(await runner.wait("a"), "cause") == [cause]


async def test_cancelling_one_of_its_jobs_does_not_leave_the_others_held(slurm):
    async with just_released(slurm) as runner:
        await restart(slurm, lambda: hold(*slurm.tasks))
        await until_reason(runner, "a", "JobHeldUser")
        slurm.finish(slurm.tasks[1], Fate("CANCELLED", by=" by 1001"))
        assert await states_much_later(runner) == ["failed", "cancelled"]


@pytest.mark.parametrize("sibling", ["queued", "running", "succeeded"])
async def test_a_hold_of_part_of_an_array_is_a_person_s(slurm, sibling):
    async with just_released(slurm) as runner:
        if sibling != "queued":
            slurm.start(slurm.tasks[1])
        if sibling == "succeeded":
            slurm.finish(slurm.tasks[1], Fate())
        await restart(slurm, lambda: hold(slurm.tasks[0]))
        assert await states_much_later(runner) == ["queued", sibling]


async def test_a_task_that_runs_proves_the_release_even_if_it_is_held(slurm):
    async with just_released(slurm) as runner:
        slurm.start(slurm.tasks[1])
        await restart(slurm, lambda: hold(*slurm.tasks))
        assert await states_much_later(runner) == ["queued", "running"]


async def test_a_hold_of_part_of_an_array_stays_a_person_s_when_the_rest_has_left_the_queue(slurm):
    async with just_released(slurm) as runner:
        await asyncio.sleep(1)
        slurm.start(slurm.tasks[1])
        slurm.finish(slurm.tasks[1], Fate())
        hold(slurm.tasks[0])
        await until_reason(runner, "a", "JobHeldUser")
        await restart(slurm, takes=400)  # longer than MinJobAge
        assert await states_much_later(runner) == ["queued", "succeeded"]


async def test_an_administrator_s_hold_is_left(slurm):
    async with just_released(slurm) as runner:
        await restart(slurm, lambda: hold(*slurm.tasks, reason="JobHeldAdmin"))
        assert await states_much_later(runner) == ["queued"] * 2


async def test_a_hold_that_was_seen_before_the_restart_is_a_person_s(slurm):
    async with just_released(slurm) as runner:
        await asyncio.sleep(1)
        hold(*slurm.tasks)
        await until_reason(runner, "a", "JobHeldUser")
        await restart(slurm)
        assert await states_much_later(runner) == ["queued"] * 2


async def test_a_hold_after_the_release_was_surely_saved_is_a_person_s(slurm):
    async with just_released(slurm) as runner:
        await asyncio.sleep(20)
        await restart(slurm, lambda: hold(*slurm.tasks))
        assert await states_much_later(runner) == ["queued"] * 2
