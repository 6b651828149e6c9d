"""Grouped commits.

Saving only notes a row. All that was noted while one commit ran goes into the next, as one transaction, so what is
saved between two awaits is stored together or not at all.
"""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import Deposed, StateError
from asyncrunner.model.history import History
from asyncrunner.model.placement import Placement
from asyncrunner.model.state import JobState
from asyncrunner.store import events, schema
from asyncrunner.store.codec import encoder, progress_of
from asyncrunner.store.database import Database, Work
from asyncrunner.store.statements import Row, add_to_counts, among, insert_many, replace_many, upsert

log = logging.getLogger("asyncrunner")

RETRY_S = 2
_ENCODED_AT_ONCE = 1000


class Changes:
    """What one commit writes."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.jobs: dict[str, JobState] = {}
        self.histories: dict[str, History] = {}
        self.rows: dict[sa.Table, dict[str, dict[str, Any] | None]] = defaultdict(dict)  # by key; None deletes
        self.events: list[events.Stored] = []
        self.failures: list[Row] = []
        self.counts: dict[tuple[str | None, str], int] = defaultdict(int)  # to add, by tool and state
        self.dependencies: dict[int, list[str]] = {}  # all the keys of each of these jobs
        self.edits: list[Work[None]] = []  # of rows that other processes write too
        self._placements: dict[str, Placement] = {}  # those that the encoded rows refer to
        self.encode = encoder(self._placements)
        self._unencoded: dict[str, JobState] = {}  # encoded late, since a job often changes twice in a row
        self._specs: dict[int, Row] = {}
        self._statuses: dict[int, Row] = {}

    def __bool__(self) -> bool:
        return bool(self.jobs or self.histories or self.rows or self.events or self.edits)

    def add_spec(self, job: JobState) -> None:
        self._specs[job.id] = (
            job.id,
            job.name,
            job.tool,
            job.origin,
            job.submitted_at,
            self.encode(job.spec),
            job.array,
        )

    def add_status(self, job: JobState) -> None:
        self.jobs[job.name] = self._unencoded[job.name] = job
        if len(self._unencoded) > 2 * _ENCODED_AT_ONCE:  # the latest are the likeliest to change again
            self._encode([self._unencoded.pop(name) for name in list(self._unencoded)[:_ENCODED_AT_ONCE]])

    def encode_all(self) -> None:
        """Must run on the event loop, since that is where the objects are changed."""
        while self.histories:
            tool, history = self.histories.popitem()
            self.rows[schema.histories][tool] = {"key": tool, "body": self.encode(history)}
        self._encode(self._unencoded.values())
        self._unencoded = {}

    def _encode(self, jobs: Iterable[JobState]) -> None:
        now, encode, counts = self._clock.now(), self.encode, self.counts
        for job in jobs:
            self._statuses[job.id] = (job.id, job.state, str(job.step), encode(progress_of(job)), now)
            if job.counted_state:
                counts[job.counted_tool, job.counted_state] -= 1
            job.counted_tool, job.counted_state = job.tool, job.state
            counts[job.counted_tool, job.state] += 1

    def write(self, connection: sa.Connection) -> None:
        for table, rows in ((schema.jobs, self._specs), (schema.statuses, self._statuses)):
            replace_many(connection, table, table.c.keys(), list(rows.values()))
        add_to_counts(connection, self.counts)
        for some in among(schema.dependencies.c.job, self.dependencies):
            connection.execute(schema.dependencies.delete().where(some))
        keys = [(job, key) for job, keys in self.dependencies.items() for key in keys]
        insert_many(connection, "dependencies", ("job", "key"), keys)
        placements: dict[str, dict[str, Any] | None] = {
            key: {"key": key, "body": msgspec.json.encode(each.destination)} for key, each in self._placements.items()
        }
        now = self._clock.now()
        for table, by_key in (self.rows | {schema.placements: placements}).items():
            if stamped := [row | {"saved_at": now} for row in by_key.values() if row]:
                upsert(connection, table, stamped)
            for some in among(table.c.key, [key for key, row in by_key.items() if row is None]):
                connection.execute(table.delete().where(some))
        if self.events:
            events.append(connection, self.events)
        insert_many(connection, "failures", ("time", "cause"), self.failures)
        for edit in self.edits:
            edit(connection)


class Writer:
    """Commits what is noted, one transaction after another, and repeats one that fails."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._noted = Changes(clock)
        self._committing = Changes(clock)
        self._numbers = itertools.count(1)
        self._waiting: list[asyncio.Future[None]] = []  # flushes that wait for the next commit
        self._served: list[asyncio.Future[None]] = []  # flushes that wait for the commit under way
        self._overlaps: dict[object, list[Changes]] = {}  # for each read under way, the changes that it may miss
        self._task: asyncio.Task[None] | None = None
        self.problem: StateError | None = None  # while commits fail
        self.committed = asyncio.Event()  # set once, and replaced, at each commit
        # Asked within a commit's transaction. Over a network, one that seemed to fail may have been made.
        self.is_repeat: Callable[[sa.Connection, int], bool] = lambda connection, number: False

    @property
    def changes(self) -> Changes:
        """Reading this schedules a commit of whatever is added."""
        if self._task is None:
            self._task = asyncio.create_task(self._commit_all(), name="asyncrunner store")
        return self._noted

    @contextmanager
    def overlapping(self) -> Iterator[list[Changes]]:
        """The changes that a read within this block may not see, the oldest first."""
        self._overlaps[key := object()] = [self._committing, self._noted]
        try:
            yield self._overlaps[key]
        finally:
            del self._overlaps[key]

    async def flush(self, *, all_but_noted: bool = False) -> None:
        """Returns once all that was saved is on disk. After a StateError the changes are kept, and tried again."""
        if self._task:
            waiter = asyncio.get_running_loop().create_future()
            needs_next = not self._committing or (self._noted and not all_but_noted)
            (self._waiting if needs_next else self._served).append(waiter)
            await waiter

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            await self.discard()

    async def discard(self) -> None:
        """Drops the changes that are not committed."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for waiting in (self._served, self._waiting):
            _wake(waiting, self.problem or StateError("the state was closed; repeat the request"))
        self._noted, self._committing, self._task, self.problem = Changes(self._clock), Changes(self._clock), None, None

    async def _commit_all(self) -> None:
        while self._noted or self._waiting:
            self._committing, self._noted = self._noted, Changes(self._clock)
            self._served, self._waiting = self._waiting, []
            for overlap in self._overlaps.values():
                overlap.append(self._noted)
            if self._committing:
                await self._commit(self._committing, next(self._numbers))
            self.problem, self._committing = None, Changes(self._clock)
            _wake(self._served, None)
            self.committed.set()
            self.committed = asyncio.Event()
        self._task = None

    async def _commit(self, changes: Changes, number: int) -> None:
        def write(connection: sa.Connection) -> None:
            if not self.is_repeat(connection, number):
                changes.write(connection)

        while True:
            try:
                changes.encode_all()
                return await self._database.write(write)
            except Exception as error:
                if not self.problem and not isinstance(error, Deposed):  # the engine logs Deposed
                    is_ours = not isinstance(error, StateError)
                    log.error("%s; nothing is submitted until it can be written", error, exc_info=is_ours)
                self.problem = StateError(str(error))
            for waiting in (self._served, self._waiting):
                _wake(waiting, self.problem)
            await asyncio.sleep(RETRY_S)


def _wake(waiting: list[asyncio.Future[None]], error: StateError | None) -> None:
    for waiter in waiting:
        if waiter.done():
            continue
        if error:
            waiter.set_exception(StateError(str(error)))
        else:
            waiter.set_result(None)
    waiting.clear()
