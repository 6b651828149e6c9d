"""The store of a handler. It may write a job only while it has the job's claim."""

import os
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import StateError
from asyncrunner.model.handler import Handler, pool_of
from asyncrunner.model.history import History, Lesson
from asyncrunner.model.state import IN_FLIGHT, LIVE_STATES, WAITING, JobState
from asyncrunner.store import schema
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.roster import IS_LIVE, Roster
from asyncrunner.store.statements import among, rows_with, upsert
from asyncrunner.store.store import Store

claims, jobs, histories, reservations = schema.claims, schema.jobs, schema.histories, schema.reservations
_PICKED_UP_AT_ONCE = 5000
_HAS_THE_CLAIM = sa.and_(claims.c.key == jobs.c.name, jobs.c.id == schema.statuses.c.id)
# A job may also have been passed to a handler just as that one left.
_IS_ORPHAN = sa.or_(
    claims.c.handler.is_(None),
    claims.c.handler.in_(sa.select(schema.handlers.c.key).where(schema.handlers.c.token.is_(None))),
)


class SharedStore(Store):
    """Adds what handlers need: claims on jobs, reserved slots, and histories that all of them change."""

    handler: str
    may_have_chains = True  # another handler may add one at any time

    def __init__(self, path: str | os.PathLike[str], url: str, me: Handler, clock: Clock) -> None:
        super().__init__(path, url, clock)
        assert isinstance(self._database, Postgres)
        self.handler = me.name
        self.roster = Roster(self._database, me, clock)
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
        """Call before starting anew from the store. A handler that was declared dead discards its unsaved changes."""
        if self.roster.is_deposed:
            await self._writer.discard()
            self._pools.clear()
            self._last_saved.clear()
            self.roster.me = me
            await self.roster.join()
        else:
            await self.flush()
            await self.roster.publish(me)

    def save_status(self, job: JobState) -> None:
        super().save_status(job)
        if (pool := slot_of(job)) != self._pools.get(job.name):
            self._note_claim(job.name, self.handler, pool)

    # Claims

    async def claim(self, names: Collection[str]) -> set[str] | None:
        """Returns the names of the jobs that live on other handlers. The rest are ours now, and new ones have ids.

        None, with nothing claimed, while another handler is about to revive one of the jobs or to drop its claim.
        """

        def take(connection: sa.Connection) -> tuple[set[str], range] | None:
            states = self._states_of(connection, names)
            claimed = list(rows_with(connection, "SELECT key, handler, is_new FROM claims", "key", names))
            # A claim of ours with `is_new` was handed to us, and its job is not yet picked up.
            elsewhere = {name for name, owner, is_new in claimed if owner != self.handler or is_new}
            if any(states.get(name) not in LIVE_STATES for name in elsewhere):
                return None
            row = {"handler": self.handler, "is_new": False, "saved_at": self._clock.now()}
            if unclaimed := set(names).difference(name for name, *_ in claimed):
                upsert(connection, claims, [{"key": name} | row for name in unclaimed])
            return elsewhere, _reserve_ids(connection, len(names) - len(states))

        await self.flush()
        taken = await self._database.write(take)
        if taken is None:
            return None
        self._ids = iter(taken[1])
        return taken[0]

    def let_go(self, names: Collection[str]) -> None:
        """Drops our claims on those of the jobs that are not live."""

        def delete(connection: sa.Connection) -> None:
            for some in among(claims.c.key, names):
                connection.execute(claims.delete().where(some, claims.c.handler == self.handler, ~IS_LIVE))

        self._writer.changes.edits.append(delete)

    def hand_over(self, job: JobState) -> None:
        """Gives the claim to `job.handler`, in the commit that saves the job."""
        self._note_claim(job.name, job.handler, None)

    async def _own_ids(self, *conditions: Any) -> "array[int]":
        is_ours = sa.exists().where(_HAS_THE_CLAIM, claims.c.handler == self.handler, ~claims.c.is_new)
        return await super()._own_ids(*conditions, is_ours)

    async def ids_handed_to_us(self) -> Sequence[int]:
        """All that are in flight, so that a batch stays together, and some that wait. Pass each to `picked_up`."""
        statuses = schema.statuses.c
        query = sa.select(jobs.c.id).where(_HAS_THE_CLAIM, claims.c.handler == self.handler, claims.c.is_new)
        query = query.order_by(jobs.c.id)
        in_flight = query.where(statuses.step.in_(IN_FLIGHT))
        waiting = query.where(statuses.step.in_(WAITING)).limit(_PICKED_UP_AT_ONCE)
        await self.flush()
        return await self._database.read(
            lambda connection: [*connection.scalars(in_flight), *connection.scalars(waiting)]
        )

    def picked_up(self, job: JobState) -> None:
        self._note_claim(job.name, self.handler, slot_of(job))

    async def orphans(self) -> dict[str, bool]:
        """The names of the jobs that have no handler, and whether each is in flight."""
        query = sa.select(claims.c.key, schema.statuses.c.step.in_(IN_FLIGHT)).where(_HAS_THE_CLAIM, _IS_ORPHAN)
        return dict(await self._rows(query))

    async def take_over(self, orphans: Collection[str]) -> int:
        """Claims those that are still orphans, in one transaction so that a batch stays together. Returns how many."""
        take = claims.update().where(_IS_ORPHAN).values(handler=self.handler, is_new=True)
        return await self._database.write(
            lambda connection: sum(
                connection.execute(take.where(some)).rowcount for some in among(claims.c.key, orphans)
            )
        )

    def _note_claim(self, name: str, handler: str | None, pool: str | None) -> None:
        row = {"key": name, "handler": handler, "is_new": handler != self.handler, "pool": pool}
        self._writer.changes.rows[claims][name] = row
        if pool:
            self._pools[name] = pool
        else:
            self._pools.pop(name, None)

    # Slots

    async def reserve(self, pool: str, most: int, wanted: int, purpose: str = "") -> int:
        row = {"key": f"{self.handler}/{pool}/{purpose}", "handler": self.handler, "pool": pool}

        def take(connection: sa.Connection) -> int:
            others = sa.and_(reservations.c.pool == pool, reservations.c.key != row["key"])
            used = connection.scalar(sa.select(sa.func.count()).where(claims.c.pool == pool)) or 0
            used += connection.scalar(sa.select(sa.func.sum(reservations.c.slots)).where(others)) or 0
            slots = max(0, min(wanted, most - used))
            upsert(connection, reservations, [row | {"slots": slots, "saved_at": self._clock.now()}])
            return slots

        await self.flush()
        return await self._database.write(take)

    def end_reservation(self, pool: str, purpose: str = "") -> None:
        self._writer.changes.rows[reservations][f"{self.handler}/{pool}/{purpose}"] = None

    # Tools

    def change_history(self, tool: str, history: History, lesson: Lesson, job: JobState) -> None:
        """Applies `lesson` to the stored history too, which other handlers may have changed meanwhile."""
        as_now = msgspec.structs.replace(job, attempts=tuple(map(copy, job.attempts)))

        def teach(connection: sa.Connection) -> None:
            body = connection.scalar(sa.select(histories.c.body).where(histories.c.key == tool))
            lesson(stored := msgspec.json.decode(body or b"{}", type=History), as_now)
            row = {"key": tool, "body": msgspec.json.encode(stored), "saved_at": self._clock.now()}
            upsert(connection, histories, [row])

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


def _reserve_ids(connection: sa.Connection, count: int) -> range:
    if not count:
        return range(0)
    reserved = connection.scalar(sa.select(schema.meta.c.value).where(schema.meta.c.key == "last job"))
    last = max(int(reserved or 0), connection.scalar(sa.select(sa.func.max(jobs.c.id))) or 0)
    upsert(connection, schema.meta, [{"key": "last job", "value": str(last + count)}])
    return range(last + 1, last + count + 1)


def slot_of(job: JobState) -> str | None:
    return job.flying_on and pool_of(job.plan.pool, job.attempt.files.host if job.attempt.files else None)
