"""Watches one backend: polls it, applies what changed, and has it remove what should not be there."""

import asyncio
import time

from asyncrunner.backends.base import (
    Backend,
    Ended,
    Forbidden,
    Misconfigured,
    Observation,
    Over,
    Queued,
    Receipt,
    Running,
    Unreachable,
)
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.state import Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

FIRST_POLL = 1  # seconds after a batch is released to an idle backend
SOON = 0.25  # seconds to the poll that should confirm a removal or settle an end; doubled until it does


class _Followed:
    def __init__(self, batch: Batch, members: list[JobState]) -> None:
        self.batch = batch
        self.jobs = {job.attempt.index: job for job in members}


class Monitor(Worker):
    def __init__(self, backend: Backend, board: Board, store: Store, health: Health) -> None:
        super().__init__(health)
        self._backend = backend
        self._board = board
        self._store = store
        self._outages = health
        self._followed: dict[str, _Followed] = {}
        self._removing: dict[str, set[int]] = {}  # by batch
        self._next_poll = 0.0
        self._soon = SOON

    def watch(self, batch: Batch, members: list[JobState]) -> None:
        if not self._followed:
            self._poll_within(min(FIRST_POLL, self._backend.poll_interval), is_first=True)
        self._followed[batch.key] = followed = _Followed(batch, members)
        self._backend.watch(batch, followed.jobs.keys())
        if removing := {index for index, job in followed.jobs.items() if job.step is Step.REMOVE}:
            self._removing[batch.key] = removing
            self.poll_now()

    def poll_now(self) -> None:
        self._poll_within(0)

    def remove(self, job: JobState) -> None:
        if (key := job.attempt.batch or "") in self._followed:  # else the dispatcher has it still
            self._removing.setdefault(key, set()).add(job.attempt.index)
            self._soon = SOON
            self.poll_now()

    async def turn(self) -> float | None:
        if self._backend.is_idle:
            self._outages.report(self._backend, None)
            return None
        # No longer than the interval, in case the clock was put back.
        if 0.001 < (wait := self._next_poll - time.time()) <= self._backend.poll_interval + 1:
            return wait
        self._next_poll = time.time() + self._backend.poll_interval
        problem = await self._remove()
        report = await self._backend.poll()
        await self._board.pace.each(report.changes, self._apply)
        self._outages.has_answered |= report.problem is None
        self._outages.report(self._backend, problem := report.problem or problem)
        if isinstance(problem, Misconfigured) and not isinstance(problem, Forbidden):
            raise problem
        await self._discard_duplicates(report.strays)
        if report.unsettled or self._removing:
            self._poll_within(self._soon)
            self._soon = min(2 * self._soon, self._backend.poll_interval)
        else:
            self._soon = SOON
        return 0

    def _poll_within(self, seconds: float, is_first: bool = False) -> None:
        moment = time.time() + seconds
        self._next_poll = moment if is_first else min(self._next_poll, moment)
        self.wake()

    async def _remove(self) -> Unreachable | None:
        """Asked again before each poll, until one shows the attempts gone."""
        doomed = [(self._followed[key].batch, set(indices)) for key, indices in self._removing.items()]
        if doomed:
            await self._store.flush()  # or a restart would take our own removal for someone else's
        for start in range(0, len(doomed), step := self._backend.batches_at_once):
            calls = (self._backend.remove(*each) for each in doomed[start : start + step])
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, Unreachable):
                    return result
                if result:
                    raise result
        return None

    def _apply(self, change: tuple[str, int, Observation]) -> None:
        key, index, observation = change
        job = (followed := self._followed[key]).jobs[index]
        if _is_known(job, observation):  # as nearly all are after a restart
            return
        match observation:
            case Queued(reason, restarts):
                self._board.apply(job, lifecycle.queued, reason, restarts)
            case Running(since, node, restarts):
                self._board.apply(job, lifecycle.running, since, node, restarts)
            case Over(outcome) if job.step is Step.WATCH:
                self._board.apply(job, lifecycle.over, outcome)
            case Ended(outcome, is_false_start):
                del followed.jobs[index]
                if removing := self._removing.get(key):
                    removing.discard(index)
                    if not removing:
                        del self._removing[key]
                if not followed.jobs:
                    del self._followed[followed.batch.key]
                    followed.batch.ended = True
                    self._store.save_batch(followed.batch)
                if is_false_start and lifecycle.may_be_put_back(job):
                    followed.batch.put_back += 1
                    self._store.save_batch(followed.batch)
                    self._board.apply(job, lifecycle.put_back, outcome.evidence[0].text)
                else:
                    self._board.apply(job, lifecycle.ended, outcome, self._backend.sampling_s)

    async def _discard_duplicates(self, strays: list[tuple[str, Receipt]]) -> None:
        """A stray whose key is not in our store belongs to another runner."""
        batches = await self._store.batches({key for key, _ in strays}) if strays else {}
        for key, stray in strays:
            if batch := batches.get(key):
                # An HTCondor batch from an earlier release has no schedd stored, so only its id can tell.
                original = Receipt(batch.external_id or "", batch.cluster or stray.cluster)
                has_other_id = batch.external_id is not None and stray != original
                # A Kubernetes duplicate has the name of the original, and can arrive only once that is gone.
                if batch.abandoned or has_other_id or batch.ended:
                    await self._backend.discard(key, stray)


def _is_known(job: JobState, observation: Observation) -> bool:
    attempt = job.attempts[-1]
    if type(observation) is Running:
        return job.state == "running" and observation == Running(attempt.started_at, attempt.node, attempt.restarts)
    return job.state == "queued" and observation == Queued(job.reason, attempt.restarts)
