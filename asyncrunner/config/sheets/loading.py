"""From a sheet and one job with `{column}`s, to a job for each row."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from asyncrunner.config import fields
from asyncrunner.config.jobs import READERS
from asyncrunner.config.jobs_file import JobsFile
from asyncrunner.config.sheets.table import Table
from asyncrunner.config.sheets.template import PLACEHOLDER, Row, Templates, listed
from asyncrunner.config.text_file import TextFile
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.spec import Job

# An empty cell leaves these out. In a name or a folder it is more likely a mistake, and is refused as one.
_OPTIONAL = {*fields.RESOURCES, "destination", "after", "outputs", "params"}


def load_sheet(path: str | os.PathLike[str], job: Job) -> list[Job]:
    """Return a copy of `job` for each row of a CSV or TSV file, with each `{column}` replaced by that row's cell.

    In the command, a cell is quoted so that the shell takes it as one word. An InputError has the file and line, even
    if it is only raised when the returned list is submitted.
    """
    file, given = TextFile(path), fields.set_in(job)
    with under("command"):
        command = READERS["command"](given.pop("command"))
    table = Table(file, list(_names_in([command, given])))
    templates, fillers = Templates(table), dict[str, Callable[[Row], Any]]()
    try:
        with under("command"):
            fillers["command"] = templates.of_command(command)
        for key, value in given.items():
            if any(_names_in(value)):
                with under(key):
                    fillers[key] = _filler(value, templates, key in _OPTIONAL)
        if not templates.uses_a_column:
            raise InputError(f"no column is used, so all jobs would be the same; use one of: {listed(table)}")
    except InputError as error:
        error.file, error.line = file.name, table.header_line
        raise
    jobs = JobsFile(file, ())
    with file.locating():
        for row in table.rows():
            try:
                jobs.append(replace(job, **{key: fill(row) for key, fill in fillers.items()}))
            except InputError as error:
                error.keys = (len(jobs),)
                raise
    if not jobs:
        raise file.error("there are no rows below this header; add one for each job", table.header_line)
    return jobs


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (match["name"] for match in PLACEHOLDER.finditer(value))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(item)


def _filler(value: Any, templates: Templates, is_optional: bool) -> Callable[[Row], Any]:
    if isinstance(value, str):
        fill = templates.of_value(value)
        return (lambda row: fill(row) or None) if is_optional else fill
    if isinstance(value, Mapping):
        by_key = {key: _filler(item, templates, is_optional) for key, item in value.items()}
        return lambda row: {key: item for key, each in by_key.items() if (item := each(row)) is not None}
    if isinstance(value, list | tuple):
        items = [_filler(item, templates, is_optional) for item in value]
        return lambda row: [item for each in items if (item := each(row)) is not None]
    return lambda _: value
