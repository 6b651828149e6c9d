"""Making a new database, and bringing one of an earlier format up to date.

Each step is spelt out, and not taken from schema.py, which goes on changing. All run in one transaction.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.store import schema
from asyncrunner.store.statements import insert_many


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


class _WholeJob(msgspec.Struct):
    """What format 3 takes out of the body of a job of format 2. The rest of that body is its status."""

    name: str
    spec: msgspec.Raw
    origin: str
    submitted_at: float
    state: str
    step: str


def _to_format_3(connection: sa.Connection) -> None:
    """Earlier attempts keep their own ids and paths, so their batches need no change."""
    is_sqlite = connection.dialect.name == "sqlite"
    key, blob = ("INTEGER", "BLOB") if is_sqlite else ("BIGINT", "BYTEA")
    for statement in (
        "ALTER TABLE litter RENAME TO cleanups",
        "ALTER TABLE jobs RENAME TO whole_jobs",
        "ALTER TABLE events RENAME TO single_events",
        "DROP INDEX failures",
        f"CREATE TABLE events (id {key} NOT NULL PRIMARY KEY, time FLOAT NOT NULL, body {blob} NOT NULL)",
        "CREATE TABLE failures (time FLOAT NOT NULL, cause TEXT NOT NULL)",
        "INSERT INTO failures SELECT time, cause FROM single_events WHERE cause IS NOT NULL",
        "CREATE INDEX failures_by_time ON failures (time, cause)",
        f"CREATE TABLE jobs (id {key} NOT NULL PRIMARY KEY, name TEXT NOT NULL UNIQUE, tool TEXT, "
        f"origin TEXT NOT NULL, submitted_at FLOAT NOT NULL, body {blob} NOT NULL)",
        f"CREATE TABLE statuses (id {key} NOT NULL PRIMARY KEY, state TEXT NOT NULL, step TEXT NOT NULL, "
        f"body {blob} NOT NULL, saved_at FLOAT NOT NULL)",
        "CREATE INDEX statuses_by_state ON statuses (state, id)",
        "CREATE INDEX being_submitted ON statuses (id) WHERE step = 'submit'",
        "CREATE TABLE counts (tool TEXT NOT NULL, state TEXT NOT NULL, jobs BIGINT NOT NULL, "
        "PRIMARY KEY (tool, state))",
        "INSERT INTO counts SELECT coalesce(tool, ''), state, count(*) FROM whole_jobs GROUP BY 1, 2",
    ):
        connection.exec_driver_sql(statement)
    for rows in _read_and_drop(connection, "single_events", "time, name, state, attempt, cause, reason"):
        body = msgspec.json.encode([row[1:] for row in rows])
        insert_many(connection, "events", ("id", "time", "body"), [(rows[-1].id, rows[-1].time, body)])
    for rows in _read_and_drop(connection, "whole_jobs", "name, tool, body, saved_at"):
        jobs, statuses = [], []
        for number, name, tool, body, saved_at in rows:
            job, fields = (
                msgspec.json.decode(body, type=_WholeJob),
                msgspec.json.decode(body, type=dict[str, msgspec.Raw]),
            )
            status = {field: value for field, value in fields.items() if field not in job.__struct_fields__}
            jobs.append((number, name, tool, job.origin, job.submitted_at, bytes(job.spec)))
            statuses.append((number, job.state, job.step, msgspec.json.encode(status), saved_at))
        insert_many(connection, "jobs", ("id", "name", "tool", "origin", "submitted_at", "body"), jobs)
        insert_many(connection, "statuses", ("id", "state", "step", "body", "saved_at"), statuses)


def _to_format_4(connection: sa.Connection) -> None:
    blob = "BLOB" if connection.dialect.name == "sqlite" else "BYTEA"
    for statement in (
        f'CREATE TABLE scripts ("key" TEXT NOT NULL PRIMARY KEY, body {blob} NOT NULL, saved_at FLOAT NOT NULL)',
        "ALTER TABLE jobs ADD COLUMN array_name TEXT",
        "CREATE INDEX jobs_by_array ON jobs (array_name) WHERE array_name IS NOT NULL",
        'CREATE TABLE dependencies (job BIGINT NOT NULL, "key" TEXT NOT NULL, PRIMARY KEY (job, "key"))',
        'CREATE INDEX dependencies_by_key ON dependencies ("key")',
    ):
        connection.exec_driver_sql(statement)


def _to_format_5(connection: sa.Connection) -> None:
    """No table changes. The number keeps out earlier code, which would look for supervised batches at a scheduler."""


def _to_format_6(connection: sa.Connection) -> None:
    """No table changes. The number keeps out earlier code, which lacks the new causes, `stall` and `checkpoint`."""


def _read_and_drop(connection: sa.Connection, table: str, columns: str) -> Iterator[Sequence[Any]]:
    """Yields a table's rows a page at a time, and then drops the table."""
    page = sa.text(f"SELECT id, {columns} FROM {table} WHERE id > :last ORDER BY id LIMIT 500")
    last = 0
    while rows := connection.execute(page, {"last": last}).all():
        yield rows
        last = rows[-1].id
    connection.exec_driver_sql(f"DROP TABLE {table}")


_STEPS = (_to_format_2, _to_format_3, _to_format_4, _to_format_5, _to_format_6)
