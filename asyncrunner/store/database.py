"""What SQLite and PostgreSQL have in common: running work away from the event loop, and the format."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from asyncrunner.model.errors import Deposed, StateError
from asyncrunner.store import migrations, schema
from asyncrunner.store.folder import Folder

T = TypeVar("T")
Work = Callable[[sa.Connection], T]


class Database(ABC):
    """One thread writes and one reads, so that a look-up does not wait for a commit. A third takes long reads.

    Transactions that write take turns, also among processes.
    """

    patience: float | None = None  # the timeout in seconds, for anything but `scan`

    def __init__(self, folder: Folder, engine: sa.Engine, name: str) -> None:
        self._folder = folder
        self._engine = engine
        self.name = name
        self._writer = ThreadPoolExecutor(1, "asyncrunner-store-write")
        self._reader = ThreadPoolExecutor(1, "asyncrunner-store-read")
        self._scanner = ThreadPoolExecutor(1, "asyncrunner-store-scan")
        self.lost: Deposed | None = None  # set once this runner can no longer use the database
        self.fence: Work[None] = lambda connection: None  # comes first in every write, and may raise Deposed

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
        fence = self.fence  # read now, so that a write from before a handler's restart keeps the old token

        def fenced(connection: sa.Connection) -> T:
            fence(connection)
            return work(connection)

        return await self.write_unfenced(fenced)

    async def write_unfenced(self, work: Work[T]) -> T:
        return await self._on(self._writer, lambda: self.writing(work), self.patience)

    def check_still_ours(self, connection: sa.Connection) -> None:  # noqa: B027
        """Raises Deposed if another runner has taken over. Handlers learn that from their heartbeats instead."""

    @abstractmethod
    def reading(self, work: Work[T]) -> T:
        """Runs `work` in one transaction, on the calling thread."""

    @abstractmethod
    def writing(self, work: Work[T]) -> T:
        """Runs `work` in one write transaction, on the calling thread."""

    @abstractmethod
    def _open_as_runner(self) -> None: ...

    @abstractmethod
    def _open_as_guest(self) -> None: ...

    @abstractmethod
    def _unusable(self, why: object) -> StateError: ...

    async def _on(self, thread: ThreadPoolExecutor, work: Callable[[], T], patience: float | None) -> T:
        try:
            # Not by wait_for, which on Python 3.11 loses a cancellation that comes with the answer.
            async with asyncio.timeout(patience):
                return await asyncio.get_running_loop().run_in_executor(thread, work)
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
