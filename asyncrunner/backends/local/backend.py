"""The backend contract, for this machine: a queue, and one supervisor for as long as that has work."""

import asyncio
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from asyncrunner.backends.base import Ended, Member, Misconfigured, PollResult, Site, Unreachable
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.local import processes
from asyncrunner.backends.local.earlier_format import EarlierAttempt
from asyncrunner.backends.local.settings import LocalSettings
from asyncrunner.backends.local.unsupervised import UnsupervisedAttempt, runs_script_of
from asyncrunner.backends.shell import sweeping
from asyncrunner.backends.shell.logs import LocalLogs
from asyncrunner.backends.shell.shared_files import LocalFiles
from asyncrunner.backends.supervised import script, verdict
from asyncrunner.backends.supervised.backend import LARGEST_BATCH, QUEUES, QueueBackend
from asyncrunner.backends.supervised.queue import TAKEN_BACK, Claim, Queue, Supervisor
from asyncrunner.backends.supervised.queue_files import CannotWrite, LocalQueueFiles
from asyncrunner.backends.tracker import Timer
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.state import Batch, Cleanup

LOOK_AHEAD_S = 1  # of work, at the pace of the last second, that the supervisor is given before there is room for it
GATHERING_S = 0.25  # between batches, while the supervisor has plenty of work
_AFTER_A_FAILED_START = 2  # seconds
_AFTER_A_CRASH = Ended(verdict.lost("the machine has restarted, and may have lost the record of its start", False))


class LocalBackend(QueueBackend):
    patience_s = 10

    def __init__(self, settings: LocalSettings, state: Path, clock: Clock) -> None:
        self._disk = LocalQueueFiles(clock, locks=True)
        self.shared_files = files = LocalFiles()
        # A power cut loses the last claims. So a queue is never served after the boot in which it was made.
        super().__init__(files, self._disk, clock, queue_suffix=f"-{psutil.boot_time():.0f}")
        self.max_active = settings.max_active or processes.usable_cores()
        self.poll_interval = settings.poll
        self._counts_slots = settings.max_active is not None
        self._room = (self.max_active, 0 if self._counts_slots else processes.usable_memory_mb())
        self._workdir = Path(settings.workdir) if settings.workdir else state / "jobs"
        self.logs = LocalLogs(self._workdir)
        self._environment_at_start = dict(os.environb)  # which our supervisors get
        self._starting = asyncio.Lock()
        self._after_a_start = Timer(clock, _AFTER_A_FAILED_START)
        self._unsupervised: dict[tuple[str, int], UnsupervisedAttempt] = {}
        self._earlier: dict[tuple[str, int], EarlierAttempt] = {}

    @property
    def look_ahead(self) -> int:
        """Only very short jobs are queued ahead. Others wait for a slot, so that they are sized as late as possible."""
        since = self._clock.monotonic() - LOOK_AHEAD_S
        for queue in self.queues.values():
            while queue.ends and queue.ends[0] < since:
                queue.ends.popleft()
        return max(0, sum(len(queue.ends) for queue in self.queues.values()) - 2 * self.max_active)

    @property
    def gathering_s(self) -> float:
        waiting = sum(count for queue in self.queues.values() for _, count in queue.waiting)
        return GATHERING_S if 0 < self.look_ahead < 2 * waiting else 0

    async def check(self) -> None:
        await self.prepare({})

    def steps_to_check(self) -> dict[str, Callable[[], Awaitable[object]]]:
        return {"workdir": self.check}

    async def prepare(self, params: dict[str, Any]) -> Site:
        try:
            await in_a_thread(lambda: self._workdir.mkdir(parents=True, exist_ok=True), None)
        except OSError as error:
            raise Misconfigured(f"cannot make {self._workdir} ({error.strerror}); set another `workdir`") from None
        home = os.path.expanduser("~")
        return Site(str(self._workdir), home, is_here=True, batch_limit=LARGEST_BATCH, host=socket.gethostname())

    async def release(self, batch: Batch) -> None:
        if not batch.queue:  # from an earlier format: its unstarted attempts are put back
            self.watch(batch, range(batch.size))
            return
        await super().release(batch)
        if (queue := self._queue_of(batch)).is_current:
            await self._start_supervisor(queue)

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        if not batch.queue:
            self.watch(batch, indices)
            for index in indices:
                self._earlier[batch.key, index].is_to_be_cancelled = True
            return
        try:
            await super().remove(batch, indices)
        except CannotWrite:  # so its supervisor cannot be told
            followed = self._queue_of(batch).batches.get(batch.key)
            claims = {index: followed.claims[index] for index in followed.claims.keys() & indices} if followed else {}
            for index, claim in claims.items():
                await self._disk.in_a_thread(self._without_supervisor(batch, index, claim).kill)
            if len(claims) < len(indices):
                raise

    async def take_back(self, batch: Batch, indices: Collection[int]) -> None:
        await (super().take_back if batch.queue else self.remove)(batch, indices)

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        if batch.queue:
            super().watch(batch, indices)
        for index in () if batch.queue else indices:
            self._earlier.setdefault((batch.key, index), EarlierAttempt(self._as_found(batch), index))

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._earlier

    async def poll(self) -> PollResult:
        earlier = self._earlier.copy()
        seen = await self._disk.in_a_thread(lambda: [each.observe() for each in earlier.values()]) if earlier else []
        result = await super().poll()
        for (task, attempt), observation in zip(earlier.items(), seen, strict=True):
            if isinstance(observation, Ended):
                del self._earlier[task]
            if isinstance(observation, Ended) or not attempt.is_shown:
                result.changes.append((*task, observation))
                attempt.is_shown = True
        return result

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await sweeping.sweep_here(self._workdir, cleanups, self._clock)

    # What the queue is given

    def _files(self, batch: Batch, members: Sequence[Member]) -> dict[str, str]:
        return script.files(batch, members)

    def _environment(self, batch: Batch, members: Sequence[Member], queue: Queue) -> Sequence[bytes] | None:
        if (stored := members[0].script) and stored.environment:
            return stored.environment
        # It may hold secrets, so it goes to the disk only if it must.
        if queue.is_ours and os.environb == self._environment_at_start:
            return None
        return [b"%s=%s" % each for each in os.environb.items()]

    def _needs(self, batch: Batch) -> tuple[int, int]:
        return (1, 0) if self._counts_slots else (batch.request.cores or 1, batch.request.memory_mb or 0)

    def _why_waiting(self, queue: Queue) -> str:
        return "waiting for a slot under `max_active`" if self._counts_slots else "waiting for free cores or memory"

    # Supervisors

    async def _look_at(self, queue: Queue) -> bool:
        await self._note_who_is_gone(queue)
        is_unsettled = await queue.look()
        await self._follow_unsupervised(queue)
        if not (queue.is_current and any(queue.waiting)) or any(each.is_open for each in queue.supervisors.values()):
            return is_unsettled
        if not queue.key.endswith(self._queue_suffix):
            ended = TAKEN_BACK if all(each.is_closed for each in queue.supervisors.values()) else _AFTER_A_CRASH
            for followed, _ in list(queue.waiting):
                await queue.withdraw(followed.batch.key, followed.unclaimed, ended)
            return True
        has_failed = any(not each.has_taken_any for each in list(queue.supervisors.values())[-1:])
        complaint = await self._disk.in_a_thread(lambda: processes.last_complaint(queue.folder)) if has_failed else ""
        if not (has_failed and self._after_a_start.is_running):
            await self._start_supervisor(queue)
        if complaint:
            raise Unreachable(f"the supervisor starts no job: {complaint.removeprefix('asyncrunner: ')}")
        return is_unsettled

    async def _note_who_is_gone(self, queue: Queue) -> None:
        if not queue.knows_supervisors:
            names = await self._disk.in_a_thread(lambda: processes.names_in(queue.folder))
            queue.supervisors, queue.knows_supervisors = {name: Supervisor(name) for name in names}, True
        alive = [each for each in queue.supervisors.values() if not each.end]
        if alive:
            paths = [f"{queue.folder}/{each.journal}" for each in alive]
            locks = await self._disk.in_a_thread(lambda: list(map(processes.is_locked, paths)))
            for each, is_locked in zip(alive, locks, strict=True):
                each.end = None if is_locked else Outcome()

    async def _start_supervisor(self, queue: Queue) -> None:
        """Does nothing if the queue has a supervisor that takes orders."""
        async with self._starting:
            name = secrets.token_hex(4)
            journals = [f"{queue.folder}/{each.journal}" for each in queue.supervisors.values() if each.is_open]

            def start() -> bool:
                if is_needed := not any(map(processes.takes_orders, journals)):
                    processes.start(queue.folder, name, self._environment_at_start)
                return is_needed

            if not queue.is_gone and await self._disk.in_a_thread(start):
                queue.add(Supervisor(name))
                self._after_a_start.start()

    async def _follow_unsupervised(self, queue: Queue) -> None:
        is_of_this_boot = queue.key.endswith(self._queue_suffix)
        for followed, index, claim in queue.left_behind:
            task = followed.batch.key, index
            if claim.since is None and is_of_this_boot and not queue.is_gone:  # a start is noted before it is made
                followed.end(index, followed.withdrawn.get(index, TAKEN_BACK))
                continue
            if task not in self._unsupervised:
                known = claim if is_of_this_boot else replace(claim, shell=None)
                self._unsupervised[task] = self._without_supervisor(followed.batch, index, known)
            attempt = self._unsupervised[task]
            if index in followed.stopped:
                await self._disk.in_a_thread(attempt.kill)
            if outcome := await self._disk.in_a_thread(partial(attempt.outcome, started=True)):
                followed.end(index, Ended(outcome))
                del self._unsupervised[task]

    def _without_supervisor(self, batch: Batch, index: int, claim: Claim) -> UnsupervisedAttempt:
        def is_in_its_session(process: psutil.Process) -> bool:
            if os.getsid(process.pid) != claim.shell:
                return False
            try:
                leader = psutil.Process(claim.shell)
                return leader.status() == psutil.STATUS_ZOMBIE or runs_script_of(batch, leader)  # else the id is reused
            except psutil.NoSuchProcess:
                return True

        return UnsupervisedAttempt(self._as_found(batch), index, is_in_its_session)

    # The state folder may have been renamed since a batch was submitted.

    def _found(self, folder: str) -> str:
        return _if_moved(folder, self._workdir / QUEUES)

    def _as_found(self, batch: Batch) -> Batch:
        """A copy of the batch, with the path that its folder has now."""
        return replace(batch, folder=_if_moved(batch.folder, self._workdir))


def _if_moved(folder: str, parent: Path) -> str:
    here = parent / Path(folder).name
    return str(here) if str(here) != folder and here.is_dir() else folder
