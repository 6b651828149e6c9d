"""Keeps each tool's history, and by it sizes, holds back or pauses the jobs that are about to be submitted."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable

from asyncrunner.engine.live_jobs import Board, Ticket
from asyncrunner.engine.worker import Worker
from asyncrunner.model.history import History, Lesson
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import learning, lifecycle
from asyncrunner.policy.sizing import Sizing
from asyncrunner.store.store import Store


class Learner(Worker):
    def __init__(self, board: Board, store: Store, dispatch: Callable[[JobState], None]) -> None:
        super().__init__()
        self._board = board
        self._store = store
        self._dispatch = dispatch
        self._histories: dict[str, History] = defaultdict(History)
        self._sizes: dict[str, dict[Hashable, Sizing]] = defaultdict(dict)  # of first attempts, until a history changes
        self._scouts: dict[str, set[str]] = defaultdict(set)
        self._held: dict[str, list[Ticket]] = defaultdict(list)
        self._deadlines: dict[str, float] = {}  # the earliest of those held
        self._braked: set[str] = set()
        board.on_end.append(self._learn_from)

    async def load(self) -> None:
        self._histories |= await self._store.histories()

    def refresh(self, histories: dict[str, History]) -> None:
        """With what other handlers have learned too."""
        self._histories |= histories
        for tool in histories:
            self._sizes.pop(tool, None)
            self._braked.discard(tool)
            self._let_go(tool)

    def forget(self, job: JobState) -> None:
        """It is under way here no longer."""
        if (tool := job.spec.tool) and job.name in self._scouts[tool]:
            self._scouts[tool].remove(job.name)
            self._let_go(tool)

    def resume(self, job: JobState) -> None:
        """A job of an earlier run is a scout only once this runner sees it through. Else it might never end."""
        if job.attempts and job.step is not Step.REST:
            self._enlist(job)

    def admit(self, job: JobState) -> Sizing | None:
        """The size of its next attempt. None if it is not to start now, in which case it is in our hands."""
        if (tool := job.spec.tool) is None:
            return learning.size(job, None)
        history = self._histories[tool]
        if why := learning.why_braked(job, history):
            self._board.apply(job, lifecycle.braked, why)
            return None
        scouts = self._scouts[tool]
        deadline = learning.scouts_deadline(job, history, len(scouts) - (job.name in scouts))
        if deadline and deadline - time.time() > 0.001:
            self._hold(job, tool, deadline)
            return None
        self._enlist(job)
        if job.attempts or job.is_unlearned:
            return learning.size(job, history)
        sizes, alike = self._sizes[tool], (job.plan.placement, job.asked)
        return sizes.get(alike) or sizes.setdefault(alike, learning.size(job, history))

    def release_brake(self, job: JobState) -> None:
        """Whoever retries a job has looked into it."""
        if (tool := job.spec.tool) and self._histories[tool].failed:
            self._braked.discard(tool)
            self._teach(tool, lambda history, _: history.failed.clear(), job)

    async def turn(self) -> float | None:
        now = time.time()
        for tool in [tool for tool, deadline in self._deadlines.items() if deadline - now <= 0.001]:
            self._let_go(tool)
        return min(self._deadlines.values()) - now if self._deadlines else None

    def _enlist(self, job: JobState) -> None:
        scouts = job.plan.placement and job.plan.placement.destination.scouts
        if job.spec.tool and scouts and self._histories[job.spec.tool].successes < scouts.jobs:
            self._scouts[job.spec.tool].add(job.name)

    def _hold(self, job: JobState, tool: str, deadline: float) -> None:
        if job.reason != (why := f"waiting for the scouts of tool {tool!r}"):
            self._board.apply(job, lifecycle.held, why)
        self._held[tool].append(Ticket.of(job))
        if deadline < self._deadlines.get(tool, float("inf")):
            self._deadlines[tool] = deadline
            self.wake()

    def _let_go(self, tool: str) -> None:
        """They are judged afresh when their turn comes."""
        self._deadlines.pop(tool, None)
        for ticket in self._held.pop(tool, ()):
            if ticket.is_valid:
                self._dispatch(ticket.job)

    def _learn_from(self, job: JobState, has_new_result: bool) -> None:
        if (tool := job.spec.tool) is None:
            return
        history = self._histories[tool]
        if has_new_result:
            self._teach(tool, learning.note_attempt, job)
            self._sizes.pop(tool, None)
        if job.state in ("succeeded", "failed") and job.plan.placement and job.plan.placement.destination.brake:
            self._teach(tool, learning.note_end, job)
        if job.step is Step.REST:
            self.forget(job)
        if job.state == "failed" and tool not in self._braked and learning.why_braked(job, history):
            self._brake(tool, history)

    def _teach(self, tool: str, lesson: Lesson, job: JobState) -> None:
        lesson(self._histories[tool], job)
        self._store.change_history(tool, self._histories[tool], lesson, job)

    def _brake(self, tool: str, history: History) -> None:
        self._braked.add(tool)
        for job in [job for job in self._board.jobs.values() if job.spec.tool == tool]:
            if why := learning.why_braked(job, history):
                self._board.apply(job, lifecycle.braked, why)
