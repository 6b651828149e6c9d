"""Hands jobs to a sidecar and follows them, all at once, a turn at a time. It knows nothing of Galaxy."""

import time
from contextlib import aclosing, suppress
from itertools import islice

from asyncrunner.model.errors import InputError, UnknownJob
from asyncrunner.model.records import LARGEST_PAGE, JobRecord
from asyncrunner.model.spec import Job
from asyncrunner.model.state import ENDED_STATES, STATES
from asyncrunner.sidecar.client import Client

JOBS_PER_REQUEST = 500
LISTING_INTERVAL_S = 600

# How a job ended: its record, why the sidecar refused it, or that the sidecar does not have it.
End = JobRecord | InputError | UnknownJob


class Follower:
    """Keeps a sidecar's jobs in step with the caller's. If `turn` raises, nothing is lost: the next one carries on."""

    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix  # of all the jobs' names
        self._unsent: dict[str, Job] = {}
        self._followed: set[str] = set()
        self._to_cancel: set[str] = set()
        self._to_look_at: set[str] = set()
        self._after: int | None = None  # the last event that was seen; None makes the next turn list all live jobs
        self._next_listing = 0.0
        # Results, which the caller removes as it handles them.
        self.started: set[str] = set()
        self.ended: dict[str, End] = {}
        self.unfollowed: set[str] = set()  # live jobs that have the prefix, but are not followed here

    def submit(self, job: Job) -> None:
        """Queues the job for the next turn. It does no harm if the sidecar has it already."""
        self._unsent[str(job.name)] = job

    def follow(self, name: str) -> None:
        """A job that is known to have started, and so must not be submitted if the sidecar has forgotten it."""
        self._followed.add(name)
        self._after = None

    def cancel(self, name: str) -> None:
        if self._unsent.pop(name, None):  # the sidecar may have it all the same, if an answer was lost
            self._followed.add(name)
        self._to_cancel.add(name)

    async def turn(self) -> None:
        after, self._after = self._after, None
        last = await self._client.last_event_id()
        if after is None or after > last or time.monotonic() > self._next_listing:
            await self._list_live_jobs()
        elif after < last:
            await self._read_events(after, last)
        await self._cancel()
        await self._submit()
        for name in list(self._to_look_at):
            try:
                self._note(await self._client.get(name))
            except UnknownJob as unknown:
                self._end(name, unknown)
            self._to_look_at.discard(name)
        self._after = last

    async def _list_live_jobs(self) -> None:
        """Events cannot be relied on after an outage: the sidecar may have come back with another state."""
        live: set[str] = set()
        cursor, states = None, [state for state in STATES if state not in ENDED_STATES]
        while True:
            page = await self._client.page(state=states, search=self._prefix, cursor=cursor, limit=LARGEST_PAGE)
            for record in page.jobs:
                live.add(record.name)
                self._note(record)
            cursor = page.next
            if cursor is None:
                break
        self._to_look_at |= self._followed - live
        self.unfollowed = live - self._followed - self._unsent.keys()
        self._next_listing = time.monotonic() + LISTING_INTERVAL_S

    async def _read_events(self, after: int, last: int) -> None:
        async with aclosing(self._client.events(after)) as events:
            async for event in events:
                if event.name in self._followed and event.state == "running":
                    self.started.add(event.name)
                elif event.name in self._followed and event.state in ENDED_STATES:
                    self._to_look_at.add(event.name)
                if event.id >= last:
                    return

    async def _cancel(self) -> None:
        while self._to_cancel:
            names = list(islice(self._to_cancel, JOBS_PER_REQUEST))
            try:
                await self._client.cancel(names, timeout=0)
            except UnknownJob as unknown:
                names = [unknown.name]
                self._end(unknown.name, unknown)
            self._to_cancel.difference_update(names)
            self._to_look_at.update(self._followed.intersection(names))

    async def _submit(self) -> None:
        at_once = JOBS_PER_REQUEST
        while self._unsent:
            jobs = list(islice(self._unsent.values(), at_once))
            try:
                records = await self._client.submit_many(jobs)
            except InputError as error:
                position = error.keys[0] if error.keys else None
                if not isinstance(position, int):
                    raise  # it is about the connection, and no job's fault
                name, at_once = str(jobs[position].name), max(1, at_once // 2)  # the next jobs may be wrong too
                self._followed.add(name)
                self._end(name, InputError(error.problem, *error.keys[1:]))
                del self._unsent[name]
                continue
            for record in records:
                del self._unsent[record.name]
                self._followed.add(record.name)
                self._note(record)

    def _note(self, record: JobRecord) -> None:
        if record.state in ENDED_STATES:
            self._end(record.name, record)
        elif record.state == "running" and record.name in self._followed:
            self.started.add(record.name)

    def _end(self, name: str, end: End) -> None:
        with suppress(KeyError):
            self._followed.remove(name)
            self.ended[name] = end
