"""Gathers one backend's ready jobs into batches, as far as it has slots."""

import random
from collections.abc import Callable, Hashable, Sequence, Set

from asyncrunner.backends.base import Backend, Misconfigured, Site, Unreachable
from asyncrunner.backends.shell.pipelines import has_pipeline
from asyncrunner.engine import layout
from asyncrunner.engine.backlog import Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.lane import Lane
from asyncrunner.engine.stages.size import SizeStage
from asyncrunner.engine.stages.submit import OUTAGE_LOOK, OpenBatch, SubmitStage, note_set_apart
from asyncrunner.engine.worker import INSTANT, Worker, backoff
from asyncrunner.model.handler import pool_of
from asyncrunner.model.resources import Resources
from asyncrunner.model.spec import Job, length_of
from asyncrunner.model.state import Batch, JobState, Step
from asyncrunner.policy import bundling, lifecycle, nodes, sizing
from asyncrunner.store.store import Store

# Writing a batch's script and reading its tasks each block the event loop, so batches are bounded.
LARGEST_BATCH = 2500
LARGEST_SCRIPT = 4_000_000  # characters of commands
BURST_LOOK, LONGEST_BURST = 0.002, 1  # seconds, while more jobs are about to be ready
SLOT_LOOK = 0.5  # seconds between looks for a slot that another handler has freed


class BatchStage(Worker):
    """Jobs share a batch if they have the same params, size, tool and script, and all or none have a pipeline."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        live: LiveJobs,
        store: Store,
        size: SizeStage,
        submit: SubmitStage,
        outages: Outages,
        bad_nodes: Callable[[], Set[str]] | None,
        is_answering: Callable[[str], bool],
    ) -> None:
        super().__init__(live, outages, woken=submit.has_made_progress)
        self._name = name
        self._backend = backend
        self._store = store
        self._size = size
        self._submit = submit
        self._outages = outages
        self._bad_nodes = bad_nodes  # None if the backend has no nodes to choose from
        self._is_answering = is_answering
        self._lanes: dict[str, Lane] = {}
        self._is_crowded_out = False  # other handlers hold the slots that we wanted
        self._formed_at = -float("inf")
        self._gathering_since: float | None = None

    def take(self, jobs: Sequence[JobState]) -> None:
        needed_soon = self._free_slots
        for job in jobs:
            placement = job.plan.placement
            assert placement
            if placement.lane not in self._lanes:
                self._lanes[placement.lane] = Lane(
                    placement.lane, placement.destination.params, self._live, self._store
                )
            self._lanes[placement.lane].add(job, needed_soon, self._size.throttle.has_admitted(job))
        self.wake()

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self._gathering_since is not None

    async def turn(self) -> float | None:
        if not self._outages.is_answering:
            await self._divert()
        for lane in self._lanes.values():
            if lane.paused_until - self._clock.monotonic() < INSTANT:
                lane.paused_until = 0
        ready = [lane for lane in self._lanes.values() if self._is_ready(lane)] if self._free_slots else []
        if wait := self._time_to_gather(ready):
            return wait
        if await self._serve(ready):
            return 0
        now = self._clock.monotonic()
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane or lane.on_their_way or lane.paused_until}
        waits = [max(0, lane.paused_until - now) for lane in self._lanes.values() if lane.paused_until]
        waits += [OUTAGE_LOOK for lane in self._lanes.values() if lane.other_backends]
        return min(waits + [SLOT_LOOK] * bool(self._is_crowded_out and ready), default=None)

    @property
    def _free_slots(self) -> int:
        """Across any `await` the jobs in flight may come to exceed the slots, as when the look-ahead shrinks."""
        # Handlers on one machine each have a supervisor, and those know nothing of one another.
        look_ahead = 0 if self._store.handler else self._backend.look_ahead
        return max(0, self._backend.max_active + look_ahead - self._live.in_flight[self._name])

    def _is_ready(self, lane: Lane) -> bool:
        """A lane that has met a submit limit has only one batch under way at a time."""
        has_room = lane.on_their_way < (1 if lane.allowance else self._backend.batches_at_once)
        return bool(lane) and has_room and not lane.paused_until

    def _time_to_gather(self, ready: list[Lane]) -> float | None:
        """Seconds to wait for more jobs, so that a trickle makes few calls and a burst makes full batches."""
        now = self._clock.monotonic()
        since, self._gathering_since = self._gathering_since or now, None
        has_plenty = any(len(lane) >= LARGEST_BATCH for lane in ready)
        if not ready or (has_plenty and not self._backend.look_ahead):
            return None
        wait = self._formed_at + self._backend.gathering_s - now
        if wait < INSTANT and self._live.pace.bursts and not has_plenty and now - since < LONGEST_BURST:
            wait = BURST_LOOK
        if wait < INSTANT:
            return None
        self._gathering_since = since
        return wait

    async def _serve(self, lanes: list[Lane]) -> bool:
        """Whether any job has left a queue. The retries of all lanes go first."""
        turns = [(lane, [lane.retries]) for lane in lanes if not lane.is_newcomers_turn]
        has_served = False
        for lane, queues in turns + [(lane, lane.queues) for lane in lanes]:
            if not self._free_slots or not any(queues) or not self._is_ready(lane):
                continue
            self._lanes[lane.key] = self._lanes.pop(lane.key)  # lanes take turns
            try:
                site = await self._backend.prepare(lane.params)
                if self._store.handler and not self._backend.holds:
                    raise Misconfigured(
                        "with a `database`, Jobs must be created suspended; grant the right to patch jobs"
                    )
            except Unreachable as error:
                self._pause_after(error, lane)
                continue
            lane.unprepared = 0
            has_served |= await self._fill_slots(lane, queues, site)
            if self._is_crowded_out:
                break
        return has_served

    def _pause_after(self, error: Unreachable, lane: Lane) -> None:
        """Pauses this lane, whose params may name a cluster that is down. A misconfiguration pauses all lanes."""
        lane.unprepared += 1
        seconds = backoff(lane.unprepared, error)
        for each in self._lanes.values() if isinstance(error, Misconfigured) else [lane]:
            each.paused_until = self._clock.monotonic() + seconds
        self._submit.note_outage(error, seconds)

    async def _fill_slots(self, lane: Lane, queues: list[Backlog], site: Site) -> bool:
        """False if no slot is left for us."""
        pool, limit = pool_of(self._name, site.host), min(site.batch_limit, LARGEST_BATCH)
        most = self._backend.batches_at_once * limit
        if self._live.pace.bursts and len(lane) > limit:  # the remainder can fill a batch with jobs still to come
            most = min(most, len(lane) // limit * limit)
        wanted = min(self._free_slots, lane.allowance or most, most)
        room = await self._store.reserve(pool, self._backend.max_active, wanted)
        self._is_crowded_out = room < wanted
        if lane.allowance and lane.allowance >= most:
            lane.allowance = None
        growing: dict[Hashable, OpenBatch] = {}
        try:
            await self._form(lane, queues, site, room, growing)
        finally:
            self._store.end_reservation(pool)
            for opened in growing.values():
                self._submit.offer(opened)
        return room > 0

    async def _form(
        self, lane: Lane, queues: list[Backlog], site: Site, room: int, growing: dict[Hashable, OpenBatch]
    ) -> None:
        """Batches grow a slice at a time, and are saved after each. So a crash only leaves a smaller batch."""
        limit, grown = min(site.batch_limit, LARGEST_BATCH), dict[str, Batch]()

        def add(job: JobState) -> None:
            nonlocal room
            size = self._size.admit(job) if self._belongs(job, lane) else None
            if size is None:
                return
            spec, bundle = job.spec, _bundle_for(job) if job.plan.is_bundled else None
            failed_on = self._failed_on(job)
            if bundle and (why := _why_apart(spec, size.request, bundle, lane, failed_on)):
                note_set_apart(why)
                self._live.apply(job, lifecycle.set_apart)
                return
            is_piped = has_pipeline(spec.command)  # then a success needs its exit record
            assert job.plan.placement
            guarding = job.plan.placement.destination.stall_s, job.plan.placement.destination.checkpoint
            kind = size.request, is_piped, layout.title_of(spec), spec.script, bundle, guarding, failed_on
            if kind not in growing:
                growing[kind] = self._open(job, size.request, is_piped, lane, site)
                growing[kind].batch.bundle, growing[kind].batch.failed_on = bundle, failed_on
            opened = growing[kind]
            batch = opened.batch
            self._live.apply(job, lifecycle.batched, size, batch, layout.files_for(job, site, batch))
            opened.members.append(job)
            opened.characters += length_of(spec.command)
            grown[batch.key], room = batch, room - 1
            if batch.size == limit or opened.characters > LARGEST_SCRIPT:
                self._submit.offer(growing.pop(kind))

        left_at_least = len(lane) - room - LARGEST_BATCH  # bounds the search if most jobs are held back
        for queue in queues:
            while queue and room and not lane.paused_until and len(lane) > left_at_least:
                jobs = await queue.take(room)
                room = min(room, self._free_slots)
                for job in jobs[room:]:  # their slots were taken meanwhile, as by bundles
                    queue.add_in_memory(job)
                self._live.for_each(jobs[:room], add)
                while grown:
                    self._store.save_batch(grown.popitem()[1])

    def _failed_on(self, job: JobState) -> tuple[str, ...] | None:
        """The nodes on which the job failed. Bad nodes are left out, so that their jobs can share a batch."""
        if job.plan.takes_any_node:
            return None
        if self._bad_nodes is None or not (job.attempts or job.plan.unfit_nodes):
            return ()
        return tuple(sorted(nodes.failed_on(job) - self._bad_nodes()))

    def _belongs(self, job: JobState, lane: Lane) -> bool:
        placement = job.plan.placement
        if job.step is not Step.DISPATCH or placement is None:
            return False
        return placement.lane == lane.key and job.plan.pool == self._name

    def _open(self, first: JobState, request: Resources, has_pipelines: bool, lane: Lane, site: Site) -> OpenBatch:
        batch = layout.new_batch(first, request, site.workdir, self._clock.now())
        batch.files, batch.has_pipelines = layout.files_for(first, site, batch), has_pipelines
        self._formed_at = self._clock.monotonic()
        return OpenBatch(batch, [], lane)

    async def _divert(self) -> None:
        """In an outage, moves jobs that were routed by a tag to another of its destinations, whose backend answers."""
        for lane in list(self._lanes.values()):
            if not any(map(self._is_answering, lane.other_backends)):
                continue
            lane.other_backends = set()
            for queue in lane.queues:
                async for jobs in queue.first(len(queue)):
                    for job in jobs:
                        if self._belongs(job, lane):
                            self._divert_or_keep(job, lane)

    def _divert_or_keep(self, job: JobState, lane: Lane) -> None:
        ways = [placement for placement in job.plan.alternatives if self._is_answering(placement.destination.backend)]
        if ways:
            self._live.apply(job, lifecycle.diverted, random.choice(ways))
        else:
            lane.add(job, 0, self._size.throttle.has_admitted(job))


def _bundle_for(job: JobState) -> Resources:
    assert job.plan.placement
    destination = job.plan.placement.destination
    assert destination.bundle is not None
    return bundling.size_for(destination.bundle, sizing.first_request(job, destination), destination.limits)


def _why_apart(
    spec: Job, request: Resources, bundle: Resources, lane: Lane, failed_on: Sequence[str] | None
) -> str | None:
    if failed_on:
        return "a bundle may be on the node on which they have just failed"
    text = spec.command if isinstance(spec.command, str) else "\n".join(spec.command)
    return (
        bundling.why_too_large(request, bundle) or bundling.why_not_params(lane.params) or bundling.why_not_text(text)
    )
