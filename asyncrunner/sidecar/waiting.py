"""Waiting for any number of jobs on one stream of events."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from asyncrunner.model.job_source import JobSource
from asyncrunner.model.records import JobRecord
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.sidecar.protocol import Refusal

Waiter = asyncio.Future[Exception | None]


class Waiting:
    """Wakes whoever waits for a job when an event shows that it has ended or paused."""

    def __init__(self, source: JobSource) -> None:
        self._source = source
        self._waiters: dict[str, set[Waiter]] = {}
        self._following: asyncio.Task[None] | None = None

    async def until_at_rest(self, name: str) -> JobRecord:
        while True:
            waiter: Waiter = asyncio.get_running_loop().create_future()
            self._waiters.setdefault(name, set()).add(waiter)  # before looking, so that no event falls in between
            try:
                if (record := await self._source.get(name)).state not in LIVE_STATES:
                    return record
                if self._following is None or self._following.done():
                    self._following = asyncio.create_task(self._follow())
                if error := await waiter:
                    raise error
            finally:
                self._waiters[name].remove(waiter)
                if not self._waiters[name]:
                    del self._waiters[name]

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
        self._wake(self._waiters)

    async def _follow(self) -> None:
        try:
            while True:
                after = await self._source.last_event_id()
                self._wake(self._waiters)  # for what has happened before
                try:
                    async for event in self._source.events(after):
                        if event.state not in LIVE_STATES:
                            self._wake([event.name])
                except Refusal as refusal:
                    if refusal.code != "events_gone":
                        raise
        except Exception as error:
            self._wake(self._waiters, error)

    def _wake(self, names: Iterable[str], error: Exception | None = None) -> None:
        for name in names:
            for waiter in self._waiters.get(name, ()):
                with suppress(asyncio.InvalidStateError):
                    waiter.set_result(error)
