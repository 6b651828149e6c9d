"""The database for several handlers.

Writes take turns under one advisory lock. That gives the events one order, and makes every check that a
transaction makes still true at its commit.
"""

import logging
from typing import TypeVar

import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError, StateError
from asyncrunner.store import schema
from asyncrunner.store.database import Database, Work
from asyncrunner.store.folder import Folder

log = logging.getLogger("asyncrunner")

T = TypeVar("T")

_LOCK = 0x61737972
_LOCK_NOT_AVAILABLE = "55P03"
_TRIES_FOR_LOCK = 5
# Unless the URL says otherwise. Without these, a server that is cut off is waited for for many minutes.
_CONNECTION = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "client_encoding": "UTF8",
    "application_name": "asyncrunner",
}
_BEGIN_WRITE = f"""
SET LOCAL lock_timeout = '5s';
SET LOCAL idle_in_transaction_session_timeout = '20s';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
SELECT pg_advisory_xact_lock({_LOCK})
"""
# A handler that is frozen in the middle of a transaction would hold up all the others.
_END_STALLED_HOLDER = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND (classid, objid) = (0, {_LOCK}) AND datname = current_database()
    AND wait_event_type = 'Client' AND greatest(state_change, query_start) < now() - interval '4s'
"""


class Postgres(Database):
    patience: float | None = 60

    def __init__(self, folder: Folder, url: str, clock: Clock) -> None:
        self.url = url
        self._clock = clock
        try:
            parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
            engine = sa.create_engine(parsed.set(query=_CONNECTION | dict(parsed.query)), pool_pre_ping=True)
        except ImportError:
            raise InputError("PostgreSQL needs its driver; run `pip install 'psycopg[binary]'`") from None
        except (ValueError, sa.exc.ArgumentError):
            raise InputError("the database's URL is wrong; write it as in postgresql://USER@HOST:5432/NAME") from None
        if "@" in (parsed.host or ""):
            raise InputError("the database's URL has a second @; in a password, write it as %40")
        host = parsed.host or parsed.query.get("host", "this host")
        super().__init__(folder, engine, f"the PostgreSQL database {parsed.database or parsed.username!r} on {host}")

    def reading(self, work: Work[T]) -> T:
        with self._engine.begin() as connection:
            return work(connection)

    def writing(self, work: Work[T]) -> T:
        for tries_left in reversed(range(_TRIES_FOR_LOCK)):
            try:
                with self._engine.begin() as connection:
                    connection.exec_driver_sql(_BEGIN_WRITE)
                    return work(connection)
            except sa.exc.OperationalError as error:
                if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE or not tries_left:
                    raise
            self.reading(lambda connection: connection.exec_driver_sql(_END_STALLED_HOLDER).close())
        raise AssertionError

    def prepare(self, connection: sa.Connection) -> None:
        """Make the tables, or bring them up to date."""
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
            raise StateError(f"{self.name} has the encoding {encoding}; make one with `createdb -E UTF8 -T template0`")
        found = self._format(connection)
        if 0 < found < schema.FORMAT and connection.scalar(schema.live_handlers(self._clock.now())):
            raise StateError(
                f"an earlier version of asyncrunner is running on {self.name}; stop all its handlers first, "
                "and wait a minute if one was killed"
            )
        if found != schema.FORMAT:
            self._update(connection)

    def _open_as_runner(self) -> None:
        self._folder.claim(takes_over=True)
        if self._folder.database.exists():
            raise StateError(
                f"{self._folder.path} has jobs in SQLite; move them with `asyncrunner migrate`, "
                "or give another `--state`"
            )
        if (earlier := self._folder.database_url()) and _database_in(earlier) != _database_in(self.url):
            log.warning("%s was last used with another database; its jobs are not in %s", self._folder.path, self.name)
        self.writing(self.prepare)
        self._folder.point_to(self.url)

    def _open_as_guest(self) -> None:
        if self.reading(self._format) != schema.FORMAT:
            raise StateError(f"no sidecar of this version has run on {self.name}; start `asyncrunner serve` first")

    def _unusable(self, why: object) -> StateError:
        return StateError(f"cannot use {self.name}: {_first_line(why)}; check that it runs, and the `database`")

    def _damaged(self, why: object) -> StateError:
        return StateError(
            f"cannot use {self.name} ({_first_line(why)}); "
            "check the URL, and give asyncrunner a database of its own, which it may write"
        )


def _first_line(why: object) -> str:
    """Later lines may quote a row, with a job's secrets."""
    return str(why).strip().partition("\n")[0]


def _database_in(url: str) -> str:
    return url.rpartition("@")[2].partition("?")[0]
