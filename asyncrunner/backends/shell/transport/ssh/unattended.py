"""Getting a connection with nobody at hand, without the many failed logins for which sites ban an address."""

import math

from msgspec import Struct

from asyncrunner.backends.base import FirstLoginNeeded, LoginNeeded, Misconfigured, Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, needs_person
from asyncrunner.backends.shell.transport.ssh.connection import (
    CertificateExpired,
    Connection,
    LoginRefused,
    by_hand,
    other_client,
)
from asyncrunner.backends.shell.transport.ssh.questions import Questions
from asyncrunner.model.clock import Clock

# A key is also refused while the host cannot read its users' homes, so it is offered again after these seconds.
# fail2ban's default is to ban at five failures in ten minutes.
PAUSES = (5, 60, 240, 600)


class _Failure(Struct, frozen=True):
    error: Misconfigured
    credentials: str
    in_a_row: int
    try_again_at: float


class UnattendedLogins:
    """A login that has failed is tried again at once if the credentials have changed, and otherwise seldom or never."""

    def __init__(self, settings: SshSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._note: needs_person.Note | None = None  # in case it cannot be stored
        self._failure: _Failure | None = None
        self._has_logged_in = False
        self.was_the_user_s = False  # the last login

    async def connect(self) -> Connection:
        connection = await clients.borrow(self._settings) or await self._log_in()
        self._note = self._failure = None
        self._has_logged_in, self.was_the_user_s = True, connection.is_the_user_s
        return connection

    async def _log_in(self) -> Connection:
        settings, failure = self._settings, self._failure
        note = needs_person.read(settings) or self._note
        credentials = await needs_person.credentials_at_hand(settings) if note or failure else ""
        if note and credentials in note.tried:
            raise self._needs_a_person(note)
        if failure and credentials == failure.credentials and self._clock.monotonic() < failure.try_again_at:
            raise self._explained(failure.error)
        try:
            connection = await clients.log_in(settings, Questions(ask=None))
        except (LoginNeeded, Misconfigured) as error:
            credentials = credentials or await needs_person.credentials_at_hand(settings)
            if isinstance(error, LoginNeeded):
                why = error.why
            elif isinstance(error, LoginRefused) and (note or self.was_the_user_s):
                why = needs_person.usual_reason(settings)
            else:
                self._note_failure(error, credentials)
                raise self._explained(error) from None
            was_cut = self._has_logged_in or bool(note and note.was_cut)
            self._note = needs_person.write(settings, why, was_cut, credentials)
            raise self._needs_a_person(self._note) from None
        needs_person.remove(settings)
        return connection

    def _note_failure(self, error: Misconfigured, credentials: str) -> None:
        earlier = self._failure.in_a_row if self._failure else 0
        pause = math.inf if isinstance(error, CertificateExpired) else PAUSES[min(earlier, len(PAUSES) - 1)]
        self._failure = _Failure(error, credentials, earlier + 1, self._clock.monotonic() + pause)

    def _explained(self, error: Misconfigured) -> Unreachable:
        """Where the settings have worked before, they are not what the user should check."""
        if not (self._has_logged_in and isinstance(error, LoginRefused)):
            return type(error)(*error.args)
        if isinstance(error, CertificateExpired):
            return LoginNeeded(str(error), " if the run does not go on by itself")
        return LoginNeeded(
            f"{self._settings.host} refuses the keys that it took before",
            ". A key or a ticket may have expired. In case the host is at fault, they are offered again now and then",
        )

    def _needs_a_person(self, note: needs_person.Note) -> LoginNeeded:
        settings = self._settings
        if not (note.was_cut or self._has_logged_in):
            return FirstLoginNeeded(note.why, other_client(settings))
        other_cure = f", or open your ControlMaster again with `{by_hand(settings, '-fN')}`" * self.was_the_user_s
        return LoginNeeded(f"the connection to {settings.host} has ended", other_cure)
