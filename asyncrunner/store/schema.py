"""The tables. Only what is searched by has a column; the rest is JSON in `body`."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Select,
    Table,
    Text,
    text,
)

# Raise it with any change here or in the stored models that older code would misread, and add a migration.
FORMAT = 6

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")
IS_BEING_SUBMITTED = text("step = 'submit'")
_HAS_ARRAY = text("array_name IS NOT NULL")


def _saved_at() -> Column[float]:
    return Column("saved_at", Float, nullable=False)


def _documents(name: str, *more: Column[Any]) -> Table:
    return Table(
        name,
        metadata,
        Column("key", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
        _saved_at(),
        *more,
    )


meta = Table("meta", metadata, Column("key", Text, primary_key=True), Column("value", Text, nullable=False))

# What was submitted. It is written again only if the user changes it.
jobs = Table(
    "jobs",
    metadata,
    Column("id", _Serial, primary_key=True, autoincrement=False),
    Column("name", Text, nullable=False, unique=True),
    Column("tool", Text),
    Column("origin", Text, nullable=False),
    Column("submitted_at", Float, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a Job
    Column("array_name", Text),
    Index("jobs_by_array", "array_name", sqlite_where=_HAS_ARRAY, postgresql_where=_HAS_ARRAY),
)

# The keys in each job's `after`.
dependencies = Table(
    "dependencies",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("key", Text, primary_key=True),
    Index("dependencies_by_key", "key"),
)

statuses = Table(
    "statuses",
    metadata,
    Column("id", _Serial, primary_key=True, autoincrement=False),  # the job's
    Column("state", Text, nullable=False),
    Column("step", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a Progress
    _saved_at(),
    Index("statuses_by_state", "state", "id"),
    Index("being_submitted", "id", sqlite_where=IS_BEING_SUBMITTED, postgresql_where=IS_BEING_SUBMITTED),
)

counts = Table(
    "counts",
    metadata,
    Column("tool", Text, primary_key=True),  # empty for the jobs that name none
    Column("state", Text, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
)

# A row has the events of one commit, or some of them: there are three for each job, and nobody searches them.
events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True, autoincrement=False),  # of its last event. A sequence leaves gaps
    Column("time", Float, nullable=False),  # of its last event
    Column("body", LargeBinary, nullable=False),
)

failures = Table(
    "failures",
    metadata,
    Column("time", Float, nullable=False),  # at which the attempt ended
    Column("cause", Text, nullable=False),
    Index("failures_by_time", "time", "cause"),
)

# What other processes ask of a job's runner. The only table that a command writes.
requests = Table(
    "requests",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)

placements = _documents("placements")  # saved again with each job or batch that refers to them
batches = _documents("batches", Column("pruned", Integer, nullable=False, server_default="0"))  # members pruned
backends = _documents("backends")
health = _documents("health")
histories = _documents("histories")
cleanups = _documents("cleanups")
scripts = _documents("scripts")

# The rest is only for handlers, and stays empty on SQLite.
handlers = Table(
    "handlers",
    metadata,
    Column("key", Text, primary_key=True),
    Column("token", Text),  # checked with every write; None while the handler is absent
    Column("beats", BigInteger, nullable=False),
    Column("commits", BigInteger, nullable=False),  # the number of its last commit
    Column("body", LargeBinary, nullable=False),
    _saved_at(),
)

# One for each live job, and briefly for a job that is being added or retried.
claims = Table(
    "claims",
    metadata,
    Column("key", Text, primary_key=True),  # the job's name
    Column("handler", Text),  # None for an orphan
    Column("is_new", Boolean, nullable=False),  # its handler has yet to pick the job up
    Column("pool", Text),  # in which the job holds a slot
    _saved_at(),
    Index("claims_by_handler", "handler", "is_new"),
    Index("claims_by_pool", "pool"),
)

# Slots that a handler is about to fill.
reservations = Table(
    "reservations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("handler", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("slots", Integer, nullable=False),
    _saved_at(),
)


def live_handlers(now: float) -> Select[Any]:
    """The handlers that have written within the last minute, and have not left."""
    return handlers.select().where(handlers.c.token.is_not(None), handlers.c.saved_at > now - 60)
