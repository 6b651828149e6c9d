"""What the engine saves and asks. Saves return at once; `flush` waits until they are on disk."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, TypeVar

import msgspec
import sqlalchemy as sa

from asyncrunner.model.history import History, Lesson
from asyncrunner.model.outcome import Cause
from asyncrunner.model.records import BackendHealth, Event, FailureCount
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job
from asyncrunner.model.state import STATES, Batch, JobState, State
from asyncrunner.store import schema
from asyncrunner.store.codec import Codec, sharing
from asyncrunner.store.database import Database, bodies
from asyncrunner.store.folder import Folder
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.pruning import Pruning
from asyncrunner.store.sqlite import Sqlite
from asyncrunner.store.writer import Writer

T = TypeVar("T")
Order = Literal["cancel", "retry", "amend"]

# Counting each range of the index is several times quicker than grouping.
_COUNTS = sa.select(
    *(sa.select(sa.func.count()).where(schema.jobs.c.state == state).scalar_subquery() for state in STATES)
)


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    action: Order
    names: list[str]
    resources: Resources = NOTHING
    specs: dict[str, Job] = {}  # to amend to


class Store:
    """As it is, for the one runner of a SQLite file and for anyone who only looks. Handlers have a SharedStore."""

    handler: str | None = None

    def __init__(self, path: str | os.PathLike[str], url: str | None = None) -> None:
        self.folder = Folder(path)
        self._database: Database = Sqlite(self.folder) if url is None else Postgres(self.folder, url)
        self._writer = Writer(self._database)
        self._codec = Codec()
        self.pruning = Pruning(self._database, self._codec)

    async def open(self, *, as_runner: bool) -> None:
        try:
            await self._database.open(as_runner)
        except BaseException:
            await self._database.close()
            raise

    async def close(self) -> None:
        try:
            await self._writer.close()
        finally:
            await self._database.close()

    async def flush(self) -> None:
        await self._writer.flush()

    async def check(self) -> None:
        """Raises StateError while commits fail."""
        if self._writer.problem:
            await self.flush()

    @property
    def news(self) -> asyncio.Event:
        """Set at our own next commit."""
        return self._writer.committed

    # Jobs

    def save_job(self, job: JobState) -> None:
        self._writer.changes.add_job(job)

    async def jobs_named(self, names: Iterable[str]) -> dict[str, JobState]:
        """As last saved, whether or not that is committed yet."""
        wanted = set(names)
        recent = self._writer.uncommitted(wanted)
        older = list(wanted - recent.keys())
        found = await self._by_keys(JobState, schema.jobs.c.name, older) if older else []
        return {job.name: job for job in found} | recent

    async def jobs(
        self, states: Collection[str] | None, tool: str | None = None, limit: int | None = None
    ) -> list[JobState]:
        query = sa.select(schema.jobs.c.body).where(*_filters(states, tool)).order_by(schema.jobs.c.id).limit(limit)
        return await self._database.read(lambda connection: list(sharing(self._decoded(JobState, connection, query))))

    async def page(
        self,
        states: Collection[str] | None,
        tool: str | None,
        search: str | None,
        past: int | None,
        limit: int,
        oldest_first: bool,
    ) -> dict[int, JobState]:
        """By row."""
        jobs = schema.jobs.c
        query = sa.select(jobs.id, jobs.body).where(*_filters(states, tool)).limit(limit)
        query = query.order_by(jobs.id if oldest_first else jobs.id.desc())
        if search:
            query = query.where(sa.or_(*(each.icontains(search, autoescape=True) for each in (jobs.name, jobs.tool))))
        if past is not None:
            query = query.where(jobs.id > past if oldest_first else jobs.id < past)

        def fetch(connection: sa.Connection) -> dict[int, JobState]:
            decode = self._codec.decoder(JobState, connection)
            return {row: decode(body) for row, body in connection.execute(query).all()}

        return await self._database.read(fetch)

    async def fold_jobs(self, tool: str | None, fold: Callable[[Iterator[JobState]], T]) -> T:
        """Off the event loop, since there may be millions."""
        query = sa.select(schema.jobs.c.body).where(*_filters(None, tool)).order_by(schema.jobs.c.id)
        return await self._database.scan(lambda connection: fold(self._decoded(JobState, connection, query)))

    async def counts(self, tool: str | None) -> dict[State, int]:
        if tool is not None:
            query = sa.select(schema.jobs.c.state, sa.func.count()).where(*_filters(None, tool)).group_by("state")
            return dict.fromkeys(STATES, 0) | dict(await self._rows(query))
        return dict(zip(STATES, (await self._rows(_COUNTS))[0], strict=True))

    # Events

    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None:
        reason = job.reason and _storable(job.reason)
        self._writer.changes.events.append((time, job.name, job.state, attempt, cause, reason))

    async def events(self, after: int, limit: int) -> list[Event]:
        query = sa.select(schema.events).where(schema.events.c.id > after).order_by(schema.events.c.id).limit(limit)
        return [Event(**row._asdict()) for row in await self._rows(query)]

    async def last_event_id(self) -> int:
        return (await self._rows(sa.select(sa.func.max(schema.events.c.id))))[0][0] or 0

    async def failures(self, since: float, step: float) -> list[FailureCount]:
        events = schema.events.c
        period = sa.func.floor(events.time / step).label("period")
        query = sa.select(period, events.cause, sa.func.count()).where(events.cause.is_not(None), events.time >= since)
        rows = await self._rows(query.group_by("period", "cause").order_by("period", "cause"))
        return [FailureCount(start=number * step, cause=cause, count=count) for number, cause, count in rows]

    # Batches and backends

    def save_batch(self, batch: Batch) -> None:
        self._put(schema.batches, batch.key, batch)

    async def batches(self, keys: Iterable[str]) -> dict[str, Batch]:
        return {batch.key: batch for batch in await self._by_keys(Batch, schema.batches.c.key, list(keys))}

    def save_backend(self, name: str, settings: BackendSettings) -> None:
        self._put(schema.backends, name, settings)

    async def backends(self, decode: Callable[[bytes], BackendSettings]) -> dict[str, BackendSettings]:
        bodies = await self._documents(schema.backends, msgspec.Raw)
        return {name: decode(bytes(body)) for name, body in bodies.items()}

    def save_health(self, health: BackendHealth) -> None:
        health = msgspec.structs.replace(health, handler=self.handler)
        self._put(schema.health, health_key(self.handler, health.name), health)

    def forget_health(self, backend: str) -> None:
        self._writer.changes.rows[schema.health][health_key(self.handler, backend)] = None

    async def health(self) -> list[BackendHealth]:
        return list((await self._documents(schema.health, BackendHealth)).values())

    async def has_runner(self) -> bool:
        handlers = schema.handlers.c
        query = sa.select(handlers.key).where(handlers.token.is_not(None), handlers.saved_at > time.time() - 60)
        return await asyncio.to_thread(self.folder.runner) is not None or bool(await self._rows(query))

    # Slots

    async def reserve(self, pool: str, most: int, wanted: int) -> int:
        """Returns the slots that are ours to fill, until `end_reservation`. With one runner, that is all it wants."""
        return wanted

    def end_reservation(self, pool: str) -> None:
        pass

    # Tools

    def change_history(self, tool: str, history: History, lesson: Lesson, job: JobState) -> None:
        """`history` has had the lesson already."""
        self._writer.changes.histories[tool] = history

    async def histories(self) -> dict[str, History]:
        return await self._documents(schema.histories, History)

    # Requests from other processes

    async def post(self, request: Request) -> int:
        insert = schema.requests.insert().values(body=msgspec.json.encode(request))
        key: Any = await self._database.write(lambda connection: connection.execute(insert).inserted_primary_key)
        return int(key[0])

    async def requests(self) -> dict[int, Request]:
        return await self._documents(schema.requests, Request)

    def mark_served(self, request: int, names: Collection[str]) -> None:
        """Its other names are other handlers'."""
        is_it = schema.requests.c.id == request

        def strike_out(connection: sa.Connection) -> None:
            if body := connection.scalar(sa.select(schema.requests.c.body).where(is_it)):
                stored = msgspec.json.decode(body, type=Request)
                if left := [name for name in stored.names if name not in names]:
                    body = msgspec.json.encode(msgspec.structs.replace(stored, names=left))
                    connection.execute(schema.requests.update().where(is_it).values(body=body))
                else:
                    connection.execute(schema.requests.delete().where(is_it))

        self._writer.changes.edits.append(strike_out)

    # Shared parts

    def _put(self, table: sa.Table, key: str, value: object) -> None:
        changes = self._writer.changes
        changes.rows[table][key] = {"key": key, "body": changes.encode(value)}

    async def _rows(self, query: sa.Executable) -> list[Any]:
        return await self._database.read(lambda connection: list(connection.execute(query)))

    async def _documents(self, table: sa.Table, kind: Any) -> dict[Any, Any]:
        key_column = table.primary_key.columns[0]
        query = sa.select(key_column, table.c.body).order_by(key_column)
        return await self._database.read(
            lambda connection: {key: msgspec.json.decode(body, type=kind) for key, body in connection.execute(query)}
        )

    async def _by_keys(self, kind: type[T], column: sa.Column[Any], keys: list[str]) -> list[T]:
        return await self._database.read(lambda connection: self._among(kind, connection, column, keys))

    def _among(self, kind: type[T], connection: sa.Connection, column: sa.Column[Any], keys: Iterable[str]) -> list[T]:
        return list(map(self._codec.decoder(kind, connection), bodies(connection, column, keys)))

    def _decoded(self, kind: type[T], connection: sa.Connection, query: sa.Select[Any]) -> Iterator[T]:
        """A few at a time. What all the bodies took together would not be given back to the system."""
        return map(self._codec.decoder(kind, connection), connection.scalars(query.execution_options(yield_per=1000)))


def health_key(handler: str | None, backend: str) -> str:
    return f"{handler}/{backend}" if handler else backend


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")


def _filters(states: Collection[str] | None, tool: str | None) -> Iterator[sa.ColumnElement[bool]]:
    if states is not None:
        yield schema.jobs.c.state.in_(states)
    if tool is not None:
        yield schema.jobs.c.tool == tool
