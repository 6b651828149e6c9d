"""Getting a connection with nobody at hand, without the many failed logins for which sites ban an address."""

import copy

from msgspec import Struct

from asyncrunner.backends.base import FirstLoginNeeded, LoginFailed, LoginNeeded, Misconfigured, Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, needs_person
from asyncrunner.backends.shell.transport.ssh.connection import Connection, LoginRefused, by_hand, other_client
from asyncrunner.backends.shell.transport.ssh.questions import Questions
from asyncrunner.backends.shell.transport.ssh.retries import Retries
from asyncrunner.model.clock import Clock


class _Failure(Struct, frozen=True):
    error: Unreachable  # for the user
    credentials: str  # with the known hosts, unless `was_refused`
    was_refused: bool
    may_pass: bool  # by itself


class UnattendedLogins:
    """A login that has failed is tried again at once if the credentials have changed, and otherwise seldom or never."""

    def __init__(self, settings: SshSettings, clock: Clock) -> None:
        self._settings = settings
        self._retries = Retries(settings, clock)
        self._note: needs_person.Note | None = None  # in case it cannot be stored
        self._failure: _Failure | None = None
        self._has_logged_in = False
        self._stale_certificate: str | None = None  # which had expired when the last login was made without it
        self.was_the_user_s = False  # the last login

    async def connect(self) -> Connection:
        connection = await clients.borrow(self._settings) or await self._log_in()
        self._note = self._failure = None
        self._retries.note_success()
        self._has_logged_in, self.was_the_user_s = True, connection.is_the_user_s
        try:
            self._stale_certificate = await clients.expired_certificate(self._settings)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def _log_in(self) -> Connection:
        settings = self._settings
        note = needs_person.read(settings) or self._note
        credentials = await needs_person.credentials_at_hand(settings) if note else ""
        if note and credentials in note.tried:
            raise self._needs_a_person(note)
        if self._failure and not await self._may_try_again(self._failure):
            raise copy.copy(self._failure.error)
        self._failure = None  # if the host is now down, it is tried as often as any that is
        try:
            connection = await clients.log_in(settings, Questions(ask=None))
        except (LoginNeeded, Misconfigured) as error:
            if isinstance(error, LoginNeeded):
                why = error.why
            elif isinstance(error, LoginRefused) and (note or self.was_the_user_s):
                why = needs_person.usual_reason(settings)
            else:
                self._retries.note_failure()
                self._failure = await self._failure_of(error)
                raise copy.copy(self._failure.error) from None
            was_cut = self._has_logged_in or bool(note and note.was_cut)
            credentials = credentials or await needs_person.credentials_at_hand(settings)
            self._note = needs_person.write(settings, why, was_cut, credentials)
            raise self._needs_a_person(self._note) from None
        needs_person.remove(settings)
        return connection

    async def _may_try_again(self, failure: _Failure) -> bool:
        credentials = await needs_person.credentials_at_hand(self._settings, with_known_hosts=not failure.was_refused)
        return credentials != failure.credentials or (failure.may_pass and self._retries.take_turn())

    async def _failure_of(self, error: Misconfigured) -> _Failure:
        """Where the settings have worked before, they are not what the user should check."""
        was_refused = isinstance(error, LoginRefused)
        credentials = await needs_person.credentials_at_hand(self._settings, with_known_hosts=not was_refused)
        if not (was_refused and self._has_logged_in):
            return _Failure(LoginFailed(str(error)), credentials, was_refused, may_pass=True)
        if (path := await clients.expired_certificate(self._settings)) not in (None, self._stale_certificate):
            why, more = f"the certificate {path} has expired; get a new one", " if the run does not go on by itself"
            return _Failure(LoginNeeded(why, more), credentials, was_refused, may_pass=False)
        why = f"{self._settings.host} refuses the keys that it took before"
        more = ". A key or a ticket may have expired. In case the host is at fault, they are offered again now and then"
        return _Failure(LoginNeeded(why, more), credentials, was_refused, may_pass=True)

    def _needs_a_person(self, note: needs_person.Note) -> LoginNeeded:
        settings = self._settings
        if not (note.was_cut or self._has_logged_in):
            return FirstLoginNeeded(note.why, other_client(settings))
        other_cure = f", or open your ControlMaster again with `{by_hand(settings, '-fN')}`" * self.was_the_user_s
        return LoginNeeded(f"the connection to {settings.host} has ended", other_cure)
