"""Forgetting what is older than the retention.

A job's rows go first, and leave a note of its files, so that neither a crash nor a backend that is away strands any.
"""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec
import sqlalchemy as sa

from asyncrunner.model.state import ENDED_STATES, Batch, Cleanup, JobState
from asyncrunner.store import schema
from asyncrunner.store.codec import Codec
from asyncrunner.store.database import Database, upsert

ROWS_AT_ONCE = 500
EVENTS_AT_ONCE = 20_000
_PLACEMENT_KEY = re.compile(rb'"([0-9a-f]{24})"')

jobs, batches, events, placements = schema.jobs, schema.batches, schema.events, schema.placements


class Pruning:
    def __init__(self, database: Database, codec: Codec) -> None:
        self._database = database
        self._codec = codec

    async def ended_before(self, cutoff: float) -> list[str]:
        """Some of them."""
        query = sa.select(jobs.c.name).where(_is_due(cutoff)).order_by(jobs.c.id).limit(ROWS_AT_ONCE)
        return await self._database.scan(lambda connection: list(connection.scalars(query)))

    async def forget_jobs(self, names: list[str], cutoff: float) -> None:
        """Those that have not been touched meanwhile."""

        def forget(connection: sa.Connection) -> None:
            meant = (jobs.c.name.in_(names), _is_due(cutoff))
            members: dict[str, list[int]] = defaultdict(list)
            bodies = connection.scalars(sa.select(jobs.c.body).where(*meant)).all()
            for job in map(self._codec.decoder(JobState, connection), bodies):
                for attempt in job.attempts:
                    members[attempt.batch or ""].append(attempt.index)
            connection.execute(jobs.delete().where(*meant))
            decode = self._codec.decoder(Batch, connection)
            for key, indices in members.items():
                row = connection.execute(sa.select(batches).where(batches.c.key == key)).first()
                if row is None:
                    continue
                if row.pruned + len(indices) >= (batch := decode(row.body)).size - batch.put_back:
                    _forget_batch(connection, batch)
                else:
                    connection.execute(
                        batches.update().where(batches.c.key == key).values(pruned=row.pruned + len(indices))
                    )
                    _leave(connection, Cleanup(backend=batch.backend, folder=batch.folder, members=indices))

        await self._database.write(forget)

    async def forget_the_rest(self, cutoff: float) -> None:
        """Batches that never ran, destinations that nothing refers to, and events."""
        await self._database.write(lambda connection: self._forget_abandoned(connection, cutoff))
        unused = await self._database.scan(lambda connection: _unused_placements(connection, cutoff))
        for start in range(0, len(unused), ROWS_AT_ONCE):
            some = placements.c.key.in_(unused[start : start + ROWS_AT_ONCE])
            await self._execute(placements.delete().where(some, placements.c.saved_at < cutoff))
        while await self._database.write(lambda connection: _forget_events(connection, cutoff)):
            pass

    async def litter(self) -> dict[str, Cleanup]:
        query = sa.select(schema.litter.c.key, schema.litter.c.body)
        return await self._database.scan(
            lambda connection: {key: msgspec.json.decode(body, type=Cleanup) for key, body in connection.execute(query)}
        )

    async def note_swept(self, keys: list[str], left: dict[str, Cleanup]) -> None:
        def note(connection: sa.Connection) -> None:
            connection.execute(schema.litter.delete().where(schema.litter.c.key.in_(keys)))
            for key, litter in left.items():
                _leave(connection, litter, key)

        await self._database.write(note)

    async def has_batch(self, is_meant: Callable[[Batch], bool]) -> bool:
        def search(connection: sa.Connection) -> bool:
            with connection.execute(sa.select(batches.c.body)) as rows:
                return any(map(is_meant, map(self._codec.decoder(Batch, connection), rows.scalars())))

        return await self._database.scan(search)

    def _forget_abandoned(self, connection: sa.Connection, cutoff: float) -> None:
        bodies = connection.scalars(sa.select(batches.c.body).where(batches.c.saved_at < cutoff)).all()
        for batch in map(self._codec.decoder(Batch, connection), bodies):
            if batch.abandoned or batch.put_back == batch.size:
                _forget_batch(connection, batch)

    async def _execute(self, statement: sa.Executable) -> None:
        await self._database.write(lambda connection: connection.execute(statement).close())


def _is_due(cutoff: float) -> sa.ColumnElement[bool]:
    is_being_woken = sa.exists().where(schema.claims.c.key == jobs.c.name)
    return sa.and_(jobs.c.saved_at < cutoff, jobs.c.state.in_(ENDED_STATES), ~is_being_woken)


def _forget_batch(connection: sa.Connection, batch: Batch) -> None:
    connection.execute(batches.delete().where(batches.c.key == batch.key))
    _leave(connection, Cleanup(backend=batch.backend, folder=batch.folder, cursor=batch.cursor))


def _leave(connection: sa.Connection, litter: Cleanup, key: str | None = None) -> None:
    row = {"key": key or secrets.token_hex(12), "body": msgspec.json.encode(litter), "saved_at": time.time()}
    upsert(connection, schema.litter, "key", [row])


def _unused_placements(connection: sa.Connection, cutoff: float) -> list[str]:
    """A placement is saved with whatever refers to it, so only old rows can refer to an old one."""
    unused = set(connection.scalars(sa.select(placements.c.key).where(placements.c.saved_at < cutoff)))
    for table in (jobs, batches) if unused else ():
        for body in connection.scalars(sa.select(table.c.body).where(table.c.saved_at < cutoff)):
            unused.difference_update(key.decode() for key in _PLACEMENT_KEY.findall(body))
    return list(unused)


def _forget_events(connection: sa.Connection, cutoff: float) -> int:
    """From the oldest on, and never the last, so that a reader can tell from the ids that it has missed some."""
    first, last = (connection.scalar(sa.select(end(events.c.id))) or 0 for end in (sa.func.min, sa.func.max))
    end = min(last, first + EVENTS_AT_ONCE)
    young = connection.scalar(sa.select(sa.func.min(events.c.id)).where(events.c.id < end, events.c.time >= cutoff))
    return connection.execute(events.delete().where(events.c.id < (young or end))).rowcount
