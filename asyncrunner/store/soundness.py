"""Reading a SQLite file through, so that damage is found before anything is written on top of it."""

from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.history import History
from asyncrunner.model.placement import ResolvedDestination
from asyncrunner.model.records import BackendHealth
from asyncrunner.model.script import Script
from asyncrunner.model.spec import Job
from asyncrunner.model.state import Batch, Progress
from asyncrunner.store import events, schema
from asyncrunner.store.codec import Codec

_KINDS: dict[sa.Table, Any] = {
    schema.placements: ResolvedDestination,
    schema.jobs: Job,
    schema.statuses: Progress,
    schema.batches: Batch,
    schema.backends: dict,  # only the backends know their keys
    schema.health: BackendHealth,
    schema.histories: History,
    schema.requests: dict,
    schema.events: list[events.Stored],
    schema.scripts: Script,
}
_SINCE_FORMAT = {schema.statuses: 3, schema.events: 3, schema.scripts: 4}
_IS_COMPLETE = """SELECT count(statuses.id) = count(*) AND count(*) = (SELECT coalesce(sum(jobs), 0) FROM counts)
FROM jobs LEFT JOIN statuses USING (id)"""


def find_damage(connection: sa.Connection, stored_format: int) -> str | None:
    """Describes the first damage found. Rows of an earlier format are only checked to be JSON."""
    if (verdict := connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()) != "ok":
        return str(verdict).splitlines()[-1]
    is_current = stored_format == schema.FORMAT
    if is_current and not connection.exec_driver_sql(_IS_COMPLETE).scalar():
        return "its jobs, statuses and counts do not match"
    for table, kind in _KINDS.items():
        if stored_format < _SINCE_FORMAT.get(table, 1):
            continue
        decode = Codec().decoder(kind if is_current else Any, connection)
        with connection.exec_driver_sql(f"SELECT rowid, CAST(body AS BLOB) FROM {table.name}") as rows:
            for number, body in rows:
                try:
                    decode(body)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    return f"row {number} of {table.name}: {error}"
    return None
