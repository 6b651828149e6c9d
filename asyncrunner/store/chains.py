"""Which jobs wait for which."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from asyncrunner.model.after import TOOL, keys_of
from asyncrunner.model.state import LIVE_STATES, State
from asyncrunner.store import schema
from asyncrunner.store.statements import among

jobs, statuses, dependencies = schema.jobs.c, schema.statuses.c, schema.dependencies.c

# A condition on a job. Such a job is not pruned before its dependants, so that they always find it.
HAS_DEPENDANTS = sa.or_(
    *(sa.exists().where(dependencies.key == key) for key in (jobs.name, jobs.array_name, TOOL + jobs.tool))
)


def has_any(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(dependencies.job).limit(1)) is not None


def members(connection: sa.Connection, keys: Collection[str]) -> dict[str, dict[State, str]]:
    """By key and state, the name of the key's newest job in that state."""
    query = sa.select(statuses.state, sa.func.max(jobs.id)).where(statuses.id == jobs.id).group_by(statuses.state)
    rows = list(_for_members(connection, query, keys, is_grouped=True))
    names: dict[int, str] = {}
    for some in among(jobs.id, {number for *_, number in rows}):
        names |= {row.id: row.name for row in connection.execute(sa.select(jobs.id, jobs.name).where(some))}
    found: dict[str, dict[State, str]] = defaultdict(dict)
    for key, state, number in rows:
        found[key][state] = names[number]
    return dict(found)


def last_submitted(connection: sa.Connection, keys: Collection[str]) -> list[tuple[str, float]]:
    """Each key, and when its newest job was submitted."""
    return list(_for_members(connection, sa.select(sa.func.max(jobs.submitted_at)), keys, is_grouped=True))


def is_any_awaited(connection: sa.Connection, keys: Collection[str]) -> bool:
    query = sa.select(dependencies.key).limit(1)
    return any(connection.scalar(query.where(some)) for some in among(dependencies.key, keys))


def live_members(connection: sa.Connection, keys: Collection[str]) -> list[int]:
    query = sa.select(jobs.id).where(statuses.id == jobs.id, statuses.state.in_(LIVE_STATES))
    return sorted({number for _, number in _for_members(connection, query, keys)})


def predecessors(connection: sa.Connection, keys: Collection[str]) -> list[tuple[str, str, str]]:
    """Rows of a key, the name of one of its jobs, and a key that this job comes after."""
    query = sa.select(jobs.name, dependencies.key).where(dependencies.job == jobs.id)
    return list(_for_members(connection, query, keys))


def dependants(connection: sa.Connection, names: Collection[str]) -> list[str]:
    """The jobs that come after any of these, directly or through others."""
    job = sa.select(jobs.name, jobs.tool, jobs.array_name)
    rows = [row for some in among(jobs.name, names) for row in connection.execute(job.where(some))]
    found: dict[str, None] = {}
    seen: set[str] = set()
    while keys := {key for row in rows for key in keys_of(*row)} - seen:
        seen |= keys
        following = job.where(dependencies.job == jobs.id).order_by(jobs.id)
        rows = [row for some in among(dependencies.key, keys) for row in connection.execute(following.where(some))]
        found |= dict.fromkeys(row.name for row in rows)
    return list(found)


def _for_members(
    connection: sa.Connection, query: sa.Select[Any], keys: Iterable[str], is_grouped: bool = False
) -> Iterator[Any]:
    """The query's rows for the jobs that the keys stand for, each with the key in front."""
    tools = [key.removeprefix(TOOL) for key in keys if key.startswith(TOOL)]
    names = [key for key in keys if not key.startswith(TOOL)]
    for prefix, column, wanted in (("", jobs.name, names), ("", jobs.array_name, names), (TOOL, jobs.tool, tools)):
        keyed = query.add_columns(column).group_by(column) if is_grouped else query.add_columns(column)
        for some in among(column, wanted):
            yield from ((prefix + value, *rest) for *rest, value in connection.execute(keyed.where(some)))
