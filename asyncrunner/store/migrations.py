"""Making a new database, and bringing one of an earlier format up to date.

Each step is spelt out, and not taken from schema.py, which goes on changing. All run in one transaction.
"""

import time

import sqlalchemy as sa

from asyncrunner.store import schema


def create(connection: sa.Connection) -> None:
    schema.metadata.create_all(connection)
    connection.execute(schema.meta.insert(), {"key": "format", "value": str(schema.FORMAT)})


def upgrade(connection: sa.Connection, found: int) -> None:
    for step in _STEPS[found - 1 :]:
        step(connection)
    connection.execute(schema.meta.update().where(schema.meta.c.key == "format").values(value=str(schema.FORMAT)))


def _to_format_2(connection: sa.Connection) -> None:
    """Format 1 was only ever on SQLite. Its jobs' ages are not known, so retention counts from now."""
    saved_at = f"saved_at FLOAT NOT NULL DEFAULT {time.time()}"
    for table in ("jobs", "placements", "batches", "backends", "health", "histories"):
        connection.exec_driver_sql(f"ALTER TABLE {table} ADD COLUMN {saved_at}")
    for statement in (
        "ALTER TABLE batches ADD COLUMN pruned INTEGER NOT NULL DEFAULT 0",
        'CREATE TABLE litter ("key" TEXT NOT NULL PRIMARY KEY, body BLOB NOT NULL, saved_at FLOAT NOT NULL)',
        "CREATE INDEX failures ON events (time, cause) WHERE cause IS NOT NULL",
        'CREATE TABLE handlers ("key" TEXT NOT NULL PRIMARY KEY, token TEXT, beats BIGINT NOT NULL, '
        "commits BIGINT NOT NULL, body BLOB NOT NULL, saved_at FLOAT NOT NULL)",
        'CREATE TABLE claims ("key" TEXT NOT NULL PRIMARY KEY, handler TEXT, is_new BOOLEAN NOT NULL, pool TEXT, '
        "saved_at FLOAT NOT NULL)",
        "CREATE INDEX claims_by_handler ON claims (handler, is_new)",
        "CREATE INDEX claims_by_pool ON claims (pool)",
        'CREATE TABLE reservations ("key" TEXT NOT NULL PRIMARY KEY, handler TEXT NOT NULL, pool TEXT NOT NULL, '
        "slots INTEGER NOT NULL, saved_at FLOAT NOT NULL)",
    ):
        connection.exec_driver_sql(statement)


_STEPS = (_to_format_2,)
