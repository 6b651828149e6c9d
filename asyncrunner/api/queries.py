"""Looking at jobs: the part of the public API that a runner and a mere state folder share."""

import asyncio
import math
import os
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, suppress

from asyncrunner.api.log_reader import LogReader
from asyncrunner.backends.base import Backend
from asyncrunner.config import fields
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import AsyncrunnerError, InputError, UnknownJob, suggest, under
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.portions import portions
from asyncrunner.model.records import (
    LARGEST_PAGE,
    BackendHealth,
    Event,
    FailureCount,
    JobPage,
    JobRecord,
    Stream,
    ToolReport,
    record_of,
)
from asyncrunner.model.state import STATES, State
from asyncrunner.policy import reporting
from asyncrunner.store.store import Listing, Store, is_storable

EVENT_POLL_S = 0.25
EVENT_GATHERING_S = 0.05  # or each reader would cost a query for each commit
EVENTS_PER_QUERY = 1000
NAMES_PER_QUERY = 1000


class Queries(JobSource):
    """The methods that only read. JobSource says what each does."""

    def __init__(self, state: str | os.PathLike[str] = ".asyncrunner") -> None:
        self._state = state
        self._clock = Clock()
        self._opened: Store | None = None

    async def get(self, name: str) -> JobRecord:
        return (await self._records([name]))[0]

    async def jobs(
        self, *, state: State | Iterable[State] | None = None, tool: str | None = None, limit: int | None = None
    ) -> list[JobRecord]:
        listing = Listing(states=_states(state), tool=_searchable("tool", tool), limit=limit)
        return await (await self._current()).list_jobs(listing, lambda jobs: list(map(record_of, jobs)))

    async def page(
        self,
        *,
        state: State | Iterable[State] | None = None,
        tool: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
        oldest_first: bool = False,
    ) -> JobPage:
        if cursor is not None and not re.fullmatch(r"[0-9]{1,18}", cursor):
            raise InputError(f"{cursor!r} is not the `next` of a page; leave it out for the first page", "cursor")
        if not 1 <= limit <= LARGEST_PAGE:
            raise InputError(f"a page has from 1 to {LARGEST_PAGE:,} jobs; follow its `next` for more", "limit")
        listing = Listing(
            states=_states(state),
            tool=_searchable("tool", tool),
            search=_searchable("search", search),
            past=int(cursor) if cursor else None,
            limit=limit + 1,
            oldest_first=oldest_first,
        )
        found = await (await self._current()).list_jobs(listing, lambda jobs: {job.id: record_of(job) for job in jobs})
        ids = list(found)[:limit]
        return JobPage(jobs=[found[each] for each in ids], next=str(ids[-1]) if len(found) > limit else None)

    async def tasks(self, array: str) -> dict[str, State]:
        return await (await self._current()).tasks(array) if is_storable(array) else {}

    async def counts(self, *, tool: str | None = None) -> dict[State, int]:
        return await (await self._current()).counts(_searchable("tool", tool))

    async def report(self, *, tool: str | None = None) -> list[ToolReport]:
        return await (await self._current()).list_jobs(Listing(tool=_searchable("tool", tool)), reporting.by_tool)

    async def failures(self, *, since: float = 0, step: float = 3600) -> list[FailureCount]:
        if not 1 <= step < math.inf:
            raise InputError("it is in seconds, and at least 1", "step")
        return await (await self._current()).failures(since, step)

    async def backends(self) -> list[BackendHealth]:
        return await (await self._current()).health()

    async def last_event_id(self) -> int:
        return await (await self._current()).last_event_id()

    async def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        store = self._store
        while self._opened is store:
            committed = store.committed
            store.check_not_deposed()
            events = await store.events(after, EVENTS_PER_QUERY)
            if events and 0 < after < events[0].id - 1:
                raise InputError(
                    f"the events from {after + 1} to {events[0].id - 1} are pruned; "
                    "list the jobs as they are now, and go on from the last event id",
                    "after",
                )
            for event in events:
                yield event
                after = event.id
            if 0 < len(events) < EVENTS_PER_QUERY:
                await asyncio.sleep(EVENT_GATHERING_S)
            elif not events:
                with suppress(TimeoutError):
                    await asyncio.wait_for(committed.wait(), EVENT_POLL_S)

    async def logs(
        self,
        name: str,
        *,
        stream: Stream = "stderr",
        attempt: int | None = None,
        follow: bool = False,
        raw: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        if stream not in ("stdout", "stderr"):
            raise InputError(f"there is no stream {stream!r}; use 'stdout' or 'stderr'")
        reader = LogReader(lambda: self.get(name), self._backend, stream, raw)
        async with aclosing(reader.follow(attempt) if follow else reader.read(attempt)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _backend(self, name: str) -> AbstractAsyncContextManager[Backend]:
        raise NotImplementedError

    @property
    def _store(self) -> Store:
        if self._opened is None:
            raise AsyncrunnerError(f"this {type(self).__name__} is not open; use it inside `async with`")
        return self._opened

    async def _current(self) -> Store:
        """Nothing is shown that a crash could take back."""
        await self._store.flush()
        return self._store

    async def _records(self, names: list[str]) -> list[JobRecord]:
        records = []
        for some in portions(names, NAMES_PER_QUERY):
            found = await self._store.jobs_named(list(filter(is_storable, some)))
            for name in some:
                if name not in found:
                    raise UnknownJob(name)
                records.append(record_of(found[name]))
        await self._store.flush()
        return records

    async def _check_known(self, names: list[str]) -> None:
        for some in portions(names, NAMES_PER_QUERY):
            states = await (await self._current()).states_of(some)
            for name in some:
                if name not in states:
                    raise UnknownJob(name)


def as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _states(state: str | Iterable[str] | None) -> list[str] | None:
    states = None if state is None else as_list(state)
    for each in states or ():
        if each not in STATES:
            raise InputError(f"there is no state {each!r}; {suggest(each, STATES)}")
    return states


def _searchable(key: str, text: str | None) -> str | None:
    with under(key):
        return text and fields.text(text)[: fields.MAX_NAME + 1]
