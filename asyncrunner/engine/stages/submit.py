"""Gets a batch started exactly once.

    store the key -> submit, held -> store the id -> release

Only a stored id is ever released. So wherever a crash or a lost reply cuts this short, it can be taken up again: at
worst a held duplicate is left, which never runs and which the poll stage removes.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import lru_cache

from asyncrunner.backends.base import Backend, Busy, Member, NeedsOwnJob, Receipt, Rejected, Unreachable
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.avoid import AvoidStage
from asyncrunner.engine.stages.lane import LONGEST_PAUSE, Lane
from asyncrunner.engine.stages.poll import PollStage
from asyncrunner.engine.worker import INSTANT, Worker, backoff
from asyncrunner.model.errors import StateError
from asyncrunner.model.outcome import Outcome, refusal
from asyncrunner.model.script import Script
from asyncrunner.model.state import Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")

OUTAGE_LOOK = 5  # seconds between looks at the other backends, for jobs that could go there


@lru_cache(maxsize=100)
def note_set_apart(why: str) -> None:
    """Logs each reason once."""
    log.warning("some jobs go as scheduler jobs of their own, and not in bundles: %s", why)


class OpenBatch:
    """A batch that is not yet released. After a restart it has no lane."""

    def __init__(self, batch: Batch, members: list[JobState], lane: Lane | None) -> None:
        self.batch = batch
        self.members = members
        self.lane = lane
        self.characters = 0  # of its commands
        self.may_be_there = lane is None  # the scheduler may have it, though we have no id
        self.is_awaited = lane is not None  # it counts in its lane's `on_their_way`
        self.failures = 0
        self.problem = ""
        self.not_before = 0.0  # on the monotonic clock

    @property
    def has_cancelled_member(self) -> bool:
        return any(job.cancelling for job in self.members)

    def to_submit(self, script: Script | None) -> list[Member]:
        return [Member.of(job, script) for job in self.members]

    def note_given_up(self, why: Outcome | str | None) -> None:
        """`why` is the outcome of a refusal, or the scheduler's message if it may take the batch later."""


class SubmitStage(Worker):
    """Each batch has its own task and its own back-off, so that one that keeps failing holds up no other."""

    def __init__(
        self,
        backend: Backend,
        live: LiveJobs,
        store: Store,
        poll: PollStage,
        avoid: AvoidStage | None,
        outages: Outages,
        is_answering: Callable[[str], bool],
    ) -> None:
        super().__init__(live, outages)
        self._backend = backend
        self._store = store
        self._poll = poll
        self._avoid = avoid
        self._outages = outages
        self._is_answering = is_answering
        self._reporter = object()  # reports failed submissions, which a good turn of the stage must not clear
        self._waiting: dict[str, OpenBatch] = {}
        self._cancelled: set[str] = set()  # keys of the batches that have a cancelled member
        self._failures = 0  # in a row, of any batches
        self._not_before = 0.0  # the end of the back-off after those failures
        self._check_at: float | None = None  # in an outage: when to probe the backend, if no batch is left to try
        self.has_made_progress = asyncio.Event()

    def offer(self, opened: OpenBatch) -> None:
        if opened.lane is not None:
            opened.lane.on_their_way += 1
        self._waiting[opened.batch.key] = opened
        self.wake()

    def watch(self, batch: Batch, members: list[JobState]) -> None:
        """Hands a released batch to the poll and avoid stages."""
        self._poll.watch(batch, members)
        if self._avoid:
            self._avoid.note_queued(batch)

    def take(self, cancelled: Iterable[JobState]) -> None:
        batches = (job.attempt.batch for job in cancelled)
        if keys := {batch.key for batch in batches if batch and not batch.released}:
            self._cancelled |= keys
            self.wake()

    def note_outage(self, error: Unreachable, next_try_s: float) -> None:
        self._outages.report(self._reporter, error)
        self._check_at = self._clock.monotonic() + next_try_s + 1
        self.wake()

    async def turn(self) -> float | None:
        await self._take_back_what_should_not_wait()
        now = self._clock.monotonic()
        starts = {opened: max(opened.not_before, self._not_before) - now for opened in self._waiting.values()}
        due = sorted((opened for opened in starts if starts[opened] < INSTANT), key=lambda opened: opened.failures)
        for opened in due[: self._backend.batches_at_once - len(self._tasks)]:
            del self._waiting[opened.batch.key]
            self._spawn(self._try(opened))
        waits = [wait for wait in starts.values() if wait >= INSTANT]
        if self._check_at is not None and self._waiting:
            waits.append(OUTAGE_LOOK)
        elif self._check_at is not None and not self._tasks:
            if self._check_at - now >= INSTANT:
                return self._check_at - now
            self._spawn(self._hear_whether_it_is_back())
        return min(waits, default=None)

    async def _take_back_what_should_not_wait(self) -> None:
        """Gives up batches that should not wait, without calling the scheduler. Only those that cannot start."""
        cancelled, self._cancelled = self._cancelled, set()
        is_out = not self._outages.is_answering
        for key, opened in list(self._waiting.items()):
            if key in cancelled:
                opened.not_before = 0
            # A batch that the scheduler may have is looked for first, which also starts the watch for duplicates.
            if opened.batch.external_id or (opened.may_be_there and not (self._backend.holds and opened.failures)):
                continue
            if (
                key in cancelled
                or _is_lane_paused(opened)
                or (is_out and any(map(self._has_a_way_out, opened.members)))
            ):
                del self._waiting[key]
                await self._give_up(opened, self._send_back)

    def _has_a_way_out(self, job: JobState) -> bool:
        return any(self._is_answering(each.destination.backend) for each in job.plan.alternatives)

    # One try

    async def _try(self, opened: OpenBatch) -> None:
        try:
            if opened.batch.external_id or await self._get_an_id(opened):
                await self._release(opened)
        except Exception as error:
            await self._note_failure(opened, error)

    async def _get_an_id(self, opened: OpenBatch) -> bool:
        """False if the batch has been given up."""
        batch = opened.batch
        if (
            self._avoid
            and not opened.may_be_there
            and (nodes := await self._avoid.nodes_to_avoid(batch)) != batch.avoided
        ):
            batch.avoided = nodes
            self._store.save_batch(batch)
        await self._store.flush()
        receipt = await self._backend.find(batch) if opened.may_be_there and not batch.abandoned else None
        receipt = receipt or await self._submit_or_give_up(opened)
        if receipt:
            batch.external_id, batch.cluster, batch.cursor = receipt.external_id, receipt.cluster, receipt.cursor
            self._store.save_batch(batch)
        return receipt is not None

    async def _submit_or_give_up(self, opened: OpenBatch) -> Receipt | None:
        if opened.batch.abandoned or opened.has_cancelled_member or _is_lane_paused(opened):
            await self._give_up(opened, self._send_back)
        # A backend that cannot hold would run a late arrival. Resubmitting under the same name prevents a second run.
        elif not opened.may_be_there or not self._backend.holds:
            return await self._submit(opened)
        elif opened.lane is None:  # a deposed runner may yet submit it, so its members get another key and folder
            await self._give_up(opened, self._send_back)
        else:
            await self._turn_away(opened, opened.problem)
        return None

    async def _submit(self, opened: OpenBatch) -> Receipt | None:
        batch, lane, live = opened.batch, opened.lane, self._live
        if opened.failures:  # the scheduler has just answered, so only this batch is in trouble
            self._stop_awaiting(opened)
        script = await self._store.script(batch.script) if batch.script else None
        await live.pace.take(batch.size)
        members = opened.to_submit(script)
        opened.may_be_there = True
        try:
            if batch.script and not script:
                raise Rejected("asyncrunner", f"there is no script {batch.script}; use the key that `add_script` gives")
            receipt = await self._backend.submit(batch, members)
        except Rejected as answer:
            outcome = refusal(answer.source, str(answer), answer.site_limits)
            await self._give_up(opened, lambda job: live.apply(job, lifecycle.refused, outcome), outcome)
        except NeedsOwnJob as why:
            note_set_apart(str(why))
            await self._give_up(opened, lambda job: live.apply(job, lifecycle.set_apart))
        except Busy as busy:
            if lane is not None:
                if not lane.pause:
                    log.warning("backend %s takes no more for now (%s); its jobs wait", batch.backend, busy)
                lane.slow_down(batch.size, self._clock.monotonic())
            await self._turn_away(opened, f"the scheduler takes no more for now: {busy}")
        else:
            self._outages.has_answered = True
            return receipt
        self._note_it_answers()
        return None

    async def _release(self, opened: OpenBatch) -> None:
        batch, members, live = opened.batch, opened.members, self._live
        if unaccepted := [job for job in members if job.step is Step.SUBMIT]:
            batch.id_prefix = self._backend.id_prefix(batch)
            self._store.save_batch(batch)
            now = self._clock.now()
            await live.in_slices(unaccepted, lambda job: live.apply(job, lifecycle.accepted, now))
        await self._store.flush()
        if any(job.step is Step.SUBMIT for job in unaccepted):
            raise StateError("its batch is not released, because of an internal error with one member; see the log")
        cancelled = [job.attempt.index for job in members if job.step is Step.REMOVE]
        if len(cancelled) < len(members) or batch.serves:  # else it stays held, and the poll stage removes it
            if cancelled:
                await self._backend.remove(batch, cancelled)
            await self._backend.release(batch)
            self._note_it_answers()
        batch.released = True
        self._store.save_batch(batch)
        self.watch(batch, members)
        if opened.lane is not None:
            opened.lane.speed_up(batch.size)
        self._stop_awaiting(opened)

    # Giving a batch up

    async def _give_up(
        self, opened: OpenBatch, send_on: Callable[[JobState], None], why: Outcome | str | None = None
    ) -> None:
        opened.batch.abandoned = True
        self._store.save_batch(opened.batch)
        await self._live.in_slices(opened.members, send_on)
        if opened.lane is None:  # the config may have been mended since
            self._live.news.awakened += opened.members
        self._stop_awaiting(opened)
        opened.note_given_up(why)

    def _send_back(self, job: JobState) -> None:
        self._live.apply(job, lifecycle.unbatched)

    async def _turn_away(self, opened: OpenBatch, why: str) -> None:
        is_alone = opened.batch.size == 1
        await self._give_up(opened, lambda job: self._live.apply(job, lifecycle.turned_away, why, is_alone), why)
        if self._check_at is not None:  # its jobs will be offered again, which tests the backend
            self._check_at = self._clock.monotonic() + LONGEST_PAUSE + 1

    def _stop_awaiting(self, opened: OpenBatch) -> None:
        if opened.lane is not None and opened.is_awaited:
            opened.is_awaited = False
            opened.lane.on_their_way -= 1
            self.has_made_progress.set()

    # Answers and failures

    def _note_it_answers(self) -> None:
        self._failures, self._not_before, self._check_at, self._outages.has_answered = 0, 0, None, True
        self._outages.report(self._reporter, None)

    async def _note_failure(self, opened: OpenBatch, error: Exception) -> None:
        now, why = self._clock.monotonic(), str(error)
        # A batch that fails again, after others have got through, is no sign of an outage.
        is_its_own = self._check_at is None and bool(
            opened.failures or any(job.plan.turned_away for job in opened.members[:1])
        )
        opened.failures, opened.problem = opened.failures + 1, why
        opened.not_before = now + backoff(opened.failures, error)
        if not isinstance(error, Unreachable):
            self._report(error)
        elif not is_its_own:
            self._back_off(error)
        if opened.lane is not None and opened.failures == 1 and not isinstance(error, StateError):
            opened.lane.slow_down(opened.batch.size, now)
            self.has_made_progress.set()  # or the end of the lane's pause would go unnoticed
        if opened.batch.external_id:
            self._stop_awaiting(opened)
        if is_its_own:
            unaware = [job for job in opened.members if job.reason != why and not job.cancelling]
            await self._live.in_slices(unaware, lambda job: self._live.apply(job, lifecycle.explained, why))
        self._poll.wake()  # to look out for duplicates
        self._waiting[opened.batch.key] = opened
        if opened.has_cancelled_member and self._backend.holds and not opened.batch.external_id:
            self._cancelled.add(opened.batch.key)

    def _back_off(self, error: Unreachable) -> None:
        now = self._clock.monotonic()
        if self._not_before - now < INSTANT:  # else a batch that was offered at the same time has counted it
            self._failures += 1
            self._not_before = now + backoff(self._failures, error)
        self.note_outage(error, self._not_before - now)

    async def _hear_whether_it_is_back(self) -> None:
        """Probes the backend in an outage, when no batch is left whose submission would show its end."""
        try:
            await self._backend.check()
        except Unreachable as error:
            self._back_off(error)
        else:
            self._note_it_answers()


def _is_lane_paused(opened: OpenBatch) -> bool:
    """Whether its lane was paused for another batch, before this one was sent."""
    return opened.lane is not None and bool(opened.lane.paused_until) and not opened.may_be_there
