"""The jobs that are not at rest, and the one place where a change to any job is made, saved and announced."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, Protocol

from msgspec import Struct

from asyncrunner.engine.pace import Pace
from asyncrunner.model.outcome import Cause
from asyncrunner.model.state import IN_FLIGHT, JobState, Plan, Step
from asyncrunner.policy.lifecycle import Transition

P = ParamSpec("P")


class Journal(Protocol):
    def save_job(self, job: JobState) -> None: ...
    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None: ...


class Ticket(Struct, gc=False):
    """A job's place in some queue. It lapses when the job is cancelled or planned anew, so no queue is searched."""

    job: JobState
    plan: Plan
    step: Step

    @classmethod
    def of(cls, job: JobState) -> "Ticket":
        return cls(job, job.plan, job.step)

    @property
    def is_valid(self) -> bool:
        return self.job.plan is self.plan and self.job.step is self.step


class Board:
    def __init__(
        self, store: Journal, on_step: Callable[[JobState], None], on_free_slot: Callable[[str], None]
    ) -> None:
        self._store = store
        self._on_step = on_step
        self._on_free_slot = on_free_slot
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self.jobs: dict[str, JobState] = {}
        self.pace = Pace()
        # These hear of a job whose attempt has ended (True), or which has come to rest without that.
        self.on_end: list[Callable[[JobState, bool], None]] = []
        self.in_flight: Counter[str] = Counter()  # by backend

    def restore(self, job: JobState) -> None:
        self.jobs[job.name] = job
        if backend := job.flying_on:
            self.in_flight[backend] += 1

    def add(self, job: JobState) -> None:
        self.jobs[job.name] = job
        self._store.save_job(job)
        self._store.add_event(job, job.submitted_at, 0, None)
        self._on_step(job)

    def drop(self, job: JobState) -> None:
        """A waiting job that is another handler's from now on."""
        del self.jobs[job.name]
        self._wake_waiters(job.name)

    def apply(self, job: JobState, transition: Transition[P], *args: P.args, **kwargs: P.kwargs) -> None:
        """This runs several times in each job's life, so it asks as little as it can."""
        now, state, step, plan, attempts = time.time(), job.state, job.step, job.plan, job.attempts
        count, was_open = len(attempts), step in IN_FLIGHT
        backend = attempts[-1].placement.destination.backend if was_open and not job.adopted else None
        transition(job, now, *args, **kwargs)
        self._store.save_job(job)
        has_moved = job.step is not step or job.plan is not plan
        diagnosis = attempts[-1].diagnosis if has_moved and len(attempts) > count - was_open else None
        if diagnosis:
            self._store.add_event(job, now, len(attempts), diagnosis.cause)
        elif job.state != state:
            self._store.add_event(job, now, len(attempts), None)
        if not has_moved:
            return
        if (job.step in IN_FLIGHT) != was_open:
            self._move_slot(backend, job.flying_on)
        if is_at_rest := job.step is Step.REST:
            self.jobs.pop(job.name, None)
            self._wake_waiters(job.name)
        else:
            self.jobs[job.name] = job
            self._on_step(job)
        if diagnosis or is_at_rest:
            for listener in self.on_end:
                listener(job, diagnosis is not None)

    async def until_at_rest(self, name: str) -> None:
        """Also returns when the board is closed."""
        if name in self.jobs:
            waiter = asyncio.get_running_loop().create_future()
            waiters = self._waiters.setdefault(name, [])
            waiters.append(waiter)
            try:
                await waiter
            finally:
                waiters.remove(waiter)

    def close(self) -> None:
        for name in list(self._waiters):
            self._wake_waiters(name)

    def _wake_waiters(self, name: str) -> None:
        for waiter in self._waiters.pop(name, ()):
            if not waiter.done():
                waiter.set_result(None)

    def _move_slot(self, old: str | None, new: str | None) -> None:
        if new:
            self.in_flight[new] += 1
        if old:
            self.in_flight[old] -= 1
            self._on_free_slot(old)
