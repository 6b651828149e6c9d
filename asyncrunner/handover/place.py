"""Where a command finds its jobs: at the sidecar that --url names, or in the state folder."""

import os
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

import asyncrunner
from asyncrunner import JobRecord
from asyncrunner.model.errors import InputError
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.model.handler import TOKEN_VARIABLE
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable

if TYPE_CHECKING:
    from asyncrunner import Client, Runner, StateFolder

    _SOURCES: tuple[type[JobSource], ...] = (Client, Runner, StateFolder)  # for mypy to check that each is one

STARTING_S = 5  # how long a command waits for a sidecar, as after `asyncrunner serve &`
RESTARTING_S = 120  # how long a command that follows jobs waits for the sidecar to come back
PAGE = 500  # jobs, whose commands may be long


class Place(Struct, frozen=True):
    """Where the user has said that the jobs are."""

    state: str
    url: str | None = None
    token_file: str | None = None

    @classmethod
    def from_here(cls, state: str | os.PathLike[str], here: str | None = None) -> "Place":
        """With the path made relative to `here`, or to the current folder, so that suggested commands are short."""
        with suppress(OSError, ValueError):
            return cls(str(Path(state).relative_to(here or Path.cwd())))
        return cls(os.fspath(state))

    def client(self, patience: float = STARTING_S) -> "Client":
        token = read_token(self.token_file) if self.url else None
        return asyncrunner.Client(self.url, self.state, token=token, patience=patience)

    def view(self, patience: float = STARTING_S) -> AbstractAsyncContextManager[JobSource]:
        """A state folder can be looked at, and told to cancel and retry, with or without a runner."""
        return self.client(patience) if self.url else asyncrunner.StateFolder(self.state)

    def command_line(self, subcommand: str, *words: str, options: Sequence[str] = ()) -> str:
        """An asyncrunner command for the user to copy, with the options that name this place."""
        if self.url:
            place = ["--url", self.url, *(["--token-file", self.token_file] if self.token_file else [])]
        else:
            place = [] if self.state == DEFAULT_STATE else ["--state", self.state]
        guard = ["--"] if any(word.startswith("-") and word != "--all" for word in words) else []
        return printable(shlex.join(["asyncrunner", subcommand, *place, *options, *guard, *words]))


async def has_runner(jobs: JobSource) -> bool:
    return not isinstance(jobs, asyncrunner.StateFolder) or await jobs.has_runner()


async def each_job(jobs: JobSource, oldest_first: bool = True, **filters: Any) -> AsyncIterator[JobRecord]:
    """Yields the matching jobs, reading a page at a time since there may be a million."""
    cursor = None
    while True:
        page = await jobs.page(cursor=cursor, limit=PAGE, oldest_first=oldest_first, **filters)
        for job in page.jobs:
            yield job
        cursor = page.next
        if cursor is None:
            return


def read_token(file: str | None) -> str | None:
    from asyncrunner.sidecar.connection import checked_token

    token = os.environ.get(TOKEN_VARIABLE, "")
    if file is not None:
        try:
            with open(os.path.expanduser(file), encoding="utf-8-sig", errors="replace") as text:
                token = text.read(4096)
        except OSError as error:
            raise InputError(f"cannot read the token ({error.strerror}); check the path", file=file) from None
    return checked_token(token) if token.strip() else None
