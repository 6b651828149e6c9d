"""The store, on both databases."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from asyncrunner import Job, StateError
from asyncrunner.model.clock import Clock
from asyncrunner.model.history import History
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.records import BackendHealth
from asyncrunner.model.resources import NOTHING
from asyncrunner.model.state import Batch, Plan
from asyncrunner.policy import lifecycle
from asyncrunner.store import schema
from asyncrunner.store.database import Database
from asyncrunner.store.store import Listing, Request, Store
from tests.support.helpers import AWKWARD_TEXT

PLACEMENT = Placement(ResolvedDestination(name="d", backend="b", rules=(), max_attempts=1, env={"A": AWKWARD_TEXT}))


@pytest.fixture
def opened(either_database):
    @asynccontextmanager
    async def opened(as_runner=True):
        store = Store("state", either_database, Clock())
        await store.open(as_runner=as_runner)
        try:
            yield store
        finally:
            await store.close()

    return opened


def add(store, name, state="waiting", tool=None):
    job = lifecycle.admitted(name, Job(command=AWKWARD_TEXT, name=name, tool=tool), "/", 1.5)
    job.state, job.plan, job.reason = state, Plan(placement=PLACEMENT), "a\0b"
    store.add_job(job)
    store.add_event(job, 1_800_000_000.25, 1, "memory" if state == "failed" else None)
    return job


async def test_what_is_saved_comes_back_whole_and_in_order(opened):
    names = [AWKWARD_TEXT, "Z", "z", "100%_", *map(str, range(2000))]
    batch = Batch(key="k", backend="b", size=1, folder="/f", placement=PLACEMENT, request=NOTHING)
    async with opened() as store:
        for name in names:
            add(store, name)
        await store.flush()
        [changed] = (await store.jobs_named(["Z"])).values()
        changed.set_spec(Job(command="true", name="Z", tool="bwa"))
        changed.state = "failed"
        store.save_spec(changed, None)
        store.add_event(changed, 1_800_000_000.25, 1, "memory")
        store.add_failure(1_800_000_000.25, "memory")
        store.save_batch(batch)
        store.save_health(BackendHealth(name="b", problem="away"))
        store.change_history("bwa", History(successes=3), None, None)
    async with opened(as_runner=False) as store:
        jobs = await store.list_jobs(Listing(), list)
        assert [job.name for job in jobs] == names
        assert (jobs[0].spec.command, jobs[0].plan.placement.destination) == (AWKWARD_TEXT, PLACEMENT.destination)
        assert (await store.jobs_named([*names, "unknown"])).keys() == set(names)
        assert (await store.batches(["k"]))["k"].folder == "/f"
        assert [each.problem for each in await store.health()] == ["away"]
        assert await store.histories() == {"bwa": History(successes=3)}
        assert await store.list_jobs(Listing(), lambda jobs: sum(1 for _ in jobs)) == len(names)
        assert {state: n for state, n in (await store.counts(None)).items() if n} == {"waiting": 2003, "failed": 1}
        assert (await store.counts("bwa"))["failed"] == 1
        for search, found in (("z", ["z", "Z"]), ("%_", ["100%_"]), ("BW", ["Z"])):
            assert [
                job.name for job in await store.list_jobs(Listing(search=search, oldest_first=False), list)
            ] == found
        [period] = await store.failures(0, 60)
        assert (period.start, period.cause, period.count) == (1_800_000_000, "memory", 1)
        assert (await store.events(0, 1))[0].time == 1_800_000_000.25


async def test_a_commit_that_fails_is_repeated_and_leaves_no_gap_in_the_events(opened, monkeypatch):
    usual = Database.write

    async def failing_late(self, work):
        def work_in_vain(connection):
            work(connection)
            raise StateError("the disk is full")

        await usual(self, work_in_vain)

    monkeypatch.setattr("asyncrunner.store.writer.RETRY_S", 0.01)
    async with opened() as store:
        with monkeypatch.context() as patch:
            patch.setattr(Database, "write", failing_late)
            for name in "ab":
                add(store, name)
                with pytest.raises(StateError, match="full"):
                    await store.flush()
            assert await store.list_jobs(Listing(), list) == []
        while await store.last_event_id() < 2:
            await asyncio.sleep(0.01)
        assert [(event.id, event.name) for event in await store.events(0, 9)] == [(1, "a"), (2, "b")]


async def test_a_request_stays_until_each_of_its_names_is_served(opened):
    async with opened() as store, opened(as_runner=False) as guest:
        key = await guest.post(Request("cancel", ["a", "b"]))
        for served, left in (({"a"}, {key: Request("cancel", ["b"])}), ({"b"}, {})):
            store.mark_served(key, served)
            await store.flush()
            assert await guest.requests() == left


async def test_pruning_spares_live_jobs_their_destinations_and_the_last_event(opened):
    async with opened() as store:
        add(store, "live")
        add(store, "old", "failed")
        await store.flush()
        await store.pruning.forget_jobs(await store.pruning.ended_before(4e9), 4e9)
        await store.pruning.forget_the_rest(4e9)
    async with opened() as store:
        assert [(job.name, job.plan.placement.destination) for job in await store.list_jobs(Listing(), list)] == [
            ("live", PLACEMENT.destination)
        ]
        add(store, "new")
        await store.flush()
        assert [event.id for event in await store.events(0, 9)] == [2, 3]


async def test_a_newer_format_is_refused(opened):
    async with opened() as store:
        await store._database.write(lambda connection: connection.execute(schema.meta.update().values(value="99")))
    with pytest.raises(StateError, match=r"format 99.*upgrade"):
        async with opened():
            pass


@pytest.mark.parametrize("turns", range(1, 4))
async def test_a_cancellation_that_comes_with_the_answer_is_not_lost(opened, turns, monkeypatch):
    """A stage that missed it would keep its runner from stopping."""

    async def read_and_go_on():
        await store._database.read(lambda connection: None)
        await asyncio.sleep(1)

    async with opened() as store:
        answer = asyncio.get_running_loop().create_future()
        with monkeypatch.context() as patch:
            patch.setattr(store._database, "patience", 60)
            patch.setattr(asyncio.get_running_loop(), "run_in_executor", lambda *_: answer)
            task = asyncio.create_task(read_and_go_on())
            await asyncio.sleep(0)
        answer.set_result(None)
        for _ in range(turns - 1):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
