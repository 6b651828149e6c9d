"""Finding the job that a user means by a name, a display name, or a part of a name or command."""

import re
from collections.abc import Container, Iterable
from contextlib import suppress

import click
from msgspec import Struct

from asyncrunner import InputError, JobRecord, UnknownJob
from asyncrunner.cli.asking import confirm
from asyncrunner.cli.text import shortened
from asyncrunner.handover.place import each_job
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.names import GAP, GENERATED_NAME, as_line, folded
from asyncrunner.model.printable import printable
from asyncrunner.model.state import State

_MOST_MATCHES = 5000  # beyond which a text is too vague to look further
_SHOWN = 5
_CERTAIN_FITS = 2
_SURE_HASH = 8  # characters. Among thousands of jobs, a shorter text such as `2024` begins some hash
_QUICK_TO_SEARCH = 50_000  # jobs


class Match(Struct, frozen=True):
    job: JobRecord
    is_certain: bool  # the text is the job's display name or the start of its hash, so it is no slip for another


async def one_job(jobs: JobSource, text: str) -> JobRecord:
    """For read-only commands, which accept a partial match without asking. Raises UnknownJob or InputError."""
    try:
        return await jobs.get(text)
    except UnknownJob:
        match = await _search(jobs, text)
    if not match.is_certain:
        click.echo(printable(f"Taking {text!r} for {_described(match.job)}."), err=True)
    return match.job


async def jobs_named(
    jobs: JobSource, texts: Iterable[str], tasks_in: Container[State], verb: str, is_agreed: bool
) -> list[JobRecord]:
    """For commands that change jobs. An array's name stands for those of its tasks whose state is in `tasks_in`."""
    found: dict[str, JobRecord] = {}
    for text in texts:
        try:
            found[text] = await jobs.get(text)
        except UnknownJob:
            if tasks := await jobs.tasks(text):
                found |= {task: await jobs.get(task) for task, state in tasks.items() if state in tasks_in}
                continue
            job = await job_meant(jobs, text, verb, is_agreed)
            found[job.name] = job
    return list(found.values())


async def job_meant(jobs: JobSource, text: str, verb: str, is_agreed: bool) -> JobRecord:
    """The job that a partial name fits. The user must confirm an uncertain match."""
    match = await _search(jobs, text)
    if not (match.is_certain or is_agreed):
        problem = f"there is no job named {text!r}, but it is a part of {_described(match.job)}"
        confirm(problem, f"{verb} that?", f"to {verb.lower()} that, give its name or add --yes")
    return match.job


async def to_type(jobs: JobSource, name: str) -> str:
    """How to name the job in a command to copy: by its display name if that finds it, and otherwise by its name."""
    display_name = (await jobs.display_names([name]))[name]
    if (
        display_name == name
        or sum((await jobs.counts()).values()) > _QUICK_TO_SEARCH
        or not re.fullmatch(r"\w[\w./]*", display_name)
    ):
        return name
    with suppress(UnknownJob):
        await jobs.get(display_name)
        return name  # the display name is another job's name
    with suppress(UnknownJob, InputError):
        if not await jobs.tasks(display_name) and (await _search(jobs, display_name)).job.name == name:
            return display_name
    return name


async def _candidates(jobs: JobSource, text: str) -> list[JobRecord]:
    """Searches for the text's longest literal part, since a display name's `#2` and `...` are not in the command."""
    part = max(re.sub(r" #\d+$", "", text).split(GAP), key=len).strip()
    if not (part and part.isprintable()):
        return []
    found = []
    async for job in each_job(jobs, search=part):
        found.append(job)
        if len(found) > _MOST_MATCHES:
            raise _ambiguous(text, "thousands of", [])
    return found


async def _search(jobs: JobSource, text: str) -> Match:
    """The one job that fits best."""
    found = await _candidates(jobs, text)
    display_names, wanted = await jobs.display_names(job.name for job in found), folded(text.strip())
    fits = {job.name: fit for job in found if (fit := _fit(job, display_names[job.name], wanted)) is not None}
    if not fits:
        raise UnknownJob(text)
    best = min(fits.values())
    equals = [job for job in found if fits.get(job.name) == best]
    if len(equals) > 1:
        shown = [display_names[job.name] for job in equals]
        raise _ambiguous(
            text, f"{len(equals):,}", shown if len(set(shown)) == len(shown) else [job.name for job in equals]
        )
    return Match(equals[0], is_certain=best < _CERTAIN_FITS)


def _fit(job: JobRecord, display_name: str, wanted: str) -> int | None:
    """How well the text fits the job: 0 is best, and None is not at all. Ranks below `_CERTAIN_FITS` are certain."""
    name, hashed = ("", job.name) if GENERATED_NAME.fullmatch(job.name) else (folded(job.name), "")
    display_name, command = folded(display_name), folded(as_line(job.job.command))
    unquoted = command if isinstance(job.job.command, str) else folded(" ".join(job.job.command))
    hash_length = len(wanted) if hashed.startswith(wanted) else 0
    has_the_display_name = bool(hashed) and _has_words(wanted, display_name) and _has_words(command, wanted)
    ways = (
        bool(hashed) and wanted == display_name,
        hash_length >= _SURE_HASH or has_the_display_name,
        wanted == name,
        _has_words(name, wanted),
        name.startswith(wanted),
        _has_words(command, wanted),
        hash_length >= _SURE_HASH // 2,
        wanted in name,
        wanted in command or wanted in unquoted,
        hash_length > 0,
    )
    return next((rank for rank, fits in enumerate(ways) if fits), None)


def _has_words(text: str, words: str) -> bool:
    """Matches whole words only, so `S1` is not in `S10`."""
    return words in text and bool(re.search(rf"(?<![^\W_]){re.escape(words)}(?![^\W_])", text))


def _ambiguous(text: str, count: str, shown: list[str]) -> InputError:
    examples = f" ({', '.join(shown[:_SHOWN])}{', ...' * (len(shown) > _SHOWN)})" if shown else ""
    return InputError(f"{text!r} fits {count} jobs{examples}; give more of the one that you mean")


def _described(job: JobRecord) -> str:
    return f"{job.name} ({shortened(as_line(job.job.command))})"
