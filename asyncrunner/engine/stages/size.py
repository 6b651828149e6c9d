"""Keeps each tool's history, and by it sizes, holds back or pauses the jobs that are about to be submitted."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from asyncrunner.engine import backlog
from asyncrunner.engine.backlog import PAGE, Backlog
from asyncrunner.engine.live_jobs import LiveJobs, News
from asyncrunner.engine.stages.throttle import ThrottleStage
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.history import History, Lesson
from asyncrunner.model.portions import portions
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import learning, lifecycle
from asyncrunner.policy.sizing import Sizing
from asyncrunner.store.store import Store

_SIZES_KEPT = 1000  # for each tool


class _Held:
    """A tool's jobs that wait for its scouts."""

    def __init__(self, jobs: Backlog) -> None:
        self.jobs = jobs
        self.scouts = 10**9  # the lowest `scouts` among the jobs
        self.newest = 0  # the highest job id
        self.deadline = float("inf")  # the earliest of the jobs' deadlines
        self.due = float("inf")  # the same, on the monotonic clock


class SizeStage(Worker):
    """The batch stage asks it about a job only when there is a slot, so that the history is as full as can be."""

    def __init__(self, live: LiveJobs, store: Store) -> None:
        super().__init__(live)
        self._store = store
        self._histories: dict[str, History] = defaultdict(History)
        # The sizes of first attempts, cached until the tool's history changes.
        self._sizes: dict[str | None, dict[Hashable, Sizing]] = defaultdict(dict)
        self._scouts: dict[str, str] = {}  # each scout's tool, by the scout's name
        self._scouts_out: Counter[str] = Counter()
        self._held: dict[str, _Held] = {}
        self._waited_out: dict[str, _Held] = {}  # their deadline has passed, whatever the wall clock says now
        self._let_go: list[Backlog] = []
        self._braked: set[str] = set()
        self._to_brake: list[str] = []
        self.throttle = ThrottleStage(live, store)

    async def load(self) -> None:
        self._histories |= await self._store.histories()

    def admit(self, job: JobState) -> Sizing | None:
        """The size of the job's next attempt. None if this stage has held back or paused the job."""
        tool, placement = job.tool, job.plan.placement
        assert placement
        history = None if tool is None else self._histories[tool]
        if tool and history:
            if placement.destination.brake and (why := learning.why_braked(job, history)):
                self._live.apply(job, lifecycle.braked, why)
                return None
            if placement.destination.scouts and self._waits_for_scouts(
                job, tool, history, placement.destination.scouts.jobs
            ):
                return None
        if job.array and not self.throttle.admit(job):
            return None
        if job.attempts or job.is_unlearned:
            return learning.size(job, history)
        sizes, alike = self._sizes[tool], (placement, job.asked)
        if alike not in sizes:
            if len(sizes) > _SIZES_KEPT:
                sizes.clear()
            sizes[alike] = learning.size(job, history)
        return sizes[alike]

    def note_resumed(self, job: JobState) -> None:
        """Counts a resumed job as a scout, unless it is dormant: other jobs would then wait for it in vain."""
        if job.flying_on:
            self.throttle.note_resumed(job)
        if job.attempts and job.step not in (Step.AFTER, Step.REST) and not self._live.is_dormant(job.id):
            self._add_scout(job)

    def learn(self, news: News) -> None:
        self._histories |= news.histories
        for tool in news.histories:
            self._sizes.pop(tool, None)
            self._braked.discard(tool)
        for jobs, work in (
            (news.diagnosed, self._learn_from_attempt),
            (news.rested, self._learn_from_end),
            (news.withdrawn, self._remove_scout),
            (news.retried, self._release_brake),
            (news.awakened, self.note_resumed),
        ):
            self._live.for_each(jobs, work)
        if self._held and (news.histories or news.rested or news.withdrawn):
            self.wake()
        if news.with_free_slots or news.rested or news.withdrawn:
            self.throttle.wake()

    async def turn(self) -> float | None:
        live = self._live
        for tool, held in list(self._held.items()):
            missing = held.scouts - self._histories[tool].successes
            if held.due - self._clock.monotonic() <= INSTANT:
                self._waited_out[tool] = held
            if missing <= 0 or self._waited_out.get(tool) is held:
                self._let_go.append(self._held.pop(tool).jobs)
                continue
            while missing > self._scouts_out[tool] and held.jobs:  # a scout has failed, and another goes out
                for job in await held.jobs.take(1):
                    if job.step is Step.DISPATCH:
                        self._add_scout(job)
                        live.news.moved[job.name] = job
        while self._to_brake:
            await self._brake(self._to_brake[0])
            del self._to_brake[0]
        with live.pace.burst():
            while self._let_go:
                while self._let_go[0]:  # they are judged afresh when their turn comes
                    jobs = await self._let_go[0].take(PAGE)
                    live.news.moved |= {job.name: job for job in jobs if job.step is Step.DISPATCH}
                del self._let_go[0]
        return min((held.due - self._clock.monotonic() for held in self._held.values()), default=None)

    # Histories

    def _learn_from_attempt(self, job: JobState) -> None:
        if tool := job.tool:
            self._teach(tool, learning.note_attempt, job)
            self._sizes.pop(tool, None)

    def _learn_from_end(self, job: JobState) -> None:
        self._remove_scout(job)
        tool, placement = job.tool, job.plan.placement
        if tool and placement and placement.destination.brake and job.state in ("succeeded", "failed"):
            self._teach(tool, learning.note_end, job)
            if job.state == "failed" and tool not in self._braked and learning.why_braked(job, self._histories[tool]):
                self._braked.add(tool)
                self._to_brake.append(tool)
                self.wake()

    def _teach(self, tool: str, lesson: Lesson, job: JobState) -> None:
        lesson(self._histories[tool], job)
        self._store.change_history(tool, self._histories[tool], lesson, job)

    # The brake

    async def _brake(self, tool: str) -> None:
        def brake(job: JobState) -> None:
            why = learning.why_braked(job, self._histories[tool])
            if why and job.handler == self._store.handler:
                self._live.apply(job, lifecycle.braked, why)

        for ids in portions(await self._store.ids_not_started(tool), PAGE):
            async with self._live.loading:
                await self._live.in_slices(await backlog.load(self._live, self._store, ids), brake)

    def _release_brake(self, job: JobState) -> None:
        """A retry releases the tool's brake, since the user has presumably looked into the failures."""
        tool = job.tool
        if tool and self._histories[tool].failed:
            self._braked.discard(tool)
            self._teach(tool, lambda history, _: history.failed.clear(), job)

    # Scouts

    def _waits_for_scouts(self, job: JobState, tool: str, history: History, scouts: int) -> bool:
        others_out = self._scouts_out[tool] - (self._scouts.get(job.name) == tool)
        deadline = learning.scouts_deadline(job, history, others_out) or 0
        left = min(deadline - self._clock.now(), deadline - job.submitted_at)
        over = self._waited_out.get(tool)
        if left <= INSTANT or (over and job.id <= over.newest and deadline <= over.deadline):
            self._add_scout(job)
            return False
        why = f"waiting for the scouts of tool {tool!r}"
        if job.reason != why:
            self._live.apply(job, lifecycle.explained, why)
        if tool not in self._held:
            self._held[tool] = _Held(Backlog(self._live, self._store))
        held = self._held[tool]
        held.jobs.add(job)
        held.scouts, held.newest = min(held.scouts, scouts), max(held.newest, job.id)
        if deadline < held.deadline:
            held.deadline, held.due = deadline, self._clock.monotonic() + left
            self.wake()
        return True

    def _add_scout(self, job: JobState) -> None:
        tool, scouts = job.tool, job.plan.placement and job.plan.placement.destination.scouts
        if tool and scouts and self._histories[tool].successes < scouts.jobs and job.name not in self._scouts:
            self._scouts[job.name] = tool
            self._scouts_out[tool] += 1

    def _remove_scout(self, job: JobState) -> None:
        if tool := self._scouts.pop(job.name, None):
            self._scouts_out[tool] -= 1
