"""The part of the backend contract that is the same wherever supervisors take attempts from a queue.

A batch counts as held until `release` adds it to the queue's `orders` file.
"""

import asyncio
import os
from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from posixpath import dirname

from asyncrunner.backends.base import (
    Backend,
    Member,
    PollResult,
    Queued,
    Receipt,
    SharedFiles,
    Unreachable,
    cancel_all,
)
from asyncrunner.backends.supervised import messages, supervisor
from asyncrunner.backends.supervised.queue import CANCELLED, Followed, Queue
from asyncrunner.backends.supervised.queue_files import QueueFiles
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import QUEUE_CURSOR, Batch

QUEUES = "queues"  # in the workdir
LARGEST_BATCH = 10_000  # far below the most links that a file may have
KEPT_IDLE = 60  # seconds for which a queue with no attempts may get more
OLDEST = 86400  # seconds after which a queue is dropped as soon as it is idle
FIRST_REASON, NEXT_REASON = 3, 30  # seconds before attempts are told why they wait, since that is stored for each


class QueueBackend(Backend):
    """A subclass provides the supervisors, and reports when one is gone."""

    sampling_s = supervisor.SAMPLE
    patience_s: float  # for which a poll waits for the files
    _room = (0, 0)  # cores and MiB of a local supervisor. A bundle knows its own

    def __init__(
        self, shared_files: SharedFiles, queue_files: QueueFiles, clock: Clock, queue_suffix: str = ""
    ) -> None:
        """New batches join only queues whose names end in `queue_suffix`."""
        self._queue_suffix = queue_suffix
        self._making = asyncio.Lock()
        self._shared_files = shared_files
        self._queue_files = queue_files
        self._clock = clock
        self.queues: dict[str, Queue] = {}  # by folder
        self._open_queues: dict[Hashable, Queue] = {}  # that new batches join, by their kind
        self._unreleased: set[str] = set()  # keys of the batches that we have written
        self._look: asyncio.Task[PollResult] | None = None

    @abstractmethod
    def _files(self, batch: Batch, members: Sequence[Member]) -> dict[str, str]: ...

    @abstractmethod
    def _environment(self, batch: Batch, members: Sequence[Member], queue: Queue) -> Sequence[bytes] | None:
        """None if the supervisor's own will do."""

    @abstractmethod
    def _needs(self, batch: Batch) -> tuple[int, int]:
        """The cores and MiB that each member takes of a supervisor's room."""

    @abstractmethod
    async def _look_at(self, queue: Queue) -> bool:
        """Calls `Queue.look` and returns its result, and ends the attempts whose supervisor is gone."""

    @abstractmethod
    def _why_waiting(self, queue: Queue) -> str: ...

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        workdir, queue = dirname(batch.folder), self._queue_for(batch)
        files = {f"{batch.key}/{name}": os.fsencode(text) for name, text in self._files(batch, members).items()}
        variables = self._environment(batch, members, queue) or ()
        # Also makes the folder for claims.
        files[f"{QUEUES}/{queue.key}/{batch.key}/environment"] = b"\0".join(variables)
        try:
            await self._shared_files.write(workdir, files)
            async with self._making:
                if not queue.exists:
                    await self._shared_files.write(workdir, self._files_of_new_queue(queue))
                    await queue.order()
                    queue.exists = True
        except OSError as error:
            raise Unreachable(f"cannot write in {workdir}: {error.strerror}") from None
        self._unreleased.add(batch.key)
        return Receipt(batch.key, cursor=QUEUE_CURSOR + queue.folder)

    def _files_of_new_queue(self, queue: Queue) -> dict[str, bytes]:
        return {}

    async def find(self, batch: Batch) -> Receipt | None:
        return None  # its members can go in another batch

    async def release(self, batch: Batch) -> None:
        queue = self._queue_of(batch)
        followed = self._follow(batch, range(batch.size))  # first, since a look may be under way
        if not queue.is_gone:
            limits = batch.request.memory_mb or 0, batch.request.walltime_s or 0
            await queue.order(messages.Run(batch.key, batch.size, self._needs(batch), *limits, self._room))
        followed.is_released = True

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        await self._queue_of(batch).withdraw(batch.key, indices, CANCELLED, stops=True)

    async def take_back(self, batch: Batch, indices: Collection[int]) -> None:
        await self._queue_of(batch).withdraw(batch.key, indices, CANCELLED)

    async def discard(self, key: str, duplicate: Receipt) -> None:
        raise AssertionError("a batch in a queue has no duplicates")

    def id_prefix(self, batch: Batch) -> str | None:
        return f"{batch.key}."

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        followed = self._follow(batch, indices)
        followed.is_watched = followed.is_released = True
        self._unreleased.discard(batch.key)

    @property
    def is_idle(self) -> bool:
        return not any(queue.batches for queue in self.queues.values())

    async def poll(self) -> PollResult:
        """A look at files that hang is left running, for a later call to collect."""
        self._look = look = self._look or asyncio.create_task(self._look_at_all())
        await asyncio.wait([look], timeout=self.patience_s)
        if not look.done():
            return PollResult(problem=Unreachable("the jobs' files in the workdir do not answer"))
        self._look = None
        result = look.result()
        for queue in self.queues.values():
            self._explain(queue)
            result.changes += queue.take_changes()
        return result

    async def close(self) -> None:
        await cancel_all(filter(None, [self._look]))

    async def _look_at_all(self) -> PollResult:
        result = PollResult()
        looks = (self._look_at(queue) for queue in self.queues.values() if queue.batches)
        for each in await asyncio.gather(*looks, return_exceptions=True):
            if isinstance(each, Unreachable):
                result.problem = each
            elif isinstance(each, BaseException):
                raise each
            else:
                result.unsettled |= each
        return result

    def _explain(self, queue: Queue) -> None:
        now = self._clock.monotonic()
        for each, _ in queue.waiting if queue.is_current else ():
            is_due = now - each.reason_since >= (NEXT_REASON if each.reason else FIRST_REASON)
            if is_due and (why := self._why_waiting(queue)) != each.reason:
                each.reason, each.reason_since = why, now
                each.changes |= dict.fromkeys(each.unclaimed, Queued(why))

    def _follow(self, batch: Batch, indices: Collection[int]) -> Followed:
        return self._queue_of(batch).follow(batch, indices, is_new=batch.key in self._unreleased)

    def _queue_for(self, batch: Batch) -> Queue:
        """Queues are given up once they are idle, which bounds what a restart reads again."""
        now = self._clock.monotonic()
        self.queues = {
            folder: each
            for folder, each in self.queues.items()
            if each.batches or (now < each.used_at + KEPT_IDLE and now < each.made_at + OLDEST)
        }
        queue = self._open_queues.get(_kind(batch))
        if queue is None or queue.is_gone or self.queues.get(queue.folder) is not queue:
            folder = f"{dirname(batch.folder)}/{QUEUES}/{batch.key}{self._queue_suffix}"
            queue = Queue(folder, self._queue_files, self._clock, is_new=True)
            self._open_queues[_kind(batch)] = self.queues[queue.folder] = queue
        queue.used_at = self._clock.monotonic()
        return queue

    def _queue_of(self, batch: Batch) -> Queue:
        assert batch.queue
        folder = self._found(batch.queue)
        if folder not in self.queues:
            self.queues[folder] = Queue(folder, self._queue_files, self._clock, is_new=False)
            if folder.endswith(self._queue_suffix):
                self._open_queues.setdefault(_kind(batch), self.queues[folder])
        return self.queues[folder]

    def _found(self, folder: str) -> str:
        return folder


def _kind(batch: Batch) -> Hashable:
    return dirname(batch.folder), batch.placement.lane, batch.bundle
