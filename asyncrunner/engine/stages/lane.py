"""The ready jobs that have the same params, and how fast the scheduler takes them."""

from typing import Any

from asyncrunner.engine.backlog import Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.model.state import JobState
from asyncrunner.store.store import Store

MAX_BUSY_WAIT = 60


class Lane:
    """A submit limit is usually one partition's, account's or QOS's, so a lane that meets one holds up no other."""

    def __init__(self, key: str, params: dict[str, Any], live: LiveJobs, store: Store) -> None:
        self.key = key
        self.params = params
        self.retries, self._fresh, self._turned_away = (Backlog(live, store) for _ in range(3))
        self._is_their_turn = False  # of those that were turned away
        self.allowance: int | None = None  # jobs to offer at once, since the scheduler was last busy
        self.busy_wait = 0.0
        self.not_before = 0.0  # on the monotonic clock
        self.on_first_try = 0  # batches. Those that have failed hold up no new one
        self.other_backends: set[str] = set()  # to which some of its jobs could turn in an outage

    def __len__(self) -> int:
        return len(self.retries) + len(self._fresh) + len(self._turned_away)

    @property
    def queues(self) -> tuple[Backlog, ...]:
        """In the order in which they are served."""
        if self._is_their_turn:
            return self._turned_away, self.retries, self._fresh
        return self.retries, self._fresh, self._turned_away

    def add(self, job: JobState, needed_soon: int) -> None:
        plan = job.plan
        queue = self._turned_away if plan.is_turned_away else self.retries if job.attempts else self._fresh
        queue.add(job, needed_soon)
        for placement in plan.alternatives:
            self.other_backends.add(placement.destination.backend)

    def slow_down(self, members: list[JobState], now: float) -> None:
        """The batch may be larger than a limit ever allows, so halve it first, and only then wait longer."""
        self.allowance = max(1, len(members) // 2)
        self.busy_wait = min(2 * self.busy_wait or 1, MAX_BUSY_WAIT) if len(members) == 1 else 1
        self.not_before = now + self.busy_wait
        # The trouble may be those jobs' own, so they take turns with the others.
        self._is_their_turn = not members[0].plan.is_turned_away

    def speed_up(self, taken: int) -> None:
        if self.allowance:
            self.allowance, self.busy_wait = self.allowance + taken, min(self.busy_wait, 0.5)
