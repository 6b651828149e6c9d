"""Knowing without a query that a name is new, as nearly every submitted one is."""

from collections.abc import Collection

import sqlalchemy as sa

from asyncrunner.store.database import Database

_BITS = 2**24  # with a million jobs, one new name in 17 is still looked up
_ASKED_BEFORE_READING = 100  # so that a short command does not read a million names


class NameFilter:
    """A Bloom filter of the jobs' names. Valid only on SQLite, where no other process adds jobs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._bits = bytearray(_BITS // 8)
        self._asked = 0
        self._is_whole = False

    def add(self, name: str) -> None:
        _set(self._bits, name)

    async def maybe_known(self, names: Collection[str]) -> Collection[str]:
        self._asked += len(names)
        if not self._is_whole:
            if self._asked < _ASKED_BEFORE_READING:
                return names
            self._asked = 0  # so that concurrent callers do not read all names too
            stored = await self._database.scan(_read)
            self._bits = bytearray((int.from_bytes(stored) | int.from_bytes(self._bits)).to_bytes(_BITS // 8))
            self._is_whole = True
        return [name for name in names if self._bits[(bit := hash(name) % _BITS) >> 3] >> (bit & 7) & 1]


def _read(connection: sa.Connection) -> bytearray:
    bits = bytearray(_BITS // 8)
    for name in connection.exec_driver_sql("SELECT name FROM jobs").scalars():
        _set(bits, name)
    return bits


def _set(bits: bytearray, name: str) -> None:
    bit = hash(name) % _BITS
    bits[bit >> 3] |= 1 << (bit & 7)
