"""Reading the records that `diagnose` gives."""

import posixpath
import re
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from asyncrunner import JobRecord

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_LONGEST_NAME = 100


class Id(NamedTuple):
    """Slurm's 12 or 12_3, or HTCondor's 12.3."""

    text: str
    array: str
    separator: str
    task: int | None


def id_of(job: JobRecord) -> Id:
    text = job.attempts[0].external_id or ""
    match = re.match(r"(\d+)([_.])(\d+)", text)
    return Id(text, match[1], match[2], int(match[3])) if match else Id(text, text, "", None)


def name_of(job: JobRecord) -> str:
    """The job's name at the scheduler. On HTCondor most jobs have none, so the program's name is used."""
    return job.job.labels.get("name") or posixpath.basename(str(job.job.command).partition(" ")[0])


def tool_of(job: JobRecord) -> str:
    """The scheduler's name for the job, without a script's extension or characters that need quoting."""
    stem = re.sub(r"(?<=.)\.[A-Za-z]\w*$", "", name_of(job))
    return re.sub(r"[^\w.+=@-]+", "-", stem)[:_LONGEST_NAME].strip("-") or "job"


def rescuer_of(job: JobRecord) -> str:
    """The name of the job that rescues it. It is always the same, so a state folder takes it only once."""
    return f"{tool_of(job)}-{id_of(job).text}"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
