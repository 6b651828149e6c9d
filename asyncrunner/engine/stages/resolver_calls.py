"""Calling one resolver: few times for many jobs, and never on the engine's event loop."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.config.destinations import Dynamic
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.errors import NotReady
from asyncrunner.model.units import format_duration

Asker = TypeVar("Asker")

CALLS_AT_ONCE = 4
SLOW = 1  # seconds after which a call no longer keeps others waiting
MAX_THREADS = 64  # bounds the hung calls, whose threads cannot be killed
LONGEST_GATHERING = 10  # times `debounce`


class NoAnswer(Exception):
    """The resolver could not be called, or took too long."""


class ResolverCalls(Worker, Generic[Asker]):
    """Debounces the questions for one dynamic destination, and calls its function on threads."""

    def __init__(
        self, live: LiveJobs, dynamic: Dynamic, deliver: Callable[[list[Asker], object], Awaitable[None]]
    ) -> None:
        """`deliver` gets what the function returned or raised, with all who asked that question."""
        super().__init__(live)
        self._dynamic = dynamic
        self._deliver = deliver
        self._gathered: dict[Hashable, tuple[dict[str, Any], list[Asker]]] = {}
        self._first_at = self._last_at = 0.0
        self._due: deque[tuple[dict[str, Any], list[Asker]]] = deque()
        self._calls: dict[asyncio.Task[None], float] = {}  # with the time at which each counts as slow
        self._unreturned: list[None] = []  # one for each call whose thread lives; a list, to be safe for threads
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()

    def ask(self, asker: Asker, arguments: dict[str, Any], question: Hashable) -> None:
        """Askers with an equal `question` share a call."""
        if not self._dynamic.debounce:
            self._due.append((arguments, [asker]))
            self.wake()
            return
        self._last_at = self._clock.monotonic()
        if not self._gathered:
            self._first_at = self._last_at
            self.wake()
        self._gathered.setdefault(question, (arguments, []))[1].append(asker)

    @property
    def is_busy(self) -> bool:
        return bool(self._gathered or self._due or self._calls)

    async def turn(self) -> float | None:
        debounce = self._dynamic.debounce
        left = min(self._last_at + debounce, self._first_at + LONGEST_GATHERING * debounce) - self._clock.monotonic()
        if left < INSTANT:
            self._due += self._gathered.values()
            self._gathered = {}
        now = self._clock.monotonic()
        quick = [slow_at for slow_at in self._calls.values() if slow_at - now > INSTANT]
        while self._due and len(quick) < CALLS_AT_ONCE and len(self._calls) < MAX_THREADS:
            call = self._spawn(self._call(*self._due.popleft()))
            self._calls[call] = now + SLOW
            quick.append(now + SLOW)
            call.add_done_callback(self._calls.pop)
        waits = [left] if self._gathered else []
        return min(waits + [slow_at - now for slow_at in quick if self._due], default=None)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            if self._loop:
                self._loop.call_soon_threadsafe(self._loop.stop)

    async def _call(self, arguments: dict[str, Any], askers: list[Asker]) -> None:
        if len(self._unreturned) >= MAX_THREADS:
            await self._deliver(askers, NotReady(f"it is still hung in {MAX_THREADS} earlier calls"))
            return
        try:
            answer = await in_a_thread(lambda: self._invoke(arguments), self._dynamic.timeout, "asyncrunner-resolver")
        except TimeoutError:
            answer = self._too_slow()
        except RuntimeError as error:
            answer = NoAnswer(f"could not be called ({error})")
        await self._deliver(askers, answer)

    def _too_slow(self) -> NoAnswer:
        return NoAnswer(f"gave no answer within {format_duration(self._dynamic.timeout)}")

    def _invoke(self, arguments: dict[str, Any]) -> object:
        self._unreturned.append(None)
        try:
            answer = self._dynamic.function(**arguments)
            if inspect.isawaitable(answer):
                return asyncio.run_coroutine_threadsafe(self._await(answer), self._own_loop()).result()
            return answer
        except BaseException as error:
            return error
        finally:
            self._unreturned.pop()

    async def _await(self, answer: Awaitable[object]) -> object:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._dynamic.timeout):
                try:
                    return await answer
                except (Exception, SystemExit) as error:
                    return error
        return self._too_slow()

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls to an async resolver, so that it can keep a connection between them."""
        with self._loop_lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=[loop], name="asyncrunner-resolver-loop", daemon=True).start()
            return self._loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
        loop.run_forever()
