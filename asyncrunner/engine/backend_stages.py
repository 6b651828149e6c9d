"""Each backend has its own stages, so that a backend that is down holds up no other."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from asyncrunner.backends.base import Backend, ClusterSettings
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.avoid import AvoidStage
from asyncrunner.engine.stages.batch import BatchStage
from asyncrunner.engine.stages.blame import BlameStage
from asyncrunner.engine.stages.diagnose import DiagnoseStage
from asyncrunner.engine.stages.poll import PollStage
from asyncrunner.engine.stages.size import SizeStage
from asyncrunner.engine.stages.submit import SubmitStage
from asyncrunner.engine.worker import Worker
from asyncrunner.model.records import BadNode
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.state import JobState, Step, in_bundles
from asyncrunner.policy.nodes import Ledger
from asyncrunner.store.store import Store

if TYPE_CHECKING:
    from asyncrunner.engine.stages.bundle import BundleStage


class PoolStages:
    """One pool's batch, submit and poll stages."""

    def __init__(self, backend: Backend, poll: PollStage, submit: SubmitStage, batch: BatchStage) -> None:
        self.backend = backend
        self.poll = poll
        self.submit = submit
        self.batch = batch

    def take(self, step: Step, jobs: list[JobState]) -> None:
        if step is Step.DISPATCH:
            self.batch.take(jobs)
        else:  # the jobs are being cancelled, or have just been adopted. Either stage may have their batch
            self.submit.take(jobs)
            self.poll.take(jobs)


class BackendStages:
    """One backend's stages. Bundled attempts have a second set, whose backend is the bundles' queue."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        settings: BackendSettings,
        live: LiveJobs,
        store: Store,
        size: SizeStage,
        outages: Outages,
        is_answering: Callable[[str], bool],
        start: Callable[[Worker, str], None],
        may_submit: bool,
    ) -> None:
        """`start` runs a stage. Its second argument labels that stage's scheduler calls in the metrics."""
        self.backend = backend
        self.outages = outages
        self._name = name
        self._live = live
        self._store = store
        self._size = size
        self._is_answering = is_answering
        self._start = start
        self._may_submit = may_submit
        self.pools: dict[str, PoolStages] = {}
        self.bundle: BundleStage | None = None
        self._avoid: AvoidStage | None = None
        poll, blame = PollStage(backend, live, store, outages), None
        if isinstance(settings, ClusterSettings):
            self._avoid = AvoidStage(backend, live, store, poll)
            start(self._avoid, "submit")
            if settings.avoid_bad_nodes:
                ledger = Ledger(settings.avoid_bad_nodes, settings.max_bad_nodes, outages.bad_nodes)
                blame = BlameStage(name, ledger, backend.poll_interval, live, self._show_bad_nodes)
                start(blame, "diagnose")
            self._show_bad_nodes(outages.bad_nodes if blame else [])
        self.plain = self._add_pool(name, backend, poll, self._avoid)
        self.diagnose = DiagnoseStage(backend, live, outages, blame)
        start(self.diagnose, "diagnose")

    @property
    def bundled(self) -> PoolStages:
        if self.bundle is None:
            from asyncrunner.backends.bundles.backend import BundleBackend
            from asyncrunner.engine.stages.bundle import BundleStage

            backend = BundleBackend(self.backend, self._live.clock)
            poll = PollStage(backend, self._live, self._store, self.outages)
            stages = self._add_pool(in_bundles(self._name), backend, poll, None)
            self.bundle = self.plain.poll.bundles = BundleStage(
                self._name,
                self.backend,
                backend,
                self._live,
                self._store,
                self.plain.submit,
                self.outages,
                stages.poll.poll_now,
                self._may_submit,
            )
            self._start(self.bundle, "submit")
        return self.pools[in_bundles(self._name)]

    def take(self, step: Step, jobs: list[JobState]) -> None:
        if step is Step.DIAGNOSE:
            self.diagnose.take(jobs)
            return
        by_way: dict[bool, list[JobState]] = {False: [], True: []}
        for job in jobs:
            by_way[job.plan.is_bundled and (step is Step.DISPATCH or not job.attempt.is_foreign)].append(job)
        if by_way[False]:
            self.plain.take(step, by_way[False])
        if by_way[True]:
            self.bundled.take(step, by_way[True])

    def note_free_slots(self, pools: set[str]) -> None:
        for pool in pools & self.pools.keys():
            self.pools[pool].batch.wake()
        if self.bundle and self._name in pools:
            self.bundle.wake()

    async def close(self) -> None:
        for stages in reversed(self.pools.values()):
            await stages.backend.close()

    def _show_bad_nodes(self, nodes: list[BadNode]) -> None:
        assert self._avoid
        self._avoid.note_bad(nodes)
        self.outages.show_bad_nodes(nodes)
        if self.bundle:
            self.bundle.wake()

    def _add_pool(self, pool: str, backend: Backend, poll: PollStage, avoid: AvoidStage | None) -> PoolStages:
        live, store, outages = self._live, self._store, self.outages
        bad_nodes = (lambda: {node.name for node in outages.bad_nodes}) if self._avoid else None
        submit = SubmitStage(backend, live, store, poll, avoid, outages, self._is_answering)
        batch = BatchStage(pool, backend, live, store, self._size, submit, outages, bad_nodes, self._is_answering)
        for worker, purpose in ((batch, "submit"), (submit, "submit"), (poll, "watch")):
            self._start(worker, purpose)
        self.pools[pool] = PoolStages(backend, poll, submit, batch)
        return self.pools[pool]
