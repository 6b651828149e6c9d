"""The part of the backend contract that is the same for every scheduler that is driven by commands."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from asyncrunner.backends.base import Backend, PollResult, SharedFiles, Unreachable, cancel_all
from asyncrunner.backends.shell import sweeping, transport, workdir
from asyncrunner.backends.shell.logs import LocalLogs
from asyncrunner.backends.shell.record_reader import RecordReader
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.settings import ShellSettings
from asyncrunner.backends.shell.shared_files import LocalFiles, RemoteFiles
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.backends.tracker import DUPLICATE_WATCH, Timer
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Batch, Cleanup


class Watched(Protocol):
    """What a watcher knows of a batch."""

    batch: Batch


B = TypeVar("B", bound=Watched)


class ClusterWatcher(ABC, Generic[B]):
    """Follows the batches on one cluster or schedd, and notes what it sees in its backend's `news`."""

    def __init__(self, transport: Transport, clock: Clock, news: PollResult) -> None:
        self._records = RecordReader(transport, clock)
        self._clock = clock
        self._news = news
        self._watched: dict[str, B] = {}  # by key
        self.problem: Unreachable | None = None  # as of the last poll
        self.duplicates = Timer(clock, DUPLICATE_WATCH)

    @property
    def has_batches(self) -> bool:
        return bool(self._watched)

    @property
    def batches(self) -> Iterator[Batch]:
        return (each.batch for each in self._watched.values())

    @abstractmethod
    def watch(self, batch: Batch, indices: Collection[int]) -> None: ...

    @abstractmethod
    async def look(self) -> Unreachable | None:
        """One poll. It raises the problem that stops it, and returns one that does not."""

    @property
    def is_idle(self) -> bool:
        return not (self.has_batches or self.duplicates.is_running)

    async def poll(self) -> None:
        try:
            self.problem = await self.look() or self._records.problem
        except Unreachable as error:
            self.problem = error


W = TypeVar("W", bound=ClusterWatcher[Any])


class ShellBackend(Backend, Generic[W]):
    """A transport, the logs behind it, and a watcher for each cluster or schedd. None is the default one."""

    scheduler: str  # its name
    commands_needed: str

    def __init__(self, settings: ShellSettings, clock: Clock, before_setup: str) -> None:
        self.max_active = settings.max_active
        self.poll_interval = settings.poll
        self._clock = clock
        self.transport = transport.connect(settings.ssh, settings.setup, settings.timeout, clock, before_setup)
        self.transport.folder_in_use = self._folder_in_use
        self.logs = LocalLogs() if self.transport.is_here else RemoteLogs(self.transport)
        self.workdir_files: SharedFiles = LocalFiles() if self.transport.is_here else RemoteFiles(self.transport)
        self.shared_files = self.workdir_files
        self._news = PollResult()
        self._nodes_left: dict[Hashable, bool] = {}  # answers, for as long as they are fresh
        self._answers_are_fresh = Timer(clock, 5 * settings.poll)
        self._watchers: dict[str | None, W] = {}
        self._polls: dict[W, asyncio.Task[None]] = {}

    @property
    def gathering_s(self) -> float:
        return 0.25

    def steps_to_check(self) -> dict[str, Callable[[], Awaitable[object]]]:
        login = {} if self.transport.is_here else {"login": self.transport.log_in}
        return {
            **login,
            "shell": lambda: self.transport.run(":"),
            "scheduler commands": self._check_commands,
            "workdir": lambda: self.prepare({}),
        }

    async def _check_commands(self) -> None:
        await workdir.find_commands(self.transport, self.scheduler, self.commands_needed)
        await self.check()

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watcher(batch.cluster).watch(batch, indices)

    def _folder_in_use(self) -> str | None:
        return next((batch.folder for watcher in self._watchers.values() for batch in watcher.batches), None)

    @property
    def is_idle(self) -> bool:
        return not (self._polls or self._news.changes) and all(each.is_idle for each in self._watchers.values())

    async def poll(self) -> PollResult:
        """A frozen cluster takes long to time out, so its poll is left running for a later call to collect."""
        due = [watcher for watcher in self._watchers.values() if not watcher.is_idle and watcher not in self._polls]
        begun = {watcher: asyncio.create_task(watcher.poll()) for watcher in due}
        self._polls |= begun
        if begun:
            await asyncio.wait(begun.values(), timeout=self.poll_interval if len(self._watchers) > 1 else None)
        self._news.problem = next((each.problem for each in self._polls if each.problem and self._is_used(each)), None)
        for watcher in [watcher for watcher, poll in self._polls.items() if poll.done()]:
            self._polls.pop(watcher).result()
        return self._news.take()

    async def leaves_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool:
        if not self._answers_are_fresh.is_running:
            self._nodes_left = {}
            self._answers_are_fresh.start()
        question, answers = (batch.placement.lane, batch.request, avoided), self._nodes_left
        if question not in answers:
            answers[question] = await self._ask_for_a_node(batch, avoided)
        return answers[question]

    @abstractmethod
    async def _ask_for_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool: ...

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await sweeping.sweep(self.transport, cleanups)

    async def close(self) -> None:
        await cancel_all(self._polls.values())
        await self.transport.close()

    def _watcher(self, cluster: str | None) -> W:
        if cluster not in self._watchers:
            self._watchers[cluster] = self._new_watcher(cluster)
        return self._watchers[cluster]

    @abstractmethod
    def _new_watcher(self, cluster: str | None) -> W: ...

    def _is_used(self, watcher: W) -> bool:
        """Whether it is an outage if this watcher gets no answer."""
        return True
