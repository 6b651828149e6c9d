"""Keeps each array to its `at_once`. Slurm's own `%N` would not count the retries, which are in other batches."""

from asyncrunner.engine.backlog import Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import Worker
from asyncrunner.model.state import IN_FLIGHT, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store


class _Array:
    def __init__(self, held: Backlog) -> None:
        self.at_once = 0
        self.admitted: dict[str, JobState] = {}  # in flight, or on their way to a batch
        self.held = held


class ThrottleStage(Worker):
    """Must be woken whenever an admitted job may have ended or left."""

    def __init__(self, live: LiveJobs, store: Store) -> None:
        super().__init__(live)
        self._store = store
        self._arrays: dict[str, _Array] = {}

    def admit(self, job: JobState) -> bool:
        """False if the job's array is full. This stage then holds the job until there is room."""
        if (array := self._array_of(job)) is None:
            return True
        if job.name in array.admitted or len(array.admitted) < array.at_once:
            array.admitted[job.name] = job
            return True
        if job.reason != (why := f"its array runs {array.at_once} at once") and not job.attempts:
            self._live.apply(job, lifecycle.explained, why)
        array.held.add(job)
        self.wake()
        return False

    def has_admitted(self, job: JobState) -> bool:
        return job.array in self._arrays and job.name in self._arrays[job.array].admitted

    def note_resumed(self, job: JobState) -> None:
        if job.step in IN_FLIGHT and (array := self._array_of(job)):
            array.admitted[job.name] = job

    async def turn(self) -> None:
        for name, array in list(self._arrays.items()):
            array.admitted = {job.name: job for job in array.admitted.values() if self._has_its_place(job)}
            while array.held and (room := array.at_once - len(array.admitted)) > 0:
                for job in await array.held.take(room):
                    if job.step is Step.DISPATCH and len(array.admitted) < array.at_once:
                        array.admitted[job.name] = self._live.news.moved[job.name] = job
                    elif job.step is Step.DISPATCH:  # a retry has taken the place meanwhile
                        array.held.add(job)
            if not (array.admitted or array.held):
                del self._arrays[name]

    def _has_its_place(self, job: JobState) -> bool:
        return self._live.jobs.get(job.name) is job and (job.step in IN_FLIGHT or job.step is Step.DISPATCH)

    def _array_of(self, job: JobState) -> _Array | None:
        if job.array is None or (at_once := job.spec.at_once) is None:
            return None
        if job.array not in self._arrays:
            self._arrays[job.array] = _Array(Backlog(self._live, self._store))
        self._arrays[job.array].at_once = at_once
        return self._arrays[job.array]
