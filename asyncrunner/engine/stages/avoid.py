"""Keeps batches off bad nodes and those on which their members have failed, unless no other node would do."""

from contextlib import suppress

from asyncrunner.backends.base import Backend, Unreachable
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.stages.poll import PollStage
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.records import BadNode
from asyncrunner.model.state import Batch, JobState
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

POLLS_PER_LOOK = 6  # between checks that queued batches still have a node
# Seconds in the queue after which a job may return to a node where it failed, since no other may ever take it.
LONGEST_KEEPING_OFF = 3600


class AvoidStage(Worker):
    """Chooses the nodes that each new batch avoids, and updates them for queued batches."""

    def __init__(self, backend: Backend, live: LiveJobs, store: Store, poll: PollStage) -> None:
        super().__init__(live)
        self._backend = backend
        self._store = store
        self._poll = poll
        self._next_look = 0.0
        self.bad: set[str] = set()

    def note_bad(self, nodes: list[BadNode]) -> None:
        self.bad, self._next_look = {node.name for node in nodes}, 0
        self.wake()

    def note_queued(self, batch: Batch) -> None:
        if batch.avoided or self.bad:
            self._next_look = self._next_look if self.bad <= set(batch.avoided) else 0
            self.wake()

    async def nodes_to_avoid(self, batch: Batch, queued_at: float | None = None) -> tuple[str, ...]:
        """Raises Unreachable."""
        if batch.failed_on is None:
            return ()
        is_over = queued_at is not None and self._clock.now() > queued_at + LONGEST_KEEPING_OFF
        own, bad = set(() if is_over else batch.failed_on), self.bad
        for nodes in dict.fromkeys(tuple(sorted(each)) for each in (own | bad, bad, own) if each):
            if await self._backend.leaves_a_node(batch, nodes):
                return nodes
        return ()

    async def turn(self) -> float | None:
        if (wait := self._next_look - self._clock.monotonic()) > INSTANT:
            return wait
        concerned = [(batch, jobs) for batch, jobs in self._poll.queued() if batch.avoided or self.bad]
        if not concerned:
            return None
        self._next_look = self._clock.monotonic() + POLLS_PER_LOOK * self._backend.poll_interval
        for batch, jobs in concerned:
            with suppress(Unreachable):  # the poll stage reports the outage
                await self._update(batch, jobs)
        return 0

    async def _update(self, batch: Batch, jobs: list[JobState]) -> None:
        queued = [job.attempt for job in jobs if job.state == "queued" and job.attempt.batch_key == batch.key]
        if not queued or (nodes := await self.nodes_to_avoid(batch, queued[0].queued_at)) == batch.avoided:
            return
        if await self._backend.avoid(batch, nodes):
            batch.avoided = nodes
            self._store.save_batch(batch)
            return
        is_stranded = bool(batch.avoided) and not await self._backend.leaves_a_node(batch, batch.avoided)
        if is_stranded or not set(nodes) <= set(batch.avoided):
            for job in jobs:
                if job.state == "queued" and job.attempt.batch_key == batch.key:
                    self._live.apply(job, lifecycle.withdrawn, is_stranded)
