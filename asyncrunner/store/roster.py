"""Who the handlers are, and whether we are still one of them.

Every write checks our token and counts as a heartbeat. A handler whose beats stop loses its token and its jobs, in
one transaction, so from then on nothing that it writes is stored.

Silence is measured by our own beats, and not by a clock. So neither an outage of the database, which stops
everyone's, nor clocks that differ can depose a handler.
"""

import asyncio
import logging
import secrets
from functools import partial

import msgspec
import sqlalchemy as sa

from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import Deposed, StateError
from asyncrunner.model.handler import Handler
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.store import schema
from asyncrunner.store.folder import Taken
from asyncrunner.store.postgres import Postgres
from asyncrunner.store.statements import upsert
from asyncrunner.store.store import health_key

log = logging.getLogger("asyncrunner")

BEAT_S = 0.5
DOUBTFUL_S = 3  # of silence, after which a handler gets no more jobs
DEAD_S = 15
FORGOTTEN_S = 3 * 86400  # after which no job waits for it

handlers, claims = schema.handlers, schema.claims
jobs, statuses = schema.jobs.c, schema.statuses.c
# A condition on a claim: its job is live.
IS_LIVE = sa.exists().where(jobs.name == claims.c.key, statuses.id == jobs.id, statuses.state.in_(LIVE_STATES))


class Roster:
    """One handler's view of all of them."""

    def __init__(self, database: Postgres, me: Handler, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._token: str | None = None
        self._heard: dict[str, tuple[tuple[str, int], float]] = {}  # by handler: token and beats, and seconds silent
        self._last_beat = clock.monotonic()
        self.me = me
        self.live = [me]
        self.absent: list[Handler] = []
        self._void: set[str | None] = set()  # tokens that were refused

    @property
    def is_deposed(self) -> bool:
        return self._token in self._void

    async def join(self) -> None:
        """Raises StateError if a live process has our name."""
        token, write = secrets.token_hex(16), self._database.write_unfenced
        if (namesake := await write(partial(self._enter, token, None))) is not None:
            await asyncio.sleep(DOUBTFUL_S)
            if await write(partial(self._enter, token, namesake)) is not None:
                raise Taken(
                    f"a handler named {self.me.name!r} is running on {self._database.name}; "
                    "stop it, or give this one another `--handler`"
                )
        self._token, self._database.fence = token, partial(self._show_token, token)
        await self.beat()

    async def leave(self) -> None:
        """Gives up our jobs at once, so that the other handlers need not wait DEAD_S for them."""
        await self._database.write(lambda connection: _depose(connection, self.me))

    async def check(self, me: Handler) -> None:
        await self._database.read(lambda connection: _check_types(me, connection))

    async def publish(self, me: Handler) -> None:
        def update(connection: sa.Connection) -> None:
            connection.execute(handlers.update().where(handlers.c.key == me.name).values(body=msgspec.json.encode(me)))
            _drop_temporary_claims(connection, me.name)  # the stopped pipeline can no longer drop them

        await self._database.write(update)
        self.me = me
        await self.beat()

    async def beat(self) -> None:
        self.live, self.absent = await self._database.write(partial(self._look_around, self._clock.monotonic()))

    def is_repeat(self, connection: sa.Connection, number: int) -> bool:
        is_new = sa.and_(handlers.c.key == self.me.name, handlers.c.commits < number)
        return not connection.execute(handlers.update().where(is_new).values(commits=number)).rowcount

    def _show_token(self, token: str, connection: sa.Connection) -> None:
        is_ours = sa.and_(handlers.c.key == self.me.name, handlers.c.token == token)
        beat = handlers.update().where(is_ours).values(beats=handlers.c.beats + 1, saved_at=self._clock.now())
        if not connection.execute(beat).rowcount:
            self._void.add(token)
            raise Deposed(f"handler {self.me.name!r} was taken for dead, and others have its jobs; it starts anew")

    def _enter(self, token: str, dead_at: int | None, connection: sa.Connection) -> int | None:
        """Registers this handler. If one of the same name may be alive, returns its count of beats instead."""
        me = self.me
        row = connection.execute(sa.select(handlers).where(handlers.c.key == me.name)).first()
        if row and row.token and row.beats != dead_at:
            # A handler that used our state folder is gone, since we have the folder's lock.
            other = _handler(row)
            if (other.host, other.folder) != (me.host, me.folder):
                return int(row.beats)
        _check_types(me, connection)
        entry = {"key": me.name, "token": token, "beats": 0, "commits": 0, "saved_at": self._clock.now()}
        upsert(connection, handlers, [entry | {"body": msgspec.json.encode(me)}])
        _drop_temporary_claims(connection, me.name)
        return None

    def _look_around(self, moment: float, connection: sa.Connection) -> tuple[list[Handler], list[Handler]]:
        live: list[Handler] = []
        absent: list[Handler] = []
        passed, self._last_beat = min(moment - self._last_beat, 2 * BEAT_S), moment
        is_known = sa.or_(handlers.c.token.is_not(None), handlers.c.saved_at > self._clock.now() - FORGOTTEN_S)
        for row in connection.execute(sa.select(handlers).where(is_known).order_by(handlers.c.key)).all():
            sign, silence = self._heard.get(row.key, (None, 0))
            silence = silence + passed if sign == (row.token, row.beats) else 0
            self._heard[row.key] = (row.token, row.beats), silence
            if row.token and silence >= DEAD_S:
                log.warning("handler %s has been silent for %ds, so its jobs go to others", row.key, DEAD_S)
                _depose(connection, _handler(row))
            (live if row.token and silence < DOUBTFUL_S else absent).append(_handler(row))
        return live, absent


def _handler(row: sa.Row[tuple[object, ...]]) -> Handler:
    return msgspec.json.decode(row.body, type=Handler)


def _check_types(me: Handler, connection: sa.Connection) -> None:
    for other in map(_handler, connection.execute(sa.select(handlers).where(handlers.c.token.is_not(None)))):
        for name in me.backends.keys() & other.backends.keys():
            if other.name != me.name and other.backends[name] != me.backends[name]:
                raise StateError(
                    f"handler {other.name!r} has a backend {name!r} of type {other.backends[name]}; "
                    "a name must mean one scheduler to all handlers, so rename this one"
                )


def _depose(connection: sa.Connection, handler: Handler) -> None:
    connection.execute(handlers.update().where(handlers.c.key == handler.name).values(token=None))
    _drop_temporary_claims(connection, handler.name)
    connection.execute(claims.update().where(claims.c.handler == handler.name).values(handler=None))
    keys = [health_key(handler.name, backend) for backend in handler.backends]
    connection.execute(schema.health.delete().where(schema.health.c.key.in_(keys)))


def _drop_temporary_claims(connection: sa.Connection, handler: str) -> None:
    """Drops the handler's reserved slots, and its claims on jobs that are not live."""
    connection.execute(claims.delete().where(claims.c.handler == handler, ~IS_LIVE))
    connection.execute(schema.reservations.delete().where(schema.reservations.c.handler == handler))
