"""When a login that has failed is tried again as it is. All of the user's backends and processes take turns at that.

A key is also refused while a host cannot read its users' homes, or is closed for maintenance. So it is offered again,
but seldom: fail2ban's default is to ban at five failures in ten minutes.
"""

from msgspec import Struct

from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import notes
from asyncrunner.model.clock import Clock

PAUSES_S = (10, 300, 600)
_SUFFIX = ".retries"


class _Schedule(Struct, frozen=True):
    retries: int
    last_try: float


class Retries:
    def __init__(self, settings: SshSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._own: _Schedule | None = None  # in case it cannot be stored

    def note_failure(self) -> None:
        self._store(self._schedule().retries)

    def take_turn(self) -> bool:
        """Whether a try is due. If so, it is the caller's."""
        schedule = self._schedule()
        pause = PAUSES_S[min(schedule.retries, len(PAUSES_S) - 1)]
        if 0 <= self._clock.now() - schedule.last_try < pause:
            return False
        self._store(schedule.retries + 1)
        return True

    def note_success(self) -> None:
        self._own = None
        notes.remove(self._settings, _SUFFIX)

    def _schedule(self) -> _Schedule:
        return notes.read(self._settings, _SUFFIX, _Schedule) or self._own or _Schedule(0, 0)

    def _store(self, retries: int) -> None:
        self._own = _Schedule(retries, self._clock.now())
        notes.write(self._settings, _SUFFIX, self._own)
