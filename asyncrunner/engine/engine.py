"""A runner's life: starting from the store, starting anew from it, and stopping."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Self

from asyncrunner import backends
from asyncrunner.backends import registry
from asyncrunner.backends.base import Backend
from asyncrunner.config.routing import Routing
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.metrics import Metrics
from asyncrunner.engine.ownership import Ownership
from asyncrunner.engine.pipeline import Pipeline
from asyncrunner.engine.requests import Requests
from asyncrunner.engine.stages.prune import PruneStage
from asyncrunner.engine.worker import Worker, stop_all
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError, StateError
from asyncrunner.model.records import BackendHealth
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.state import IN_FLIGHT, JobState
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

START_AGAIN_S = 2
MAX_START_AGAIN_S = 300  # after an internal error that keeps coming back


class Engine:
    """Owns the pipeline, and replaces it after a reload, an internal error or a takeover.

    In all three cases it starts anew from the store, by the same path as after a crash.
    """

    def __init__(self, ownership: Ownership, routing: Routing | None, clock: Clock, resume: bool) -> None:
        self.store: Store = ownership.store
        self.ownership = ownership
        self.routing = routing
        self._clock = clock
        self._resume = resume
        # A handler cannot leave jobs dormant, since no other would start them.
        self._live = LiveJobs(self.store, clock, resume=resume or ownership.is_shared)
        self._settings: dict[str, BackendSettings] = {}
        self._metrics = Metrics()
        self._tasks: set[asyncio.Task[None]] = set()
        self._restart: asyncio.Task[None] | None = None
        self._is_stopped = self._has_given_up = False
        self.requests = Requests(self._live, self.store, ownership, self._settings)
        self._pipeline = self._new_pipeline()

    @classmethod
    async def start(cls, ownership: Ownership, routing: Routing | None, clock: Clock, *, resume: bool) -> Self:
        await ownership.store.open(as_runner=True)
        engine = cls(ownership, routing, clock, resume)
        try:
            async with engine._live.loading:
                await engine._take_up()
            await engine.requests.turn()
        except BaseException:
            await engine.stop(drain=False)
            raise
        engine._start_pipeline()
        beats = ownership.keep_alive(engine._live)
        for work in (engine.requests.run(), engine._recover_from_faults(), engine._handle_being_deposed(), beats):
            engine._tasks.add(asyncio.create_task(work, name="asyncrunner engine"))
        return engine

    async def stop(self, *, drain: bool) -> None:
        try:
            await self._halt(drain)
        finally:
            await stop_all(self._tasks)
            self._say_if_deposed()
            self._wake_all_waiters()
            await self.store.close()

    async def reload(self, routing: Routing) -> None:
        await self.store.check()
        await self.ownership.check(routing)
        _check_same_schedulers(self._live.jobs.values(), self._settings, routing.backends)
        await self._start_anew(routing)

    async def until_at_rest(self, name: str) -> None:
        """Also returns when the engine stops."""
        with self._live.expecting_rest(name) as rested:
            if not self._is_stopped and (name in self._live.jobs or await self.store.still_live([name])):
                await rested

    @asynccontextmanager
    async def lend(self, name: str, settings: BackendSettings | None = None) -> AsyncIterator[Backend]:
        """`settings` are for a backend that the config need not have."""
        await self._until_restarted()
        if settings:
            self._settings.setdefault(name, settings)
        stages = self._pipeline.stages_of(name) if settings or self._has(name) else None
        if stages:
            backend = stages.backend
        else:
            backend = backends.create(
                (await self.store.backends(registry.decode_settings))[name], self.store.folder.path, self._clock
            )
        try:
            yield backend
        finally:
            # A replaced backend may have reconnected.
            if not stages or self._pipeline.by_backend.get(name) is not stages:
                await backend.close()

    async def metrics(self) -> str:
        counts = {}
        with suppress(StateError):
            counts = await self.store.counts(None)
        names = {*self._pipeline.by_backend, *(self.routing.backends if self.routing else ())}
        bad_nodes = {name: len(stages.outages.bad_nodes) for name, stages in self._pipeline.by_backend.items()}
        return self._metrics.render(
            counts, {name: self._pipeline.is_answering(name) for name in sorted(names)}, bad_nodes
        )

    def _has(self, backend: str) -> bool:
        is_ours = backend in self._settings and self.ownership.may_use(backend)
        return not self._is_stopped and (is_ours or backend in self._pipeline.by_backend)

    # Starting

    def _new_pipeline(self) -> Pipeline:
        return Pipeline(self._live, self.store, self.ownership, self.routing, self._settings, self._metrics)

    async def _take_up(self) -> None:
        store, pipeline, configured = self.store, self._pipeline, self.routing.backends if self.routing else {}
        stored = await store.backends(registry.decode_settings)
        in_flight = await pipeline.read(await store.ids_in_flight())
        _check_same_schedulers(in_flight, stored, configured)
        busy = {job.attempt.placement.destination.backend for job in in_flight}
        implied = {
            name: each for name, each in (self.routing.implied if self.routing else {}).items() if name not in busy
        }
        self._settings |= stored | implied | configured
        if self.routing:
            await self._reset_health({*configured, *filter(None, (job.flying_on for job in in_flight))})
        await pipeline.size.load()
        if self._live.has_any_awake:
            pipeline.resuming.take(self._live.awake_among(await store.ids_waiting()))
        await pipeline.take_on(in_flight)

    def _start_pipeline(self) -> None:
        more: list[Worker] = self.ownership.workers(self._live, self._take_on)
        if self.routing and self.routing.retention and self._resume:  # else `run` might prune jobs before its summary
            more.append(PruneStage(self.routing.retention, self._live, self.store, self._backend_to_prune))
        self._pipeline.start(*more)

    async def _take_on(self, ids: Sequence[int]) -> None:
        """Takes on another handler's jobs, whose backend may be new to us."""
        self._settings |= await self.store.backends(registry.decode_settings) | self._settings
        await self._pipeline.take_on(await self._pipeline.read(ids))

    def _backend_to_prune(self, name: str) -> Backend | None:
        return self._pipeline.stages_of(name).backend if self._has(name) else None

    async def _reset_health(self, names: set[str]) -> None:
        """Clears stored outages, or an idle or removed backend's would show for ever. A lasting one is found again."""
        for health in await self.store.health():
            if health.name not in names:
                self.store.forget_health(health.name)
            elif health.handler == self.store.handler:
                self._pipeline.bad_nodes[health.name] = health.bad_nodes
        for name in names:
            self.store.save_health(BackendHealth(name=name, bad_nodes=self._pipeline.bad_nodes.get(name, [])))

    # Starting anew

    async def _recover_from_faults(self) -> None:
        pause, last = START_AGAIN_S, -float("inf")
        while await self._live.has_fault.wait():
            has_come_back = self._clock.monotonic() - last < MAX_START_AGAIN_S
            pause = min(2 * pause, MAX_START_AGAIN_S) if has_come_back else START_AGAIN_S
            await asyncio.sleep(pause)  # the other jobs go on meanwhile
            self._live.has_fault.clear()
            await self._start_anew_by_itself()
            last = self._clock.monotonic()

    async def _handle_being_deposed(self) -> None:
        """A handler that was declared dead starts anew without its jobs. A runner on SQLite stops instead."""
        if not self.ownership.is_shared:
            await self._live.is_deposed.wait()
            await self._give_up()
            return
        while await self._live.is_deposed.wait():
            await self._until_restarted()
            self._live.is_deposed.clear()
            if self.ownership.is_deposed:
                await self._start_anew_by_itself()

    async def _start_anew_by_itself(self) -> None:
        try:
            await self._start_anew(None)
        except Exception as error:  # there is no caller to raise it to
            self._live.report_fault(error)

    async def _start_anew(self, routing: Routing | None) -> None:
        """The restart goes on even if the caller is cancelled."""

        async def restart() -> None:
            if routing:
                await self._pipeline.drain()
            async with self._live.loading:
                try:
                    await self._pipeline.halt()
                    if routing:
                        _check_same_schedulers(self._live.jobs.values(), self._settings, routing.backends)
                        self.routing = routing
                finally:  # under the old routing, if the check fails for a job that was submitted meanwhile
                    while not await self._try_to_take_up():
                        await self._pipeline.halt()
                        await asyncio.sleep(START_AGAIN_S)
                    self._start_pipeline()

        await self._until_restarted()
        if not self._is_stopped:
            self._restart = asyncio.create_task(restart(), name="asyncrunner restart")
            await asyncio.shield(self._restart)

    async def _try_to_take_up(self) -> bool:
        try:
            await self.ownership.renew(self.routing)
            await self.store.flush()
            self._pipeline = self._new_pipeline()
            await self._live.clear()
            await self._take_up()
        except Exception as error:
            log.error(
                "cannot yet resume the jobs from the store: %s", error, exc_info=not isinstance(error, StateError)
            )
            return False
        return True

    async def _until_restarted(self) -> None:
        while self._restart and not self._restart.done():
            await asyncio.wait([self._restart])

    # Stopping

    async def _give_up(self) -> None:
        await self.store.discard()
        await self._halt(drain=False)
        self._say_if_deposed()
        self._wake_all_waiters()

    def _say_if_deposed(self) -> None:
        if self.store.lost and not self._has_given_up:
            self._has_given_up = True
            ids = (job.attempt.external_id for job in self._live.jobs.values() if job.step in IN_FLIGHT)
            listed = " ".join(filter(None, ids)) or "none"
            log.error("%s. This runner stops. Its jobs in flight: %s", self.store.lost, listed)

    async def _halt(self, drain: bool) -> None:
        is_running = not self._is_stopped and not (self._restart and not self._restart.done())
        self._is_stopped = True
        try:
            await stop_all({self._restart} if self._restart else set())
            await self.requests.close()
            if drain and is_running:
                await self._pipeline.drain()
        finally:
            await self._pipeline.halt()

    def _wake_all_waiters(self) -> None:
        for name in list(self._live.awaited):
            self._live.wake_waiters(name)


def _check_same_schedulers(
    jobs: Iterable[JobState], old: dict[str, BackendSettings], new: dict[str, BackendSettings]
) -> None:
    """Refuses to repoint a backend that has jobs in flight: the new scheduler would report them as lost."""
    problems = {}
    for name in old.keys() & new.keys():
        if type(old[name]) is not type(new[name]):
            problems[name] = f"as type {old[name].type_name}"
        elif old[name].address != new[name].address:
            problems[name] = old[name].address
    for job in jobs if problems else ():
        if job.step in IN_FLIGHT and (name := job.attempt.placement.destination.backend) in problems:
            raise InputError(
                f"the backend {name!r} has jobs in flight {problems[name]}; "
                "give the new backend another name, or cancel those jobs first"
            )
