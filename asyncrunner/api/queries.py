"""The read-only methods that Runner and StateFolder share."""

import asyncio
import math
import os
import re
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, suppress

from msgspec.structs import replace

from asyncrunner.api.log_reader import LogReader
from asyncrunner.backends.base import Backend
from asyncrunner.config import fields
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import AsyncrunnerError, InputError, UnknownJob, suggest, under
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.log_files import Stream
from asyncrunner.model.names import GENERATED_NAME
from asyncrunner.model.portions import portions
from asyncrunner.model.records import (
    LARGEST_PAGE,
    BackendHealth,
    Event,
    FailureCount,
    FailureGroup,
    JobPage,
    JobRecord,
    Overview,
    ToolReport,
    record_of,
)
from asyncrunner.model.state import LIVE_STATES, STATES, State
from asyncrunner.policy import forecast, reporting, triage
from asyncrunner.policy.display_names import DisplayNames
from asyncrunner.store import searching
from asyncrunner.store.store import Listing, Store, is_storable

EVENT_POLL_S = 0.25
EVENT_GATHERING_S = 0.05  # without this pause, each reader would make a query for each commit
EVENTS_PER_QUERY = 1000
NAMES_PER_QUERY = 1000
SAMPLE = 2000  # jobs, from which display names and the time left are worked out
TOOLS_SAMPLED = 20


class Queries(JobSource):
    """The methods that only read. JobSource says what each does."""

    def __init__(self, state: str | os.PathLike[str] = DEFAULT_STATE) -> None:
        self._state = state
        self._clock = Clock()
        self._opened: Store | None = None
        self._naming: tuple[int, DisplayNames] | None = None  # with the number of jobs for which it was made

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
            search=_searchable("search", search and search.strip()),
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

    async def failure_groups(self, *, tool: str | None = None) -> list[FailureGroup]:
        listing = Listing(states=("failed", "paused"), tool=_searchable("tool", tool))
        return await (await self._current()).list_jobs(listing, triage.groups)

    async def overview(self, *, tool: str | None = None) -> Overview:
        store, tool = await self._current(), _searchable("tool", tool)
        counts = {key: each for key, each in (await store.counts_by_tool()).items() if tool in (None, key)}

        async def seen(state: State, of: str | None, limit: int) -> list[forecast.Seen]:
            if not any(each[state] for each in counts.values()):
                return []
            listing = Listing(states=[state], tool=of, limit=limit, oldest_first=state != "succeeded")
            return await store.list_jobs(listing, lambda jobs: list(map(forecast.Seen.of, jobs)))

        sample = [job for state in (*LIVE_STATES, "succeeded") for job in await seen(state, tool, SAMPLE)]
        timed = {job.tool for job in sample if job.state == "succeeded"}
        at_work = [key for key, each in counts.items() if each["succeeded"] and any(map(each.get, LIVE_STATES))]
        earlier = [
            job
            for key in [key for key in at_work if key and key not in timed][:TOOLS_SAMPLED]
            for job in await seen("succeeded", key, 20)
        ]
        return forecast.overview(counts, sample, earlier, self._clock.now(), await self._is_watched())

    async def display_names(self, names: Iterable[str]) -> dict[str, str]:
        shown = {name: name for name in as_list(names)}
        if generated := list(filter(GENERATED_NAME.fullmatch, shown)):
            store, total = await self._current(), sum((await self.counts()).values())
            if self._naming is None or self._naming[0] != total:
                sample = await store.commands_without_a_name(SAMPLE)
                self._naming = total, await asyncio.to_thread(DisplayNames, *sample)
            naming, commands = self._naming[1], await store.ask(searching.commands_of, generated)
            shown |= await asyncio.to_thread(lambda: {name: naming.of(each, name) for name, each in commands.items()})
        return shown

    async def failures(self, *, since: float = 0, step: float = 3600) -> list[FailureCount]:
        if not 1 <= step < math.inf:
            raise InputError("give a number of seconds, at least 1", "step")
        return await (await self._current()).failures(since, step)

    async def backends(self) -> list[BackendHealth]:
        now, stored = time.time(), await (await self._current()).health()
        # Without a runner, nothing removes the bad nodes that have expired.
        return [replace(each, bad_nodes=[node for node in each.bad_nodes if node.until > now]) for each in stored]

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
                    async with asyncio.timeout(EVENT_POLL_S):
                        await committed.wait()

    async def logs(
        self,
        name: str,
        *,
        stream: Stream = "stderr",
        attempt: int | None = None,
        follow: bool = False,
        raw: bool = False,
        tail: int | None = None,
    ) -> AsyncGenerator[bytes, None]:
        if stream not in ("stdout", "stderr"):
            raise InputError(f"there is no stream {stream!r}; use 'stdout' or 'stderr'")
        if tail is not None and tail < 0:
            raise InputError("it is a number of bytes, so it cannot be negative", "tail")
        reader = LogReader(lambda: self.get(name), self._backend, stream, raw, tail)
        async with aclosing(reader.follow(attempt) if follow else reader.read(attempt)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _is_watched(self) -> bool:
        return True

    async def _gone(self, names: list[str]) -> list[str]:
        states = await (await self._current()).states_of(names)
        return [name for name in dict.fromkeys(names) if name not in states]

    def _backend(self, name: str) -> AbstractAsyncContextManager[Backend]:
        raise NotImplementedError

    @property
    def _store(self) -> Store:
        if self._opened is None:
            raise AsyncrunnerError(f"this {type(self).__name__} is not open; use it inside `async with`")
        return self._opened

    async def _current(self) -> Store:
        """The store, once its pending writes are committed, so that nothing is shown that a crash could undo."""
        await self._store.flush()
        return self._store

    async def _records(self, names: Iterable[str]) -> list[JobRecord]:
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
