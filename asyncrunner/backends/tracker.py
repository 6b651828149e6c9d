"""How long has it been missing, or in doubt?

A scheduler's parts trail one another: a job leaves the queue before accounting has it, and NFS shows a file late. So
much is believed only once it has stayed so for a while. Both classes go by the monotonic clock.
"""

import math
from collections.abc import Container, Hashable
from typing import Generic, TypeVar

from asyncrunner.model.clock import Clock

K = TypeVar("K", bound=Hashable)

DUPLICATE_WATCH = 600  # seconds after a lost reply in which that submission may still arrive, so that polls go on


class Tracker(Generic[K]):
    """Records since when each key has been in doubt. Other keys take no memory."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: dict[K, float] = {}

    def waited(self, key: K) -> float:
        """Seconds since the first call for this key."""
        now = self._clock.monotonic()
        return now - self._since.setdefault(key, now)

    def forget(self, key: K) -> None:
        self._since.pop(key, None)

    def keep_only(self, keys: Container[K]) -> None:
        self._since = {key: since for key, since in self._since.items() if key in keys}

    def restart(self) -> None:
        """Call when the scheduler does not answer, since that time proves nothing."""
        self._since = {}


class Timer:
    """Runs for a set time after each start, and not before the first."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock = clock
        self._seconds = seconds
        self._until = -math.inf

    @property
    def is_running(self) -> bool:
        return self._clock.monotonic() < self._until

    def start(self) -> None:
        self._until = self._clock.monotonic() + self._seconds

    def end_within(self, seconds: float) -> None:
        self._until = min(self._until, self._clock.monotonic() + seconds)
