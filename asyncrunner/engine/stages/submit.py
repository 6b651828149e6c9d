"""Gets a batch started exactly once.

    store the key -> submit, held -> store the id -> release

Only a stored id is ever released. So wherever a crash or a lost reply cuts this short, it can be taken up again: at
worst a held duplicate is left, which never runs and which the poll stage removes.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable

from asyncrunner.backends.base import Backend, Busy, Member, Receipt, Rejected, Unreachable
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.lane import Lane
from asyncrunner.engine.stages.poll import PollStage
from asyncrunner.engine.worker import INSTANT, Worker, backoff
from asyncrunner.model.errors import StateError
from asyncrunner.model.outcome import refusal
from asyncrunner.model.state import Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

MAX_OFFERS = 3  # without an answer, to a scheduler that answers other questions
SPLIT_DELAY_S = 5
_SUBMITTING = "submitting"  # as the reporter of an outage
OUTAGE_LOOK = 5  # seconds between looks at the other backends, for batches that could go there


class OpenBatch:
    """A batch that is not yet released. One from before a restart has no lane."""

    def __init__(self, batch: Batch, members: list[JobState], lane: Lane | None) -> None:
        self.batch = batch
        self.members = members
        self.lane = lane
        self.characters = 0  # of its commands
        self.offers = 0
        self.failures = 0
        self.problem = ""
        self.not_before = 0.0  # on the monotonic clock
        self.released_before: int | None = None  # how many other batches were, when it was first tried

    @property
    def has_cancelled_member(self) -> bool:
        return any(job.cancelling for job in self.members)


class SubmitStage(Worker):
    """Each batch has its own task and its own back-off, so that one that keeps failing holds up no other."""

    def __init__(
        self,
        backend: Backend,
        live: LiveJobs,
        store: Store,
        poll: PollStage,
        outages: Outages,
        is_answering: Callable[[str], bool],
    ) -> None:
        super().__init__(live, outages)
        self._backend = backend
        self._store = store
        self._poll = poll
        self._outages = outages
        self._is_answering = is_answering
        self._waiting: dict[str, OpenBatch] = {}
        self._cancelled: set[str] = set()  # keys of the batches to look at first
        self._released = 0
        # The back-off of the whole stage, while no batch gets through.
        self._failures = 0
        self._not_before = 0.0
        self.has_made_progress = asyncio.Event()

    def offer(self, opened: OpenBatch) -> None:
        if opened.lane is not None:
            opened.lane.on_first_try += 1
        self._waiting[opened.batch.key] = opened
        self.wake()

    def resume(self, batch: Batch, members: list[JobState]) -> None:
        self.offer(OpenBatch(batch, sorted(members, key=lambda job: job.attempt.index), None))

    def take(self, cancelled: Iterable[JobState]) -> None:
        batches = (job.attempt.batch for job in cancelled)
        if keys := {batch.key for batch in batches if batch and not batch.released}:
            self._cancelled |= keys
            self.wake()

    async def turn(self) -> float | None:
        await self._take_back_what_cannot_wait()
        now = self._clock.monotonic()
        is_paused = self._not_before - now > INSTANT
        room = 0 if is_paused else self._backend.batches_at_once - len(self._tasks)
        due = [each for each in self._waiting.values() if each.not_before - now < INSTANT] if room > 0 else []
        for opened in sorted(due, key=lambda each: each.failures)[:room]:
            del self._waiting[opened.batch.key]
            self._spawn(self._try(opened))
        if self._failures and not (is_paused or self._waiting or self._tasks):
            self._spawn(self._hear_whether_it_is_back())
        waits = [each.not_before - now for each in self._waiting.values() if each.not_before - now >= INSTANT]
        waits += [self._not_before - now] * is_paused + [OUTAGE_LOOK] * bool(self._failures and self._waiting)
        return min(waits, default=None)

    async def _take_back_what_cannot_wait(self) -> None:
        """Without a call, if the batch has no id and can therefore never start."""
        cancelled, self._cancelled = self._cancelled, set()
        is_out = not self._outages.is_answering
        for key in [key for key in self._waiting if is_out or key in cancelled]:
            opened = self._waiting[key]
            if key in cancelled:
                opened.not_before = 0
            is_unsent = opened.lane is not None and not opened.offers
            cannot_start = opened.batch.external_id is None and (is_unsent or (self._backend.holds and opened.failures))
            if cannot_start and (key in cancelled or any(map(self._has_a_way_out, opened.members))):
                del self._waiting[key]
                self._note_tried(opened)
                await self._give_up(opened, lambda job: self._live.apply(job, lifecycle.unbatched))

    def _has_a_way_out(self, job: JobState) -> bool:
        return any(self._is_answering(each.destination.backend) for each in job.plan.alternatives)

    # One try

    async def _try(self, opened: OpenBatch) -> None:
        if opened.released_before is None:
            opened.released_before = self._released
        try:
            if opened.batch.external_id or await self._get_an_id(opened):
                await self._release(opened)
            self._note_tried(opened)
        except Exception as error:
            self._note_tried(opened)
            await self._note_failure(opened, error)

    async def _get_an_id(self, opened: OpenBatch) -> bool:
        """False if the batch has been given up."""
        batch, live, lane = opened.batch, self._live, opened.lane
        await self._store.flush()
        receipt = await self._backend.find(batch) if (opened.offers or lane is None) and not batch.abandoned else None
        if receipt is None:
            # After a restart, a runner that was deposed may yet submit it. So its members get another key and folder.
            is_contested = lane is None and (self._backend.holds or batch.abandoned)
            is_in_vain = lane is not None and lane.not_before  # an earlier batch has just met a limit
            if is_contested or is_in_vain or opened.has_cancelled_member:
                return await self._give_up(opened, lambda job: live.apply(job, lifecycle.unbatched))
            if opened.offers >= MAX_OFFERS and self._backend.holds:
                return await self._split(opened)
            receipt = await self._submit(opened)
        if receipt:
            batch.external_id, batch.cluster, batch.cursor = receipt.external_id, receipt.cluster, receipt.cursor
            self._store.save_batch(batch)
        return receipt is not None

    async def _submit(self, opened: OpenBatch) -> Receipt | None:
        live = self._live
        opened.offers += 1
        await live.pace.take(opened.batch.size)
        try:
            receipt = await self._backend.submit(opened.batch, list(map(Member.of, opened.members)))
        except Rejected as answer:
            outcome, receipt = refusal(answer.source, str(answer), answer.site_limits), None
            await self._give_up(opened, lambda job: live.apply(job, lifecycle.refused, outcome))
        except Busy as busy:
            why, receipt = str(busy), None
            self._slow_down(opened, why)
            await self._give_up(opened, lambda job: live.apply(job, lifecycle.turned_away, why))
        self._note_it_answers()
        return receipt

    async def _release(self, opened: OpenBatch) -> None:
        batch, members, live = opened.batch, opened.members, self._live
        if unaccepted := [job for job in members if job.step is Step.SUBMIT]:
            batch.id_prefix = self._backend.id_prefix(batch)
            self._store.save_batch(batch)
            await live.in_slices(unaccepted, lambda job: live.apply(job, lifecycle.accepted))
        await self._store.flush()
        if any(job.step is Step.SUBMIT for job in members):
            raise StateError("after an internal error, not every member of the batch has its id")
        cancelled = [job.attempt.index for job in members if job.step is Step.REMOVE]
        if len(cancelled) < len(members):  # else it stays held, and the poll stage removes it
            if cancelled:
                await self._backend.remove(batch, cancelled)
            await self._backend.release(batch)
            self._released += 1
            self._note_it_answers()
        batch.released = True
        self._store.save_batch(batch)
        self._poll.watch(batch, members)
        if opened.lane is not None:
            opened.lane.speed_up(batch.size)

    async def _give_up(self, opened: OpenBatch, send_on: Callable[[JobState], None]) -> bool:
        opened.batch.abandoned = True
        self._store.save_batch(opened.batch)
        await self._live.in_slices(opened.members, send_on)
        return False

    async def _split(self, opened: OpenBatch) -> bool:
        """The trouble may be one member's, or the folder's. Meanwhile their slots are free for other jobs."""
        half = opened.batch.size // 2

        def delay(job: JobState) -> None:
            seconds = SPLIT_DELAY_S * (1 if job.attempt.index < half else 2)
            self._live.apply(job, lifecycle.unbatched, opened.problem, seconds)

        if self._failures:
            self._not_before = self._clock.monotonic() + 2 * SPLIT_DELAY_S + 1
        return await self._give_up(opened, delay)

    # Answers and failures

    def _slow_down(self, opened: OpenBatch, why: str) -> None:
        lane = opened.lane
        if lane is not None and not lane.not_before:  # else a batch that was offered at the same time has done so
            if not lane.busy_wait:
                log.warning("backend %s takes no more for now (%s); its jobs wait", opened.batch.backend, why)
            lane.slow_down(opened.members, self._clock.monotonic())

    def _note_tried(self, opened: OpenBatch) -> None:
        """Its lane need wait for it no longer."""
        if opened.lane is not None and not opened.failures:
            opened.lane.on_first_try -= 1
        self.has_made_progress.set()

    def _note_it_answers(self) -> None:
        self._failures, self._not_before, self._outages.has_answered = 0, 0, True
        self._outages.report(_SUBMITTING, None)

    async def _note_failure(self, opened: OpenBatch, error: Exception) -> None:
        opened.failures += 1
        opened.not_before = self._clock.monotonic() + backoff(opened.failures, error)
        is_its_own = self._released != opened.released_before  # other batches have got through since
        opened.problem = why = str(error)
        if not isinstance(error, Unreachable):
            self._report(error, self)
        elif not is_its_own:
            self._note_outage(error)
        else:
            unaware = [job for job in opened.members if job.reason != why and not job.cancelling]
            await self._live.in_slices(unaware, lambda job: self._live.apply(job, lifecycle.held, why))
        self._poll.wake()  # to look out for duplicates
        self._waiting[opened.batch.key] = opened
        if opened.has_cancelled_member and opened.batch.external_id is None:
            self._cancelled.add(opened.batch.key)

    def _note_outage(self, error: Unreachable) -> None:
        now = self._clock.monotonic()
        if self._not_before - now < INSTANT:  # else a batch that was offered at the same time has counted it
            self._failures += 1
            self._not_before = now + backoff(self._failures, error)
        self._outages.report(_SUBMITTING, error)

    async def _hear_whether_it_is_back(self) -> None:
        """Its batches have left, which is no sign of that."""
        try:
            await self._backend.check()
        except Unreachable as error:
            self._note_outage(error)
        else:
            self._note_it_answers()
