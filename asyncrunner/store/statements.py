"""Statements for many rows at once, spelt out, since building one takes SQLAlchemy longer than running it."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import sqlalchemy as sa

from asyncrunner.model.portions import portions
from asyncrunner.store import schema

Row = tuple[Any, ...]

_ROWS_PER_STATEMENT = 500
_KEYS_PER_QUERY = 900  # old SQLite takes 999 parameters


def insert_many(
    connection: sa.Connection, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = ""
) -> None:
    """Puts many rows in each statement. With one row each, this thread would wait for the GIL after every row."""
    mark = _mark(connection)
    is_old = mark == "?" and sqlite3.sqlite_version_info < (3, 32)
    names, values = ",".join(f'"{name}"' for name in columns), f"({','.join(mark for _ in columns)})"
    for some in portions(rows, 999 // len(columns) if is_old else _ROWS_PER_STATEMENT):
        statement = f"INSERT INTO {table} ({names}) VALUES {','.join([values] * len(some))} {on_conflict}"
        connection.exec_driver_sql(statement, tuple(chain.from_iterable(some)))


def replace_many(connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Sequence[Row]) -> None:
    """The first column is the key."""
    others = ", ".join(f'"{name}" = excluded."{name}"' for name in columns[1:])
    insert_many(connection, table.name, columns, rows, f'ON CONFLICT ("{columns[0]}") DO UPDATE SET {others}')


def upsert(connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
    """The rows have the same columns in the same order, with the key first."""
    replace_many(connection, table, list(rows[0]), [tuple(row.values()) for row in rows])


def add_to_counts(connection: sa.Connection, changes: Mapping[tuple[str | None, str], int]) -> None:
    """By tool and state."""
    rows = [(tool or "", state, change) for (tool, state), change in changes.items() if change]
    adding = "ON CONFLICT (tool, state) DO UPDATE SET jobs = counts.jobs + excluded.jobs"
    insert_many(connection, schema.counts.name, ("tool", "state", "jobs"), rows, adding)


def rows_with(connection: sa.Connection, select: str, column: str, keys: Iterable[Any]) -> Iterator[Any]:
    """Those of the query's rows that have one of these keys."""
    for some in portions(keys, _KEYS_PER_QUERY):
        marks = ",".join([_mark(connection)] * len(some))
        yield from connection.exec_driver_sql(f"{select} WHERE {column} IN ({marks})", some).all()


def among(column: sa.ColumnElement[Any], keys: Iterable[Any]) -> Iterator[sa.ColumnElement[bool]]:
    """`column IN (...)` conditions, each short enough for one query."""
    return map(column.in_, portions(keys, _KEYS_PER_QUERY))


def _mark(connection: sa.Connection) -> str:
    return "%s" if connection.dialect.name == "postgresql" else "?"
