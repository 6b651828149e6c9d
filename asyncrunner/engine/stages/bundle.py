"""Keeps as many bundles at one scheduler as its queues have work for.

Bundles are submitted as a batch that has no jobs as members, and that is stored and polled like any other. An attempt
starts only when a bundle's supervisor claims it. So a spare bundle does no harm, and a lost one is just replaced.
"""

from collections.abc import Callable
from posixpath import dirname

from msgspec.structs import replace

from asyncrunner.backends.base import Backend, Busy, Ended, Observation, Over, Queued, Rejected, Running
from asyncrunner.backends.bundles import job as bundle_job
from asyncrunner.backends.bundles.backend import BundleBackend
from asyncrunner.backends.supervised.queue import Queue
from asyncrunner.engine import layout
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.bundle_supply import TRIES, Bundles, Supply
from asyncrunner.engine.stages.lane import Lane
from asyncrunner.engine.stages.submit import SubmitStage
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch
from asyncrunner.policy import bundling
from asyncrunner.store.store import Store


class BundleStage(Worker):
    """`submit` is the scheduler's own submit stage. Without `may_add`, bundles are only polled and removed."""

    def __init__(
        self,
        name: str,
        scheduler: Backend,
        bundled: BundleBackend,
        live: LiveJobs,
        store: Store,
        submit: SubmitStage,
        outages: Outages,
        read_journals: Callable[[], None],
        may_add: bool,
    ) -> None:
        super().__init__(live, outages, woken=bundled.has_changed)
        self._name = name
        self._scheduler = scheduler
        self._bundled = bundled
        self._store = store
        self._submit = submit
        self._outages = outages
        self._read_journals = read_journals
        self._may_add = may_add
        self._supplies: dict[Queue, Supply] = {}
        self._bundles: dict[str, Bundles] = {}  # by key, until all have ended
        self._reserved = 0

    # What the poll stage calls

    def has(self, key: str) -> bool:
        return key in self._bundles

    def watch(self, batch: Batch) -> None:
        self._scheduler.watch(batch, range(batch.size))
        self.wake()

    def see(self, key: str, index: int, seen: Observation) -> None:
        bundles = self._bundles[key]
        before = bundles.seen[index]
        if isinstance(seen, Ended):
            outcome = before.outcome if isinstance(before, Over) else seen.outcome
            # A false start is the node's fault, and must not count as a refusal of the bundle.
            self._end(bundles, index, replace(outcome, cause="error") if seen.is_false_start else outcome)
            self._read_journals()
        elif isinstance(seen, Queued | Running) and seen.restarts:  # a requeued supervisor exits at once
            bundles.seen[index] = Over(Outcome(cause="preempted"))
        elif not isinstance(before, Over):
            bundles.seen[index] = seen
            if isinstance(seen, Queued) and seen.reason:
                bundles.supply.queue.obstacle = f"its bundles are queued: {seen.reason}"
        self.wake()

    # Turns

    async def take_up(self) -> None:
        """Resumes the bundles that an earlier runner submitted for the queues that we now follow."""
        for queue in [each for each in self._bundled.queues.values() if each.batches and not each.knows_supervisors]:
            stored = await self._store.batches_beginning(f"{queue.key}-")
            if queue.knows_supervisors:
                continue
            for batch in (each for each in stored if not each.abandoned and each.key not in self._bundles):
                bundles = self._add(batch, self._supply_of(queue), None)
                if batch.ended:
                    for index in range(batch.size):
                        self._end(bundles, index, Outcome())
                elif batch.released:
                    self._submit.watch(batch, [])
                else:
                    self._submit.offer(bundles)
            queue.knows_supervisors = True

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._store.end_reservation(self._name, "bundles")

    async def turn(self) -> float | None:
        await self.take_up()
        for bundles in [each for each in self._bundles.values() if each.batch.abandoned]:
            for index in list(bundles.seen):
                bundles.supervisors[index].is_closed = True
                self._end(bundles, index, bundles.refusal or Outcome(cause="cancelled"))
            self._read_journals()
        for queue in list(self._bundled.queues.values()):
            if self._may_add and queue.is_current and any(queue.waiting) and not queue.is_gone:
                await self._supply(self._supply_of(queue))
        await self._reserve(0)
        await self._remove_unneeded()
        self._supplies = {queue: each for queue, each in self._supplies.items() if queue.batches}
        now = self._clock.monotonic()
        pauses = [each.lane.paused_until - now for each in self._supplies.values() if each.lane.paused_until > now]
        return min(pauses + [self._scheduler.poll_interval] * bool(self._bundles), default=None)

    async def _supply(self, supply: Supply) -> None:
        queue, lane = supply.queue, supply.lane
        if any(each.end and not each.is_settled for each in queue.supervisors.values()):
            return  # the bundles that have just ended may have done all the work
        while supply.ended:
            supply.judge(*supply.ended.pop(0))
        open_ones = sum(each.is_open for each in queue.supervisors.values())
        if supply.fruitless >= TRIES:
            if not open_ones:
                await self._fail_waiting_attempts(supply)
            return
        site = await self._scheduler.prepare(lane.params)
        if not supply.is_fitted:
            await self._fit_to_site(supply)
        await self._set_apart_what_is_too_large(supply)
        if lane.paused_until - self._clock.monotonic() < INSTANT:
            lane.paused_until = 0
        missing = supply.wanted(self._clock.now()) - open_ones
        if missing <= 0 or lane.paused_until or lane.on_their_way:
            return
        count = await self._reserve(min(missing, lane.allowance or missing, site.batch_limit))
        if not count:
            queue.obstacle = "waiting for a bundle, which waits for a slot under `max_active`"
            return
        self._store.save_batch(batch := self._new_batch(supply, supply.size, count))
        self._submit.offer(self._add(batch, supply, lane))

    async def _fit_to_site(self, supply: Supply) -> None:
        """Shrinks the bundle until a test submission passes: Slurm is slow to say that a held job fits no node."""
        size, tried = supply.size, None
        while size != tried and not supply.given.cores:
            batch = self._new_batch(supply, size, 1)
            try:
                await self._scheduler.test_submit(batch, *bundle_job.members(batch))
            except Rejected as answer:
                size, tried = bundling.smaller(size, supply.given, answer.site_limits), size
                continue
            except Busy:
                pass
            supply.size = size
            break
        supply.is_fitted = True

    def _new_batch(self, supply: Supply, size: Resources, count: int) -> Batch:
        key = f"{supply.queue.key}-{layout.new_batch_key(self._clock.now()).rpartition('-')[2]}"
        return Batch(
            key=key,
            backend=self._name,
            size=count,
            folder=f"{dirname(supply.example.folder)}/{key}",
            placement=supply.example.placement,
            request=size,
            title="bundle",
            serves=supply.queue.folder,
        )

    async def _fail_waiting_attempts(self, supply: Supply) -> None:
        """Waiting attempts must not wait for ever on bundles that are refused, or that cannot run them."""
        assert supply.failure and supply.example.bundle
        for each, _ in list(supply.queue.waiting):
            await supply.queue.withdraw(each.batch.key, each.unclaimed, Ended(supply.failure))
        supply.fruitless, supply.failure, supply.size, supply.is_fitted = 0, None, supply.example.bundle, False
        self._read_journals()

    async def _set_apart_what_is_too_large(self, supply: Supply) -> None:
        """After bundles have had to shrink, attempts that no longer fit go as scheduler jobs of their own."""
        for each, _ in list(supply.queue.waiting):
            if why := bundling.why_too_large(each.batch.request, supply.size):
                outcome = Outcome(
                    cause="rejected", evidence=(Evidence("asyncrunner", why),), started=False, rerun="apart"
                )
                await supply.queue.withdraw(each.batch.key, each.unclaimed, Ended(outcome, is_false_start=True))
                self._read_journals()

    async def _remove_unneeded(self) -> None:
        """Removes bundles that are over, on a bad node, or queued with no work. Repeated until each is gone."""
        now = self._clock.monotonic()
        for bundles in [each for each in self._bundles.values() if each.batch.released]:
            queue = bundles.supply.queue
            is_needed = any(queue.waiting) and not queue.is_gone
            doomed = [
                index
                for index, seen in bundles.seen.items()
                if isinstance(seen, Over)
                or (isinstance(seen, Running) and self._is_on_bad_node(bundles, seen))
                or (isinstance(seen, Queued) and not is_needed and not bundles.supervisors[index].opened.node)
                if now - bundles.removed_at.get(index, -float("inf")) >= self._scheduler.poll_interval
            ]
            if doomed:
                await self._scheduler.remove(bundles.batch, doomed)
                for index in doomed:
                    bundles.removed_at[index] = now
                    # A bundle that can never start is not replaced until `Supply.judge` has seen its end.
                    bundles.supervisors[index].is_leaving |= isinstance(bundles.seen.get(index), Queued)

    def _is_on_bad_node(self, bundles: Bundles, seen: Running) -> bool:
        """A bundle that was submitted after the node was blamed may stay: it had no other node to go to."""
        made_at = self._clock.now() - (self._clock.monotonic() - bundles.made_at)
        return any(node.name == seen.node and made_at < node.since for node in self._outages.bad_nodes)

    # Keeping count

    def _supply_of(self, queue: Queue) -> Supply:
        if queue not in self._supplies:
            example = next(iter(queue.batches.values())).batch
            lane = Lane(example.placement.lane, example.placement.destination.params, self._live, self._store)
            self._supplies[queue] = Supply(queue, example, lane)
        return self._supplies[queue]

    def _add(self, batch: Batch, supply: Supply, lane: Lane | None) -> Bundles:
        self._bundles[batch.key] = bundles = Bundles(batch, supply, lane, self._clock.monotonic(), self.wake)
        for each in bundles.supervisors:
            each.needs_dismissal = True
            supply.queue.add(each)
        self._live.in_flight[self._name] += batch.size
        return bundles

    def _end(self, bundles: Bundles, index: int, outcome: Outcome) -> None:
        bundles.supervisors[index].end = outcome
        del bundles.seen[index]
        if bundles.lane is not None:  # an earlier runner's bundles do not count against the size
            bundles.supply.ended.append((bundles, index))
        self._live.in_flight[self._name] -= 1
        self._live.news.with_free_slots.add(self._name)
        if not bundles.seen:
            del self._bundles[bundles.batch.key]
            if not bundles.batch.ended:
                bundles.batch.ended = True
                self._store.save_batch(bundles.batch)

    async def _reserve(self, more: int) -> int:
        """How many more bundles there are slots for. Other handlers see ours as slots that stay reserved."""
        most, live = self._scheduler.max_active, sum(len(each.seen) for each in self._bundles.values())
        wanted = live + max(0, min(more, most - self._live.in_flight[self._name]))
        if wanted != self._reserved:
            self._reserved = await self._store.reserve(self._name, most, wanted, "bundles")
        return max(0, min(self._reserved - live, most - self._live.in_flight[self._name]))
