"""What the engine saves and asks. Saves return at once; `flush` waits until they are on disk."""

import asyncio
import itertools
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import msgspec
import sqlalchemy as sa

from asyncrunner.model.after import keys_in
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import Deposed
from asyncrunner.model.history import History, Lesson
from asyncrunner.model.outcome import Cause
from asyncrunner.model.records import BackendHealth, Event, FailureCount
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.script import Script
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job
from asyncrunner.model.state import LIVE_STATES, STATES, Batch, JobState, State
from asyncrunner.store import chains, events, schema, searching
from asyncrunner.store.codec import WHOLE_JOBS, Codec, sharing
from asyncrunner.store.database import Database
from asyncrunner.store.folder import Folder
from asyncrunner.store.names import NameFilter
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.pruning import Pruning
from asyncrunner.store.schema import IS_BEING_SUBMITTED
from asyncrunner.store.sqlite import Sqlite
from asyncrunner.store.statements import rows_with
from asyncrunner.store.writer import Writer

T = TypeVar("T")
Order = Literal["cancel", "retry", "amend", "unblock", "outdate", "forget"]

jobs, statuses = schema.jobs.c, schema.statuses.c
_WHOLE_JOBS = str(WHOLE_JOBS)
_LONG_READ = 1000  # jobs


class Listing(msgspec.Struct, frozen=True, kw_only=True):
    """Which jobs to list."""

    states: Collection[str] | None = None
    tool: str | None = None
    search: str | None = None  # in names, tools and commands
    past: int | None = None  # the id of the last job of the page before
    limit: int | None = None
    oldest_first: bool = True

    def query(self) -> sa.Select[Any]:
        query = WHOLE_JOBS.order_by(statuses.id if self.oldest_first else statuses.id.desc()).limit(self.limit)
        if self.states is not None:
            query = query.where(statuses.state.in_(self.states))
        if self.tool is not None:
            query = query.where(jobs.tool == self.tool)
        if self.past is not None:
            query = query.where(statuses.id > self.past if self.oldest_first else statuses.id < self.past)
        return query


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a user wants done to jobs that exist, or what follows from that for the jobs that come after them."""

    action: Order
    names: list[str]
    resources: Resources = NOTHING
    specs: dict[str, Job] = {}  # the new specs, for `amend`


class Store:
    """The store of a runner on SQLite, and of any process that only reads. Handlers use SharedStore."""

    handler: str | None = None
    may_have_chains = False

    def __init__(self, path: str | os.PathLike[str], url: str | None, clock: Clock) -> None:
        self.folder = Folder(path)
        self._clock = clock
        self._database: Database = Sqlite(self.folder) if url is None else Postgres(self.folder, url, clock)
        self._writer = Writer(self._database, clock)
        self._codec = Codec()
        self._ids: Iterator[int] = iter(())  # for new jobs
        self._names: NameFilter | None = None
        self._last_saved: dict[tuple[sa.Table, str], object] = {}  # backends and their health
        self.pruning = Pruning(self._database, self._codec, clock)

    async def open(self, *, as_runner: bool) -> None:
        try:
            await self._database.open(as_runner)
            if as_runner:
                self._ids = itertools.count(((await self._rows(sa.select(sa.func.max(jobs.id))))[0][0] or 0) + 1)
                self.may_have_chains |= await self._database.read(chains.has_any)
                self._names = None if self.handler else NameFilter(self._database)
        except BaseException:
            await self._database.close()
            raise

    async def close(self) -> None:
        try:
            await (self._writer.discard() if self.lost else self._writer.close())
        finally:
            await self._database.close()

    @property
    def lost(self) -> Deposed | None:
        """Why this runner can no longer use its SQLite file. Once it is set, `flush` and `check` raise it."""
        return self._database.lost

    async def discard(self) -> None:
        """Drops the changes that are not committed."""
        await self._writer.discard()

    async def flush(self, *, all_but_noted: bool = False) -> None:
        """With `all_but_noted`, only the commit that is under way is waited for."""
        self.check_not_deposed()
        await self._writer.flush(all_but_noted=all_but_noted)

    def check_not_deposed(self) -> None:
        if self.lost:
            raise Deposed(str(self.lost))

    async def check(self) -> None:
        """Raises StateError while commits fail."""
        if self._writer.problem or self.lost:
            await self.flush()

    @property
    def committed(self) -> asyncio.Event:
        """Set at our own next commit."""
        return self._writer.committed

    # Jobs

    def add_job(self, job: JobState) -> None:
        job.id = next(self._ids)
        if self._names:
            self._names.add(job.name)
        self.save_spec(job, None)

    def save_spec(self, job: JobState, earlier_after: list[str] | None) -> None:
        self._writer.changes.add_spec(job)
        if job.spec.after != earlier_after:
            self._writer.changes.dependencies[job.id], self.may_have_chains = keys_in(job.spec.after), True
        self.save_status(job)

    def save_status(self, job: JobState) -> None:
        self._writer.changes.add_status(job)

    async def jobs_named(self, names: Collection[str]) -> dict[str, JobState]:
        """As last saved, whether or not that is committed yet."""
        names = await self._names.maybe_known(names) if self._names else names
        return await self._latest("jobs.name", names, names) if names else {}

    async def jobs_numbered(self, ids: Collection[int]) -> list[JobState]:
        """As last saved, whether or not that is committed yet, in the order given."""
        found = await self._latest("statuses.id", ids, None)
        if len(found) < len(ids):  # a job whose first commit is still to come is known only by its name
            await self.flush()
            found = await self._latest("statuses.id", ids, None)
        by_id = {job.id: job for job in found.values()}
        return [by_id[each] for each in dict.fromkeys(ids) if each in by_id]

    async def _latest(self, column: str, keys: Collection[Any], names: Collection[str] | None) -> dict[str, JobState]:
        def fetch(connection: sa.Connection) -> dict[str, JobState]:
            rows = rows_with(connection, _WHOLE_JOBS, column, keys)
            return {job.name: job for job in sharing(self._codec.jobs(connection, rows))}

        with self._writer.overlapping() as unseen:
            found = await self._database.read(fetch)
        for changes in unseen:
            found |= {name: changes.jobs[name] for name in names or found if name in changes.jobs}
        return found

    async def ids_in_flight(self) -> Sequence[int]:
        """Only this runner's jobs, as in `ids_waiting` and `ids_not_started`."""
        return await self._own_ids(statuses.state.in_(("queued", "running"))) + await self._own_ids(IS_BEING_SUBMITTED)

    async def ids_waiting(self) -> Sequence[int]:
        """Includes the jobs that are being submitted."""
        return await self._own_ids(statuses.state == "waiting")

    async def ids_not_started(self, tool: str) -> Sequence[int]:
        is_of_tool = sa.exists().where(jobs.id == statuses.id, jobs.tool == tool).correlate(schema.statuses)
        return await self._own_ids(statuses.state.in_(("waiting", "queued")), is_of_tool)

    async def _own_ids(self, *conditions: Any) -> "array[int]":
        query = sa.select(statuses.id).where(*conditions).order_by(statuses.id).execution_options(yield_per=10_000)
        await self.flush()
        return await self._database.scan(lambda connection: array("q", connection.scalars(query)))

    async def states_of(self, names: Collection[str]) -> dict[str, State]:
        """As committed."""
        return await self._database.read(lambda connection: self._states_of(connection, filter(is_storable, names)))

    async def tasks(self, array: str) -> dict[str, State]:
        query = WHOLE_JOBS.with_only_columns(jobs.name, statuses.state).where(jobs.array_name == array)
        return dict(await self._rows(query.order_by(jobs.id)))

    async def still_live(self, names: Collection[str]) -> list[str]:
        await self.flush()
        states = await self.states_of(names)
        return [name for name in names if states.get(name) in LIVE_STATES]

    @staticmethod
    def _states_of(connection: sa.Connection, names: Iterable[str]) -> dict[str, State]:
        return dict(rows_with(connection, "SELECT name, state FROM jobs JOIN statuses USING (id)", "name", names))

    async def list_jobs(self, listing: Listing, consume: Callable[[Iterator[JobState]], T]) -> T:
        """`consume` runs off the event loop and gets a few at a time, since there may be millions."""
        query = listing.query().execution_options(yield_per=500)
        if text := listing.search:
            ids = await self._database.scan(
                lambda connection: searching.ids_with(connection, query, text, listing.limit)
            )
            are_those = statuses.id.in_(sa.bindparam("ids", ids, literal_execute=True))
            query = Listing(oldest_first=listing.oldest_first).query().where(are_those)
        run = (
            self._database.read
            if listing.limit is not None and listing.limit <= _LONG_READ + 1
            else self._database.scan
        )
        return await run(lambda connection: consume(self._codec.jobs(connection, connection.execute(query))))

    async def ask(self, query: Callable[[sa.Connection, Collection[str]], T], keys: Collection[str]) -> T:
        """Flushes, and then runs a query from `chains` or `searching`."""
        await self.flush()
        return await self._database.scan(lambda connection: query(connection, keys))

    async def has_jobs(self) -> bool:
        await self.flush()
        return any((await self.counts(None)).values())

    async def counts(self, tool: str | None) -> dict[State, int]:
        counts = schema.counts.c
        query = sa.select(counts.state, sa.func.sum(counts.jobs)).group_by(counts.state)
        if tool is not None:
            query = query.where(counts.tool == tool, counts.tool != "")
        return dict.fromkeys(STATES, 0) | {state: int(number) for state, number in await self._rows(query)}

    async def counts_by_tool(self) -> dict[str | None, dict[State, int]]:
        found: dict[str | None, dict[State, int]] = {}
        for tool, state, number in await self._rows(sa.select(schema.counts).where(schema.counts.c.jobs > 0)):
            found.setdefault(tool or None, dict.fromkeys(STATES, 0))[state] = number
        return found

    async def commands_without_a_name(self, most: int) -> tuple[list[str], bool]:
        return await self._database.scan(lambda connection: searching.commands_without_a_name(connection, most))

    def save_script(self, script: Script) -> None:
        self._put(schema.scripts, script.key, script)

    async def script(self, key: str) -> Script | None:
        rows = await self._rows(sa.select(schema.scripts.c.body).where(schema.scripts.c.key == key))
        return msgspec.json.decode(rows[0].body, type=Script) if rows else None

    # Events

    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None:
        reason = job.reason and _storable(job.reason)
        self._writer.changes.events.append((time, job.name, job.state, attempt, cause, reason))

    def add_failure(self, time: float, cause: Cause) -> None:
        self._writer.changes.failures.append((time, cause))

    async def events(self, after: int, limit: int) -> list[Event]:
        return await self._database.read(lambda connection: events.read(connection, after, limit))

    async def last_event_id(self) -> int:
        return await self._database.read(events.last_id)

    async def failures(self, since: float, step: float) -> list[FailureCount]:
        failures = schema.failures.c
        period = sa.func.floor(failures.time / step).label("period")
        query = sa.select(period, failures.cause, sa.func.count()).where(failures.time >= since)
        rows = await self._rows(query.group_by("period", "cause").order_by("period", "cause"))
        return [FailureCount(start=number * step, cause=cause, count=count) for number, cause, count in rows]

    # Batches and backends

    def save_batch(self, batch: Batch) -> None:
        self._put(schema.batches, batch.key, batch)

    async def batches(self, keys: Iterable[str]) -> dict[str, Batch]:
        return await self._database.read(lambda connection: self._codec.batches(connection, keys))

    async def batches_beginning(self, start: str) -> list[Batch]:
        """The batches whose keys begin with `start`."""
        await self.flush()
        key = schema.batches.c.key
        rows = await self._rows(sa.select(key).where(key.startswith(start, autoescape=True)))
        return list((await self.batches([each for (each,) in rows])).values())

    def save_backend(self, name: str, settings: BackendSettings) -> None:
        self._put_if_changed(schema.backends, name, settings)

    async def backends(self, decode: Callable[[bytes], BackendSettings]) -> dict[str, BackendSettings]:
        bodies = await self._documents(schema.backends, msgspec.Raw)
        return {name: decode(bytes(body)) for name, body in bodies.items()}

    def save_health(self, health: BackendHealth) -> None:
        health = msgspec.structs.replace(health, handler=self.handler)
        self._put_if_changed(schema.health, health_key(self.handler, health.name), health)

    def forget_health(self, backend: str) -> None:
        self._put_if_changed(schema.health, health_key(self.handler, backend), None)

    async def health(self) -> list[BackendHealth]:
        return list((await self._documents(schema.health, BackendHealth)).values())

    async def has_runner(self) -> bool:
        query = schema.live_handlers(self._clock.now())
        return await asyncio.to_thread(self.folder.runner) is not None or bool(await self._rows(query))

    # Slots

    async def reserve(self, pool: str, most: int, wanted: int, purpose: str = "") -> int:
        """Returns how many slots we may fill, until `end_reservation`. A lone runner gets all that it wants."""
        return wanted

    def end_reservation(self, pool: str, purpose: str = "") -> None:
        pass

    # Tools

    def change_history(self, tool: str, history: History, lesson: Lesson, job: JobState) -> None:
        """Saves `history`, to which the caller has applied `lesson` already."""
        self._writer.changes.histories[tool] = history

    async def histories(self) -> dict[str, History]:
        return await self._documents(schema.histories, History)

    # Requests from other processes

    async def post(self, request: Request) -> int:
        insert = schema.requests.insert().values(body=msgspec.json.encode(request))
        key: Any = await self._database.write(lambda connection: connection.execute(insert).inserted_primary_key)
        return int(key[0])

    async def requests(self) -> dict[int, Request]:
        """A runner asks every second, so this is also where an idle one learns that it is Deposed."""

        def fetch(connection: sa.Connection) -> dict[int, Request]:
            self._database.check_still_ours(connection)
            rows = connection.exec_driver_sql("SELECT id, body FROM requests ORDER BY id")
            return {key: msgspec.json.decode(body, type=Request) for key, body in rows}

        return await self._database.read(fetch)

    async def has_request(self, key: int) -> bool:
        return bool(await self._rows(sa.select(schema.requests.c.id).where(schema.requests.c.id == key)))

    def mark_served(self, request: int, names: Collection[str]) -> None:
        """Takes these names off the request. Any that remain are for other handlers."""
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
        changes.rows[table][key] = None if value is None else {"key": key, "body": changes.encode(value)}

    def _put_if_changed(self, table: sa.Table, key: str, value: object) -> None:
        if (table, key) not in self._last_saved or self._last_saved[table, key] != value:
            self._last_saved[table, key] = value
            self._put(table, key, value)

    async def _rows(self, query: sa.Executable) -> list[Any]:
        return await self._database.read(lambda connection: list(connection.execute(query)))

    async def _documents(self, table: sa.Table, kind: Any) -> dict[Any, Any]:
        query = sa.select(table.c.key, table.c.body).order_by(table.c.key)
        return await self._database.read(
            lambda connection: {key: msgspec.json.decode(body, type=kind) for key, body in connection.execute(query)}
        )


def health_key(handler: str | None, backend: str) -> str:
    return f"{handler}/{backend}" if handler else backend


def is_storable(name: str) -> bool:
    return "\0" not in name and (name.isascii() or _storable(name) == name)


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")
