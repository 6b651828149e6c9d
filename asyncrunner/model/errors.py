"""The errors that users see, and the two that their resolvers raise."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from difflib import get_close_matches
from typing import Any


class AsyncrunnerError(Exception):
    """Base of the errors whose message is meant for the user."""


class InputError(AsyncrunnerError, ValueError):
    """A config, job or argument is wrong.

    `problem` says what is wrong, and `keys` is the path to the wrong value. `file` and `line` are set if it came from a
    file.
    """

    def __init__(self, problem: str, *keys: str | int, file: str | None = None, line: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.keys = keys
        self.file = file
        self.line = line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")
        return ": ".join(part for part in (place, field, self.problem) if part)


class StateError(AsyncrunnerError):
    """The state folder cannot be used: it is taken, damaged, too new, or cannot be written."""


class Deposed(StateError):
    """Another runner has our jobs, or the state is gone. Nothing that we write is stored any more."""


class UnknownJob(AsyncrunnerError, LookupError):
    """No job has that name, or the scheduler knows none with that id. `name` is what was asked for."""

    def __init__(self, name: str, message: str | None = None) -> None:
        super().__init__(message or f"there is no job named {name!r}; `asyncrunner status` lists the names")
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, str(self)), vars(self)  # by default the message would be passed as the name


class Unavailable(AsyncrunnerError):
    """The sidecar, or the host of a `Workdir`, does not answer. The request may or may not have been carried out."""


class NotReady(Exception):
    """Raised by a resolver to be asked again later."""


class Refused(Exception):
    """Raised by a resolver to fail the job with this message."""


@contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Prefixes these keys to the path of any InputError that is raised inside."""
    try:
        yield
    except InputError as error:
        error.keys = keys + error.keys
        raise


def located(jobs: object) -> AbstractContextManager[None]:
    """Give input errors raised inside the file and line of their job, if the jobs are from a file."""
    context: AbstractContextManager[None] = getattr(jobs, "locating", nullcontext)()
    return context


@contextmanager
def of_one_job() -> Iterator[None]:
    """Removes the position `[0]` from an InputError about a list of one job."""
    try:
        yield
    except InputError as error:
        if error.keys[:1] == (0,):
            error.keys = error.keys[1:]
        raise


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For JSON parsers, which would silently keep the last of two."""
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise InputError(f"{key!r} is set twice; remove one")
        unique[key] = value
    return unique


def suggest(word: str, known: Iterable[str]) -> str:
    """The cure for a word that is not one of those known."""
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1, cutoff=0.7):
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(choices)}" if choices else "none is defined"
