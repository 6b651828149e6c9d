"""Waiting jobs stay in the store, and behave as if they were all in memory."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from asyncrunner import Config, InputError, Runner, StateFolder
from tests.support.helpers import column, job, until, until_reason, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, TIMED_OUT, Fate
from tests.test_dispatch import many, states
from tests.test_long_life import rows


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr("asyncrunner.engine.backlog.PAGE", 3)
    monkeypatch.setattr("asyncrunner.engine.requests.JOBS_AT_ONCE", 7)


def in_memory(runner):
    return len(runner._engine._live.jobs)


def count_writes():
    """From now on, to any row of any table."""
    tables = [name for (name,) in rows("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sq%'")]
    with closing(sqlite3.connect(".asyncrunner/state.sqlite")) as connection:
        connection.execute("CREATE TABLE writes (target)")
        for table in tables:
            for verb in ("INSERT", "UPDATE", "DELETE"):
                note = f"INSERT INTO writes VALUES ('{table}')"
                connection.execute(f"CREATE TRIGGER {table}_{verb} AFTER {verb} ON {table} BEGIN {note}; END")
    return lambda: Counter(table for (table,) in rows("SELECT target FROM writes"))


async def test_jobs_are_paged_in_as_slots_come_free_and_keep_their_order(slurm):
    most = 0
    async with Runner(slurm.config({"max_active": 2, "poll": "5s"})) as runner:
        await runner.submit_many(many(50))
        while len(slurm.tasks) < 50:
            await asyncio.sleep(1)
            most = max(most, in_memory(runner))
        assert states([await runner.wait(f"j{n}") for n in range(50)]) == {("succeeded", 1)}
    assert (list(slurm.runs), most <= 7) == ([(f"j{n}", 1) for n in range(50)], True)


async def test_a_job_in_the_store_can_be_cancelled_amended_and_awaited(slurm):
    async with Runner(slurm.config({"max_active": 1}, d={}, other={"params": {"partition": "p"}})) as runner:
        await runner.submit_many(many(20))
        waiting = asyncio.create_task(runner.wait("j19"))
        await runner.cancel(["j15", "j16"])
        await runner.retry("j16")
        for memory in ("2G", "3G"):
            await runner.submit(job("j17", memory=memory))
        await runner.submit(job("j18", destination="other"))
        await waiting
        await asyncio.sleep(100)
        assert {state: n for state, n in (await runner.counts()).items() if n} == {"succeeded": 19, "cancelled": 1}
    assert (slurm.of("j15"), len(slurm.tasks)) == ([], 19)
    assert (slurm.of("j17")[0].memory_mb, slurm.of("j18")[0].options["partition"]) == (3072, "p")


async def test_an_error_in_the_last_part_of_a_large_submission_keeps_all_of_it_out(slurm):
    async with Runner(slurm.config()) as runner:
        await runner.submit(job("j19", command="other"))
        with pytest.raises(InputError, match=r"\[19\].name: a job with another command"):
            await runner.submit_many(many(20))
        assert len(await runner.jobs()) == 1


async def test_the_brake_reaches_jobs_in_the_store_at_once(slurm):
    slurm.fate = lambda task: Fate("FAILED", 1) if task.name.startswith("j") else FOREVER
    async with Runner(slurm.config({"max_active": 2}, d={"brake": {"share": 1, "of": 2}})) as runner:
        others = [job(f"other{n}") for n in range(10)]
        await runner.submit_many([*many(2, tool="t"), *others, *many(30, tool="t")[2:]])
        await until_state(runner, "j29", "paused")
        assert {state: n for state, n in (await runner.counts(tool="t")).items() if n} == {"failed": 2, "paused": 28}


async def test_jobs_wait_for_scouts_in_the_store(slurm):
    slurm.fate = lambda task: Fate(after=100) if task.memory_mb > 100 else OUT_OF_MEMORY
    async with Runner(slurm.config(d={"scouts": 1, "memory": "100M"})) as runner:
        await runner.submit_many(many(40, tool="t"))
        await until_reason(runner, "j39", "waiting for the scouts")
        assert in_memory(runner) <= 4
        assert column(await runner.wait("j39"), "memory_mb") == [200]


async def test_jobs_in_the_store_turn_to_another_backend_in_an_outage(slurm):
    backends = {name: {"type": "slurm", "ssh": name, "max_active": 2} for name in ("a", "b")}
    destinations = {name: {"backend": name, "tags": ["any"], "params": {"partition": name}} for name in backends}
    slurm.refuse = lambda options, size: options["partition"] == "a" and f"sbatch: error: {TIMED_OUT}"
    async with Runner(Config(backends=backends, destinations=destinations, default="any")) as runner:
        await runner.submit_many(many(40))
        async with asyncio.timeout(600):
            assert {(await runner.wait(f"j{n}")).backend for n in range(40)} == {"b"}


async def test_a_command_that_stands_in_for_the_runner_reads_no_waiting_job(slurm, monkeypatch):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config({"max_active": 2})) as runner:
        await runner.submit_many(many(40))
    read = set()
    monkeypatch.setattr("asyncrunner.store.store.sharing", lambda jobs: [read.add(each.name) or each for each in jobs])
    async with StateFolder() as folder:
        assert states(await folder.cancel("j30")) == {("cancelled", 0)}
    assert read == {"j0", "j1", "j30"}


async def test_without_resume_a_reload_wakes_only_the_jobs_that_were_submitted_again(slurm):
    config = slurm.config({"max_active": 1})
    async with Runner(config) as runner:
        await runner.submit_many(many(20))
    async with Runner(config, resume=False) as runner:
        await runner.submit_many(many(20)[10:])
        await runner.reload(config)
        await runner.wait("j19")
        assert [each.name for each in await runner.jobs(state="waiting")] == [f"j{n}" for n in range(1, 10)]


async def test_reloading_an_unchanged_config_writes_nothing(slurm):
    slurm.fate = lambda task: FOREVER
    tagged = {name: {"tags": ["any"], "env": {"AT": name}} for name in "ab"}
    async with Runner(slurm.config({"max_active": 5}, **tagged)) as runner:
        await runner.submit_many(many(30, destination="any", tool="t"))
        await asyncio.sleep(30)
        writes = count_writes()
        await runner.reload(slurm.config({"max_active": 5}, **tagged))
        await asyncio.sleep(30)
        assert (writes(), in_memory(runner) <= 8) == ({}, True)
        await runner.reload(slurm.config({"max_active": 5}, a={"tags": ["any"], "memory": "2G"}))
        await asyncio.sleep(30)
        assert (writes()["statuses"], writes()["jobs"]) == (25, 0)


async def test_a_reload_that_adds_a_member_to_a_tag_gives_it_waiting_jobs(slurm):
    def config(names):
        backends = {name: {"type": "slurm", "ssh": name, "max_active": 2} for name in names}
        destinations = {name: {"backend": name, "tags": ["any"]} for name in names}
        return Config(backends=backends, destinations=destinations, default="any")

    slurm.fate = lambda task: FOREVER
    async with Runner(config("a")) as runner:
        await runner.submit_many(many(60))
        await runner.reload(config("ab"))
        await until(lambda: len(slurm.tasks) == 4)


async def test_the_end_of_one_scout_among_several_reads_no_waiting_job(slurm, monkeypatch):
    slurm.fate = lambda task: (
        Fate("FAILED", 1, after=50) if task.name == "j1" else Fate(after=50 * len(slurm.runs) + 50)
    )
    async with Runner(slurm.config(d={"scouts": 3})) as runner:
        await runner.submit_many(many(60, tool="t"))
        await until_reason(runner, "j59", "waiting for the scouts")
        read = []
        monkeypatch.setattr("asyncrunner.store.store.sharing", lambda jobs: [read.append(1) or each for each in jobs])
        await asyncio.sleep(170)
        assert ([task.name for task in slurm.tasks], read) == (["j0", "j1", "j2", "j3"], [])
        assert (await runner.wait("j4")).state == "succeeded"


async def test_jobs_with_a_pipeline_have_batches_of_their_own(slurm):
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job(f"j{n}", command="true | true" if n % 2 else "true") for n in range(4)])
        await until(lambda: len(slurm.tasks) == 4)
    assert [task.name for task in slurm.tasks if task.job_id == slurm.of("j0")[0].job_id] == ["j0", "j2"]


async def test_a_spec_is_written_once(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    async with Runner(slurm.config()) as runner:
        writes = count_writes()
        await runner.submit(job(memory="1G"))
        assert (len((await runner.wait("j")).attempts), writes()["jobs"]) == (2, 1)


async def test_long_commands_go_in_smaller_batches(slurm, monkeypatch):
    monkeypatch.setattr("asyncrunner.engine.stages.batch.LARGEST_SCRIPT", 2500)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(6, command=f": {'x' * 1000}"))
        await until(lambda: len(slurm.tasks) == 6)
    assert list(Counter(task.job_id for task in slurm.tasks).values()) == [3, 3]


async def test_a_name_is_known_whether_it_came_before_or_after_the_stored_ones_were_read(slurm):
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(10))
        await runner.wait("j9")
    for count in (20, 150, 150):
        async with Runner(slurm.config()) as runner:
            for _ in range(2):
                await asyncio.gather(*map(runner.submit, many(count)))
                assert states([await runner.wait(f"j{n}") for n in range(count)]) == {("succeeded", 1)}
    assert len(slurm.tasks) == 150
