"""What the bundle stage knows of each queue's bundles."""

from collections.abc import Callable

from asyncrunner.backends.base import Member, Observation, Queued
from asyncrunner.backends.bundles import job as bundle_job
from asyncrunner.backends.supervised import verdict
from asyncrunner.backends.supervised.queue import Queue, Supervisor
from asyncrunner.engine.stages.lane import Lane
from asyncrunner.engine.stages.submit import OpenBatch
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.resources import Resources, format_resources
from asyncrunner.model.script import Script
from asyncrunner.model.state import Batch
from asyncrunner.policy import bundling

TRIES = 3  # rounds of bundles that run nothing, before their waiting attempts fail
_FROM_OUTSIDE = ("cancelled", "preempted", "node_failure", "lost")


class Supply:
    """The bundles of one queue."""

    def __init__(self, queue: Queue, example: Batch, lane: Lane) -> None:
        assert example.bundle
        self.queue = queue
        self.example = example  # one of the queue's batches, which all have the same params
        self.size: Resources = example.bundle
        self.lane = lane  # which is slowed down when the scheduler takes no more
        self.is_fitted = False  # the scheduler has been asked about the size
        self.ended: list[tuple[Bundles, int]] = []  # and not yet judged
        self.fruitless = 0  # rounds in a row whose bundles ran nothing
        self.failure: Outcome | None = None  # how the first such bundle ended

    @property
    def given(self) -> Resources:
        assert self.example.placement.destination.bundle is not None
        return self.example.placement.destination.bundle

    def wanted(self, now: float) -> int:
        queue = self.queue
        if not (waiting := dict(queue.waiting)):
            return 0
        assert self.size.walltime_s
        all_at_once = sum(
            (waiting.get(each, 0) + len(each.claims)) * bundling.share(each.batch.request, self.size)
            for each in queue.batches.values()
        )
        ages = [now - claim.since for each in queue.batches.values() for claim in each.claims.values() if claim.since]
        return bundling.wanted(all_at_once, [*queue.durations, *ages], self.size.walltime_s)

    def judge(self, bundles: "Bundles", index: int) -> None:
        supervisor = bundles.supervisors[index]
        end, had_work = supervisor.end, any(each.since <= bundles.made_at for each, _ in self.queue.waiting)
        assert end
        if supervisor.has_taken_any:
            self.fruitless, self.failure = 0, None
        elif had_work and end.cause not in _FROM_OUTSIDE and bundles.batch.request == self.size:
            self.failure = self.failure or _why_none_runs(bundles.batch, index, end)
            if end.cause != "rejected":
                self.fruitless = max(self.fruitless, bundles.round)
            elif (smaller := bundling.smaller(self.size, self.given, end.site_limits)) != self.size:
                self.size = smaller
            else:
                self.fruitless = TRIES


class Bundles(OpenBatch):
    """Bundles that are submitted in one call."""

    def __init__(self, batch: Batch, supply: Supply, lane: Lane | None, now: float, wake: Callable[[], None]) -> None:
        super().__init__(batch, [], lane)
        self.supply = supply
        self.made_at = now
        self.round = supply.fruitless + 1
        self.supervisors = [Supervisor(bundle_job.name_of(batch, index)) for index in range(batch.size)]
        self.seen: dict[int, Observation] = dict.fromkeys(range(batch.size), Queued())  # until each has ended
        self.removed_at: dict[int, float] = {}
        self.refusal: Outcome | None = None
        self._wake = wake

    def to_submit(self, script: Script | None) -> list[Member]:
        return bundle_job.members(self.batch)

    def note_given_up(self, why: Outcome | str | None) -> None:
        if isinstance(why, Outcome):
            self.refusal = why
        elif why:
            self.supply.queue.obstacle = f"waiting for a bundle: {why}"
        self._wake()


def _why_none_runs(batch: Batch, index: int, end: Outcome) -> Outcome:
    if end.cause != "rejected":
        return verdict.never_started("rejected", bundle_job.why_it_ran_nothing(batch, index, end))
    said = "; ".join(each.text for each in end.evidence)
    return verdict.never_started("rejected", f"its bundle ({format_resources(batch.request)}) cannot run: {said}")
