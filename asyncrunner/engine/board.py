"""The jobs that are not at rest, and the one place where a change to any job is made, saved and announced."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, Protocol

from asyncrunner.model.outcome import Cause
from asyncrunner.model.state import JobState, Plan, Step
from asyncrunner.policy.lifecycle import Transition

P = ParamSpec("P")


class Journal(Protocol):
    def save_job(self, job: JobState) -> None: ...
    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None: ...


class Ticket:
    """A job's place in some queue. It lapses when the job is cancelled or planned anew, so no queue is searched."""

    __slots__ = ("_plan", "_step", "job")

    def __init__(self, job: JobState) -> None:
        self.job = job
        self._plan: Plan = job.plan
        self._step = job.step

    @property
    def is_valid(self) -> bool:
        return self.job.plan is self._plan and self.job.step is self._step


class Board:
    def __init__(
        self, store: Journal, on_step: Callable[[JobState], None], on_free_slot: Callable[[str], None]
    ) -> None:
        self._store = store
        self._on_step = on_step
        self._on_free_slot = on_free_slot
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self.jobs: dict[str, JobState] = {}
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
        now = time.time()
        state, step, plan, backend, ended = job.state, job.step, job.plan, job.flying_on, _attempts_ended(job)
        transition(job, now, *args, **kwargs)
        self._store.save_job(job)
        if has_new_result := _attempts_ended(job) > ended:
            assert job.attempt.diagnosis
            self._store.add_event(job, now, job.attempt.number, job.attempt.diagnosis.cause)
        elif job.state != state:
            self._store.add_event(job, now, len(job.attempts), None)
        if job.step is step and job.plan is plan:
            return
        if job.flying_on != backend:
            self._move_slot(backend, job.flying_on)
        if job.step is Step.REST:
            self.jobs.pop(job.name, None)
            self._wake_waiters(job.name)
        else:
            self.jobs[job.name] = job
            self._on_step(job)
        if has_new_result or job.step is Step.REST:
            for listener in self.on_end:
                listener(job, has_new_result)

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


def _attempts_ended(job: JobState) -> int:
    return len(job.attempts) - (bool(job.attempts) and job.attempt.diagnosis is None)
