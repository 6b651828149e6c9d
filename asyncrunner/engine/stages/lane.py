"""The ready jobs that have the same params, and how fast the scheduler takes them."""

from typing import Any

from asyncrunner.engine.backlog import Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.model.state import JobState
from asyncrunner.store.store import Store

LONGEST_PAUSE = 60


class Lane:
    """A submit limit is usually one partition's, account's or QOS's, so a lane that meets one holds up no other."""

    def __init__(self, key: str, params: dict[str, Any], live: LiveJobs, store: Store) -> None:
        self.key = key
        self.params = params
        self.retries = Backlog(live, store)
        self._set_aside = Backlog(live, store)  # first attempts that were turned away, or queued behind those
        self._newcomers = Backlog(live, store)
        self.is_newcomers_turn = False
        self.allowance: int | None = None  # the most jobs to offer at once, after a batch was not taken
        self.pause = 0.0  # seconds, of the latest pause
        self.paused_until = 0.0  # on the monotonic clock; 0 once that has passed
        self.unprepared = 0  # times in a row that the backend did not answer a question about its params
        self.on_their_way = 0  # batches that are being submitted
        self.other_backends: set[str] = set()  # to which some of its jobs could move in an outage

    def __len__(self) -> int:
        return len(self.retries) + len(self._set_aside) + len(self._newcomers)

    @property
    def queues(self) -> list[Backlog]:
        """In the order in which they are served."""
        usual = [self.retries, self._set_aside, self._newcomers]
        return usual[::-1] if self.is_newcomers_turn else usual

    def add(self, job: JobState, needed_soon: int, has_place_in_array: bool) -> None:
        """A job that has a place under its array's `at_once` stays in memory, or it would lose the place."""
        plan = job.plan
        queue = self.retries if job.attempts else self._set_aside if plan.turned_away else self._newcomers
        if has_place_in_array:
            queue.add_in_memory(job)
        else:
            queue.add(job, needed_soon)
        for placement in plan.alternatives:
            self.other_backends.add(placement.destination.backend)

    def slow_down(self, offered: int, now: float) -> None:
        """Halves the next batch, since this one may exceed a limit or have a bad member. At size 1, backs off."""
        if self.paused_until:  # another batch that was offered at the same time has slowed it already
            return
        self.allowance = max(1, offered // 2)
        self.pause = min(2 * self.pause or 1, LONGEST_PAUSE) if offered == 1 else 1
        self.paused_until = now + self.pause
        # The jobs in front may be the cause, so later jobs get every other try.
        self.is_newcomers_turn = not self.is_newcomers_turn
        if not self._set_aside:
            self._set_aside.swap_with(self._newcomers)

    def speed_up(self, taken: int) -> None:
        self.is_newcomers_turn = False
        if self.allowance:
            self.allowance, self.pause = self.allowance + taken, min(self.pause, 0.5)
