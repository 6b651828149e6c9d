"""Looking through jobs' names and commands."""

import random
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import msgspec
import sqlalchemy as sa

from asyncrunner.model.names import GENERATED_NAME, as_line, folded
from asyncrunner.store import schema
from asyncrunner.store.statements import among

jobs = schema.jobs.c


class _Command(msgspec.Struct, gc=False):
    command: str | list[str]


_decode = msgspec.json.Decoder(_Command).decode


def ids_with(connection: sa.Connection, among_these: sa.Select[Any], text: str, limit: int | None) -> list[int]:
    """The ids of jobs with `text` in their name, tool or command. Not by LIKE, which in SQLite folds only ASCII."""
    wanted = folded(text)

    def has_it(name: str, tool: str | None, body: bytes) -> bool:
        command = _decode(body).command
        if isinstance(command, list):  # match both the plain words and the quoted form
            command = " ".join(command) + (f"\n{as_line(command)}" if "'" in wanted else "")
        return wanted in folded(f"{name}\n{tool or ''}\n{command}")

    query = among_these.with_only_columns(jobs.id, jobs.name, jobs.tool, jobs.body).limit(None)
    with connection.execute(query.execution_options(yield_per=2000)) as rows:
        return list(islice((number for number, name, tool, body in rows if has_it(name, tool, body)), limit))


def commands_without_a_name(connection: sa.Connection, most: int) -> tuple[list[str], bool]:
    """The commands of unnamed jobs among at most `most` jobs, and whether those were only a sample."""
    chosen = list(connection.scalars(sa.select(jobs.id).limit(most + 1)))
    if is_sample := len(chosen) > most:
        first, last = (connection.scalar(sa.select(end(jobs.id))) or 0 for end in (sa.func.min, sa.func.max))
        chosen = random.Random(0).sample(range(first, last + 1), most)
    return [command for _, command in _commands(connection, among(jobs.id, chosen))], is_sample


def commands_of(connection: sa.Connection, names: Collection[str]) -> dict[str, str]:
    return dict(_commands(connection, among(jobs.name, names)))


def _commands(connection: sa.Connection, conditions: Iterator[sa.ColumnElement[bool]]) -> Iterator[tuple[str, str]]:
    for condition in conditions:
        for name, body in connection.execute(sa.select(jobs.name, jobs.body).where(condition)):
            if GENERATED_NAME.fullmatch(name):
                yield name, as_line(_decode(body).command)
