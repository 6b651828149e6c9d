"""The live jobs that are in memory, and the one place where a change to any job is made, saved and announced."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from msgspec import Struct

from asyncrunner.engine.pace import Pace
from asyncrunner.model.clock import Clock
from asyncrunner.model.history import History
from asyncrunner.model.outcome import Cause
from asyncrunner.model.state import IN_FLIGHT, LIVE_STATES, JobState, Plan, Step
from asyncrunner.policy.lifecycle import Transition

if TYPE_CHECKING:
    from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

P = ParamSpec("P")
T = TypeVar("T")

_GOES_WITH_ITS_BATCH = frozenset({Step.SUBMIT, Step.WATCH})  # stages pass these on directly, batch by batch
_IDS_PER_WORD = 256


class NoJournal:
    """Stands in for the store where jobs' changes are not to be saved."""

    def add_job(self, job: JobState) -> None:
        pass

    def save_status(self, job: JobState) -> None:
        pass

    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None:
        pass

    def add_failure(self, time: float, cause: Cause) -> None:
        pass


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


class News(Struct):
    """What has happened to jobs since the pipeline last looked."""

    moved: dict[str, JobState] = {}  # to a step for which a stage must take them
    diagnosed: list[JobState] = []
    rested: list[JobState] = []
    awakened: list[JobState] = []  # left by an earlier runner, and now resumed by this one
    retried: list[JobState] = []
    withdrawn: list[JobState] = []  # have left their tool, their array or this handler
    histories: dict[str, History] = {}  # that other handlers have changed
    with_free_slots: set[str] = set()  # pools


class LiveJobs:
    """It calls no stage. It collects changes in `news`, which the pipeline hands to the stages."""

    def __init__(self, journal: "Store | NoJournal", clock: Clock, *, resume: bool = True) -> None:
        self._journal = journal
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self._news = News()
        # Without `resume`, a bit for the id of each job that was submitted to this runner.
        self._awake: dict[int, int] | None = None if resume else defaultdict(int)
        self.clock = clock
        self.pace = Pace()
        self.jobs: dict[str, JobState] = {}  # those in flight, and the waiting ones that are not left in the store
        self.in_flight: Counter[str] = Counter()  # by pool
        self.has_news = asyncio.Event()
        self.has_fault = asyncio.Event()
        self.is_deposed = asyncio.Event()
        # Only its holder may bring jobs from the store into memory, so that no job is ever there twice.
        self.loading = asyncio.Lock()
        # Keeps the after stage out while a request has changed only some predecessors. Take it before `loading`.
        self.judging_chains = asyncio.Lock()

    @property
    def news(self) -> News:
        """Reading this wakes the pipeline, which hands on whatever is added."""
        self.has_news.set()
        return self._news

    def take_news(self) -> News:
        news, self._news = self._news, News()
        self.has_news.clear()
        return news

    # Coming and going

    def add(self, job: JobState) -> None:
        self.jobs[job.name] = self.news.moved[job.name] = job
        self._journal.add_job(job)
        self._journal.add_event(job, job.submitted_at, 0, None)
        self.mark_awake(job)

    def restore(self, job: JobState) -> bool:
        """False if the job is in memory already."""
        if job.name in self.jobs:
            return False
        self.jobs[job.name] = job
        if job.flying_on:
            self.in_flight[job.plan.pool] += 1
        return True

    def awaken(self, job: JobState) -> None:
        self.mark_awake(job)
        self.jobs[job.name] = job
        self.news.awakened.append(job)

    def leave_in_store(self, job: JobState) -> None:
        """Drops a waiting job from memory. The caller's object is stale from then on."""
        if self.jobs.get(job.name) is job:
            del self.jobs[job.name]

    async def clear(self) -> None:
        self.take_news()
        self.in_flight.clear()
        async for names in self.pace.slices(list(self.jobs)):  # freeing them all at once would block the loop
            for name in names:
                del self.jobs[name]

    def is_dormant(self, job_id: int) -> bool:
        """Whether an earlier runner left the job, and it gets no new attempt until it is submitted again."""
        return self._awake is not None and not self._awake[job_id // _IDS_PER_WORD] >> job_id % _IDS_PER_WORD & 1

    @property
    def may_have_dormant(self) -> bool:
        return self._awake is not None

    @property
    def has_any_awake(self) -> bool:
        return self._awake is None or any(self._awake.values())

    def awake_among(self, ids: Sequence[int]) -> Sequence[int]:
        return ids if self._awake is None else [each for each in ids if not self.is_dormant(each)]

    def mark_awake(self, job: JobState) -> None:
        if self._awake is not None:
            self._awake[job.id // _IDS_PER_WORD] |= 1 << job.id % _IDS_PER_WORD

    # Changing

    def apply(self, job: JobState, transition: Transition[P], *args: P.args, **kwargs: P.kwargs) -> None:
        """Changes the job, saves it and notes the news. This is a hot path: it runs several times for each job."""
        now, state, step, plan = self.clock.now(), job.state, job.step, job.plan
        was_in_flight = step in IN_FLIGHT
        had_slot = was_in_flight and not job.attempts[-1].is_foreign
        ended_before = len(job.attempts) - was_in_flight
        transition(job, now, *args, **kwargs)
        self._journal.save_status(job)
        new_step, attempts = job.step, job.attempts
        has_moved = new_step is not step or job.plan is not plan
        diagnosis = attempts[-1].diagnosis if has_moved and len(attempts) > ended_before else None
        if diagnosis:
            self._journal.add_event(job, now, len(attempts), diagnosis.cause)
            if diagnosis.cause and diagnosis.cause != "checkpointed":  # it may have ended while no runner was up
                self._journal.add_failure(min(now, attempts[-1].ended_at or now), diagnosis.cause)
            self.news.diagnosed.append(job)
        elif job.state != state:
            self._journal.add_event(job, now, len(attempts), None)
        if (new_step in IN_FLIGHT) != was_in_flight and (had_slot or job.flying_on):
            self.count_slot(plan, -1 if was_in_flight else 1)
        if new_step in _GOES_WITH_ITS_BATCH:
            if job.cancelling or step is Step.RESOLVE:  # only a rescued job comes from RESOLVE, and it has no batch
                self.news.moved[job.name] = job
        elif has_moved and job.state not in LIVE_STATES:
            self.jobs.pop(job.name, None)
            self.news.rested.append(job)
            self.wake_waiters(job.name)
        elif has_moved:
            self.jobs[job.name] = self.news.moved[job.name] = job

    def for_each(self, items: Iterable[T], work: Callable[[T], object]) -> None:
        """An exception for one item is reported, and the other items go on."""
        for item in items:
            try:
                work(item)
            except Exception as error:
                self.report_fault(error)

    async def in_slices(self, items: Sequence[T], work: Callable[[T], object]) -> None:
        """As `for_each`, letting the event loop run between slices."""
        with self.pace.burst():
            async for some in self.pace.slices(items):
                self.for_each(some, work)

    def report_fault(self, error: Exception) -> None:
        """What is in memory can no longer be trusted, so the engine will start anew from the store."""
        level = logging.DEBUG if self.has_fault.is_set() else logging.ERROR  # one fault may hit thousands of jobs
        log.log(level, "internal error; the jobs are safe, and will be taken up again from the store", exc_info=error)
        self.has_fault.set()

    def count_slot(self, plan: Plan, change: int) -> None:
        self.in_flight[pool := plan.pool] += change
        if change < 0:
            self.news.with_free_slots.add(pool)

    # Waiting

    @property
    def awaited(self) -> Iterable[str]:
        return self._waiters

    @contextmanager
    def expecting_rest(self, name: str) -> Iterator[asyncio.Future[None]]:
        waiter = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(name, [])
        waiters.append(waiter)
        try:
            yield waiter
        finally:
            waiters.remove(waiter)
            if not waiters and self._waiters.get(name) is waiters:
                del self._waiters[name]

    def wake_waiters(self, name: str) -> None:
        for waiter in self._waiters.pop(name, ()):
            if not waiter.done():
                waiter.set_result(None)
