"""Writing, reading and pruning events. Ids have no gaps, so a row stores only the id of its last event."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from asyncrunner.model.outcome import Cause
from asyncrunner.model.portions import portions
from asyncrunner.model.records import Event
from asyncrunner.model.state import State
from asyncrunner.store import schema
from asyncrunner.store.statements import insert_many

Stored = tuple[float, str, State, int, Cause | None, str | None]  # an Event's fields, but for its id

PER_ROW = 500
_FORGOTTEN_AT_ONCE = 1000  # rows
_decode = msgspec.json.Decoder(list[Stored]).decode
table, columns = schema.events, schema.events.c


def last_id(connection: sa.Connection) -> int:
    return connection.exec_driver_sql("SELECT max(id) FROM events").scalar() or 0


def append(connection: sa.Connection, events: Sequence[Stored]) -> None:
    last, rows = last_id(connection), []
    for some in portions(events, PER_ROW):
        last += len(some)
        rows.append((last, some[-1][0], msgspec.json.encode(some)))
    insert_many(connection, "events", ("id", "time", "body"), rows)


def read(connection: sa.Connection, after: int, limit: int) -> list[Event]:
    first = sa.select(sa.func.min(columns.id)).where(columns.id > after).scalar_subquery()
    query = sa.select(columns.id, columns.body).where(columns.id > after, columns.id < first + limit + PER_ROW)
    found = []
    for last, body in connection.execute(query.order_by(columns.id)):
        stored = _decode(body)
        for number, (time, name, state, attempt, cause, reason) in enumerate(stored, last - len(stored) + 1):
            if number > after:
                found.append(
                    Event(id=number, time=time, name=name, state=state, attempt=attempt, cause=cause, reason=reason)
                )
    return found[:limit]


def forget_some(connection: sa.Connection, cutoff: float) -> bool:
    """Prunes the oldest events, but never the last, so that a reader sees from the ids that it has missed some."""
    oldest = connection.execute(
        sa.select(columns.id, columns.time).order_by(columns.id).limit(_FORGOTTEN_AT_ONCE)
    ).all()
    kept = next((row for row in oldest if row.time >= cutoff), oldest[-1] if oldest else None)
    if kept is None:
        return False
    if kept.time < cutoff and kept.id == last_id(connection):
        is_it = columns.id == kept.id
        final = _decode(connection.scalar(sa.select(columns.body).where(is_it)) or b"")[-1:]
        connection.execute(table.update().where(is_it).values(body=msgspec.json.encode(final)))
    return bool(connection.execute(table.delete().where(columns.id < kept.id)).rowcount)
