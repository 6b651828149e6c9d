"""The engine's long-lived tasks, and what they say about their backend's health."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from asyncrunner.backends.base import Forbidden, Misconfigured, Unreachable
from asyncrunner.model.errors import StateError
from asyncrunner.model.records import BackendHealth
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

MAX_BACKOFF = 30
MAX_BACKOFF_STORE = 2
MAX_BACKOFF_MISCONFIGURED = 300  # sites ban hosts that keep failing to log in


class Health:
    """One backend's troubles, kept in the store so that `status` can show them."""

    def __init__(self, name: str, store: Store, on_outage: Callable[[], None]) -> None:
        self._on_outage = on_outage
        self._store = store
        self._problems: dict[object, Unreachable] = {}
        self._shown = BackendHealth(name=name)
        self.has_answered = False
        store.save_health(self._shown)

    @property
    def is_answering(self) -> bool:
        return not self._problems

    def report(self, reporter: object, problem: Unreachable | None) -> None:
        if problem:
            self._problems[reporter] = problem
        elif self._problems.pop(reporter, None) is None:
            return
        name, problem = self._shown.name, next(iter(self._problems.values()), None)
        health = BackendHealth(name=name)
        if problem:
            # A login that worked earlier is more likely in an outage than wrong.
            needs_repair = isinstance(problem, Forbidden if self.has_answered else Misconfigured)
            since = self._shown.since or time.time()
            health = BackendHealth(name=name, problem=str(problem), since=since, needs_repair=needs_repair)
        if health == self._shown:
            return
        if not problem:
            log.warning("backend %s answers again", name)
        elif not self._shown.problem:
            self._on_outage()
            log.warning("backend %s: %s; trying again", name, problem)
        self._shown = health
        self._store.save_health(health)


class Worker(ABC):
    """Takes turns for as long as the engine runs. A turn that fails is repeated, ever less often."""

    longest_sleep: float = 60  # deadlines are by the wall clock, which a suspended machine makes jump

    def __init__(self, health: Health | None = None) -> None:
        self._health = health
        self._woken = asyncio.Event()
        self._is_working = False
        self._is_backing_off = False

    @abstractmethod
    async def turn(self) -> float | None:
        """Returns the seconds until the next turn, or None to wait for `wake`."""

    def wake(self) -> None:
        self._woken.set()

    @property
    def is_busy(self) -> bool:
        return (self._is_working or self._woken.is_set()) and not self._is_backing_off

    async def run(self) -> None:
        failures = 0
        while True:
            self._woken.clear()
            self._is_working = True
            try:
                pause = await self.turn()
            except Exception as error:
                self._is_backing_off = True
                await asyncio.sleep(min(2 ** min(failures, 10), self._note(error)))
                self._is_backing_off, failures = False, failures + 1
                continue
            finally:
                self._is_working = False
            failures = 0
            if self._health:
                self._health.report(self, None)
            if pause is not None and pause <= 0:
                self.wake()
                await asyncio.sleep(0)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(pause and min(pause, self.longest_sleep)):
                    await self._woken.wait()

    def _note(self, error: Exception) -> float:
        """Returns the longest back-off that suits the error."""
        if isinstance(error, Unreachable) and self._health:
            self._health.report(self, error)
        elif isinstance(error, StateError):  # which the store has reported
            return MAX_BACKOFF_STORE
        else:
            log.error("internal error; jobs are safe, and this will be tried again", exc_info=error)
        return MAX_BACKOFF_MISCONFIGURED if isinstance(error, Misconfigured) else MAX_BACKOFF
