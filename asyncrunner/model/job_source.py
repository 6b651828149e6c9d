"""What `Runner`, `Client` and `StateFolder` have in common. The command is written against this."""

from collections.abc import AsyncIterator, Iterable
from typing import Protocol

from asyncrunner.model.log_files import Stream
from asyncrunner.model.records import (
    BackendHealth,
    Event,
    FailureCount,
    FailureGroup,
    JobPage,
    JobRecord,
    Overview,
    ToolReport,
)
from asyncrunner.model.state import State


class JobSource(Protocol):
    """The methods for looking at jobs, and for cancelling, retrying and forgetting them. Use inside `async with`."""

    async def get(self, name: str) -> JobRecord:
        """Return the record of the job with this name. Raises UnknownJob."""

    async def jobs(
        self, *, state: State | Iterable[State] | None = None, tool: str | None = None, limit: int | None = None
    ) -> list[JobRecord]:
        """Return the records of the jobs that match the filters, in the order of submission."""

    async def page(
        self,
        *,
        state: State | Iterable[State] | None = None,
        tool: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
        oldest_first: bool = False,
    ) -> JobPage:
        """Return one page of jobs, by default the newest first. Pass its `next` as `cursor` for the following page.

        `search` matches any part of a name, tool or command. New jobs do not shift the later pages.
        """

    async def tasks(self, array: str) -> dict[str, State]:
        """Return the state of each job of an array, by the job's name. Empty if there is no such array."""

    async def counts(self, *, tool: str | None = None) -> dict[State, int]:
        """Return the number of jobs in each state, including states that have none."""

    async def report(self, *, tool: str | None = None) -> list[ToolReport]:
        """Return requested and used resources for each tool. The tool that wasted the most memory comes first."""

    async def failure_groups(self, *, tool: str | None = None) -> list[FailureGroup]:
        """Group the failed jobs, and those that a rule has paused, by cause and error line. The largest is first."""

    async def overview(self, *, tool: str | None = None) -> Overview:
        """Return counts and running times for each tool, why jobs are waiting, and an estimate of the time left."""

    async def display_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the text to display for each job, by its name.

        That is the name itself or, if the name was generated, the part of the command that sets the job apart.
        """

    async def failures(self, *, since: float = 0, step: float = 3600) -> list[FailureCount]:
        """Count failed attempts by cause, in periods of `step` seconds. Periods with no failure are left out.

        `since` is in seconds since the epoch.
        """

    async def backends(self) -> list[BackendHealth]:
        """Return each backend's health, as a runner last saw it. A backend that has had no job shows no problem."""

    async def last_event_id(self) -> int:
        """Return the id of the latest event. Pass it to `events` to get only what happens from now on."""

    def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Yield every event with an id above `after`, once and in order, until the `async with` block ends."""

    def logs(
        self,
        name: str,
        *,
        stream: Stream = "stderr",
        attempt: int | None = None,
        follow: bool = False,
        raw: bool = False,
        tail: int | None = None,
    ) -> AsyncIterator[bytes]:
        """Yield the bytes of an attempt's log, by default of the last attempt that ran.

        `raw` keeps the scheduler's harmless messages, which are otherwise left out. `follow` keeps yielding as the log
        grows, until the given attempt or else the whole job has ended. `tail` starts that many bytes before the end of
        each attempt's log.
        """

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        """Cancel jobs, and return their records once they are gone or after `timeout` seconds.

        The request is stored, so it is still carried out after a timeout.
        """

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        """Give paused, failed or cancelled jobs a new attempt, and return the records. Other jobs are left unchanged.

        The rules count each job's attempts from the start again. The keywords `cores`, `memory`, `walltime`, `disk` and
        `gpus` replace the jobs' own requests, as in `memory="8G"`.
        """

    async def forget(self, names: str | Iterable[str]) -> list[str]:
        """Delete the records of ended jobs, and return the names that are gone.

        A job is kept while another job that remains waits for it through `after`.
        """
