"""Jobs that come after others, and arrays that run a few at once."""

import asyncio

import pytest

from asyncrunner import Config, InputError, Runner, StateFolder
from asyncrunner.policy import chains
from tests.support.helpers import column, job, until_state, write
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate
from tests.test_backlog import count_writes, in_memory
from tests.test_dispatch import many

FAILS = Fate("FAILED", 1)


def started_after(slurm, later, earlier):
    return slurm.of(later)[-1].start >= max(task.end for name in earlier for task in slurm.of(name))


async def states(runner):
    return {record.name: record.state for record in await runner.jobs()}


@pytest.mark.parametrize("after", [["j0", "j1", "j2"], ["tool:t"], ["tasks"]])
async def test_a_job_starts_once_its_predecessors_have_succeeded_however_many_attempts_that_takes(slurm, after):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.name == "j0" and task.attempt < 3 else SUCCESS
    async with Runner(slurm.config()) as runner:
        records = await runner.submit_many([job("merge", after=after), *many(3, tool="t", array="tasks", memory="1G")])
        assert [record.name for record in records] == ["merge", "j0", "j1", "j2"]
        assert (await runner.wait("merge")).state == "succeeded"
    assert (len(slurm.of("j0")), len(slurm.of("merge"))) == (3, 1)
    assert started_after(slurm, "merge", ["j0", "j1", "j2"])


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (["j0"], "waiting for j0"),
        (["tool:t", "ended:j1"], "waiting for the jobs of tool t, j1 to end"),
        (["failed:j0", "j1", "j2", "j3", "j4"], "waiting for j0 to fail, j1, j2 and 2 more"),
    ],
)
async def test_it_shows_for_what_it_waits(slurm, after, reason):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([*many(5, tool="t"), job("merge", after=after)])
        await asyncio.sleep(100)
        record = await runner.get("merge")
    assert (record.state, record.reason, record.attempts) == ("waiting", reason, [])


async def test_a_failure_pauses_the_chain_at_once_and_a_retry_lets_it_go_on(slurm):
    slurm.fate = lambda task: FAILS if (task.name, task.attempt) == ("j0", 1) else Fate(after=1000)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([*many(2, tool="t"), job("merge", after=["tool:t"]), job("plot", after=["merge"])])
        assert (await runner.wait("plot")).reason == "merge is paused; this goes on once that is retried"
        assert (await runner.get("merge")).reason == "j0 has failed; this goes on once that is retried"
        assert await states(runner) == {"j0": "failed", "j1": "running", "merge": "paused", "plot": "paused"}
        await runner.retry("j0")
        assert (await runner.wait("plot")).state == "succeeded"
    assert started_after(slurm, "merge", ["j0", "j1"]) and started_after(slurm, "plot", ["merge"])


async def test_retrying_the_dependant_alone_does_not_start_it(slurm):
    slurm.fate = lambda task: FAILS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b", after=["a"])])
        await runner.wait("b")
        await runner.retry("b")
        assert (await runner.wait("b")).state == "paused"
    assert slurm.of("b") == []


async def test_taking_out_its_after_lets_a_paused_job_start(slurm):
    slurm.fate = lambda task: FAILS if task.name == "a" else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b", after=["a"])])
        await runner.wait("b")
    async with Runner(slurm.config(), resume=False) as runner:
        await runner.submit(job("b"))
        assert (await runner.wait("b")).state == "succeeded"
        await runner.submit(job("a"), again=True)
        await runner.wait("a")
    assert len(slurm.of("b")) == 1


async def test_a_retry_with_no_runner_reaches_the_dependants(slurm):
    slurm.fate = lambda task: FAILS if (task.name, task.attempt) == ("a", 1) else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b", after=["a"])])
        await runner.wait("b")
    async with StateFolder() as folder:
        await folder.retry("a")
    async with Runner(slurm.config()) as runner:
        assert (await runner.wait("b")).state == "succeeded"


@pytest.mark.parametrize(
    ("fates", "expected"),
    [
        ((SUCCESS, SUCCESS), {"ok": "succeeded", "any": "succeeded", "notok": "cancelled"}),
        ((FAILS, Fate(after=500)), {"ok": "paused", "any": "succeeded", "notok": "succeeded"}),
    ],
)
async def test_a_job_can_wait_for_any_end_or_for_a_failure(slurm, fates, expected):
    slurm.fate = lambda task: dict(zip(("j0", "j1"), fates, strict=True)).get(task.name, SUCCESS)
    after = {"ok": "tasks", "any": "ended:tasks", "notok": "failed:tasks"}
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([*many(2, array="tasks"), *(job(name, after=[each]) for name, each in after.items())])
        assert {name: (await runner.wait(name)).state for name in after} == expected
    assert all(started_after(slurm, name, ["j0", "j1"]) for name in after if expected[name] == "succeeded")


async def test_cancelling_a_paused_predecessor_is_an_end(slurm):
    slurm.fate = lambda task: FAILS if task.name == "a" else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b", after=["a"]), job("tidy", after=["ended:b"])])
        assert (await runner.wait("tidy")).state == "paused"
        await runner.cancel("b")
        assert (await runner.wait("tidy")).state == "succeeded"
        await runner.retry("a")
        await runner.wait("a")
        assert (await runner.get("b")).state == "cancelled"


async def test_rerunning_a_job_reruns_what_came_after_it_and_nothing_else(slurm):
    jobs = [*many(2, tool="t"), job("merge", after=["tool:t"]), job("plot", after=["merge"]), job("x", after=["j1"])]
    async with Runner(slurm.config()) as runner:
        for record in await runner.submit_many(jobs):
            await runner.wait(record.name)
    async with Runner(slurm.config(), resume=False) as runner:
        await runner.submit(jobs[0], again=True)
        await runner.wait("plot")
    assert {each.name: len(slurm.of(each.name)) for each in jobs} == {"j0": 2, "j1": 1, "merge": 2, "plot": 2, "x": 1}
    assert started_after(slurm, "merge", ["j0"]) and started_after(slurm, "plot", ["merge"])


@pytest.mark.parametrize("has_succeeded", [False, True])
async def test_a_dependant_in_flight_starts_anew_even_if_it_has_just_succeeded(slurm, has_succeeded):
    slurm.fate = lambda task: FOREVER if (task.name, task.attempt) == ("merge", 1) else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("merge", after=["a"])])
        await until_state(runner, "merge", "running")
        if has_succeeded:
            slurm.finish(slurm.of("merge")[0], SUCCESS)
        await runner.submit(job("a"), again=True)
        record = await runner.wait("merge")
    assert column(record, "cause") == [None if has_succeeded else "cancelled", None]
    assert started_after(slurm, "merge", ["a"])


async def test_a_new_sample_reruns_the_merge_that_is_submitted_with_it_but_no_other(slurm):
    merges = [job("merge", after=["tool:t"]), job("old", after=["tool:t"]), job("plot", after=["merge"])]
    async with Runner(slurm.config()) as runner:
        for jobs in ([*many(2, tool="t"), *merges], [merges[0], *many(3, tool="t")], [merges[0], *many(3, tool="t")]):
            await runner.submit_many(jobs)
            await runner.wait("old"), await runner.wait("plot")
    assert {each.name: len(slurm.of(each.name)) for each in merges} == {"merge": 2, "old": 1, "plot": 2}
    assert started_after(slurm, "merge", ["j2"])


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ([job("x"), job("y", after=["nope"])], r"\[1\].after: there is no job or array 'nope'"),
        ([job("y", after=["ended:tool:nope"])], "there is no job of tool 'nope'"),
        ([job("y", after=["y"])], r"wait for each other \(y after y\)"),
        ([job("x", after=["y"]), job("y", after=["x"])], "wait for each other"),
        ([job("y", tool="t", after=["tool:t"])], "wait for each other"),
        ([job("x"), job("y", tool="t", after=["b"])], r"\[1\].after: jobs would wait for each other"),
        ([job("a", tool="t", after=["b"])], "wait for each other"),
        ([job("y", at_once=2)], "at_once: it counts the jobs of an array"),
    ],
)
async def test_unknown_names_and_cycles_are_refused_and_nothing_is_submitted(slurm, jobs, message):
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a", tool="t"), job("b", after=["tool:t"])])
        with pytest.raises(InputError, match=message):
            await runner.submit_many(jobs)
        assert [(record.name, record.job.after) for record in await runner.jobs()] == [("a", None), ("b", ["tool:t"])]


async def test_two_jobs_can_change_places_in_one_submission(slurm):
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b", after=["a"])])
        await runner.wait("b")
        await runner.submit_many([job("a", after=["b"]), job("b")], again=True)
        assert [(await runner.wait(name)).state for name in "ab"] == ["succeeded"] * 2
    assert started_after(slurm, "a", ["b"])


async def test_predecessors_are_stored_first(slurm):
    write("jobs.yaml", "- {name: c, command: x, after: b}\n- {name: b, command: x, after: a}\n- {name: a, command: x}")
    async with Runner(slurm.config()) as runner:
        await runner.submit_file("jobs.yaml")
        assert list(await states(runner)) == ["a", "b", "c"]


async def test_it_holds_across_restarts_and_wakes_the_predecessors_that_were_left(slurm):
    config = slurm.config({"max_active": 1})
    async with Runner(config) as runner:
        await runner.submit_many([*many(3, tool="t"), job("merge", after=["tool:t"]), job("other")])
    async with Runner(config, resume=False) as runner:
        await runner.submit(job("plot", after=["merge"]))
        assert (await runner.wait("plot")).state == "succeeded"
    assert started_after(slurm, "merge", ["j0", "j1", "j2"]) and not slurm.of("other")


async def test_retention_keeps_a_job_for_as_long_as_one_that_comes_after_it(slurm):
    slurm.fate = lambda task: FAILS if (task.name, task.attempt) == ("j1", 1) else SUCCESS
    async with Runner(Config(backends={"hpc": {"type": "slurm", "ssh": "login"}}, retention="1h")) as runner:
        await runner.submit_many([*many(2, tool="t"), job("merge", after=["tool:t"]), job("other")])
        await asyncio.sleep(3 * 3600)
        assert await states(runner) == {"j0": "succeeded", "j1": "failed", "merge": "paused"}
        await runner.retry("j1")
        assert (await runner.wait("merge")).state == "succeeded"
        await asyncio.sleep(3 * 3600)
        assert await states(runner) == {}


async def test_a_job_after_many_is_neither_written_nor_often_looked_at_while_it_waits(slurm, monkeypatch):
    looks, usual = [], chains.judge
    monkeypatch.setattr(chains, "judge", lambda *given: looks.append(1) or usual(*given))
    async with Runner(slurm.config({"max_active": 5})) as runner:
        await runner.submit_many([*many(300, tool="t"), job("merge", after=["tool:t"])])
        assert (await runner.wait("merge")).state == "succeeded"
    assert len(looks) <= 5


async def test_many_jobs_after_one_wait_in_the_store(slurm, monkeypatch):
    monkeypatch.setattr("asyncrunner.engine.backlog.PAGE", 3)
    slurm.fate = lambda task: Fate(after=1000)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("index"), *many(50, after=["index"])])
        await until_state(runner, "index", "running")
        writes = count_writes()
        await asyncio.sleep(500)
        assert (in_memory(runner), writes()) == (4, {})
        assert {(await runner.wait(f"j{n}")).state for n in range(50)} == {"succeeded"}


async def test_an_array_runs_so_many_at_once_with_its_retries_and_across_a_restart(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 and task.name[-1] in "05" else Fate(after=30)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(many(20, array="tasks", at_once=3, memory="1G"))
        await until_state(runner, "j1", "running")
        assert (await runner.get("j9")).reason == "its array runs 3 at once"
        await runner.cancel(["j1", "j3", "j4"])
    async with Runner(slurm.config()) as runner:
        for n in range(20):
            await runner.wait(f"j{n}")
        assert (await runner.counts())["succeeded"] == 17
    assert slurm.most_active == 3


async def test_the_rest_of_a_chain_goes_on_when_a_paused_job_is_given_another_after(slurm):
    slurm.fate = lambda task: FAILS if task.name == "a" else SUCCESS
    async with Runner(slurm.config()) as runner:
        for n, after in enumerate([None, ["ended:a"]]):
            await runner.submit_many([job("a"), job(f"b{n}", after=["a"]), job(f"c{n}", after=[f"b{n}"])])
            assert (await runner.wait(f"c{n}")).state == "paused"
            await runner.submit(job(f"b{n}", after=after))
            assert (await runner.wait(f"c{n}")).state == "succeeded"


@pytest.mark.parametrize(("field", "key"), [("tool", "tool:t"), ("array", "t")])
async def test_it_does_not_wait_for_a_job_that_has_left_its_tool_or_array(slurm, field, key):
    slurm.fate = lambda task: FOREVER if task.name == "j1" else Fate(after=500)
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([*many(2, **{field: "t"}), job("merge", after=[key])])
        await until_state(runner, "j1", "running")
        await runner.submit(job("j1", **{field: "other"}))
        await asyncio.sleep(2000)
        assert (await runner.get("merge")).state == "succeeded"


async def test_failures_cost_nothing_to_a_job_that_waits_for_any_end(slurm, monkeypatch):
    slurm.fate, looks, usual = lambda task: FAILS, [], chains.judge
    monkeypatch.setattr(chains, "judge", lambda *given: looks.append(1) or usual(*given))
    async with Runner(slurm.config({"max_active": 5})) as runner:
        await runner.submit_many([*many(100, array="tasks"), job("tidy", after=["ended:tasks"])])
        await runner.wait("tidy")
    assert len(looks) <= 5


async def test_a_merge_is_rerun_for_a_sample_that_was_submitted_since_it_ran(slurm):
    merge = job("merge", after=["tool:t"])
    async with Runner(slurm.config()) as runner:
        for count in (2, 3, 3):
            for jobs in (many(count, tool="t"), [merge], [job("plot", after=["merge"])]):
                await runner.wait((await runner.submit_many(jobs))[-1].name)
    assert (len(slurm.of("merge")), len(slurm.of("plot"))) == (2, 2)
    assert started_after(slurm, "merge", ["j2"]) and started_after(slurm, "plot", ["merge"])


async def test_adding_to_the_end_of_a_chain_does_not_read_the_chain(slurm, monkeypatch):
    async with Runner(slurm.config()) as runner:
        await runner.submit_many([job("j0"), *(job(f"j{n + 1}", after=[f"j{n}"]) for n in range(5))])
        monkeypatch.delattr("asyncrunner.store.chains.predecessors")
        await runner.submit(job("last", after=["j5"]))
