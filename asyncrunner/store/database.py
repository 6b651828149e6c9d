"""What SQLite and PostgreSQL have in common: running work away from the event loop, and the format."""

import asyncio
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from asyncrunner.model.errors import StateError
from asyncrunner.store import migrations, schema
from asyncrunner.store.folder import Folder

T = TypeVar("T")
Work = Callable[[sa.Connection], T]
Row = tuple[Any, ...]

_ROWS_PER_STATEMENT = 2000
_KEYS_PER_QUERY = 900  # old SQLite takes 999 parameters


class Database(ABC):
    """One thread writes and one reads, so that a look-up does not wait for a commit. A third takes long reads.

    Transactions that write take turns, also among processes.
    """

    patience: float | None = None  # seconds, for anything but a long read

    def __init__(self, folder: Folder, engine: sa.Engine, name: str) -> None:
        self._folder = folder
        self._engine = engine
        self.name = name
        self._writer = ThreadPoolExecutor(1, "asyncrunner-store-write")
        self._reader = ThreadPoolExecutor(1, "asyncrunner-store-read")
        self._scanner = ThreadPoolExecutor(1, "asyncrunner-store-scan")

    async def open(self, as_runner: bool) -> None:
        await self._on(self._writer, self._open_as_runner if as_runner else self._open_as_guest, None)

    async def close(self) -> None:
        def finish() -> None:
            self._reader.shutdown()
            self._scanner.shutdown()
            self._engine.dispose()
            self._folder.release()

        await self._on(self._writer, finish, None)
        self._writer.shutdown(wait=False)

    async def read(self, work: Work[T]) -> T:
        return await self._on(self._reader, lambda: self.reading(work), self.patience)

    async def scan(self, work: Work[T]) -> T:
        return await self._on(self._scanner, lambda: self.reading(work), None)

    async def write(self, work: Work[T]) -> T:
        return await self._on(self._writer, lambda: self.writing(work), self.patience)

    @abstractmethod
    def reading(self, work: Work[T]) -> T:
        """In one transaction, on the calling thread."""

    @abstractmethod
    def writing(self, work: Work[T]) -> T:
        """Likewise."""

    @abstractmethod
    def _open_as_runner(self) -> None: ...

    @abstractmethod
    def _open_as_guest(self) -> None: ...

    @abstractmethod
    def _unusable(self, why: object) -> StateError: ...

    async def _on(self, thread: ThreadPoolExecutor, work: Callable[[], T], patience: float | None) -> T:
        try:
            result = asyncio.get_running_loop().run_in_executor(thread, work)
            return await (asyncio.wait_for(result, patience) if patience else result)
        except TimeoutError:
            raise self._unusable(f"no answer within {patience}s") from None
        except (sa.exc.OperationalError, sa.exc.InterfaceError, OSError) as error:
            raise self._unusable(getattr(error, "orig", None) or error) from None
        except (sa.exc.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._damaged(getattr(error, "orig", None) or error) from None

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
                f"the state in {self.name} has format {found}, and this version reads up to {schema.FORMAT}; "
                "upgrade asyncrunner"
            )
        is_whole = found != str(schema.FORMAT) or tables >= schema.metadata.tables.keys()
        if not (found.isdecimal() and int(found) and is_whole):
            raise self._damaged("it lacks asyncrunner's tables")
        return int(found)

    @abstractmethod
    def _damaged(self, why: object) -> StateError: ...


def insert_many(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Sequence[Row], key: str | None = None
) -> None:
    """With a `key`, a row replaces the one that has it.

    Many rows to a statement. With one for each, this thread would queue for Python's lock after every row.
    """
    quoted = [f'"{name}"' for name in columns]
    mark = _mark(connection)
    is_old = mark == "?" and sqlite3.sqlite_version_info < (3, 32)
    values, step = f"({','.join(mark for _ in columns)})", 999 // len(columns) if is_old else _ROWS_PER_STATEMENT
    others = ", ".join(f"{name} = excluded.{name}" for name in quoted if name != f'"{key}"')
    conflict = f'ON CONFLICT ("{key}") DO UPDATE SET {others}' if key else ""
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        statement = f"INSERT INTO {table.name} ({','.join(quoted)}) VALUES {','.join([values] * len(some))} {conflict}"
        connection.exec_driver_sql(statement, tuple(chain.from_iterable(some)))


def upsert(connection: sa.Connection, table: sa.Table, key: str, rows: Sequence[dict[str, Any]]) -> None:
    """The rows have the same columns, in the same order."""
    insert_many(connection, table, list(rows[0]), [tuple(row.values()) for row in rows], key)


def bodies(connection: sa.Connection, column: sa.Column[Any], keys: Iterable[str]) -> Iterator[bytes]:
    """Of the rows that have these keys. Spelt out, since building such a query takes longer than running it."""
    for some in _portions(keys):
        marks = ",".join([_mark(connection)] * len(some))
        query = f'SELECT body FROM {column.table.name} WHERE "{column.name}" IN ({marks})'
        yield from connection.exec_driver_sql(query, some).scalars().all()


def among(column: sa.ColumnElement[Any], keys: Iterable[Any]) -> Iterator[sa.ColumnElement[bool]]:
    """A condition for each query that it takes."""
    return map(column.in_, _portions(keys))


def _portions(keys: Iterable[T]) -> Iterator[tuple[T, ...]]:
    left = iter(keys)
    while some := tuple(islice(left, _KEYS_PER_QUERY)):
        yield some


def _mark(connection: sa.Connection) -> str:
    return "%s" if connection.dialect.name == "postgresql" else "?"
