"""The store of a handler. It may write a job only while it has the job's claim."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.errors import StateError
from asyncrunner.model.handler import Handler, pool_of
from asyncrunner.model.history import History, Lesson
from asyncrunner.model.state import LIVE_STATES, JobState
from asyncrunner.store import schema
from asyncrunner.store.codec import sharing
from asyncrunner.store.database import among, upsert
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.roster import IS_LIVE, Roster
from asyncrunner.store.store import Store

claims, jobs, histories, reservations = schema.claims, schema.jobs, schema.histories, schema.reservations
# A job may also have been passed to a handler just as that one left.
_IS_ORPHAN = sa.or_(
    claims.c.handler.is_(None),
    claims.c.handler.in_(sa.select(schema.handlers.c.key).where(schema.handlers.c.token.is_(None))),
)


class SharedStore(Store):
    handler: str

    def __init__(self, path: str | os.PathLike[str], url: str, me: Handler) -> None:
        super().__init__(path, url)
        assert isinstance(self._database, Postgres)
        self.handler = me.name
        self.roster = Roster(self._database, me)
        self._writer.is_repeat = self.roster.is_repeat
        self._pools: dict[str, str] = {}  # of our jobs in flight, as last saved
        self._histories_seen: dict[str, float] = {}

    async def open(self, *, as_runner: bool) -> None:
        await super().open(as_runner=as_runner)
        try:
            await self.roster.join()
        except BaseException:
            await self._database.close()
            raise

    async def close(self) -> None:
        with suppress(StateError):  # then the others take over from what is stored
            await self._writer.close()
            await self.roster.leave()
        await self._database.close()

    async def renew(self, me: Handler) -> None:
        """Before starting anew from the store. What a deposed handler had not stored is void."""
        if self.roster.is_deposed:
            await self._writer.discard()
            self._pools.clear()
            self.roster.me = me
            await self.roster.join()
        else:
            await self.flush()
            await self.roster.publish(me)

    def save_job(self, job: JobState) -> None:
        super().save_job(job)
        if (pool := slot_of(job)) != self._pools.get(job.name):
            self._note_claim(job.name, self.handler, pool)

    # Claims

    async def claim(self, names: Collection[str]) -> tuple[dict[str, JobState], set[str]] | None:
        """The jobs that exist, and the names of those that live on other handlers. The rest are ours now.

        None, with nothing claimed, while another handler is about to wake one of them or to let go of it.
        """

        def take(connection: sa.Connection) -> tuple[dict[str, JobState], set[str]] | None:
            found = {job.name: job for job in self._among(JobState, connection, jobs.c.name, names)}
            owners: dict[str, Any] = {}
            for some in among(claims.c.key, names):
                owners.update(connection.execute(sa.select(claims.c.key, claims.c.handler).where(some)).all())
            # One of ours that is live has been handed to us, and is still to be picked up.
            elsewhere = {name for name in owners if name in found and found[name].state in LIVE_STATES}
            if any(owner != self.handler for name, owner in owners.items() if name not in elsewhere):
                return None
            row = {"handler": self.handler, "is_new": False, "saved_at": time.time()}
            if rows := [row | {"key": name} for name in names if name not in owners]:
                connection.execute(claims.insert(), rows)
            return found, elsewhere

        await self.flush()
        return await self._database.write(take)

    def let_go(self, names: Collection[str]) -> None:
        """Of those that are ours and not live."""

        def delete(connection: sa.Connection) -> None:
            for some in among(claims.c.key, names):
                connection.execute(claims.delete().where(some, claims.c.handler == self.handler, ~IS_LIVE))

        self._writer.changes.edits.append(delete)

    def hand_over(self, job: JobState) -> None:
        """To its `handler`, in the commit that saves it."""
        self._note_claim(job.name, job.handler, None)

    async def own_jobs(self, *, only_new: bool = False) -> list[JobState]:
        """Each that is taken up must be passed to `picked_up`."""
        is_wanted = [claims.c.handler == self.handler, jobs.c.state.in_(LIVE_STATES), *[claims.c.is_new] * only_new]
        query = sa.select(jobs.c.body).join(claims, claims.c.key == jobs.c.name).where(*is_wanted).order_by(jobs.c.id)
        await self.flush()
        return await self._database.read(lambda connection: list(sharing(self._decoded(JobState, connection, query))))

    def picked_up(self, job: JobState) -> None:
        self._note_claim(job.name, self.handler, slot_of(job))

    async def orphans(self) -> set[str]:
        return {name for (name,) in await self._rows(sa.select(claims.c.key).where(_IS_ORPHAN))}

    async def take_over(self, orphans: Collection[str]) -> int:
        """Those that nobody has taken meanwhile. All at once, so that a batch stays together."""
        take = claims.update().where(_IS_ORPHAN).values(handler=self.handler, is_new=True)
        return await self._database.write(
            lambda connection: sum(
                connection.execute(take.where(some)).rowcount for some in among(claims.c.key, orphans)
            )
        )

    async def still_live(self, names: Iterable[str]) -> set[str]:
        queries = [
            sa.select(jobs.c.name).where(some, jobs.c.state.in_(LIVE_STATES)) for some in among(jobs.c.name, names)
        ]
        return {name for query in queries for (name,) in await self._rows(query)}

    def _note_claim(self, name: str, handler: str | None, pool: str | None) -> None:
        row = {"key": name, "handler": handler, "is_new": handler != self.handler, "pool": pool}
        self._writer.changes.rows[claims][name] = row
        if pool:
            self._pools[name] = pool
        else:
            self._pools.pop(name, None)

    # Slots

    async def reserve(self, pool: str, most: int, wanted: int) -> int:
        row = {"key": f"{self.handler}/{pool}", "handler": self.handler, "pool": pool}

        def take(connection: sa.Connection) -> int:
            others = sa.and_(reservations.c.pool == pool, reservations.c.handler != self.handler)
            used = connection.scalar(sa.select(sa.func.count()).where(claims.c.pool == pool)) or 0
            used += connection.scalar(sa.select(sa.func.sum(reservations.c.slots)).where(others)) or 0
            slots = max(0, min(wanted, most - used))
            upsert(connection, reservations, "key", [row | {"slots": slots, "saved_at": time.time()}])
            return slots

        await self.flush()
        return await self._database.write(take)

    def end_reservation(self, pool: str) -> None:
        self._writer.changes.rows[reservations][f"{self.handler}/{pool}"] = None

    # Tools

    def change_history(self, tool: str, history: History, lesson: Lesson, job: JobState) -> None:
        """The stored history gets the lesson anew, since it may have had others' meanwhile."""
        as_now = msgspec.structs.replace(job, plan=copy(job.plan), attempts=tuple(map(copy, job.attempts)))

        def teach(connection: sa.Connection) -> None:
            body = connection.scalar(sa.select(histories.c.body).where(histories.c.key == tool))
            lesson(stored := msgspec.json.decode(body or b"{}", type=History), as_now)
            row = {"key": tool, "body": msgspec.json.encode(stored), "saved_at": time.time()}
            upsert(connection, histories, "key", [row])

        self._writer.changes.edits.append(teach)

    async def changed_histories(self) -> dict[str, History]:
        await self.flush()
        stamps = dict(await self._rows(sa.select(histories.c.key, histories.c.saved_at)))
        changed = [tool for tool, stamp in stamps.items() if self._histories_seen.get(tool) != stamp]
        queries = [sa.select(histories.c.key, histories.c.body).where(some) for some in among(histories.c.key, changed)]
        found = {
            tool: msgspec.json.decode(body, type=History) for each in queries for tool, body in await self._rows(each)
        }
        self._histories_seen = stamps
        return found


def slot_of(job: JobState) -> str | None:
    backend = job.flying_on
    return backend and pool_of(backend, job.attempt.files.host if job.attempt.files else None)
