"""A handler among others: passes jobs on, picks up those passed to it, and takes over orphans.

A claim is given up only here, under the admission lock. So whoever holds that lock can count on keeping theirs.
"""

import asyncio
import itertools
import logging
import random
import socket
from collections.abc import Sequence
from pathlib import Path

from asyncrunner.backends import registry
from asyncrunner.config.routing import Routing
from asyncrunner.engine.crew import Crew
from asyncrunner.engine.live_jobs import Ticket
from asyncrunner.engine.worker import Worker
from asyncrunner.model.handler import Handler
from asyncrunner.model.state import IN_FLIGHT, JobState, Step
from asyncrunner.policy import lifecycle, sharing
from asyncrunner.store.shared import SharedStore

log = logging.getLogger("asyncrunner")

LOOK_S = 0.25


def describe(name: str, folder: Path, routing: Routing) -> Handler:
    types = {backend: settings.type_name for backend, settings in routing.backends.items()}
    return Handler(
        types=frozenset(registry.TYPES),
        name=name,
        host=socket.gethostname(),
        folder=str(folder),
        backends=types,
        destinations=routing.targets,
    )


class Team(Worker):
    def __init__(self, store: SharedStore, crew: Crew, admission: asyncio.Lock) -> None:
        super().__init__()
        self._store = store
        self._roster = store.roster
        self._crew = crew
        self._board = crew.board
        self._admission = admission
        self._turns = itertools.count(random.randrange(1000))
        self._undealt: set[str] = set()
        self._leaving: list[tuple[Ticket, Handler]] = []
        self._stranded: list[Ticket] = []  # waiting for a handler that is absent
        self._stranded_among = self._roster.live, self._roster.absent
        self._spare_claims: set[str] = set()  # perhaps
        self._unfit: set[str] = set()  # orphans that we cannot take
        self._awaited: set[str] = set()
        self._next_answer: asyncio.Future[set[str]] | None = None
        crew.is_leaving = self._is_leaving
        crew.board.on_end.append(lambda job, _: self._spare_claims.add(job.name))

    async def claim(self, names: set[str]) -> tuple[dict[str, JobState], set[str]] | None:
        """As the store's, under the admission lock."""
        self._spare_claims |= names
        return await self._store.claim(names) if names else ({}, set())

    def welcome(self, job: JobState) -> None:
        """A job that is about to come to life here."""
        job.handler = self._store.handler
        self._undealt.add(job.name)

    async def take_on(self, jobs: Sequence[JobState]) -> None:
        await self._crew.take_on(jobs)
        for job in jobs:
            self._store.picked_up(job)
            if job.handler != self._store.handler:
                self._board.apply(job, lifecycle.given_to, self._store.handler)

    async def is_at_rest(self, name: str) -> bool:
        """For a job that is not ours. It answers at the next look, with one query for all who ask."""
        self._awaited.add(name)
        self._next_answer = self._next_answer or asyncio.get_running_loop().create_future()
        answer = self._next_answer
        await asyncio.wait([answer], timeout=4 * LOOK_S)
        return answer.done() and name in answer.result()

    async def turn(self) -> float:
        async with self._admission:
            self._pass_on()
            await self._take_over()
            jobs = [job for job in await self._store.own_jobs(only_new=True) if job.name not in self._board.jobs]
            if jobs:
                await self.take_on(jobs)
            for job in jobs:
                self._crew.awaken(job, reroute=False)
        self._crew.learner.refresh(await self._store.changed_histories())
        if answer := self._next_answer:
            names, self._awaited, self._next_answer = self._awaited, set(), None
            answer.set_result(names - await self._store.still_live(names))
        return LOOK_S

    def _is_leaving(self, job: JobState) -> bool:
        roster, turn = self._roster, None
        if job.step is Step.DISPATCH and job.name in self._undealt:
            self._undealt.remove(job.name)
            turn = next(self._turns)
        owner = sharing.owner_for(job, roster.me, roster.live, roster.absent, turn)
        if owner is None:
            able = " or ".join(repr(each.name) for each in roster.absent if sharing.can_take(each, job))
            self._board.apply(job, lifecycle.held, f"waiting for the handler {able}, which has its destination")
            self._stranded.append(Ticket.of(job))
            if self._stranded_among != (roster.live, roster.absent):
                self._stranded_among = ([], [])
        elif owner.name != roster.me.name:
            self._leaving.append((Ticket.of(job), owner))
            self.wake()
        return owner is None or owner.name != roster.me.name

    def _pass_on(self) -> None:
        if self._stranded_among != (everyone := (self._roster.live, self._roster.absent)):
            stranded, self._stranded, self._stranded_among = self._stranded, [], everyone
            for ticket in stranded:
                if ticket.is_valid:
                    self._crew.route(ticket.job)
        leaving, self._leaving = self._leaving, []
        for ticket, owner in leaving:
            if ticket.is_valid and self._board.jobs.get((job := ticket.job).name) is job:
                self._board.apply(job, lifecycle.given_to, owner.name)
                self._store.hand_over(job)
                self._board.drop(job)
                self._crew.learner.forget(job)
        if spare := self._spare_claims.difference(self._board.jobs):
            self._store.let_go(spare)
            self._undealt -= spare
        self._spare_claims = set()

    async def _take_over(self) -> None:
        """Any handler can take a job that waits, and pass it on."""
        orphans = await self._store.orphans()
        self._unfit &= orphans
        if not (unseen := orphans - self._unfit):
            return
        jobs = (await self._store.jobs_named(unseen)).values()
        unfit = {job.name for job in jobs if job.step in IN_FLIGHT and not sharing.can_take(self._roster.me, job)}
        self._unfit |= unfit
        if fit := unseen - unfit:
            self._crew.settings = await self._store.backends(registry.decode_settings) | self._crew.settings
            if taken := await self._store.take_over(fit):
                log.warning("handler %s takes over %d jobs", self._store.handler, taken)
