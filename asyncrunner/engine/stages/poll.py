"""Watches one backend: polls it, applies what changed, and has it remove what should not be there."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from asyncrunner.backends.base import (
    Backend,
    Ended,
    Observation,
    Queued,
    Receipt,
    Running,
    Unreachable,
)
from asyncrunner.engine.adopted import AdoptedAttempts
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.state import BRAKE_IS_ON, Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

FIRST_POLL = 1  # seconds after a batch is released to an idle backend
SOON = 0.25  # seconds to an early poll, to confirm a removal or an end. Doubled each time that it does not


class BundleWatcher(Protocol):
    """Receives the observations of batches whose members are bundles."""

    def has(self, key: str) -> bool: ...

    def watch(self, batch: Batch) -> None: ...

    def see(self, key: str, index: int, seen: Observation) -> None: ...


class _Watched:
    """A released batch, and those of its members that have not ended."""

    def __init__(self, batch: Batch, members: list[JobState]) -> None:
        self.batch = batch
        self.jobs: list[JobState | None] = [None] * batch.size  # by index
        for job in members:
            self.jobs[job.attempt.index] = job
        self.left = len(members)


class PollStage(Worker):
    """A poll costs the same for any number of quiet jobs, since a backend reports only changes."""

    def __init__(self, backend: Backend, live: LiveJobs, store: Store, outages: Outages) -> None:
        super().__init__(live, outages)
        self._backend = backend
        self._store = store
        self._outages = outages
        self._watched: dict[str, _Watched] = {}
        self._removing: dict[str, set[int]] = {}  # by batch
        self._adopted = AdoptedAttempts(backend.foreign, live) if backend.foreign else None
        self.bundles: BundleWatcher | None = None
        self._next_poll = 0.0
        self._soon = SOON

    def watch(self, batch: Batch, members: list[JobState]) -> None:
        if not self._watched:
            self._next_poll = self._clock.monotonic() + min(FIRST_POLL, self._backend.poll_interval)
        if batch.serves:
            assert self.bundles
            self.bundles.watch(batch)
        else:
            self._watched[batch.key] = _Watched(batch, members)
            self._backend.watch(batch, [job.attempt.index for job in members])
        self.take(members)
        self.wake()

    def take(self, jobs: Iterable[JobState]) -> None:
        """Takes jobs whose attempt is to be removed, or was submitted by other means."""
        for job in jobs:
            if job.attempt.is_foreign and self._adopted is not None:
                self._adopted.add(job)
                self.wake()
            # Else the submit stage has it.
            elif job.step is Step.REMOVE and (key := job.attempt.batch_key) in self._watched:
                self._removing.setdefault(key, set()).add(job.attempt.index)
                self._soon = SOON
                self.poll_now()

    def queued(self) -> list[tuple[Batch, list[JobState]]]:
        """Each batch that has queued members, with those members."""
        found = (
            (each.batch, [job for job in each.jobs if job and job.state == "queued"]) for each in self._watched.values()
        )
        return [(batch, jobs) for batch, jobs in found if jobs]

    def poll_now(self) -> None:
        self._next_poll = 0
        self.wake()

    async def turn(self) -> float | None:
        waits = [await self._poll_our_own(), await self._poll_adopted()]
        return min((wait for wait in waits if wait is not None), default=None)

    async def _poll_our_own(self) -> float | None:
        backend = self._backend
        if backend.is_idle:
            self._outages.report(backend, None)
            return None
        if (wait := self._next_poll - self._clock.monotonic()) > INSTANT:
            return wait
        self._next_poll = self._clock.monotonic() + backend.poll_interval
        problem = await self._remove()
        result = await backend.poll()
        await self._live.in_slices(result.changes, self._apply_to_member)
        self._outages.has_answered |= result.problem is None
        self._outages.report(backend, result.problem or problem)
        await self._discard_duplicates(result.strays)
        if result.unsettled or self._removing:
            self._next_poll = min(self._next_poll, self._clock.monotonic() + self._soon)
            self._soon = min(2 * self._soon, backend.poll_interval)
        else:
            self._soon = SOON
        return 0

    async def _poll_adopted(self) -> float | None:
        adopted = self._adopted
        if not adopted:
            return None
        if adopted.wait < INSTANT:
            try:
                await self._live.in_slices(await adopted.poll(), lambda change: self._apply(*change))
                if doomed := adopted.doomed:
                    await self._store.flush()  # or a restart would take our own removal for someone else's
                    await adopted.remove(doomed)
            except Unreachable as error:  # which need not keep our own jobs from being polled
                self._outages.report(adopted, error)
            else:
                self._outages.report(adopted, None)
        return adopted.wait if adopted else None

    async def _remove(self) -> Unreachable | None:
        """Asks the scheduler to remove the attempts. Repeated before each poll, until one shows them gone."""
        doomed = [(self._watched[key].batch, set(indices)) for key, indices in self._removing.items()]
        if doomed:
            await self._store.flush()  # or a restart would take our own removal for someone else's
        problem, at_once = None, self._backend.batches_at_once
        for start in range(0, len(doomed), at_once):
            calls = (self._remove_from(*each) for each in doomed[start : start + at_once])
            errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error]
            for error in errors:
                if not isinstance(error, Unreachable):
                    raise error
                problem = error
            if len(errors) == at_once:  # probably an outage. In case not, other batches go first next time
                for batch, _ in doomed[: start + at_once]:
                    self._removing[batch.key] = self._removing.pop(batch.key)
                break
        return problem

    async def _remove_from(self, batch: Batch, indices: set[int]) -> None:
        jobs = self._watched[batch.key].jobs
        braked = {index for index in indices if (job := jobs[index]) and BRAKE_IS_ON in (job.pausing or "")}
        if indices - braked:
            await self._backend.remove(batch, indices - braked)
        if braked:
            await self._backend.take_back(batch, braked)

    def _apply_to_member(self, change: tuple[str, int, Observation]) -> None:
        key, index, observation = change
        if self.bundles and self.bundles.has(key):
            self.bundles.see(key, index, observation)
            return
        watched = self._watched[key]
        job = watched.jobs[index]
        assert job
        if type(observation) is Ended:
            self._forget(watched, index)
            if lifecycle.may_be_put_back(job, observation.outcome, observation.is_false_start):
                watched.batch.put_back += 1
                self._store.save_batch(watched.batch)
                self._live.apply(job, lifecycle.put_back, observation.outcome)
                return
        self._apply(job, observation)

    def _apply(self, job: JobState, observation: Observation) -> None:
        apply_observation(self._live, job, observation, self._backend.sampling_s)

    def _forget(self, watched: _Watched, index: int) -> None:
        batch = watched.batch
        watched.jobs[index], watched.left = None, watched.left - 1
        if removing := self._removing.get(batch.key):
            removing.discard(index)
            if not removing:
                del self._removing[batch.key]
        if not watched.left:
            del self._watched[batch.key]
            batch.ended = True
            self._store.save_batch(batch)

    async def _discard_duplicates(self, strays: list[tuple[str, Receipt]]) -> None:
        """A stray whose key is not in our store belongs to another runner."""
        batches = await self._store.batches({key for key, _ in strays}) if strays else {}
        for key, stray in strays:
            if batch := batches.get(key):
                # An HTCondor batch from an earlier release has no schedd stored, so only its id can tell.
                original = Receipt(batch.external_id or "", batch.cluster or stray.cluster)
                has_other_id = batch.external_id is not None and stray != original
                # A Kubernetes duplicate has the name of the original, and can arrive only once that is gone.
                is_forsaken = batch.serves and not (self.bundles and self.bundles.has(key))
                if batch.abandoned or has_other_id or batch.ended or is_forsaken:
                    await self._backend.discard(key, stray)


def apply_observation(live: LiveJobs, job: JobState, seen: Observation, sampling_s: float) -> None:
    """Skips what changes nothing, as is true of nearly every observation after a restart."""
    attempt = job.attempts[-1]
    if isinstance(seen, Ended):
        live.apply(job, lifecycle.ended, seen.outcome, sampling_s)
    elif isinstance(seen, Running):
        is_known = job.state == "running" and seen.since in (None, attempt.started_at) and seen.node == attempt.node
        if not is_known or seen.restarts != attempt.restarts:
            live.apply(job, lifecycle.running, seen.since, seen.node, seen.restarts, seen.bundle)
    elif isinstance(seen, Queued):
        if job.state != "queued" or seen != Queued(job.reason, attempt.restarts):
            live.apply(job, lifecycle.queued, seen.reason, seen.restarts)
    elif job.step is Step.WATCH:
        live.apply(job, lifecycle.over, seen.outcome)
