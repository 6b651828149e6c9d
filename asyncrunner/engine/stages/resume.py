"""Brings in the waiting jobs that an earlier runner or config left, a page at a time."""

from collections.abc import Sequence

from asyncrunner.engine.backlog import PAGE, Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import Worker
from asyncrunner.store.store import Store


class ResumeStage(Worker):
    """Reads by pages, so that the first jobs are submitted while later ones are still in the store."""

    def __init__(self, live: LiveJobs, store: Store) -> None:
        super().__init__(live)
        self._store = store
        self._left = Backlog(live, store)

    def take(self, ids: Sequence[int]) -> None:
        self._left = Backlog(self._live, self._store, ids)

    async def turn(self) -> float | None:
        with self._live.pace.burst():
            while self._left:
                self._live.for_each(await self._left.take(PAGE), self._live.awaken)
        return None
