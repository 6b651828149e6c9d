"""Grouped commits.

Saving only notes a row. All that was noted while one commit ran goes into the next, as one transaction, so what is
saved between two awaits is stored together or not at all.
"""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.errors import StateError
from asyncrunner.model.history import History
from asyncrunner.model.placement import Placement
from asyncrunner.model.state import JobState
from asyncrunner.store import schema
from asyncrunner.store.codec import encoder
from asyncrunner.store.database import Database, Work, among, insert_many, upsert

log = logging.getLogger("asyncrunner")

RETRY_S = 2
Row = dict[str, Any]


_JOB_COLUMNS = ("name", "tool", "state", "body", "saved_at")
_EVENT_COLUMNS = ("id", "time", "name", "state", "attempt", "cause", "reason")
_ENCODED_AT_ONCE = 2000


class Changes:
    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}
        self.histories: dict[str, History] = {}
        self.rows: dict[sa.Table, dict[str, Row | None]] = defaultdict(dict)  # by key; None deletes
        self.events: list[tuple[Any, ...]] = []  # but for the id
        self.edits: list[Work[None]] = []  # of rows that other processes write too
        self.placements: dict[str, Placement] = {}  # that what was encoded refers to
        self.encode = encoder(self.placements)
        self._unencoded: dict[str, JobState] = {}  # since a job often changes twice in a row
        self._job_rows: dict[str, tuple[Any, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self.jobs or self.histories or self.rows or self.events or self.edits)

    def add_job(self, job: JobState) -> None:
        self.jobs[job.name] = self._unencoded[job.name] = job
        if len(self._unencoded) > _ENCODED_AT_ONCE:
            self.settle()

    def settle(self) -> None:
        """Encode what is still an object, on the event loop, where it is changed."""
        while self.histories:
            tool, history = self.histories.popitem()
            self.rows[schema.histories][tool] = {"key": tool, "body": self.encode(history)}
        now, encode = time.time(), self.encode
        for name, job in self._unencoded.items():
            self._job_rows[name] = (name, job.spec.tool, job.state, encode(job), now)
        self._unencoded = {}

    def write(self, connection: sa.Connection) -> None:
        insert_many(connection, schema.jobs, _JOB_COLUMNS, list(self._job_rows.values()), "name")
        placements: dict[str, Row | None] = {
            key: {"key": key, "body": msgspec.json.encode(each.destination)} for key, each in self.placements.items()
        }
        now = time.time()
        for table, rows in (self.rows | {schema.placements: placements}).items():
            if stamped := [row | {"saved_at": now} for row in rows.values() if row]:
                upsert(connection, table, "key", stamped)
            for some in among(table.c.key, [key for key, row in rows.items() if row is None]):
                connection.execute(table.delete().where(some))
        if self.events:
            last = connection.exec_driver_sql("SELECT max(id) FROM events").scalar() or 0
            numbered = [(number, *event) for number, event in enumerate(self.events, last + 1)]
            insert_many(connection, schema.events, _EVENT_COLUMNS, numbered)
        for edit in self.edits:
            edit(connection)


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._noted = Changes()
        self._committing = Changes()
        self._numbers = itertools.count(1)
        self._waiting: list[asyncio.Future[None]] = []  # for what is noted
        self._served: list[asyncio.Future[None]] = []  # by the present commit
        self._task: asyncio.Task[None] | None = None
        self.problem: StateError | None = None  # while commits fail
        self.committed = asyncio.Event()  # set once, and replaced, at each commit
        # Asked within a commit's transaction. Over a network, one that seemed to fail may have been made.
        self.is_repeat: Callable[[sa.Connection, int], bool] = lambda connection, number: False

    @property
    def changes(self) -> Changes:
        """Add to these, and they will be committed."""
        if self._task is None:
            self._task = asyncio.create_task(self._commit_all(), name="asyncrunner store")
        return self._noted

    def uncommitted(self, names: set[str]) -> dict[str, JobState]:
        return {name: each.jobs[name] for each in (self._committing, self._noted) for name in each.jobs.keys() & names}

    async def flush(self) -> None:
        """Return once all that was saved so far is on disk. After a StateError it is kept, and tried again."""
        if self._task:
            waiter = asyncio.get_running_loop().create_future()
            (self._waiting if self._noted or not self._committing else self._served).append(waiter)
            await waiter

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            await self.discard()

    async def discard(self) -> None:
        """All that is not committed yet."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for waiting in (self._served, self._waiting):
            _wake(waiting, self.problem or StateError("the state was closed; repeat the request"))
        self._noted, self._committing, self._task, self.problem = Changes(), Changes(), None, None

    async def _commit_all(self) -> None:
        while self._noted or self._waiting:
            self._committing, self._noted = self._noted, Changes()
            self._served, self._waiting = self._waiting, []
            if self._committing:
                await self._commit(self._committing, next(self._numbers))
            self.problem, self._committing = None, Changes()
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
                changes.settle()
                return await self._database.write(write)
            except Exception as error:
                if not self.problem:
                    log.error("%s; nothing is submitted until it can be written", error)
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
