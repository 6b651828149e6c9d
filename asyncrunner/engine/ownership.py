"""Which jobs are this runner's: all of them on SQLite, and a share of them as one of several handlers.

A handler gives up a claim only while it holds `live.loading`. So no claim is lost under code that holds it.
"""

import asyncio
import itertools
import logging
import os
import random
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence

from asyncrunner.backends import registry
from asyncrunner.config.routing import Routing
from asyncrunner.engine.live_jobs import LiveJobs, Ticket
from asyncrunner.engine.worker import Worker
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import Deposed, StateError
from asyncrunner.model.handler import Handler
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import lifecycle, sharing
from asyncrunner.store.folder import Folder
from asyncrunner.store.roster import BEAT_S
from asyncrunner.store.shared import SharedStore
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

LOOK_S = 0.25

TakeOn = Callable[[Sequence[int]], Awaitable[None]]  # jobs, by their ids


class Ownership:
    """For the one runner of a SQLite file, which owns every job."""

    is_shared = False

    def __init__(self, store: Store) -> None:
        self.store = store

    @property
    def others(self) -> list[Handler] | None:
        """All handlers, since a job may name any of their destinations. None on SQLite."""
        return None

    @property
    def is_deposed(self) -> bool:
        return False

    def may_use(self, backend: str) -> bool:
        """Whether this runner may use a backend whose settings are in the store."""
        return True

    async def claim(self, names: Collection[str]) -> set[str] | None:
        """Claims these jobs, to add or change them. Returns those that other handlers have, or None for "ask again"."""
        return set()

    def welcome(self, job: JobState) -> None:
        """Called before a job is added or revived on this runner."""

    def picked_up(self, job: JobState, live: LiveJobs) -> None:
        """Called when a live job has been read from the store."""

    def keep(self, waiting: list[JobState], live: LiveJobs) -> list[JobState]:
        """The jobs that stay with this runner. The others are passed on, or wait for an absent handler."""
        return waiting

    def note_rested(self, jobs: Sequence[JobState]) -> None:
        """Called with jobs that have ended or paused, and so need no claim."""

    def workers(self, live: LiveJobs, take_on: TakeOn) -> list[Worker]:
        """Further workers for the pipeline to run."""
        return []

    async def keep_alive(self, live: LiveJobs) -> None:
        """Sends heartbeats for as long as the engine runs, so that a long reload does not look like a crash."""

    async def check(self, routing: Routing) -> None:
        """Raises StateError for a config that is at odds with the other handlers'."""

    async def renew(self, routing: Routing | None) -> None:
        """Called before the engine starts anew from the store."""


class SharedOwnership(Ownership):
    """For a handler: it shares out new jobs, picks up those passed to it, and takes over dead handlers' jobs."""

    is_shared = True
    store: SharedStore

    def __init__(self, name: str, state: str | os.PathLike[str], url: str, routing: Routing, clock: Clock) -> None:
        self._name, self._folder = name, Folder(state).path
        super().__init__(SharedStore(state, url, self._describe(routing), clock))
        self._roster = self.store.roster
        self._turns = itertools.count(random.randrange(1000))
        self._forget()

    def _forget(self) -> None:
        self._undealt: set[str] = set()
        self._leaving: list[tuple[Ticket, Handler]] = []
        self._stranded: list[Ticket] = []  # waiting for a handler that is absent
        self._stranded_among = self._roster.live, self._roster.absent
        self._spare_claims: set[str] = set()  # names whose claims may no longer be needed
        self._unfit: set[str] = set()  # orphans that we cannot take

    def _describe(self, routing: Routing) -> Handler:
        types = {backend: settings.type_name for backend, settings in routing.backends.items()}
        host, folder = socket.gethostname(), str(self._folder)
        return Handler(
            name=self._name,
            host=host,
            folder=folder,
            backends=types,
            destinations=routing.targets,
            types=frozenset(registry.TYPES),
        )

    @property
    def others(self) -> list[Handler]:
        return self._roster.live + self._roster.absent

    @property
    def is_deposed(self) -> bool:
        return self._roster.is_deposed

    def may_use(self, backend: str) -> bool:
        return backend in self._roster.me.backends

    async def claim(self, names: Collection[str]) -> set[str] | None:
        self._spare_claims.update(names)
        return await self.store.claim(names) if names else set()

    def welcome(self, job: JobState) -> None:
        job.handler = self._name
        self._undealt.add(job.name)

    def picked_up(self, job: JobState, live: LiveJobs) -> None:
        self.store.picked_up(job)
        if job.handler != self._name:
            live.apply(job, lifecycle.given_to, self._name)

    def keep(self, waiting: list[JobState], live: LiveJobs) -> list[JobState]:
        return [job for job in waiting if self._stays(job, live)]

    def note_rested(self, jobs: Sequence[JobState]) -> None:
        self._spare_claims.update(job.name for job in jobs)

    def workers(self, live: LiveJobs, take_on: TakeOn) -> list[Worker]:
        return [_Exchange(live, self, take_on)]

    async def keep_alive(self, live: LiveJobs) -> None:
        has_problem = False
        while True:
            await asyncio.sleep(BEAT_S)
            try:
                await self._roster.beat()
            except Deposed:  # `renew` logs it, since a worker may notice before a heartbeat does
                live.is_deposed.set()
                has_problem = False
            except StateError as error:
                if not has_problem:
                    log.warning("%s", error)
                has_problem = True
            except Exception as error:
                live.report_fault(error)
            else:
                if has_problem:
                    log.warning("handler %s is at work again", self._name)
                has_problem = False

    async def check(self, routing: Routing) -> None:
        await self._roster.check(self._describe(routing))

    async def renew(self, routing: Routing | None) -> None:
        assert routing
        if was_deposed := self.is_deposed:
            log.warning("handler %s was taken for dead, and others have its jobs; it starts anew", self._name)
        await self.store.renew(self._describe(routing))
        if was_deposed:
            log.warning("handler %s is at work again", self._name)
        self._forget()

    def _stays(self, job: JobState, live: LiveJobs) -> bool:
        roster, turn = self._roster, None
        if job.step is Step.DISPATCH and job.name in self._undealt:
            self._undealt.remove(job.name)
            turn = None if job.spec.at_once else next(self._turns)  # one handler must have a whole throttled array
        owner = sharing.owner_for(job, roster.me, roster.live, roster.absent, turn)
        if owner is None:
            able = " or ".join(repr(each.name) for each in roster.absent if sharing.can_take(each, job))
            live.apply(job, lifecycle.explained, f"waiting for the handler {able}, which has its destination")
            self._stranded.append(Ticket.of(job))
            if self._stranded_among != (roster.live, roster.absent):
                self._stranded_among = ([], [])
        elif owner.name != self._name:
            self._leaving.append((Ticket.of(job), owner))
        return owner is not None and owner.name == self._name

    async def pass_on(self, live: LiveJobs) -> None:
        def hand_over(leaver: tuple[Ticket, Handler]) -> None:
            job = leaver[0].job
            if leaver[0].is_valid and live.jobs.get(job.name) is job:
                live.apply(job, lifecycle.given_to, leaver[1].name)
                self.store.hand_over(job)
                live.leave_in_store(job)
                live.news.withdrawn.append(job)

        everyone = self._roster.live, self._roster.absent
        if self._stranded_among != everyone:
            live.news.moved |= {ticket.job.name: ticket.job for ticket in self._stranded if ticket.is_valid}
            self._stranded, self._stranded_among = [], everyone
        leaving, self._leaving = self._leaving, []
        await live.in_slices(leaving, hand_over)
        if spare := self._spare_claims.difference(live.jobs):
            self.store.let_go(spare)
            self._undealt -= spare
        self._spare_claims = set()

    async def take_over(self) -> None:
        """Claims orphans. One in flight needs its backend here; one that waits can be passed on later."""
        orphans = await self.store.orphans()
        self._unfit &= orphans.keys()
        unseen = orphans.keys() - self._unfit
        if in_flight := [name for name in unseen if orphans[name]]:
            jobs = (await self.store.jobs_named(in_flight)).values()
            self._unfit |= {job.name for job in jobs if not sharing.can_take(self._roster.me, job)}
        if (fit := unseen - self._unfit) and (taken := await self.store.take_over(fit)):
            log.warning("handler %s takes over %d jobs", self._name, taken)


class _Exchange(Worker):
    """Looks several times a second for what the other handlers have done."""

    def __init__(self, live: LiveJobs, ownership: SharedOwnership, take_on: TakeOn) -> None:
        super().__init__(live)
        self._ownership = ownership
        self._take_on = take_on

    async def turn(self) -> float:
        live, store = self._live, self._ownership.store
        async with live.loading:
            await self._ownership.pass_on(live)
            await self._ownership.take_over()
            if ids := await store.ids_handed_to_us():
                await self._take_on(ids)
        if histories := await store.changed_histories():
            live.news.histories |= histories
        if awaited := {name for name in live.awaited if name not in live.jobs}:
            for name in awaited.difference(await store.still_live(awaited)):
                live.wake_waiters(name)
        return LOOK_S
