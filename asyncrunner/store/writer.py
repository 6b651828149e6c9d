"""Grouped commits.

Saving only notes a row. All that was noted while one commit ran goes into the next, as one transaction, so what is
saved between two awaits is stored together or not at all.
"""

import asyncio
import logging
import time
from collections import defaultdict
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.errors import StateError
from asyncrunner.model.placement import Placement
from asyncrunner.model.state import JobState
from asyncrunner.store import schema
from asyncrunner.store.database import Database

log = logging.getLogger("asyncrunner")

RETRY_S = 2
Row = dict[str, Any]


class Changes:
    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}
        self.rows: dict[sa.Table, dict[Any, Row | None]] = defaultdict(dict)  # by key; None deletes
        self.placements: dict[str, Placement] = {}  # that those rows refer to
        self.events: list[Row] = []

    def __bool__(self) -> bool:
        return bool(self.rows or self.events)

    def absorb(self, later: "Changes") -> None:
        self.jobs |= later.jobs
        self.placements |= later.placements
        for table, rows in later.rows.items():
            self.rows[table] |= rows
        self.events += later.events

    def write(self, connection: sa.Connection) -> None:
        placements = {key: {"key": key, "body": msgspec.json.encode(p.terms)} for key, p in self.placements.items()}
        now = time.time()
        for table, rows in (self.rows | {schema.placements: placements}).items():
            key = "name" if table is schema.jobs else table.primary_key.columns[0].name
            if stamped := [row | {"saved_at": now} for row in rows.values() if row]:
                connection.execute(Database.upsert(table, key, stamped[0]), stamped)
            if gone := [{"gone": each} for each, row in rows.items() if row is None]:
                connection.execute(table.delete().where(table.c[key] == sa.bindparam("gone")), gone)
        if self.events:
            connection.execute(schema.events.insert(), self.events)


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._noted = Changes()
        self._committing = Changes()
        self._waiting: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None
        self.problem: StateError | None = None  # while commits fail
        self.committed = asyncio.Event()  # set once, and replaced, at each commit

    @property
    def changes(self) -> Changes:
        """Add to these, and they will be committed."""
        self._task = self._task or asyncio.create_task(self._commit_all(), name="asyncrunner store")
        return self._noted

    def uncommitted(self, name: str) -> JobState | None:
        return self._noted.jobs.get(name) or self._committing.jobs.get(name)

    async def flush(self) -> None:
        """Return once all that was saved so far is on disk. After a StateError it is kept, and tried again."""
        if self._task:
            waiter = asyncio.get_running_loop().create_future()
            self._waiting.append(waiter)
            await waiter

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])

    async def _commit_all(self) -> None:
        while self._noted or self._waiting:
            self._committing, self._noted = self._noted, Changes()
            waiting, self._waiting = self._waiting, []
            try:
                if self._committing:
                    await self._database.write(self._committing.write)
            except Exception as error:
                if not self.problem:
                    log.error("%s; nothing is submitted until it can be written", error)
                self.problem = StateError(str(error))
                self._committing.absorb(self._noted)
                self._noted = self._committing
                _wake(waiting, StateError(str(error)))
                await asyncio.sleep(RETRY_S)
            else:
                self.problem, self._committing = None, Changes()
                _wake(waiting, None)
                self.committed.set()
                self.committed = asyncio.Event()
        self._task = None


def _wake(waiting: list[asyncio.Future[None]], error: StateError | None) -> None:
    for waiter in waiting:
        if waiter.done():
            continue
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)
