"""The stages under one config, and the loop that hands each job to the stage for its step."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from asyncrunner import backends
from asyncrunner.backends import meter
from asyncrunner.config.routing import Routing
from asyncrunner.engine import backlog
from asyncrunner.engine.backend_stages import BackendStages
from asyncrunner.engine.live_jobs import LiveJobs, News
from asyncrunner.engine.metrics import Metrics
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.ownership import Ownership
from asyncrunner.engine.stages.after import AfterStage
from asyncrunner.engine.stages.resolve import ResubmitCoordinator
from asyncrunner.engine.stages.resume import ResumeStage
from asyncrunner.engine.stages.size import SizeStage
from asyncrunner.engine.stages.submit import OpenBatch
from asyncrunner.engine.worker import Worker, stop_all
from asyncrunner.model.errors import StateError
from asyncrunner.model.portions import portions
from asyncrunner.model.records import BadNode
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.state import WAITING, Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store

DRAIN_S = 3  # before a stop, for jobs that were just submitted to reach their scheduler
ROUNDS_PER_TURN = 3  # enough to take a failed job from its end to its next queue, so that it is stored once


class Pipeline(Worker):
    """Without a routing it forms no new batches: it only polls and cancels, on the backends in the store."""

    def __init__(
        self,
        live: LiveJobs,
        store: Store,
        ownership: Ownership,
        routing: Routing | None,
        settings: dict[str, BackendSettings],
        metrics: Metrics,
    ) -> None:
        super().__init__(live, woken=live.has_news)
        self._store = store
        self._ownership = ownership
        self._settings = settings
        self._metrics = metrics
        self._workers: set[asyncio.Task[None]] = set()
        self.by_backend: dict[str, BackendStages] = {}
        self.bad_nodes: dict[str, list[BadNode]] = {}  # by backend, as an earlier runner has left them
        self.resuming = ResumeStage(live, store)
        self._after = AfterStage(live, store)
        self.size = SizeStage(live, store)
        self._resolve = ResubmitCoordinator(live, routing, self.is_answering, metrics.note_answer) if routing else None

    # Starting and stopping

    def start(self, *more: Worker) -> None:
        for worker in (self, self.resuming, self._after, self.size, self.size.throttle, self._resolve, *more):
            if worker:
                self._start(worker)

    async def halt(self) -> None:
        await stop_all(self._workers)
        self._learn(self._live.take_news())
        while self.by_backend:
            await self.by_backend.popitem()[1].close()

    def stages_of(self, name: str) -> BackendStages:
        if name not in self.by_backend:
            settings, store = self._settings[name], self._store
            store.save_backend(name, settings)
            backend = backends.create(settings, store.folder.path, self._clock)
            outages = Outages(name, store, self._clock, self._metrics.add_backend(name), self.bad_nodes.get(name, []))

            def start(worker: Worker, purpose: str) -> None:
                self._start(worker, self._metrics.call_listener(name, purpose))

            self.by_backend[name] = BackendStages(
                name,
                backend,
                settings,
                self._live,
                store,
                self.size,
                outages,
                self.is_answering,
                start,
                bool(self._resolve),
            )
        return self.by_backend[name]

    def is_answering(self, backend: str) -> bool:
        return backend not in self.by_backend or self.by_backend[backend].outages.is_answering

    def _start(self, worker: Worker, hear_of_calls: Callable[[float], None] | None = None) -> None:
        context = contextvars.copy_context()
        context.run(meter.listener.set, hear_of_calls)
        name = f"asyncrunner {type(worker).__name__}"
        self._workers.add(asyncio.create_task(worker.run(), name=name, context=context))

    async def drain(self) -> None:
        def before_the_scheduler() -> Iterable[Worker | None]:
            yield from (self, self.resuming, self._after, self._resolve)
            for stages in self.by_backend.values():
                yield stages.bundle
                for pool in stages.pools.values():
                    yield from (pool.batch, pool.submit)

        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                while any(worker and worker.is_busy for worker in before_the_scheduler()):
                    await asyncio.sleep(0.005)

    # Taking jobs on from the store

    async def read(self, ids: Sequence[int]) -> list[JobState]:
        """The caller holds `live.loading` until it has passed the jobs to `take_on`."""
        jobs: list[JobState] = []
        for some in portions(ids, 5 * backlog.PAGE):
            jobs += await backlog.load(self._live, self._store, some)
        return jobs

    async def take_on(self, jobs: Sequence[JobState]) -> None:
        """Resumes each job at its stored step. After a StateError, none has been resumed."""
        live, requests = self._live, (await self._store.requests()).values()
        cancelled = {name for request in requests if request.action == "cancel" for name in request.names}
        batches: dict[str, tuple[Batch, list[JobState]]] = {}

        def restore(job: JobState) -> None:
            self._ownership.picked_up(job, live)
            if not live.restore(job):  # a backlog that still had its id has loaded it already
                live.news.moved |= {job.name: job} if job.step in WAITING else {}
                return
            if job.name in cancelled:  # first, so that the job is not released
                live.apply(job, lifecycle.cancelled)
            self.size.note_resumed(job)
            if job.step in (Step.SUBMIT, Step.WATCH, Step.REMOVE) and job.attempt.batch:
                batch, members = batches.setdefault(job.attempt.batch.key, (job.attempt.batch, []))
                job.attempt.batch = batch  # each page that was read has a copy of its own
                members.append(job)
            else:
                live.news.moved[job.name] = job

        await live.in_slices(jobs, restore)
        for batch, members in batches.values():
            await live.pace.take(len(members))
            stages = self.stages_of(batch.backend).bundled if batch.bundle else self.stages_of(batch.backend).plain
            if batch.released:
                stages.submit.watch(batch, members)
            elif self._resolve or any(job.cancelling for job in members):
                stages.submit.offer(OpenBatch(batch, members, None))
        for name in {batch.backend for batch, _ in batches.values()}:
            if bundle := self.by_backend[name].bundle:
                with suppress(StateError):  # the stage retries. This only counts its slots early
                    await bundle.take_up()
            for pool in self.by_backend[name].pools.values():
                pool.poll.poll_now()

    # The loop

    async def turn(self) -> float | None:
        """A stage may move jobs on as it takes them. They go to their next stage in the next round."""
        for _ in range(ROUNDS_PER_TURN):
            news = self._live.take_news()
            self._learn(news)
            self._hand_on(news)
            if not self._live.has_news.is_set():
                return None
        return 0

    def _learn(self, news: News) -> None:
        self.size.learn(news)
        self._after.note_gone(news.rested + news.withdrawn)
        self._metrics.note_ends(news.diagnosed)
        self._ownership.note_rested(news.rested)

    def _hand_on(self, news: News) -> None:
        live, waiting = self._live, []
        live.for_each(news.awakened, lambda job: self._reconsider(job, news))
        groups: dict[tuple[str | None, Step], list[JobState]] = defaultdict(list)
        for job in news.moved.values():
            if live.jobs.get(job.name) is not job:
                continue
            if job.step not in WAITING:
                groups[job.attempt.placement.destination.backend, job.step].append(job)
            elif self._resolve and not live.is_dormant(job.id):
                waiting.append(job)
            else:
                live.leave_in_store(job)
        for job in self._ownership.keep(waiting, live):
            placement = job.plan.placement if job.step is Step.DISPATCH else None
            groups[placement.destination.backend if placement else None, job.step].append(job)
        live.for_each(groups, lambda group: self._give(*group, groups[group]))
        for stages in self.by_backend.values():
            stages.note_free_slots(news.with_free_slots)

    def _give(self, backend: str | None, step: Step, jobs: list[JobState]) -> None:
        if backend and step is Step.DISPATCH and self._settings[backend].why_no_bundles:
            for job in jobs:
                if job.plan.is_bundled:  # its placement was stored when the backend still had bundles
                    self._live.apply(job, lifecycle.set_apart)
        if backend:
            self.stages_of(backend).take(step, jobs)
        elif step is Step.AFTER:
            self._after.take(jobs)
        elif self._resolve:
            self._resolve.take(jobs)

    def _reconsider(self, job: JobState, news: News) -> None:
        """A job that an earlier config placed is saved again only if the present config would place it elsewhere."""
        if self._resolve and self._resolve.would_move(job):
            news.moved.pop(job.name, None)
            self._live.apply(job, lifecycle.reopened)
        elif job.step in WAITING:
            news.moved[job.name] = job
