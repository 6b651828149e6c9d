"""Moving a state from SQLite to PostgreSQL."""

import asyncio
import os

import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import StateError
from asyncrunner.model.portions import portions
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.store import schema
from asyncrunner.store.codec import WHOLE_JOBS, Codec
from asyncrunner.store.folder import Folder
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.shared import slot_of
from asyncrunner.store.sqlite import Sqlite
from asyncrunner.store.statements import upsert

_ROWS_AT_ONCE = 2000
_NOT_COPIED = (schema.meta, schema.health)  # each handler reports its backends' health anew


async def move(path: str | os.PathLike[str], url: str, clock: Clock) -> int:
    """Returns the number of jobs. It can be repeated after a crash, and keeps the file as `state.sqlite.moved`."""
    folder = Folder(path)
    if not folder.database.exists():
        where = "are in PostgreSQL already" if folder.database_url() else "are not there; give their `--state`"
        raise StateError(f"the jobs of {folder.path} {where}")
    source, target = Sqlite(folder), Postgres(Folder(path), url, clock)
    target.patience = None
    try:
        await source.open(as_runner=False)
        await asyncio.to_thread(folder.claim)
        moved = await target.write(lambda into: source.reading(lambda out_of: _copy(out_of, into, target, clock.now())))
        folder.point_to(url)  # from here on, no runner opens the SQLite file
    finally:
        await target.close()
        await source.close()
    folder.database.replace(f"{folder.database}.moved")
    return moved


def _copy(source: sa.Connection, target: sa.Connection, database: Postgres, now: float) -> int:
    database.prepare(target)
    last = source.execute(sa.select(schema.events).order_by(schema.events.c.id.desc()).limit(1)).first()
    mark = {"key": "moved", "value": f"up to event {last.id} at {last.time}" if last else "with no events"}
    if target.scalar(sa.select(schema.meta.c.value).where(schema.meta.c.key == "moved")) == mark["value"]:
        return _count(source, schema.jobs)
    if _count(target, schema.jobs) or _count(target, schema.events):
        raise StateError(f"{database.name} has jobs already, and states cannot be merged; give an empty database")
    if target.scalar(sa.select(sa.func.count(schema.handlers.c.token))):
        raise StateError(f"a handler is running on {database.name}; stop it first")
    for table in schema.metadata.sorted_tables:
        if table not in _NOT_COPIED:
            target.execute(table.delete())
            for rows in source.execute(sa.select(table)).mappings().partitions(_ROWS_AT_ONCE):
                target.execute(table.insert(), list(map(dict, rows)))
    sequence = sa.func.pg_get_serial_sequence("requests", "id")
    target.execute(sa.select(sa.func.setval(sequence, sa.func.coalesce(sa.func.max(schema.requests.c.id), 0) + 1)))
    live = Codec().jobs(source, source.execute(WHOLE_JOBS.where(schema.statuses.c.state.in_(LIVE_STATES))))
    orphan = {"handler": None, "is_new": False, "saved_at": now}
    for some in portions(live, _ROWS_AT_ONCE):
        upsert(target, schema.claims, [{"key": job.name, "pool": slot_of(job)} | orphan for job in some])
    target.execute(schema.meta.delete().where(schema.meta.c.key == "moved"))
    target.execute(schema.meta.insert(), mark)
    return _count(target, schema.jobs)


def _count(connection: sa.Connection, table: sa.Table) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0
