"""The workers under one config, and the handing of each job to the one that its step calls for."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from asyncrunner.backends import meter
from asyncrunner.config.routing import Routing
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.metrics import Metrics
from asyncrunner.engine.stages.resolve import Coordinator
from asyncrunner.engine.stages.size import Learner
from asyncrunner.engine.station import Station
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.errors import InputError
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.state import IN_FLIGHT, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

DRAIN_S = 3  # before a stop, for jobs that were just submitted to reach their scheduler
_NEEDS_NO_WORKER = frozenset({Step.SUBMIT, Step.WATCH})  # the job is in a batch, which has one


class Crew:
    def __init__(self, store: Store, routing: Routing | None, metrics: Metrics) -> None:
        """Without a routing it only follows and cancels, on the backends that the store remembers."""
        self._store = store
        self._metrics = metrics
        self._tasks: list[asyncio.Task[None]] = []
        self._is_halted = False
        self.settings: dict[str, BackendSettings] = {}
        self.stations: dict[str, Station] = {}
        self.dormant: set[str] = set()  # waiting jobs that this runner was not asked to start
        self.is_leaving: Callable[[JobState], bool] = lambda job: False  # a waiting job, for another handler
        self.board = Board(store, self.route, self._note_free_slot)
        self.board.on_end.append(metrics.note_end)
        self.learner = Learner(self.board, store, self.route)
        self._coordinator = None
        if routing:
            self._coordinator = Coordinator(self.board, routing, self.start, self.is_answering)
            self._coordinator.on_answer = metrics.note_answer

    async def take_on(self, jobs: Sequence[JobState]) -> None:
        """Live jobs from the store. Those that wait are dormant. After an error, none has been taken on."""
        flying: dict[str, list[JobState]] = defaultdict(list)
        pace = self.board.pace

        def sort(job: JobState) -> None:
            if job.step in (Step.SUBMIT, Step.WATCH, Step.REMOVE) and not job.adopted:
                flying[job.attempt.batch or ""].append(job)

        def restore(job: JobState) -> None:
            self.board.restore(job)
            self.dormant.add(job.name)
            if backend := job.flying_on:
                self.station(backend)
            if job.name in doomed:  # before anything else, since it must not be released
                self.board.apply(job, lifecycle.cancelled)

        await pace.each(jobs, sort)
        batches, requests = await self._store.batches(flying), await self._store.requests()
        doomed = {name for request in requests.values() if request.action == "cancel" for name in request.names}
        await pace.each(jobs, restore)
        others = [job for job in jobs if job.step is Step.DIAGNOSE or (job.adopted and job.step is not Step.REST)]
        for key, members in flying.items():
            await pace.take(len(members))
            station = self.station(batches[key].backend)
            if batches[key].released:
                station.monitor.watch(batches[key], members)
            elif self._coordinator or any(job.cancelling for job in members):
                station.dispatcher.resume(batches[key], members)
        for backend in {batch.backend for batch in batches.values()}:
            self.stations[backend].monitor.poll_now()
        await pace.each(others, self.route)

    def begin(self) -> None:
        for worker in filter(None, (self._coordinator, self.learner)):
            self.start(worker)

    async def halt(self, drain: bool) -> None:
        try:
            if drain:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._drain(), DRAIN_S)
        finally:
            self._is_halted = True
            while running := [task for task in self._tasks if not task.done()]:
                for task in running:
                    task.cancel()
                await asyncio.wait(running)
            self._tasks.clear()
            self.board.close()
            while self.stations:
                await self.stations.popitem()[1].backend.close()

    def awaken(self, job: JobState, *, reroute: bool = True) -> None:
        if job.name in self.dormant:
            if job.step is Step.DISPATCH and reroute:
                self.board.apply(job, lifecycle.reopened)
            self.dormant.remove(job.name)
            self.learner.resume(job)
            if job.step in (Step.RESOLVE, Step.DISPATCH):
                self.route(job)

    def route(self, job: JobState) -> None:
        step = job.step
        if (step in _NEEDS_NO_WORKER and not job.adopted) or self._is_halted:
            return
        if step not in IN_FLIGHT and (job.name in self.dormant or self.is_leaving(job)):
            return
        if step is Step.RESOLVE:
            if self._coordinator:
                self._coordinator.add(job)
            return
        assert job.plan.placement
        station = self.station(job.plan.placement.destination.backend)
        if step is Step.DISPATCH:
            station.dispatcher.add(job)
        elif step is Step.DIAGNOSE:
            station.diagnoser.add(job)
        elif job.adopted and station.adopter:
            station.adopter.add(job)
        else:
            station.monitor.remove(job)

    def station(self, name: str) -> Station:
        if name not in self.stations:
            health = Health(name, self._store, self._metrics.add_backend(name))
            self.stations[name] = station = Station(
                name, self.settings[name], self.board, self._store, self.learner, health, self.is_answering
            )
            for purpose, worker in station.workers.items():
                self.start(worker, self._metrics.call_listener(name, purpose))
        return self.stations[name]

    def is_answering(self, backend: str) -> bool:
        return backend not in self.stations or self.stations[backend].health.is_answering

    def start(self, worker: Worker, hear_of_calls: Callable[[float], None] | None = None) -> None:
        context = contextvars.copy_context()
        context.run(meter.listener.set, hear_of_calls)
        self._tasks.append(
            asyncio.create_task(worker.run(), name=f"asyncrunner {type(worker).__name__}", context=context)
        )

    def _note_free_slot(self, backend: str) -> None:
        if station := self.stations.get(backend):
            station.dispatcher.wake()

    async def _drain(self) -> None:
        while any(w and w.is_busy for w in (self._coordinator, *(s.dispatcher for s in self.stations.values()))):
            await asyncio.sleep(0.01)


def check_same_schedulers(
    jobs: Iterable[JobState], old: dict[str, BackendSettings], new: dict[str, BackendSettings]
) -> None:
    """Another scheduler would not know the jobs in flight, so they would seem lost while they run."""
    for name in {job.attempt.placement.destination.backend for job in jobs if job.step in IN_FLIGHT} & new.keys():
        if type(old[name]) is not type(new[name]):
            place = f"as type {old[name].__struct_config__.tag}"
        elif (place := old[name].address) == new[name].address:
            continue
        raise InputError(
            f"the backend {name!r} has jobs in flight {place}; "
            "give the new backend another name, or cancel those jobs first"
        )
