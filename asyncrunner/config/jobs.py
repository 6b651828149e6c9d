"""Checking jobs, and naming those that have no name."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from asyncrunner.config import fields
from asyncrunner.config.database import check_fits_an_index
from asyncrunner.config.destinations import Dynamic, Static, read_static
from asyncrunner.config.routing import Routing
from asyncrunner.model.errors import InputError
from asyncrunner.model.handler import Handler
from asyncrunner.model.placement import digest
from asyncrunner.model.resources import Resources, parse_resources
from asyncrunner.model.spec import EMPTY, Destination, Job, is_same_job

_read_words = fields.list_of(fields.argument)


def _command(value: Any) -> str | list[str]:
    words = _read_words(value)
    if not words or not words[0].strip():
        raise InputError("it is empty; give a line of shell, or a list of a program and its arguments")
    if isinstance(value, list | tuple):
        fields.check_room({}, words)
        return words
    if "\xa0" in words[0] and " " not in words[0]:
        raise InputError("its spaces are no-break spaces, as in text copied from a web page; type them again")
    return words[0]


def _destination(value: Any) -> str | Destination:
    return read_static(value) if isinstance(value, Mapping | Destination) else fields.name(value)


READERS: dict[str, fields.Reader[Any]] = {
    "command": _command,
    **dict.fromkeys(("name", "tool", "user"), fields.name),
    "destination": _destination,
    **fields.RESOURCES,
    "env": fields.environment,
    **dict.fromkeys(("cwd", "stdout", "stderr"), fields.filled),
    "scan": fields.list_of(fields.filled),
    "labels": fields.map_of(fields.text),
    "pipefail": fields.flag,
}


def _read(value: Any) -> dict[str, Any]:
    if type(value) is Job:
        value = {key: item for key, item in asdict(value).items() if item is not None and item != EMPTY.get(key)}
    given = fields.read_fields(value, READERS, "command: bwa mem ref.fa s1.fq")
    fields.require(given, "command", "bwa mem ref.fa s1.fq")
    return given


def read_job(value: Any, defaults: Mapping[str, Any] | None = None) -> Job:
    given = _read(value)
    if defaults:
        merged: dict[str, Any] = {
            key: defaults[key] | given[key] for key in ("env", "labels") if key in defaults and key in given
        }
        given = {**defaults, **given, **merged}
    return Job(**given)


def read_resources(given: Mapping[str, Any]) -> Resources:
    return parse_resources(**fields.read_fields(given, fields.RESOURCES, "memory='4G'"))


def check_jobs(
    jobs: Iterable[Job | Mapping[str, Any]], routing: Routing, others: Collection[Handler] | None = None
) -> list[tuple[str, Job]]:
    """Each job with its name. An error's first key is the job's position. With PostgreSQL, there are `others`."""
    checked: list[tuple[str, Job]] = []
    by_name: dict[str, Job] = {}
    occurrences: Counter[str] = Counter()
    writers: dict[tuple[str | None, str], str] = {}
    for position, value in enumerate(jobs):
        try:
            job = Job(**EMPTY | _read(value))
            if others is not None:
                check_fits_an_index(job)
            try:
                destinations = routing.route(job)
            except InputError:
                if not any(_is_only_for(other, job, routing) for other in others or ()):
                    raise
            else:
                _check_room_for_both(job, destinations)
            if (name := job.name) is None:
                identity = digest((job.command, job.cwd, job.env))[:12]
                occurrences[identity] += 1
                job = replace(job, name=(name := f"{identity}-{occurrences[identity]}"))
            if not is_same_job(by_name.setdefault(name, job), job):
                raise InputError(f"an earlier job is also named {name!r}; give each a name of its own", "name")
            if (job.stdout or job.stderr) and routing.shares_files:
                _claim_logs(job, name, writers, routing.is_all_here)
        except InputError as error:
            error.keys = (position, *error.keys)
            raise
        checked.append((name, job))
    return checked


def _check_room_for_both(job: Job, destinations: list[Static | Dynamic]) -> None:
    """Its arguments and its variables have each been found to fit."""
    for destination in destinations:
        if variables := destination.spec.env | job.env:
            fields.check_room(variables, [job.command] if isinstance(job.command, str) else job.command)


def _is_only_for(other: Handler, job: Job, routing: Routing) -> bool:
    if isinstance(wanted := job.destination, Destination):
        return wanted.backend in other.backends.keys() - routing.backends.keys()
    return wanted in other.destinations


def _claim_logs(job: Job, name: str, writers: dict[tuple[str | None, str], str], is_here: bool) -> None:
    """Two jobs with one log would overwrite each other, and each be diagnosed from the other's lines."""
    for key, path in (("stdout", job.stdout), ("stderr", job.stderr)):
        if path and not path.startswith("/dev/"):
            is_absolute = path.startswith(("/", "~"))
            is_shared = is_absolute or job.cwd or is_here  # else each job has a folder of its own
            if is_shared and (other := writers.setdefault((None if is_absolute else job.cwd, path), name)) != name:
                raise InputError(f"job {other!r} also writes to {path}; give each job a file of its own", key)
