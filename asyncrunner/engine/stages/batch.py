"""Gathers one backend's ready jobs into batches, as far as it has slots, and hands those to the launcher."""

import asyncio
import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from asyncrunner.backends.base import Backend, Busy, Misconfigured, Site, Unreachable
from asyncrunner.backends.shell.pipelines import has_pipeline
from asyncrunner.engine import layout
from asyncrunner.engine.live_jobs import Board, Ticket
from asyncrunner.engine.stages.poll import Monitor
from asyncrunner.engine.stages.size import Learner
from asyncrunner.engine.stages.submit import Launcher, OpenBatch
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.handler import pool_of
from asyncrunner.model.placement import Placement
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch, JobState
from asyncrunner.policy import lifecycle
from asyncrunner.policy.sizing import Sizing
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

LARGEST_BATCH = 2500  # its script is written in one piece, and its tasks are read so, which blocks the event loop
MAX_BUSY_WAIT = 60
SLOT_LOOK = 0.5  # seconds between looks for a slot that another handler has freed
OUTAGE_LOOK = 5  # seconds between looks at the backend's health, while jobs wait that could go elsewhere


class _Lane:
    """Ready jobs with the same params. A scheduler that is busy for one lane may well take another."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params
        self.retries: deque[Ticket] = deque()
        self.fresh: deque[Ticket] = deque()
        self.allowance: int | None = None  # jobs to offer at once, since the scheduler was last busy
        self.busy_wait = 0.0
        self.not_before = 0.0
        self.has_movable = False


class Dispatcher(Worker):
    def __init__(
        self,
        name: str,
        backend: Backend,
        board: Board,
        store: Store,
        monitor: Monitor,
        learner: Learner,
        health: Health,
        is_answering: Callable[[str], bool],
    ) -> None:
        super().__init__(health)
        self._name = name
        self._backend = backend
        self._board = board
        self._store = store
        self._monitor = monitor
        self._launcher = Launcher(backend, board, store, monitor, health)
        self._learner = learner
        self._outages = health
        self._is_answering = is_answering
        self._has_failed = self._is_crowded_out = False
        self._gathered_by = 0.0
        self._lanes: dict[str, _Lane] = {}
        self._open: deque[OpenBatch] = deque()

    def add(self, job: JobState) -> None:
        placement = job.plan.placement
        assert placement
        if placement.lane not in self._lanes:
            self._lanes[placement.lane] = _Lane(placement.destination.params)
        lane = self._lanes[placement.lane]
        (lane.retries if job.attempts else lane.fresh).append(Ticket.of(job))
        lane.has_movable |= bool(job.plan.alternatives)
        self.wake()

    def resume(self, batch: Batch, members: list[JobState]) -> None:
        self._open.append(opened := OpenBatch(batch, sorted(members, key=lambda job: job.attempt.index), tried=True))
        opened.may_be_contested = self._store.handler is not None
        self.wake()

    async def turn(self) -> float | None:
        await asyncio.sleep(0)  # lets the retry of the attempt that has freed a slot get here first
        await self._gather()
        if not self._outages.is_answering:
            self._divert()
        errors: list[BaseException] = []
        try:
            await self._form_batches()
        except Unreachable as error:
            errors.append(error)
        current = [self._open.popleft() for _ in range(min(len(self._open), self._backend.batches_at_once))]
        results = await asyncio.gather(*map(self._see_through, current), return_exceptions=True)
        for batch, result in zip(current, results, strict=True):
            if result:
                self._open.append(batch)
                errors.append(result)
        if errors and all(results):
            self._has_failed = True
            self._monitor.wake()  # to look out for duplicates
            raise errors[0]
        if self._has_failed and not current:
            await self._backend.check()  # its jobs have left, which is no sign that it is back
        self._has_failed = False
        if current:
            return 0
        now = time.time()
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.retries or lane.fresh}
        waits = [lane.not_before - now for lane in self._lanes.values() if lane.not_before > now]
        waits += [SLOT_LOOK] * bool(self._is_crowded_out and self._lanes)
        return min(waits + [OUTAGE_LOOK for lane in self._lanes.values() if lane.has_movable], default=None)

    async def _gather(self) -> None:
        """Wait a moment for jobs that are about to be ready."""
        if self._open or not any(lane.retries or lane.fresh for lane in self._lanes.values()):
            return
        now = asyncio.get_running_loop().time()
        if now < self._gathered_by and not self._has_full_batches:
            await asyncio.sleep(self._gathered_by - now)
        while self._board.pace.bursts and not self._has_full_batches:
            await asyncio.sleep(0)

    def _divert(self) -> None:
        """Send the jobs that came by a tag to a member whose backend answers."""
        for opened in list(self._open) if self._backend.holds else ():
            if opened.batch.external_id is None and any(map(self._ways_out, opened.members)):
                self._open.remove(opened)
                self._launcher.give_up(opened, None)
        for lane in self._lanes.values():
            for ticket in (*lane.retries, *lane.fresh) if lane.has_movable else ():
                if ticket.is_valid and (ways := self._ways_out(ticket.job)):
                    self._board.apply(ticket.job, lifecycle.diverted, random.choice(ways))

    def _ways_out(self, job: JobState) -> list[Placement]:
        return [placement for placement in job.plan.alternatives if self._is_answering(placement.destination.backend)]

    @property
    def _has_full_batches(self) -> bool:
        enough = LARGEST_BATCH * self._backend.batches_at_once
        return any(len(lane.retries) + len(lane.fresh) >= enough for lane in self._lanes.values())

    @property
    def _free_slots(self) -> int:
        return self._backend.max_active - self._board.in_flight[self._name]

    async def _form_batches(self) -> None:
        unfinished = {each.batch.placement.lane for each in self._open}
        for retries_only in (True, False):
            for key, lane in list(self._lanes.items()):
                if self._free_slots <= 0:
                    return
                wanted = lane.retries or (lane.fresh and not retries_only)
                if wanted and key not in unfinished and lane.not_before - time.time() < 0.001:
                    self._lanes[key] = self._lanes.pop(key)  # lanes take turns, also when this one fails
                    site = await self._backend.prepare(lane.params)
                    if not await self._fill_slots(lane, site, retries_only):
                        return
                    if lane.allowance:
                        unfinished.add(key)

    async def _fill_slots(self, lane: _Lane, site: Site, retries_only: bool) -> bool:
        """False if other handlers have them all."""
        if self._store.handler and not self._backend.holds:
            raise Misconfigured("with a `database`, Jobs must be created suspended; grant the right to patch jobs")
        pool, at_once = pool_of(self._name, site.host), self._backend.batches_at_once
        most = at_once * _batch_limit(site)
        wanted = min(self._free_slots, lane.allowance or most, most)
        room = await self._store.reserve(pool, self._backend.max_active, wanted)
        try:
            await self._form(lane, site, retries_only, room)
        finally:
            self._store.end_reservation(pool)
        self._is_crowded_out = room < wanted
        return room > 0

    async def _form(self, lane: _Lane, site: Site, retries_only: bool, room: int) -> None:
        """Batches grow a slice at a time. Each is whole in between, so a crash leaves only a smaller one."""
        queues, limit = (lane.retries,) if retries_only else (lane.retries, lane.fresh), _batch_limit(site)
        growing: dict[Resources, OpenBatch] = {}
        while room and (waiting := sum(map(len, queues))):
            some = await self._board.pace.take_some(min(room, waiting))
            for request, sized in self._admit(queues, some).items():
                room -= len(sized)
                while sized:
                    if request not in growing or growing[request].batch.size == limit:
                        growing[request] = self._open_batch(sized[0][0], request, site)
                    space = limit - growing[request].batch.size
                    self._enlarge(growing[request], sized[:space], site)
                    del sized[:space]

    def _admit(self, queues: Iterable[deque[Ticket]], tickets: int) -> dict[Resources, list[tuple[JobState, Sizing]]]:
        alike: dict[Resources, list[tuple[JobState, Sizing]]] = defaultdict(list)
        for queue in queues:
            while queue and tickets:
                tickets -= 1
                if (ticket := queue.popleft()).is_valid and (size := self._learner.admit(ticket.job)):
                    alike[size.request].append((ticket.job, size))
        return alike

    def _open_batch(self, first: JobState, request: Resources, site: Site) -> OpenBatch:
        key, placement = layout.new_batch_key(), first.plan.placement
        assert placement
        folder = f"{site.workdir}/{key}"
        batch = Batch(key=key, backend=self._name, size=0, folder=folder, placement=placement, request=request)
        self._open.append(opened := OpenBatch(batch, [], tried=False))
        self._gathered_by = asyncio.get_running_loop().time() + self._backend.gathering_s
        return opened

    def _enlarge(self, opened: OpenBatch, sized: list[tuple[JobState, Sizing]], site: Site) -> None:
        batch = opened.batch
        for index, (job, size) in enumerate(sized, batch.size):
            self._board.apply(job, lifecycle.batched, size, batch.key, index, layout.files_for(job, site, batch.folder))
            opened.members.append(job)
            batch.has_pipelines |= has_pipeline(job.spec.command)
        batch.size = len(opened.members)
        self._store.save_batch(batch)

    async def _see_through(self, opened: OpenBatch) -> None:
        batch = opened.batch
        if busy := await self._launcher.see_through(opened):
            self._slow_down(batch, busy)
        elif batch.released and (lane := self._lanes.get(batch.placement.lane)) and lane.allowance:
            lane.allowance, lane.busy_wait = lane.allowance + batch.size, min(lane.busy_wait, 0.5)

    def _slow_down(self, batch: Batch, busy: Busy) -> None:
        lane, now = self._lanes.get(batch.placement.lane), time.time()
        if lane and lane.not_before - now < 0.001:  # else a batch of the same turn has done so
            if not lane.busy_wait:
                log.warning("backend %s takes no more for now (%s); its jobs wait", self._name, busy)
            # The batch may be larger than a limit ever allows, so halve it first, and only then wait longer.
            lane.allowance = max(1, batch.size // 2)
            lane.busy_wait = min(2 * lane.busy_wait or 1, MAX_BUSY_WAIT) if batch.size == 1 else 1
            lane.not_before = now + lane.busy_wait


def _batch_limit(site: Site) -> int:
    return min(site.batch_limit, LARGEST_BATCH)
