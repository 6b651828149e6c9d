"""What the engine needs from a scheduler.

A backend deals in batches and reports only changes, so that its cost need not grow with the number of quiet jobs.
"The scheduler did not answer" is always an exception and "the attempt failed" always an observation.
"""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.diagnosis.catalogue import Authority
from asyncrunner.diagnosis.scanner import Clues
from asyncrunner.diagnosis.usage import Measures
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import AsyncrunnerError
from asyncrunner.model.log_files import has_started
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.placement import Markers, ResolvedDestination
from asyncrunner.model.records import Submission
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.script import Script
from asyncrunner.model.settings import BackendSettings, Share, TimeOrNever
from asyncrunner.model.spec import Job
from asyncrunner.model.state import Batch, Cleanup, Files, JobState


class Unreachable(AsyncrunnerError):
    """No answer. What was asked may or may not have been done."""


class Misconfigured(Unreachable):
    """No answer, for a reason that someone has to mend."""


class Forbidden(Misconfigured):
    """The scheduler answers, but denies us something without which no job can run."""


class LoginFailed(Misconfigured):
    """The transport decides when to try that login again, so asking again costs nothing."""


class LoginNeeded(Unreachable):
    """No answer until a person logs in. Nothing is sent to the host meanwhile, so asking again costs nothing."""

    def __init__(self, why: str, other_cure: str = "") -> None:
        super().__init__(why, other_cure)
        self.why = why
        self._other_cure = other_cure

    def __str__(self) -> str:
        return self.with_command("asyncrunner login")

    def with_command(self, command: str) -> str:
        again = "" if isinstance(self, FirstLoginNeeded) else " again"
        return f"{self.why}; log in{again} with `{command}` in a terminal on {socket.gethostname()}{self._other_cure}"


class FirstLoginNeeded(LoginNeeded, Misconfigured):
    """There has been no login yet. That may be a mistake in the settings, so `run` does not wait for one."""


class Busy(Exception):
    """The batch was not taken, but a smaller or later one may be."""


class Rejected(Exception):
    """The batch was not taken, and never will be. `site_limits` is the most that would be, if the scheduler tells."""

    def __init__(self, source: str, text: str, site_limits: Resources = NOTHING) -> None:
        super().__init__(text)
        self.source = source
        self.site_limits = site_limits


class NeedsOwnJob(Exception):
    """The batch cannot go in bundles."""


@lru_cache(maxsize=100)
def note_unknown(what: str) -> None:
    """Logs each thing once. A newer scheduler's new word is no verdict."""
    logging.getLogger("asyncrunner").warning("%s; waiting for what follows", what)


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    listed = list(tasks)
    for task in listed:
        task.cancel()
    await asyncio.gather(*listed, return_exceptions=True)


class Params(Struct, frozen=True):
    """A destination's params, sorted into the scheduler's own options and the resources that they set."""

    options: dict[str, Any] = {}
    request: Resources = NOTHING
    memory_per_core_mb: int | None = None
    stand_for: tuple[str, ...] = ()  # fields of Resources that an option sets in a way that is no amount


class Site(Struct, frozen=True):
    """What `prepare` has learned of where jobs will run."""

    workdir: str
    home: str
    is_here: bool  # on this machine, so that jobs can run where they were submitted
    batch_limit: int
    in_containers: bool = False  # jobs have a file system of their own, of which we see only one log
    host: str | None = None  # if its jobs can be followed from there alone


class Member(Struct, frozen=True, gc=False):
    """One attempt of a batch: all that is needed to start it."""

    name: str
    spec: Job
    number: int
    request: Resources
    destination: ResolvedDestination
    files: Files
    earlier: tuple[tuple[int, Files], ...] = ()  # by number, the attempts that started, and so may have left logs
    script: Script | None = None
    continues: bool = False  # from the checkpoint of the attempt before

    @classmethod
    def of(cls, job: JobState, script: Script | None = None) -> Self:
        """The member for the job's latest attempt."""
        attempt = job.attempt
        assert attempt.files
        earlier: tuple[tuple[int, Files], ...] = ()
        if attempt.number > 1:
            earlier = tuple((each.number, each.files) for each in job.attempts[:-1] if each.files and has_started(each))
        destination, continues = attempt.placement.destination, attempt.number > 1 and job.attempts[-2].has_checkpointed
        return cls(
            job.name, job.spec, attempt.number, attempt.request, destination, attempt.files, earlier, script, continues
        )


class Receipt(Struct, frozen=True):
    """How the scheduler knows a batch that it has taken."""

    external_id: str
    cluster: str | None = None
    cursor: str | None = None


class Queued(Struct, frozen=True, gc=False):
    """Waiting to start, and why if the scheduler says."""

    reason: str | None = None
    restarts: int = 0


class Running(Struct, frozen=True, gc=False):
    """Started, and not known to have stopped."""

    since: float | None = None
    node: str | None = None
    restarts: int = 0
    bundle: str | None = None  # the scheduler's id for it


class Over(Struct, frozen=True, gc=False):
    """Its outcome is known, but the scheduler has it until it is removed, as with a held job."""

    outcome: Outcome


class Ended(Struct, frozen=True, gc=False):
    """Gone for good: it cannot start or go on. Reported once, after which the backend forgets the attempt."""

    outcome: Outcome
    is_false_start: bool = False  # no command ran, for a reason that may pass


Observation = Queued | Running | Over | Ended


class PollResult(Struct):
    """What polls have found. A backend adds to one long-lived result, so that a poll that fails loses nothing."""

    changes: list[tuple[str, int, Observation]] = []  # batch key, index, what was seen
    # Held jobs that carry a batch's key but are not being watched: perhaps duplicates left by a lost reply.
    strays: list[tuple[str, Receipt]] = []
    problem: Unreachable | None = None  # some part of the scheduler did not answer
    unsettled: bool = False  # more is about to be known

    def take(self) -> "PollResult":
        """A copy with all that has been noted so far. This one is emptied."""
        taken = replace(self)
        self.changes, self.strays, self.problem, self.unsettled = [], [], None, False
        return taken


class LogFile(Struct, frozen=True):
    """A log to search, and whose lines in it count."""

    path: str
    at_least: Authority
    markers: Markers = ()
    not_older_than: str | None = None  # a file; an older log was left by an earlier attempt


class Shrunk(Exception):
    """The log no longer reaches the offset."""


class Logs(Protocol):
    """Reads attempts' logs, wherever their backend keeps them."""

    def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        """Each log's position and clues, as soon as it is read. One that is missing or unreadable shows nothing.

        Each log has a time limit, after which its clues say only that it timed out.
        """

    def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        """The log from `offset` to its present end. Raises FileNotFoundError or Shrunk."""

    async def size(self, path: str) -> int:
        """The offset of its present end. Raises FileNotFoundError."""


class SharedFiles(Protocol):
    """Files that both we and the jobs can reach. Paths are relative to `root`."""

    async def write(self, root: str, files: Mapping[str, bytes]) -> None:
        """Only the user can read the files, and the folders that are made for them. Raises OSError."""

    async def read(self, root: str, paths: Sequence[str]) -> dict[str, bytes]:
        """The content of each path that exists."""

    async def remove(self, root: str, paths: Sequence[str]) -> None:
        """Files or folders. Those that are gone already, or that cannot be removed, are no error."""


class ForeignJob(Struct, frozen=True, kw_only=True):
    """A job that was submitted by other means. It has ended once it will not go on unless its owner acts."""

    id: str
    name: str | None = None
    command: str = ""
    folder: str | None = None
    request: Resources = NOTHING
    submitted_at: float | None = None
    stdout: str | None = None
    stderr: str | None = None
    seen: Queued | Running | Ended
    may_go_on: bool = False  # by a policy of its own
    is_held: bool = False  # so its owner could release it


class Rescue(Protocol):
    """What it takes to find failed jobs that were submitted by other means, and to run them again."""

    async def recent(self, since: float, now: float) -> list[ForeignJob]:
        """The user's jobs that had not ended by then, without those that asyncrunner submitted."""

    async def submissions(self, jobs: Sequence[ForeignJob]) -> list[Submission]: ...

    async def claim(self, claims: Sequence[tuple[ForeignJob, str, str]]) -> list[str | None]:
        """Mark each job as rescued, under a key, with a description of who rescues it.

        Gives None for each job that is now ours, and otherwise the description of whoever rescued it first.
        """


class Foreign(Protocol):
    """Asks about jobs that were submitted by other means."""

    poll_interval: float

    @property
    def rescue(self) -> Rescue | None: ...

    async def look_up(self, ids: Collection[str]) -> dict[str, list[ForeignJob]]:
        """Changes nothing. An array's id gives its members, and an unknown one none. Raises InputError for a non-id."""

    async def cancel(self, ids: Collection[str]) -> None: ...


class Backend(ABC):
    """One scheduler. Any coroutine may raise Unreachable, and must then be safe to call again."""

    max_active: int
    poll_interval: float
    logs: Logs
    foreign: Foreign | None = None
    shared_files: SharedFiles | None = None  # if its nodes can see the workdir
    sampling_s: float = 0  # between the scheduler's looks at a job's memory, if its peak is only a sample
    measures = Measures()
    batches_at_once = 3  # over SSH, leaves a channel each for polls and for logs
    holds = True  # nothing starts before `release`, so a submission that got no answer can be given up

    @property
    def gathering_s(self) -> float:
        """The pause between batches that are not full, so that jobs that come one by one share a call."""
        return 0

    @property
    def look_ahead(self) -> int:
        """How many attempts the backend takes beyond `max_active` just now, and holds back by itself."""
        return 0

    @abstractmethod
    async def check(self) -> None:
        """Ask something cheap, to hear whether it answers."""

    def steps_to_check(self) -> dict[str, Callable[[], Awaitable[object]]]:
        """What must work before a job can be submitted, in order and by name."""
        return {"connection": lambda: self.prepare({}), "scheduler": self.check}

    @abstractmethod
    async def prepare(self, params: dict[str, Any]) -> Site:
        """Get ready to submit with these params. It is called before each batch, so what it learns is kept."""

    @abstractmethod
    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        """Submit them, held, in the order of their indices. Raises Busy or Rejected."""

    async def test_submit(self, batch: Batch, job: Member) -> None:  # noqa: B027
        """Ask whether the scheduler would take this batch of one, and leave nothing behind. Raises Busy or Rejected."""

    @abstractmethod
    async def find(self, batch: Batch) -> Receipt | None:
        """Look for a submission whose reply was lost."""

    @abstractmethod
    async def release(self, batch: Batch) -> None:
        """Let a batch start, once its id is stored. Doing it again starts nothing twice."""

    @abstractmethod
    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        """Ask for these attempts to be ended. Only a poll confirms it."""

    async def take_back(self, batch: Batch, indices: Collection[int]) -> None:
        """`remove`, for attempts that were last seen queued. If it can, it spares those that have started since."""
        await self.remove(batch, indices)

    async def leaves_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool:
        """Whether a node is left for the batch without these, as far as the scheduler tells."""
        return False

    async def avoid(self, batch: Batch, nodes: tuple[str, ...]) -> bool:
        """Keep its queued members off these nodes, in place of `batch.avoided`. False if that cannot be changed."""
        return False

    @abstractmethod
    async def discard(self, key: str, duplicate: Receipt) -> None:
        """Remove a held batch that a poll gave as a stray, and that is known to be a duplicate."""

    @abstractmethod
    def id_prefix(self, batch: Batch) -> str | None:
        """A member's id is this and its index. None if the one member has the batch's own id."""

    @abstractmethod
    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        """Have polls report on these attempts of a released batch, until each has ended."""

    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """Whether polls can stop until the next `watch`."""

    @abstractmethod
    async def poll(self) -> PollResult:
        """What has changed since the last poll that returned."""

    @abstractmethod
    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        """Remove the files. Those that are gone already, or that cannot be removed, are no error."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of connections and tasks. Jobs go on."""


class SchedulerSettings(BackendSettings, frozen=True, kw_only=True):
    """What each scheduler's folder gives the registry. Its methods import the rest of that folder."""

    def create(self, state: Path, clock: Clock) -> Backend:
        """Connects to nothing yet. `state` is the state folder."""
        raise NotImplementedError

    def read_params(self, params: dict[str, Any]) -> Params:
        """Check a destination's params, and take out those that set a resource. Raises InputError."""
        raise NotImplementedError


class ClusterSettings(SchedulerSettings, frozen=True, kw_only=True):
    """The settings of a scheduler that has nodes to choose from."""

    avoid_bad_nodes: TimeOrNever = 3600
    max_bad_nodes: Share = 0.2
