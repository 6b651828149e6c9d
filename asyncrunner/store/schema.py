"""The tables. Columns are what is searched by; the rest of a thing is JSON in `body`."""

from typing import Any

from sqlalchemy import BigInteger, Column, Float, Index, Integer, LargeBinary, MetaData, Table, Text, text

# Raise it with any change here or in the stored models that older code would misread, and add a migration.
FORMAT = 2

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")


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

jobs = Table(
    "jobs",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("tool", Text),
    Column("state", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    _saved_at(),
    Index("jobs_by_state", "state"),
)

events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("time", Float, nullable=False),
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("cause", Text),
    Column("reason", Text),
    Index("failures", "time", "cause", sqlite_where=text("cause IS NOT NULL")),
    sqlite_autoincrement=True,  # an id is never given out again, even once old events are deleted
)

# What other processes ask of the runner. The only table that they write.
requests = Table(
    "requests",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)

placements = _documents("placements")  # saved again with each job or batch that refers to them
batches = _documents("batches", Column("pruned", Integer, nullable=False, server_default="0"))  # of its members
backends = _documents("backends")
health = _documents("health")
histories = _documents("histories")
litter = _documents("litter")
