"""The default database: a file in the state folder, with one runner."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from asyncrunner.model.errors import Deposed, StateError
from asyncrunner.store import migrations, schema
from asyncrunner.store.database import Database, Work
from asyncrunner.store.folder import Folder, Taken
from asyncrunner.store.soundness import find_damage
from asyncrunner.store.statements import upsert

T = TypeVar("T")

BUSY_TIMEOUT_S = 30
READ_THROUGH_UP_TO = 8 * 2**20  # bytes. Beyond that, every start would be slow
_SMALLEST_PAGE = 512
_RUNNER = "SELECT value FROM meta WHERE key = 'runner'"
_SETTINGS = """
PRAGMA synchronous = FULL;  -- an id that is stored, released and then lost in a power cut would run twice
PRAGMA wal_autocheckpoint = 16000;  -- pages. A job's page changes several times, and is then copied once
PRAGMA journal_size_limit = 67108864;
PRAGMA temp_store = MEMORY;  -- where a statement of many rows keeps what it would have to undo
"""


def engine_for(path: Path, mode: str = "rw") -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=path.as_uri(), query={"uri": "true", "mode": mode}),
        # We begin transactions ourselves, and statements with thousands of rows are large to keep.
        connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": None, "cached_statements": 8},
    )
    sa.event.listen(engine, "connect", lambda connection, _: connection.executescript(_SETTINGS))
    return engine


@contextmanager
def _once(path: Path, mode: str) -> Iterator[sa.Connection]:
    """One transaction, after which the file is closed."""
    engine = engine_for(path, mode)
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection
    finally:
        engine.dispose()


class Sqlite(Database):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder, engine_for(folder.database), str(folder.path))
        self._token: str | None = None  # set if we are the file's runner
        self._file: os.stat_result | None = None

    def reading(self, work: Work[T]) -> T:
        return self._transaction("BEGIN", work)

    def writing(self, work: Work[T]) -> T:
        return self._transaction("BEGIN IMMEDIATE", work)

    def _transaction(self, begin: str, work: Work[T]) -> T:
        if self._file and not self._is_in_place(self._file):  # SQLite would go on with a file that nobody can find
            self._lose(f"the state in {self.name} was deleted or moved while in use; put it back, or start afresh")
        with self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            return work(connection)

    def _lose(self, why: str) -> None:
        self.lost = Deposed(why)
        raise Deposed(why)

    def _is_in_place(self, file: os.stat_result) -> bool:
        try:
            return file.st_ino == self._folder.database.stat().st_ino
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _open_as_runner(self) -> None:
        on_network = self._folder.is_on_network()
        self._examine()
        self._folder.claim(takes_over=True)
        if self._folder.database_url():
            raise StateError(
                f"the jobs of {self.name} are in PostgreSQL; set `database` in the config, or give another `--state`"
            )
        if not self._folder.database.exists():
            self._create()
        found = self.reading(self._format)
        with closing(self._engine.connect()) as connection:
            # The write-ahead log is quicker, but needs memory that is shared by all who use the file.
            connection.exec_driver_sql(f"PRAGMA journal_mode={'DELETE' if on_network else 'WAL'}").close()
        if found != schema.FORMAT:
            self.writing(self._update)
        # The folder's lock is not enough, since its file can be deleted.
        token = secrets.token_hex(16)
        self.writing(lambda connection: upsert(connection, schema.meta, [{"key": "runner", "value": token}]))
        self._token, self._file, self.fence = token, self._folder.database.stat(), self.check_still_ours

    def check_still_ours(self, connection: sa.Connection) -> None:
        if self._token and connection.exec_driver_sql(_RUNNER).scalar() != self._token:
            self._lose(f"another runner has taken over {self.name}, whose runner.lock was deleted; use that one")

    def _open_as_guest(self) -> None:
        folder = self._folder
        self._examine()
        if folder.database.exists() and folder.is_on_network() and (runner := folder.runner()):
            with open(folder.database, "rb") as file:
                if file.read(20)[18:] == b"\2\2":  # WAL mode: the runner's local disk is exported to here
                    raise StateError(f"{folder.path} is on a local disk of its runner ({runner}); run this there")
        if not folder.database.exists() or not (found := self.reading(self._format)):
            raise StateError(f"no jobs have been run with the state in {folder.path}; give their `--state`")
        if found != schema.FORMAT:
            try:
                folder.claim()
            except Taken:
                if self.reading(self._format) == schema.FORMAT:
                    return
                raise StateError(
                    f"an earlier version of asyncrunner is running on {folder.path}; use that one, or stop it first"
                ) from None
            try:
                self.writing(self._update)
            finally:
                folder.release()

    def _create(self) -> None:
        """Builds the file under another name, so that an empty state file always means damage."""
        draft = self._folder.database.with_suffix(".new")
        draft.unlink(missing_ok=True)
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600))  # private: jobs' env is in it
        with _once(draft, "rw") as connection:
            migrations.create(connection)
        draft.replace(self._folder.database)

    def _examine(self) -> None:
        """Raises StateError for a damaged file, and changes nothing. Skipped if a live runner has checked it."""
        path = self._folder.database
        log = Path(f"{path}-wal")
        if self._folder.database_url() or not (path.exists() or log.exists()) or self._folder.runner():
            return
        # SQLite would start such a file anew, or fill its end with zeros, and jobs that have run would run again.
        if not path.is_file():
            raise self._damaged("it is not a file" if path.exists() else f"only {log.name} is left of it")
        if not (size := path.stat().st_size) or size % _SMALLEST_PAGE:
            raise self._damaged("it is cut short")
        # On closing, a writer would move a crashed runner's log into the file, and a reader leave an empty log behind.
        with _once(path, "ro" if log.exists() else "rw") as connection:
            found = self._format(connection)
            is_small = size + (log.stat().st_size if log.exists() else 0) <= READ_THROUGH_UP_TO
            if found and is_small and (damage := find_damage(connection, found)):
                raise self._damaged(damage)

    def _unusable(self, why: object) -> StateError:
        return StateError(f"cannot use the state in {self.name}: {why}; check its disk's space and its permissions")

    def _damaged(self, why: object) -> StateError:
        return StateError(f"{self._folder.database} is damaged ({why}); restore it, or give another `--state`")
