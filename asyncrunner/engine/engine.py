"""Wires the workers together, hands each job to the one that its step calls for, and takes users' orders."""

import asyncio
import contextvars
import logging
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

from asyncrunner.backends import meter
from asyncrunner.backends.base import Backend
from asyncrunner.config.routing import Routing
from asyncrunner.engine import adoption
from asyncrunner.engine.board import Board
from asyncrunner.engine.coordinator import Coordinator
from asyncrunner.engine.learner import Learner
from asyncrunner.engine.mailbox import Mailbox
from asyncrunner.engine.metrics import Metrics
from asyncrunner.engine.pruner import Pruner
from asyncrunner.engine.station import Station
from asyncrunner.engine.worker import JOBS_PER_TURN, Health, Worker
from asyncrunner.model.errors import InputError, StateError
from asyncrunner.model.records import BackendHealth, JobRecord, record_of
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job, is_same_job
from asyncrunner.model.state import IN_FLIGHT, LIVE_STATES, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Request, Store

log = logging.getLogger("asyncrunner")

DRAIN_S = 3  # before a stop, for jobs that were just submitted to reach their scheduler
START_AGAIN_S = 2


class Engine:
    def __init__(self, store: Store, routing: Routing | None) -> None:
        """Without a routing it only follows and cancels, on the backends that the store remembers."""
        self._store = store
        self._metrics = Metrics()
        self._settings: dict[str, BackendSettings] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._admission = asyncio.Lock()  # between finding a job at rest and waking it, nobody else may
        self._restart: asyncio.Task[None] | None = None
        self._is_stopped = self._prunes = False
        self._assemble(routing)

    async def start(self, *, resume: bool) -> None:
        self._prunes = resume  # else a run would forget jobs that it has yet to sum up
        await self._take_up(lambda name: resume)

    async def reload(self, routing: Routing) -> None:
        """By starting anew from the store, which is the one way of changing hands that a crash has to get right too."""
        await self._until_restarted()
        await self._store.check()
        _check_same_types(self._board.jobs.values(), self._settings, routing.backends)
        self._restart = asyncio.create_task(self._start_anew(routing), name="asyncrunner restart")
        await asyncio.shield(self._restart)

    async def stop(self, *, drain: bool) -> None:
        self._is_stopped = True
        if self._restart:
            self._restart.cancel()
            await self._until_restarted()
        await self._halt(drain)

    @asynccontextmanager
    async def lend(self, name: str) -> AsyncIterator[Backend]:
        await self._until_restarted()
        station = self._station(name)
        try:
            yield station.backend
        finally:
            if self._stations.get(name) is not station:  # it may have connected again since it was closed
                await station.backend.close()

    async def metrics(self) -> str:
        counts = {}
        with suppress(StateError):
            counts = await self._store.counts(None)
        names = {*self._stations, *(self._routing.backends if self._routing else ())}
        return self._metrics.render(counts, {name: self._is_answering(name) for name in sorted(names)})

    def _assemble(self, routing: Routing | None) -> None:
        self._routing = routing
        self._board = Board(self._store, self._route, lambda backend: self._stations[backend].dispatcher.wake())
        self._board.on_end.append(self._metrics.note_end)
        self._coordinator = None
        if routing:
            self._coordinator = Coordinator(self._board, routing, self._start_worker, self._is_answering)
            self._coordinator.on_answer = self._metrics.note_answer
        self._learner = Learner(self._board, self._store, self._route)
        self._stations: dict[str, Station] = {}
        self._dormant: set[str] = set()  # waiting jobs that this runner was not asked to start

    async def _take_up(self, is_wanted: Callable[[str], bool]) -> None:
        routing = self._routing
        stored, jobs = await self._store.backends(), await self._store.jobs(LIVE_STATES)
        self._settings = stored | (routing.backends if routing else {})
        _check_same_types(jobs, stored, self._settings)
        if routing:
            await self._reset_health(routing)
        flying: dict[str, list[JobState]] = defaultdict(list)
        for job in jobs:
            self._board.restore(job)
            if job.step in (Step.SUBMIT, Step.WATCH, Step.REMOVE) and not job.adopted:
                flying[job.attempt.batch or ""].append(job)
        batches = await self._store.batches(flying)
        await self._learner.load()
        self._dormant = set(self._board.jobs)
        # Before anything else, since a job that was cancelled meanwhile must not be released.
        await Mailbox(self._store, self._serve).turn()

        for key, members in flying.items():
            station = self._station(batches[key].backend)
            if batches[key].released:
                station.monitor.watch(batches[key], members, at_once=True)
            elif self._coordinator or any(job.cancelling for job in members):
                station.dispatcher.resume(batches[key], members)
        for job in jobs:
            if job.step is Step.DIAGNOSE or job.adopted:
                self._route(job)
            if is_wanted(job.name):
                self._awaken(job)
        for worker in filter(None, (self._coordinator, self._learner, Mailbox(self._store, self.serve))):
            self._start_worker(worker)
        if routing and routing.retention and self._prunes:
            self._start_worker(Pruner(routing.retention, self._store, self._admission, self._backend))

    async def _reset_health(self, routing: Routing) -> None:
        """An outage that lasts is found again. One of a backend that is idle or gone would be shown for ever."""
        for health in await self._store.health():
            self._store.forget_health(health.name)
        for name in routing.backends:
            self._store.save_health(BackendHealth(name=name))

    async def _start_anew(self, routing: Routing) -> None:
        async with self._admission:
            await self._halt(drain=True)
            dormant = self._dormant
            try:
                _check_same_types(self._board.jobs.values(), self._settings, routing.backends)
                self._routing = routing
            finally:  # with the old routing, if a job has taken off since the new one was checked
                while not await self._has_taken_up(lambda name: name not in dormant):
                    await self._halt(drain=False)
                    await asyncio.sleep(START_AGAIN_S)

    async def _has_taken_up(self, is_wanted: Callable[[str], bool]) -> bool:
        try:
            await self._store.flush()
            self._assemble(self._routing)
            await self._take_up(is_wanted)
        except Exception as error:
            log.error("cannot take up the jobs again yet: %s", error, exc_info=not isinstance(error, StateError))
            return False
        return True

    async def _until_restarted(self) -> None:
        while self._restart and not self._restart.done():
            await asyncio.wait([self._restart])

    async def _halt(self, drain: bool) -> None:
        try:
            if drain:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._drain(), DRAIN_S)
        finally:
            while running := [task for task in self._tasks if not task.done()]:
                for task in running:
                    task.cancel()
                await asyncio.wait(running)
            self._tasks.clear()
            self._board.close()
            while self._stations:
                await self._stations.popitem()[1].backend.close()

    async def submit(self, specs: Sequence[tuple[str, Job]], origin: str | None, *, again: bool) -> list[JobRecord]:
        origin, records = origin or _working_folder(), []
        await self._store.check()
        async with self._admission:
            known = await self._find(name for name, _ in specs)
            for position, (name, spec) in enumerate(specs):
                if name in known and not is_same_job(known[name].spec, spec):
                    raise InputError(
                        f"a job with another command, cwd or env is already named {name!r}; "
                        "give this one another name, or use another state folder",
                        position,
                        "name",
                    )
                if name in known and _ran_elsewhere(known[name], origin):
                    raise InputError(
                        f"the job {name!r} was submitted from {known[name].origin}, and runs there; "
                        "submit it from there, or give this one a `cwd`, another name or another state folder",
                        position,
                    )
            for position, (name, spec) in enumerate(specs, 1):
                if job := known.get(name):
                    if job.origin != origin:
                        self._board.apply(job, lifecycle.moved, origin)
                    self._resubmit(job, spec, again)
                else:
                    job = known[name] = lifecycle.admitted(name, spec, origin, time.time())
                    self._board.add(job)
                records.append(record_of(job))
                if position % (10 * JOBS_PER_TURN) == 0:  # seldom, because each pause splits the burst's batch
                    await asyncio.sleep(0)
        await self._store.flush()
        return records

    async def adopt(self, name: str, settings: BackendSettings, ids: adoption.Ids) -> list[JobRecord]:
        await self._until_restarted()
        self._settings.setdefault(name, settings)
        async with self.lend(name) as backend:
            found = [job for job, _ in await adoption.find(name, backend, ids)]
        async with self._admission:
            known = await self._find(job.name for job in found)
            for job in known.values():
                if not job.adopted:
                    raise InputError(f"a job of your own is already named {job.name!r}; use another state folder")
            for job in found:
                if job.name not in known:
                    self._board.add(job)
            records = [record_of(known.get(job.name, job)) for job in found]
        await self._store.flush()
        return records

    async def serve(self, request: Request) -> None:
        async with self._admission:
            await self._serve(request)

    async def until_at_rest(self, name: str) -> None:
        """Also returns when the engine stops."""
        await self._until_restarted()
        while name in self._board.jobs and not self._is_stopped:
            await self._board.until_at_rest(name)
            await self._until_restarted()

    async def _serve(self, request: Request) -> None:
        for job in (await self._find(request.names)).values():
            if request.action == "cancel":
                self._board.apply(job, lifecycle.cancelled)
            elif job.state in ("paused", "failed", "cancelled"):
                self._dormant.discard(job.name)
                self._retry(job, request.resources)

    def _resubmit(self, job: JobState, spec: Job, again: bool) -> None:
        if job.spec != spec:
            self._board.apply(job, lifecycle.amended, spec)
        self._awaken(job)
        if again and job.step is Step.REST:
            self._retry(job, NOTHING)

    def _retry(self, job: JobState, resources: Resources) -> None:
        self._learner.release_brake(job)
        self._board.apply(job, lifecycle.retried, resources)

    async def _find(self, names: Iterable[str]) -> dict[str, JobState]:
        live = {name: self._board.jobs.get(name) for name in names}
        found = await self._store.jobs_named([name for name, job in live.items() if job is None])
        return found | {name: job for name, job in live.items() if job}

    def _awaken(self, job: JobState) -> None:
        if job.name in self._dormant:
            if job.step is Step.DISPATCH:
                self._board.apply(job, lifecycle.reopened)
            self._dormant.remove(job.name)
            self._learner.resume(job)
            if job.step in (Step.RESOLVE, Step.DISPATCH):
                self._route(job)

    def _route(self, job: JobState) -> None:
        if job.step in (Step.RESOLVE, Step.DISPATCH) and job.name in self._dormant:
            return
        if job.step is Step.RESOLVE:
            if self._coordinator:
                self._coordinator.add(job)
            return
        assert job.plan.placement
        station = self._station(job.plan.placement.terms.backend)
        match job.step:
            case Step.WATCH | Step.REMOVE if job.adopted and station.adopter:
                station.adopter.add(job)
            case Step.DISPATCH:
                station.dispatcher.add(job)
            case Step.REMOVE:
                station.monitor.remove(job)
            case Step.DIAGNOSE:
                station.diagnoser.add(job)

    def _station(self, name: str) -> Station:
        if name not in self._stations:
            health = Health(name, self._store, self._metrics.add_backend(name))
            self._stations[name] = station = Station(
                name, self._settings[name], self._board, self._store, self._learner, health, self._is_answering
            )
            for purpose, worker in station.workers.items():
                self._start_worker(worker, self._metrics.call_listener(name, purpose))
        return self._stations[name]

    def _backend(self, name: str) -> Backend | None:
        return self._station(name).backend if name in self._settings else None

    def _is_answering(self, backend: str) -> bool:
        return backend not in self._stations or self._stations[backend].health.is_answering

    def _start_worker(self, worker: Worker, hear_of_calls: Callable[[float], None] | None = None) -> None:
        context = contextvars.copy_context()
        context.run(meter.listener.set, hear_of_calls)
        self._tasks.append(
            asyncio.create_task(worker.run(), name=f"asyncrunner {type(worker).__name__}", context=context)
        )

    async def _drain(self) -> None:
        while any(w and w.is_busy for w in (self._coordinator, *(s.dispatcher for s in self._stations.values()))):
            await asyncio.sleep(0.01)


def _check_same_types(
    jobs: Iterable[JobState], old: dict[str, BackendSettings], new: dict[str, BackendSettings]
) -> None:
    for name in {job.attempt.placement.terms.backend for job in jobs if job.step in IN_FLIGHT} & new.keys():
        if type(old[name]) is not type(new[name]):
            raise InputError(
                f"the backend {name!r} has jobs in flight as type {old[name].__struct_config__.tag}; "
                "give the new backend another name, or cancel those jobs first"
            )


def _ran_elsewhere(job: JobState, origin: str) -> bool:
    """Such a job is another one, though it looks the same. Unless its folder is gone, and so has been renamed."""
    if job.origin == origin or (job.spec.cwd or "").startswith(("/", "~")):
        return False
    folders = (attempt.files.cwd for attempt in job.attempts if attempt.files and not attempt.files.make_cwd)
    return any(f"{folder}/".startswith(f"{job.origin}/") for folder in folders) and os.path.isdir(job.origin)


def _working_folder() -> str:
    try:
        folder = os.getcwd()
        folder.encode()
    except (OSError, UnicodeEncodeError):
        raise InputError("the current folder is gone, or its name is not UTF-8; submit from another one") from None
    return folder
