"""Opening the database, and running work on it away from the event loop."""

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from asyncrunner.model.errors import StateError
from asyncrunner.store import migrations, schema
from asyncrunner.store.folder import Folder, Taken

T = TypeVar("T")

BUSY_TIMEOUT_S = 30


class Database:
    """One thread writes and one reads, so that a look-up does not wait for a commit. A third takes long reads."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1, "asyncrunner-store-write")
        self._reader = ThreadPoolExecutor(1, "asyncrunner-store-read")
        self._scanner = ThreadPoolExecutor(1, "asyncrunner-store-scan")
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(folder.database)),
            connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": None},  # we begin transactions ourselves
        )
        # An id that is stored, released and then lost in a power cut would run twice.
        sa.event.listen(self._engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=FULL"))

    async def open(self, as_runner: bool) -> None:
        await self._on(self._writer, self._open_as_runner if as_runner else self._open_as_guest)

    async def close(self) -> None:
        def finish() -> None:
            self._reader.shutdown()
            self._scanner.shutdown()
            self._engine.dispose()
            self._folder.release()

        await self._on(self._writer, finish)
        self._writer.shutdown(wait=False)

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._on(self._reader, lambda: self._transaction("BEGIN", work))

    async def scan(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._on(self._scanner, lambda: self._transaction("BEGIN", work))

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._on(self._writer, lambda: self._transaction("BEGIN IMMEDIATE", work))

    @staticmethod
    def upsert(table: sa.Table, key: str, columns: Iterable[str]) -> sa.Insert:
        insert = sqlite.insert(table)
        others = {name: insert.excluded[name] for name in columns if name != key}
        return insert.on_conflict_do_update(index_elements=[key], set_=others)

    def _transaction(self, begin: str, work: Callable[[sa.Connection], T]) -> T:
        with self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            return work(connection)

    async def _on(self, thread: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, work)
        except (sa.exc.OperationalError, OSError) as error:
            why = getattr(error, "orig", None) or error
            raise StateError(
                f"cannot use the state in {self._folder.path}: {why}; check its disk's space and its permissions"
            ) from None
        except (sa.exc.DatabaseError, msgspec.DecodeError) as error:
            raise self._damaged(getattr(error, "orig", None) or error) from None

    def _open_as_runner(self) -> None:
        on_network = self._folder.is_on_network()
        self._folder.claim()
        if not self._folder.database.exists():  # made here so that it is private: jobs' env is in it
            os.close(os.open(self._folder.database, os.O_WRONLY | os.O_CREAT, 0o600))
        found = self._transaction("BEGIN", self._format)
        with closing(self._engine.connect()) as connection:
            # The write-ahead log is quicker, but needs memory that is shared by all who use the file.
            connection.exec_driver_sql(f"PRAGMA journal_mode={'DELETE' if on_network else 'WAL'}")
        if found != schema.FORMAT:
            self._transaction("BEGIN IMMEDIATE", self._update)

    def _open_as_guest(self) -> None:
        folder = self._folder
        if folder.database.exists() and folder.is_on_network() and (runner := folder.runner()):
            with open(folder.database, "rb") as file:
                if file.read(20)[18:] == b"\2\2":  # in write-ahead mode: a local disk there, exported to here
                    raise StateError(f"{folder.path} is on the own disk of its runner ({runner}); run this there")
        if not folder.database.exists() or not (found := self._transaction("BEGIN", self._format)):
            raise StateError(f"no jobs have been run with the state in {folder.path}; give their `--state`")
        if found != schema.FORMAT:
            try:
                folder.claim()
            except Taken:
                if self._transaction("BEGIN", self._format) == schema.FORMAT:
                    return
                raise StateError(
                    f"an earlier version of asyncrunner is running on {folder.path}; use that one, or stop it first"
                ) from None
            try:
                self._transaction("BEGIN IMMEDIATE", self._update)
            finally:
                folder.release()

    def _update(self, connection: sa.Connection) -> None:
        if found := self._format(connection):
            migrations.upgrade(connection, found)
        else:
            migrations.create(connection)

    def _format(self, connection: sa.Connection) -> int:
        """0 for an empty database. Raises StateError for one that is not ours to change."""
        tables = set(sa.inspect(connection).get_table_names())
        if not tables:
            return 0
        query = sa.select(schema.meta.c.value).where(schema.meta.c.key == "format")
        found = str(connection.scalar(query) if "meta" in tables else None)
        if found.isdecimal() and int(found) > schema.FORMAT:
            raise StateError(
                f"the state in {self._folder.path} has format {found}, and this version reads up to {schema.FORMAT}; "
                "upgrade asyncrunner"
            )
        is_whole = found != str(schema.FORMAT) or tables >= schema.metadata.tables.keys()
        if not (found.isdecimal() and int(found) and is_whole):
            raise self._damaged("it lacks asyncrunner's tables")
        return int(found)

    def _damaged(self, why: Any) -> StateError:
        return StateError(f"{self._folder.database} is damaged ({why}); restore it, or give another `--state`")
