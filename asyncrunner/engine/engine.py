"""A runner's life: starting from the store, starting anew from it, and stopping."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from asyncrunner import backends
from asyncrunner.backends import registry
from asyncrunner.backends.base import Backend
from asyncrunner.config.routing import Routing
from asyncrunner.engine import adoption
from asyncrunner.engine.crew import Crew, check_same_schedulers
from asyncrunner.engine.mailbox import Mailbox
from asyncrunner.engine.metrics import Metrics
from asyncrunner.engine.ownership import Team, describe
from asyncrunner.engine.requests import Desk
from asyncrunner.engine.stages.prune import Pruner
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import StateError
from asyncrunner.model.records import BackendHealth, JobRecord
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.store.roster import BEAT_S
from asyncrunner.store.shared import SharedStore
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

START_AGAIN_S = 2


class Engine:
    def __init__(self, store: Store, routing: Routing | None, *, resume: bool) -> None:
        self._store = store
        self._shared = store if isinstance(store, SharedStore) else None
        self._routing = routing
        self._resume = resume
        self._metrics = Metrics()
        self._restart: asyncio.Task[None] | None = None
        self._heartbeat: asyncio.Task[None] | None = None
        self._is_stopped = False
        self.desk = Desk(store, Crew(store, routing, self._metrics))

    async def start(self) -> None:
        # A handler cannot leave jobs dormant, since no other would start them.
        await self._take_up(lambda name: self._resume or self._shared is not None)
        await Mailbox(self._store, self.desk.serve).turn()
        if self._shared:
            self._heartbeat = asyncio.create_task(self._beat(self._shared), name="asyncrunner heartbeat")

    async def reload(self, routing: Routing) -> None:
        """By starting anew from the store, which is the one way of changing hands that a crash has to get right too."""
        await self._store.check()
        if self._shared:
            await self._shared.roster.check(describe(self._shared.handler, self._store.folder.path, routing))
        await self._until_restarted()
        check_same_schedulers(self._crew.board.jobs.values(), self._crew.settings, routing.backends)
        self._restart = asyncio.create_task(self._start_anew(routing, drain=True), name="asyncrunner restart")
        await asyncio.shield(self._restart)

    async def stop(self, *, drain: bool) -> None:
        self._is_stopped = True
        if tasks := [task for task in (self._heartbeat, self._restart) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._crew.halt(drain)
        await self.desk.close()

    async def adopt(self, name: str, settings: BackendSettings, ids: adoption.Ids) -> list[JobRecord]:
        await self._until_restarted()
        self._crew.settings.setdefault(name, settings)
        self._crew.station(name)
        async with self.lend(name) as backend:
            found = [job for job, _ in await adoption.find(name, backend, ids)]
        return await self.desk.adopt(found)

    async def until_at_rest(self, name: str) -> None:
        """Also returns when the engine stops."""
        while True:
            await self._until_restarted()
            crew, team = self._crew, self.desk.team
            if self._is_stopped:
                return
            if name in crew.board.jobs:
                await crew.board.until_at_rest(name)
            elif not team or await team.is_at_rest(name):
                return

    @asynccontextmanager
    async def lend(self, name: str) -> AsyncIterator[Backend]:
        await self._until_restarted()
        station = self._crew.station(name) if self._has(name) else None
        backend = (
            station.backend
            if station
            else backends.create(
                (await self._store.backends(registry.decode_settings))[name], self._store.folder.path, Clock()
            )
        )
        try:
            yield backend
        finally:
            if not station or self._crew.stations.get(name) is not station:  # it may have connected since it was closed
                await backend.close()

    async def metrics(self) -> str:
        counts = {}
        with suppress(StateError):
            counts = await self._store.counts(None)
        names = {*self._crew.stations, *(self._routing.backends if self._routing else ())}
        return self._metrics.render(counts, {name: self._crew.is_answering(name) for name in sorted(names)})

    @property
    def _crew(self) -> Crew:
        return self.desk.crew

    def _has(self, backend: str) -> bool:
        """The store also remembers other handlers' backends."""
        if self._shared:
            return backend in self._crew.stations or backend in self._shared.roster.me.backends
        return backend in self._crew.settings

    async def _take_up(self, is_wanted: Callable[[str], bool]) -> None:
        crew, store, routing, admission = self._crew, self._store, self._routing, self.desk.admission
        stored = await store.backends(registry.decode_settings)
        jobs = await self._shared.own_jobs() if self._shared else await store.jobs(LIVE_STATES)
        crew.settings = stored | (routing.backends if routing else {})
        check_same_schedulers(jobs, stored, crew.settings)
        if routing:
            await self._reset_health(routing)
        await crew.learner.load()
        self.desk.team = team = Team(self._shared, crew, admission) if self._shared else None
        await (team or crew).take_on(jobs)
        await crew.board.pace.each([job for job in jobs if is_wanted(job.name)], crew.awaken)
        crew.dormant = set(crew.dormant)  # a set does not shrink
        crew.begin()
        for worker in filter(None, (team, Mailbox(store, self.desk.serve))):
            crew.start(worker)
        if routing and routing.retention and self._resume:  # or a run would forget jobs that it has yet to sum up
            crew.start(
                Pruner(routing.retention, store, admission, lambda b: crew.station(b).backend if self._has(b) else None)
            )

    async def _reset_health(self, routing: Routing) -> None:
        """An outage that lasts is found again. One of a backend that is idle or gone would be shown for ever."""
        for health in await self._store.health():
            self._store.forget_health(health.name)
        for name in routing.backends:
            self._store.save_health(BackendHealth(name=name))

    async def _start_anew(self, routing: Routing, drain: bool) -> None:
        async with self.desk.admission:
            crew = self._crew
            await crew.halt(drain)
            try:
                check_same_schedulers(crew.board.jobs.values(), crew.settings, routing.backends)
                self._routing = routing
            finally:  # with the old routing, if a job has taken off since the new one was checked
                while not await self._has_taken_up(lambda name: name not in crew.dormant):
                    await self._crew.halt(drain=False)
                    await asyncio.sleep(START_AGAIN_S)

    async def _has_taken_up(self, is_wanted: Callable[[str], bool]) -> bool:
        try:
            if (shared := self._shared) and self._routing:
                await shared.renew(describe(shared.handler, shared.folder.path, self._routing))
            await self._store.flush()
            self.desk.crew = Crew(self._store, self._routing, self._metrics)
            await self._take_up(is_wanted)
        except Exception as error:
            log.error("cannot take up the jobs again yet: %s", error, exc_info=not isinstance(error, StateError))
            return False
        return True

    async def _until_restarted(self) -> None:
        while self._restart and not self._restart.done():
            await asyncio.wait([self._restart])

    async def _beat(self, store: SharedStore) -> None:
        """Apart from the crew, so that a long reload is not taken for death."""
        problem = None
        while True:
            await asyncio.sleep(BEAT_S)
            try:
                await store.roster.beat()
            except StateError as error:
                if problem is None:
                    log.warning("%s", problem := error)
            else:
                if problem:
                    log.warning("handler %s is at work again", store.handler)
                problem = None
            if store.roster.is_deposed and self._routing and not (self._restart and not self._restart.done()):
                self._restart = asyncio.create_task(self._start_anew(self._routing, False), name="asyncrunner restart")
