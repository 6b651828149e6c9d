"""Keeping within the number of commands at once that a host allows. Only its refusals tell that number."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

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
        self._bulk = asyncio.Lock()
        self.in_use = 0

    @property
    def allowed(self) -> int:
        return self._allowed if self._clock.monotonic() < self._refused_at + REMEMBERED_S else MAX_AT_ONCE

    def note_refusal(self) -> None:
        """Of one that is counted as in use."""
        self._allowed, self._refused_at = max(1, min(self.allowed, self.in_use - 1)), self._clock.monotonic()

    @asynccontextmanager
    async def take(self, is_bulk: bool) -> AsyncIterator[None]:
        """Where channels are short, only one bulk command at a time joins the line."""
        async with self._bulk if is_bulk and self.allowed < MAX_AT_ONCE else nullcontext():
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
