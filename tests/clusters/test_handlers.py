"""Several runners on real PostgreSQL, with the simulated Slurm and a virtual clock."""

import asyncio
import json
import os
import sqlite3
import time
from collections import Counter
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

import psycopg
import pytest

from asyncrunner import Client, Config, Destination, InputError, Runner, StateError, StateFolder, migrate
from asyncrunner.sidecar.server import serving
from asyncrunner.store.database import Database
from tests.support.helpers import column, job, until, until_reason, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate, Task

SLURM = {"type": "slurm", "ssh": "login", "workdir": "/jobs", "poll": "1s"}


@pytest.fixture
def handler(postgres):
    def handler(name, backends=None, state=None, **keys):
        config = Config(backends=backends or {"hpc": SLURM}, database=postgres.url, **keys)
        return Runner(config, state or name, handler=name)

    return handler


class Cut:
    """Comes between one runner and the database, as a freeze or a broken network would."""

    def __init__(self, runner):
        self.database, self._is_open = runner._store._database, asyncio.Event()

    def __enter__(self):
        async def stalled(*arguments):
            await self._is_open.wait()
            return await Database._on(self.database, *arguments)

        self.database._on = stalled
        return self

    def __exit__(self, *_):
        self._is_open.set()
        del self.database._on


async def met(*runners):
    await until(lambda: all(len(runner._store.roster.live) == len(runners) for runner in runners))


async def all_events(runner):
    last, events = await runner.last_event_id(), []
    async for event in runner.events():
        events.append(event)
        if event.id == last:
            break
    return events


async def test_jobs_spread_within_one_max_active_and_either_answers_for_all(slurm, handler, postgres):
    limited = {"hpc": SLURM | {"max_active": 7}}
    async with handler("a", limited) as a, handler("b", limited) as b:
        await met(a, b)
        jobs = [job(f"j{n}") for n in range(40)]
        await asyncio.gather(a.submit_many(jobs), b.submit_many(jobs))
        records = await asyncio.gather(*(b.wait(each.name) for each in jobs))
        assert Counter((each.state, each.attempts[0].handler) for each in records) == {
            ("succeeded", "a"): 20,
            ("succeeded", "b"): 20,
        }
        assert (len(slurm.tasks), slurm.most_active) == (40, 7)
        events = await all_events(a)
        assert events == await all_events(b)
        assert [event.id for event in events] == list(range(1, 4 * 40 + 1))
        assert [(each.handler, each.name) for each in await a.backends()] == [("a", "hpc"), ("b", "hpc")]
        await until(lambda: not postgres.rows("SELECT * FROM claims"))


async def test_orders_reach_the_handler_that_has_the_job(slurm, handler):
    slurm.fate = lambda task: FOREVER if task.attempt == 1 else SUCCESS
    async with handler("a", {"other": SLURM}) as a, handler("b") as b, StateFolder("a") as folder:
        await met(a, b)
        with pytest.raises(InputError, match="no destination or tag 'nowhere'"):
            await a.submit(job(destination="nowhere"))
        await a.submit_many([job("one", destination="hpc"), job("two", destination=Destination(backend="hpc"))])
        for name in ("one", "two"):
            await until_state(a, name, "running")
        with pytest.raises(InputError, match="another command"):
            await a.submit(job("one", command="false"))
        await a.submit(job("one", destination="hpc", memory="3G"))
        cancelled = [*await a.cancel("one"), *await folder.cancel("two")]
        assert [(each.state, each.handler) for each in cancelled] == [("cancelled", "b")] * 2
        await a.retry("one")
        await folder.retry("two")
        assert [column(await a.wait(name), "memory_mb") for name in ("one", "two")] == [[None, 3072], [None, None]]
        assert column(await a.get("one"), "handler") == ["b", "b"]


async def test_a_rule_moves_a_job_to_its_handler_and_waits_for_one_that_alone_has_the_destination(slurm, handler):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    destinations = {
        "same": {"resubmit": [{"handler": "b"}]},
        "on": {"resubmit": [{"handler": "b", "destination": "big"}]},
    }
    b = handler("b", destinations={"big": {"memory": "9G"}})
    async with handler("a", destinations=destinations) as a:
        async with b:
            await met(a, b)
            await a.submit_many([job(f"j{n}", destination="same") for n in range(2)])
            records = [await a.wait(f"j{n}") for n in range(2)]
        assert sorted(column(each, "handler") for each in records) == [["a", "b"], ["b", "b"]]
        assert {"from": "a", "to": "b"} in [each.attempts[0].decision.changes.get("handler") for each in records]
        await until(lambda: a._store.roster.absent)
        await a.submit(job(destination="on"))
        await until_reason(a, "j", "waiting for the handler 'b'")
        async with b:
            record = await a.wait("j")
    assert (column(record, "handler"), column(record, "memory_mb")) == (["a", "b"], [None, 9216])


async def test_a_job_that_is_handed_back_while_its_id_is_still_in_the_backlog_goes_on(slurm, handler, monkeypatch):
    monkeypatch.setattr("asyncrunner.engine.backlog.PAGE", 1)
    slurm.fate = lambda task: FOREVER if task.name in ("j0", "blocker") else SUCCESS
    one_slot = SLURM | {"max_active": 1}
    async with handler("a", {"hpc": one_slot}) as a, handler("b", {"other": one_slot}) as b:
        await met(a, b)
        await b.submit(job("blocker", destination="other"))
        for jobs in ([job(f"j{n}", destination="hpc") for n in range(4)], [job("j3", destination="other")]):
            await a.submit_many(jobs)
            await asyncio.sleep(2)
        with monkeypatch.context() as patch:  # widens the time between two looks
            patch.setattr(a._store, "ids_handed_to_us", partial(asyncio.sleep, 0, []))
            await b.submit(job("j3", destination="hpc"))
            await a.cancel("j0")
            await asyncio.sleep(30)
        await until_state(a, "j3", "succeeded")


async def test_a_level_is_learned_from_all_handlers_jobs(slurm, handler):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.memory_mb < 200 else Fate(peak_mb=190)
    async with handler("a") as a, handler("b") as b:
        await met(a, b)
        for names in ("123", "45"):  # neither sees three failures of its own
            await a.submit_many([job(name, tool="t", memory="100M") for name in names])
            records = [await a.wait(name) for name in names]
            await asyncio.sleep(1)
        assert {(each.handler, *column(each, "memory_mb")) for each in records} == {("a", 200), ("b", 200)}
        assert (await a._store.histories())["t"].successes == 5


@pytest.mark.parametrize("moment", ["before sbatch", "after sbatch", "before release", "running"])
async def test_a_handler_that_comes_back_after_a_takeover_starts_and_writes_nothing(slurm, handler, moment):
    slurm.fate = lambda task: Fate(after=10)
    frozen, thawed = asyncio.Event(), asyncio.Event()

    async def freeze(call):
        answer = call() if moment in ("after sbatch", "running") else None
        cut.__enter__()
        frozen.set()
        await thawed.wait()
        return call() if answer is None and moment != "running" else answer

    async with handler("a") as a:
        cut = Cut(a)
        slurm.once["sbatch" if "sbatch" in moment else "release"].append(freeze)
        await a.submit_many([job(f"j{n}") for n in range(3)])
        await frozen.wait()
        since = time.time()
        async with handler("b") as b:
            await until(lambda: b._engine._live.jobs)
            assert 15 <= time.time() - since < 20
            records = [await b.wait(f"j{n}") for n in range(3)]
            assert {(each.state, len(each.attempts), each.handler) for each in records} == {("succeeded", 1, "b")}
            last = await b.last_event_id()
            cut.__exit__()
            thawed.set()
            await met(a, b)
            await asyncio.sleep(5)
            assert (await a.jobs(), await a.last_event_id()) == (records, last)
            await b.submit_many([job("x"), job("y")])
            assert {(await b.wait(name)).handler for name in "xy"} == {"a", "b"}
    assert not [task for task in slurm.tasks if task.state == "PENDING"], "duplicates are removed"


async def test_a_write_that_was_queued_before_a_takeover_is_refused_after_the_handler_is_back(slurm, handler, postgres):
    async with handler("a") as a:
        store, written = a._store, []
        with Cut(a) as cut:
            stale = asyncio.create_task(store._database.write(written.append))
            await asyncio.sleep(0)
            store._database._on = partial(Database._on, cut.database)  # later ones get through
            await store.roster.join()
        with pytest.raises(StateError, match="taken for dead"):
            await stale
        assert (written, store.roster.is_deposed) == ([], False)


async def test_a_reload_leaves_no_claim_on_jobs_that_have_ended(slurm, handler, postgres):
    async with handler("a") as a:
        await a.submit(job(destination="hpc"))
        async with a._engine._live.loading:  # so that the claim is not let go of first
            await until_state(a, "j", "succeeded")
            reloading = asyncio.create_task(a.reload(Config(backends={"hpc": SLURM}, database=postgres.url)))
            await a._engine._pipeline.halt()
        await reloading
        assert not postgres.rows("SELECT * FROM claims")


async def test_a_handler_that_stops_hands_over_at_once_but_only_to_one_with_the_backend(slurm, handler):
    slurm.fate = lambda task: FOREVER
    async with handler("c", {"other": SLURM}) as c:
        async with handler("a") as a:
            await a.submit(job())
            await until_state(a, "j", "running")
        await asyncio.sleep(5)
        assert (await c.get("j")).handler == "a"
        async with handler("b"):
            slurm.finish(slurm.tasks[0], SUCCESS)
            record = await asyncio.wait_for(c.wait("j"), 5)
    assert (record.state, record.handler, column(record, "handler")) == ("succeeded", "b", ["a"])


async def test_another_handlers_job_that_an_administrator_holds_is_no_duplicate(slurm, handler):
    slurm.pending_reason = lambda task: "JobHeldAdmin"
    async with handler("a") as a, handler("b") as b:
        await met(a, b)
        await a.submit_many([job("x"), job("y")])
        await asyncio.sleep(10)
        assert {(each.handler, each.state) for each in await a.jobs()} == {("a", "queued"), ("b", "queued")}


async def test_a_commit_whose_answer_was_lost_is_not_made_twice(slurm, handler, monkeypatch):
    usual, lost = Database.write, set()

    async def write(self, work):
        result = await usual(self, work)
        if "_commit" in repr(work) and work not in lost:
            lost.add(work)
            raise StateError("the connection broke")
        return result

    async with handler("a") as a, serving(a, "a"), Client(state="a") as client:
        with monkeypatch.context() as patch:
            patch.setattr(Database, "write", write)
            await client.submit(job(tool="t"))
            await until(lambda: slurm.tasks and slurm.tasks[0].end)
        await client.wait("j")
        states = [event.state for event in await all_events(a)]
        assert (states[:2], states[-1], len(set(states))) == (["waiting", "queued"], "succeeded", len(states))


async def test_an_outage_of_the_database_refuses_submissions_and_deposes_nobody(slurm, handler, postgres, caplog):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    async with handler("a") as a, handler("b") as b, serving(a, "a"), Client(state="a", patience=0) as client:
        await met(a, b)
        await a.submit_many([job("x"), job("y")])
        for name in "xy":
            await until_state(a, name, "running")
        with postgres.outage():
            with pytest.raises(StateError, match="cannot use the PostgreSQL database") as refusal:
                await client.submit(job("z"))
            await asyncio.sleep(60)
            assert len(slurm.tasks) == 2
        await asyncio.sleep(3)
        assert {tuple(column(await a.wait(name), "handler")) for name in "xy"} == {("a", "a"), ("b", "b")}
        assert len(await a.jobs()) == 2
    assert "silent" not in caplog.text
    assert postgres.url.split(":")[2].partition("@")[0] not in caplog.text + str(refusal.value), "the password"


async def test_what_cannot_work_is_refused_with_its_cure(slurm, handler, postgres):
    async def refusal(runner):
        with pytest.raises((InputError, StateError)) as raised:
            async with runner:
                pass
        return str(raised.value)

    async with handler("a") as a:
        assert "another `--handler`" in await refusal(handler("a", state="elsewhere"))
        assert "of type slurm" in await refusal(handler("b", {"hpc": {"type": "local"}}))
        with pytest.raises(InputError, match="2,000 bytes"):
            await a.submit(job("日" * 700))
        with pytest.raises(InputError, match="database: it cannot change"):
            await a.reload(slurm.config())
    assert "are in PostgreSQL" in await refusal(Runner(None, "a"))
    async with Runner(None, "plain"):
        pass
    assert "asyncrunner migrate" in await refusal(handler("a", state="plain"))
    ascii_only = postgres.new_database("ENCODING SQL_ASCII TEMPLATE template0")
    assert "createdb -E UTF8" in await refusal(Runner(Config(database=ascii_only), "c"))
    assert "does not exist" in await refusal(Runner(Config(database=f"{postgres.url}x"), "d"))
    assert "secret" not in await refusal(Runner(Config(database="postgresql://me:my@secret@127.0.0.1/x"), "e"))
    with pytest.raises(InputError, match="set `database`"):
        Runner(handler="a")


@pytest.mark.parametrize("number", [1, 2, 3])
async def test_a_stored_state_of_any_format_moves_whole(slurm, postgres, number):
    os.mkdir("state")
    with closing(sqlite3.connect("state/state.sqlite")) as connection:
        connection.executescript((Path(__file__).parents[1] / f"states/format-{number}.sql").read_text())

    async def contents():
        async with StateFolder("state") as folder:
            return await folder.jobs(), await all_events(folder), await folder._store.histories()

    before, config = await contents(), Config(database=postgres.url)
    assert await migrate(config, "state") == 6
    assert await contents() == before
    os.rename("state/state.sqlite.moved", "state/state.sqlite")  # as after a crash before the last step
    assert await migrate(config, "state") == 6
    assert await contents() == before


def restore_format_2(postgres, script=""):
    with psycopg.connect(postgres.url) as connection:
        connection.execute((Path(__file__).parents[1] / "states/format-2-postgresql.sql").read_text() + script)


async def test_a_database_of_the_last_release_is_converted_and_its_jobs_go_on(slurm, handler, postgres):
    restore_format_2(postgres)
    keys = {json.loads(body)["external_id"]: key for key, body in postgres.rows("SELECT key, body FROM batches")}
    for name, job_id, index in (("running", 101, 1), ("held-0", 103, 0), ("held-1", 103, 1)):
        options = {"chdir": f"/jobs/{keys[str(job_id)]}", "job-name": f"asyncrunner-{keys[str(job_id)]}"}
        slurm.tasks.append(Task(job_id, index, options, {"ASYNCRUNNER_JOB": name, "ASYNCRUNNER_ATTEMPT": "1"}))
    slurm.start(slurm.tasks[0])
    slurm.last_id, events = 200, postgres.rows("SELECT id, name, state FROM events ORDER BY id")
    async with handler("a") as a:
        await a.submit(job("new"))
        records = [await a.wait(each.name) for each in await a.jobs()]
        assert [(each.id, each.name, each.state) for each in await all_events(a)][: len(events)] == events
        assert {state: n for state, n in (await a.counts()).items() if n} == {"succeeded": 6, "paused": 1}
    ids = {each.name: column(each, "external_id") for each in records}
    assert [ids[name] for name in ("grown", "running", "held-1")] == [["101_0", "102"], ["101_1"], ["103_1"]]
    assert (records[0].job.labels, list(ids)[-1], len(slurm.tasks)) == ({"sample": "é"}, "new", 5)


async def test_a_database_is_not_converted_under_an_earlier_versions_handler(slurm, handler, postgres):
    restore_format_2(postgres, f"UPDATE handlers SET token = 'theirs', saved_at = {time.time()}")
    with pytest.raises(StateError, match="an earlier version"):
        await handler("a").__aenter__()
    assert postgres.rows("SELECT value FROM meta") == [("2",)]


async def test_jobs_in_flight_go_on_after_a_move(slurm, handler, postgres):
    slurm.fate = lambda task: Fate(after=20)
    limited = {"hpc": SLURM | {"max_active": 2}}
    async with AsyncExitStack() as stack:
        runner = await stack.enter_async_context(Runner(Config(backends=limited), "a"))
        await runner.submit_many([job(name) for name in "xyz"])
        await until_state(runner, "y", "running")
        with pytest.raises(StateError, match="another runner"):
            await migrate(Config(database=postgres.url), "a")
    await migrate(Config(database=postgres.url), "a")
    async with handler("a", limited) as a:
        await a.submit(job("new"))
        assert {(await a.wait(name)).state for name in ("x", "y", "z", "new")} == {"succeeded"}
        assert [each.name for each in await a.jobs()] == ["x", "y", "z", "new"]
    assert (len(slurm.tasks), slurm.most_active) == (4, 2)
    async with Runner(Config(backends=limited), "other") as runner:
        await runner.submit(job())
    with pytest.raises(StateError, match="has jobs already"):
        await migrate(Config(database=postgres.url), "other")


async def test_a_chain_holds_across_handlers_through_a_failure_a_retry_and_a_rerun(slurm, handler):
    slurm.fate = lambda task: Fate("FAILED", 1) if (task.name, task.attempt) == ("j1", 1) else Fate(after=20)
    tasks = [job(f"j{n}", tool="t") for n in range(4)]
    async with handler("a") as a, handler("b") as b:
        await met(a, b)
        await a.submit_many(tasks)
        await b.submit_many([job("merge", after=["tool:t"]), job("plot", after=["merge"])])
        assert (await a.wait("plot")).state == "paused"
        await a.retry("j1")
        await until_state(b, "merge", "running")
        for runner in (a, b):  # one of them has the merge, and the other has to ask for it
            await until_state(b, "merge", "running")
            await runner.submit(tasks[0], again=True)
            await until_state(b, "merge", "waiting")
        assert (await a.wait("plot")).state == "succeeded"
        assert column(await a.get("merge"), "cause") == ["cancelled", "cancelled", None]
    assert slurm.of("merge")[-1].start >= slurm.of("j0")[-1].end and len(slurm.of("plot")) == 1


async def test_an_array_that_runs_a_few_at_once_is_not_dealt_out(slurm, handler):
    async with handler("a") as a, handler("b") as b:
        await met(a, b)
        for record in await a.submit_many([job(f"j{n}", array="tasks", at_once=2) for n in range(8)]):
            assert (await b.wait(record.name)).state == "succeeded"
    assert slurm.most_active == 2


async def test_a_job_that_waits_on_another_handler_is_not_replaced_behind_its_back(slurm, handler):
    slurm.fate = lambda task: FOREVER
    async with handler("a") as a, handler("b") as b:
        await met(a, b)
        await a.submit_many([job("first"), job(after=["first"])])
        other = b if (await a.get("j")).handler == "a" else a
        with pytest.raises(InputError, match="another handler is about to start it as it was; cancel it"):
            await other.submit(job(command="new", after=["first"]), replace=True)
        await other.cancel("j")
        assert (await other.submit(job(command="new", after=["first"]), replace=True)).state == "waiting"
