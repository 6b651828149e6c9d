"""Keeping within the number of commands at once that a host allows. Only its refusals tell that number."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncrunner.backends.shell.transport.base import MAX_AT_ONCE
from asyncrunner.model.clock import Clock

REMEMBERED_S = 300  # then more are tried again, since other processes may have had them


class Channels:
    """First come, first served."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._allowed, self._refused_at = MAX_AT_ONCE, -math.inf
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()
        self._slow = asyncio.Lock()
        self.in_use = 0

    @property
    def allowed(self) -> int:
        return self._allowed if self._clock.monotonic() < self._refused_at + REMEMBERED_S else MAX_AT_ONCE

    def note_refusal(self) -> None:
        """Of one that is counted as in use."""
        self._allowed, self._refused_at = max(1, min(self.allowed, self.in_use - 1)), self._clock.monotonic()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._first_in_line:
            while self.in_use >= self.allowed:
                self._freed.clear()
                await self._freed.wait()
            self.in_use += 1
        try:
            yield
        finally:
            self.in_use -= 1
            self._freed.set()

    @asynccontextmanager
    async def slow_command(self) -> AsyncIterator[None]:
        """Where channels are short, only one slow command at a time joins the line."""
        if self.allowed == MAX_AT_ONCE:
            yield
        else:
            async with self._slow:
                yield
