"""Forgetting what is older than the retention, and the jobs that a user wants forgotten.

The transaction that deletes a job's rows records its files for cleanup, so that no crash or outage leaves them behind.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.state import ENDED_STATES, Batch, Cleanup
from asyncrunner.store import events, schema
from asyncrunner.store.chains import HAS_DEPENDANTS
from asyncrunner.store.codec import WHOLE_JOBS, Codec
from asyncrunner.store.database import Database
from asyncrunner.store.statements import add_to_counts, among, upsert

ROWS_AT_ONCE = 500
_KEY = re.compile(rb'"([0-9a-f]{24})"')

jobs, statuses = schema.jobs, schema.statuses
batches, placements = schema.batches, schema.placements
_IS_CLAIMED = sa.exists().where(schema.claims.c.key == jobs.c.name)  # as when a handler is about to retry it


class Pruning:
    """The queries and deletions of the prune stage."""

    def __init__(self, database: Database, codec: Codec, clock: Clock) -> None:
        self._clock = clock
        self._database = database
        self._codec = codec

    async def ended_before(self, cutoff: float) -> list[str]:
        """The names of up to ROWS_AT_ONCE jobs that are due to be pruned."""
        query = (
            WHOLE_JOBS.with_only_columns(jobs.c.name).where(_is_due(cutoff)).order_by(statuses.c.id).limit(ROWS_AT_ONCE)
        )
        return await self._database.scan(lambda connection: list(connection.scalars(query)))

    async def is_any_claimed(self, names: Sequence[str]) -> bool:
        """Whether any of these jobs has ended but is still claimed. A handler drops a claim just after the end."""
        query = WHOLE_JOBS.with_only_columns(jobs.c.id).limit(1)
        query = query.where(jobs.c.name.in_(names), statuses.c.state.in_(ENDED_STATES), _IS_CLAIMED)
        return await self._database.read(lambda connection: connection.scalar(query)) is not None

    async def forget_jobs(self, names: Sequence[str], cutoff: float) -> list[str]:
        """Deletes those of the jobs that are still due, and returns their names."""

        def forget(connection: sa.Connection) -> list[str]:
            members: dict[str, list[int]] = defaultdict(list)
            rows = connection.execute(WHOLE_JOBS.where(jobs.c.name.in_(names), _is_due(cutoff))).all()
            counts: dict[tuple[str | None, str], int] = defaultdict(int)
            for job in self._codec.jobs(connection, rows):
                counts[job.tool, job.state] -= 1
                for attempt in job.attempts:
                    members[attempt.batch_key or ""].append(attempt.index)
            for column in (jobs.c.id, statuses.c.id, schema.dependencies.c.job):
                connection.execute(column.table.delete().where(column.in_([row.id for row in rows])))
            add_to_counts(connection, counts)
            connection.execute(schema.counts.delete().where(schema.counts.c.jobs == 0))
            decode = self._codec.decoder(Batch, connection)
            for key, indices in members.items():
                row = connection.execute(sa.select(batches).where(batches.c.key == key)).first()
                if row is None:
                    continue
                if row.pruned + len(indices) >= (batch := decode(row.body)).size - batch.put_back:
                    self._forget_batch(connection, batch)
                else:
                    connection.execute(
                        batches.update().where(batches.c.key == key).values(pruned=row.pruned + len(indices))
                    )
                    self._note_cleanup(connection, Cleanup(backend=batch.backend, folder=batch.folder, members=indices))
            return [row.name for row in rows]

        return await self._database.write(forget)

    async def forget_the_rest(self, cutoff: float) -> None:
        """Batches that never ran, destinations and scripts that nothing refers to, and events."""
        await self._database.write(lambda connection: self._forget_abandoned(connection, cutoff))
        # A placement is saved with whatever refers to it, so only old rows can refer to an old one.
        old_rows = [sa.select(table.c.body).where(table.c.saved_at < cutoff) for table in (statuses, batches)]
        await self._forget_unused(placements, old_rows, cutoff)
        await self._forget_unused(schema.scripts, [sa.select(jobs.c.body)], cutoff)
        while await self._database.write(lambda connection: events.forget_some(connection, cutoff)):
            pass
        await self._execute(schema.failures.delete().where(schema.failures.c.time < cutoff))

    async def cleanups(self) -> dict[str, Cleanup]:
        query = sa.select(schema.cleanups.c.key, schema.cleanups.c.body)
        return await self._database.scan(
            lambda connection: {key: msgspec.json.decode(body, type=Cleanup) for key, body in connection.execute(query)}
        )

    async def note_swept(self, keys: list[str], left: dict[str, Cleanup]) -> None:
        def note(connection: sa.Connection) -> None:
            connection.execute(schema.cleanups.delete().where(schema.cleanups.c.key.in_(keys)))
            for key, cleanup in left.items():
                self._note_cleanup(connection, cleanup, key)

        await self._database.write(note)

    async def has_batch(self, is_meant: Callable[[Batch], bool]) -> bool:
        def search(connection: sa.Connection) -> bool:
            with connection.execute(sa.select(batches.c.body)) as rows:
                return any(map(is_meant, map(self._codec.decoder(Batch, connection), rows.scalars())))

        return await self._database.scan(search)

    async def _forget_unused(self, table: sa.Table, users: list[sa.Select[Any]], cutoff: float) -> None:
        def find(connection: sa.Connection) -> set[str]:
            unused = set(connection.scalars(sa.select(table.c.key).where(table.c.saved_at < cutoff)))
            for query in users if unused else ():
                for body in connection.scalars(query):
                    unused.difference_update(key.decode() for key in _KEY.findall(body))
            return unused

        for some in among(table.c.key, await self._database.scan(find)):
            await self._execute(table.delete().where(some, table.c.saved_at < cutoff))

    def _forget_abandoned(self, connection: sa.Connection, cutoff: float) -> None:
        bodies = connection.scalars(sa.select(batches.c.body).where(batches.c.saved_at < cutoff)).all()
        decode = self._codec.decoder(Batch, connection)
        old = list(map(decode, bodies))
        # Bundles are kept for as long as their queue has a batch, whose results may be in their journals.
        others = connection.scalars(sa.select(batches.c.body)).all() if any(batch.serves for batch in old) else ()
        queues = {decode(body).queue for body in others}
        for batch in old:
            if batch.abandoned or batch.put_back == batch.size or (batch.serves and batch.serves not in queues):
                self._forget_batch(connection, batch)

    def _forget_batch(self, connection: sa.Connection, batch: Batch) -> None:
        connection.execute(batches.delete().where(batches.c.key == batch.key))
        self._note_cleanup(connection, Cleanup(backend=batch.backend, folder=batch.folder, cursor=batch.cursor))

    def _note_cleanup(self, connection: sa.Connection, cleanup: Cleanup, key: str | None = None) -> None:
        row = {"key": key or secrets.token_hex(12), "body": msgspec.json.encode(cleanup), "saved_at": self._clock.now()}
        upsert(connection, schema.cleanups, [row])

    async def _execute(self, statement: sa.Executable) -> None:
        await self._database.write(lambda connection: connection.execute(statement).close())


def _is_due(cutoff: float) -> sa.ColumnElement[bool]:
    return sa.and_(statuses.c.saved_at < cutoff, statuses.c.state.in_(ENDED_STATES), ~_IS_CLAIMED, ~HAS_DEPENDANTS)
