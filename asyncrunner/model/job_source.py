"""What `Runner`, `Client` and `StateFolder` have in common. The command is written against this."""

from collections.abc import AsyncIterator, Iterable
from typing import Protocol

from asyncrunner.model.records import (
    BackendHealth,
    Event,
    FailureCount,
    FailureGroup,
    JobPage,
    JobRecord,
    Overview,
    Stream,
    ToolReport,
)
from asyncrunner.model.state import State


class JobSource(Protocol):
    """Whatever can be asked about jobs, and told to cancel, retry and forget them, inside its `async with` block."""

    async def get(self, name: str) -> JobRecord:
        """Raises UnknownJob."""

    async def jobs(
        self, *, state: State | Iterable[State] | None = None, tool: str | None = None, limit: int | None = None
    ) -> list[JobRecord]:
        """In the order of their submission."""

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
        """The newest first. `search` is any part of a name, tool or command. New jobs do not shift the later pages."""

    async def tasks(self, array: str) -> dict[str, State]:
        """The state of each job of an array, by its name. Empty if there is no such array."""

    async def counts(self, *, tool: str | None = None) -> dict[State, int]:
        """Every state is a key."""

    async def report(self, *, tool: str | None = None) -> list[ToolReport]:
        """One for each tool, the most wasteful first."""

    async def failure_groups(self, *, tool: str | None = None) -> list[FailureGroup]:
        """The jobs that have failed, or that a rule has paused, by cause and error line. The largest group first."""

    async def overview(self, *, tool: str | None = None) -> Overview:
        """Counts and running times for each tool, why jobs wait, and the time left."""

    async def labels(self, names: Iterable[str]) -> dict[str, str]:
        """What to show for each: for a job that was given no name, the part of its command that sets it apart."""

    async def failures(self, *, since: float = 0, step: float = 3600) -> list[FailureCount]:
        """Failed attempts by cause, in periods of `step` seconds. Periods without any are left out."""

    async def backends(self) -> list[BackendHealth]:
        """As a runner last found them. One that has had no job shows no problem."""

    async def last_event_id(self) -> int:
        """Pass it to `events` to hear only of what happens from now on."""

    def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Every event with a higher id, once and in order, stored ones first. It ends with the `async with` block."""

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
        """The output of an attempt, by default the last that ran. Unless `raw`, without the scheduler's noise.

        With `follow` it goes on as the log grows: until that attempt has ended, or else through the job's last.
        With `tail`, each attempt's log begins at most that many bytes before its end, and the rest is not read.
        """

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        """Returns when the jobs are gone, or after `timeout` seconds. The wish is stored and stands either way."""

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        """Give paused, failed or cancelled jobs a new attempt, and new budgets. Others are left as they are.

        `cores`, `memory`, `walltime`, `disk` and `gpus` replace the jobs' own.
        """

    async def forget(self, names: str | Iterable[str]) -> list[str]:
        """Remove jobs that have ended, unless a job that stays comes after them. Returns the names that are gone."""
