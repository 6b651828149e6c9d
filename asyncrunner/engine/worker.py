"""The engine's long-lived tasks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from asyncrunner.backends.base import Forbidden, LoginFailed, LoginNeeded, Misconfigured, Unreachable
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.model.errors import Deposed, StateError

MAX_BACKOFF = 30
MAX_BACKOFF_STORE = 2
MAX_BACKOFF_LOGIN = 4  # between looks for a login that the user has made
MAX_BACKOFF_MISCONFIGURED = 300  # since someone has to mend it first
INSTANT = 0.001  # seconds. A timer may fire this much early


def backoff(failures: int, error: Exception) -> float:
    """Seconds to wait after so many failures in a row."""
    longest = MAX_BACKOFF_STORE if isinstance(error, StateError) else MAX_BACKOFF
    if isinstance(error, LoginNeeded | LoginFailed):
        longest = MAX_BACKOFF_LOGIN
    elif isinstance(error, Misconfigured) and not isinstance(error, Forbidden):
        longest = MAX_BACKOFF_MISCONFIGURED
    return min(2.0 ** min(failures - 1, 10), longest)


class Worker(ABC):
    """Takes turns for as long as the engine runs. A turn that fails is repeated, ever less often."""

    def __init__(self, live: LiveJobs, outages: Outages | None = None, woken: asyncio.Event | None = None) -> None:
        self._live = live
        self._clock = live.clock
        self._outages_to_report = outages
        self._woken = woken or asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_working = False
        self._is_backing_off = False

    @abstractmethod
    async def turn(self) -> float | None:
        """Returns the seconds until the next turn, or None to wait for `wake`."""

    def wake(self) -> None:
        self._woken.set()

    @property
    def is_busy(self) -> bool:
        return (self._is_working or self._woken.is_set() or bool(self._tasks)) and not self._is_backing_off

    async def run(self) -> None:
        try:
            await self._take_turns()
        finally:
            await stop_all(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` beside the turns. It is cancelled with the worker, and wakes the worker when it ends."""

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self.wake()
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._live.report_fault(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task

    async def _take_turns(self) -> None:
        failures = 0
        while True:
            self._woken.clear()
            self._is_working = True
            try:
                pause = await self.turn()
            except Exception as error:
                failures += 1
                self._report(error)
                self._is_backing_off = True
                await asyncio.sleep(backoff(failures, error))
                continue
            finally:
                self._is_working = self._is_backing_off = False
            failures = 0
            if self._outages_to_report:
                self._outages_to_report.report(self, None)
            if pause is None:
                await self._woken.wait()
            elif pause <= 0 or self._woken.is_set():
                self.wake()
                await asyncio.sleep(0)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()

    def _report(self, error: Exception) -> None:
        if isinstance(error, Unreachable) and self._outages_to_report:
            self._outages_to_report.report(self, error)
        elif isinstance(error, Deposed):
            self._live.is_deposed.set()
        elif not isinstance(error, StateError):  # the store has logged a StateError already
            self._live.report_fault(error)


async def stop_all(tasks: set[asyncio.Task[None]]) -> None:
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
