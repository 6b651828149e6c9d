"""Gets a batch started exactly once.

    store the key -> submit, held -> store the id -> release

Only a stored id is ever released. So wherever a crash or a lost reply cuts this short, it can be taken up again: at
worst a held duplicate is left, which never runs and which the monitor removes.
"""

from asyncrunner.backends.base import Backend, Busy, Member, Rejected
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.stages.poll import Monitor
from asyncrunner.engine.worker import Health
from asyncrunner.model.outcome import refusal
from asyncrunner.model.state import Batch, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Store


class OpenBatch:
    """A batch that is not yet released."""

    def __init__(self, batch: Batch, members: list[JobState], tried: bool) -> None:
        self.batch = batch
        self.members = members
        self.tried = tried
        self.may_be_contested = False  # by a handler that was deposed while it submitted, and may yet wake up


class Launcher:
    def __init__(self, backend: Backend, board: Board, store: Store, monitor: Monitor, health: Health) -> None:
        self._backend = backend
        self._board = board
        self._store = store
        self._monitor = monitor
        self._outages = health

    async def see_through(self, opened: OpenBatch) -> Busy | None:
        """Returns the scheduler's answer if it is busy. After an error, it can be called again."""
        batch, members = opened.batch, opened.members
        if batch.external_id is None:
            await self._store.flush()
            try:
                if not await self._submit(opened):
                    self.give_up(opened, None)
                    return None
            except Rejected as answer:
                self.give_up(opened, answer)
                return None
            except Busy as busy:
                self.give_up(opened, f"the scheduler takes no more for now: {busy}")
                return busy

        def accept(job: JobState) -> None:
            prefix = self._backend.id_prefix(batch)
            external_id = f"{prefix}{job.attempt.index}" if prefix else str(batch.external_id)
            self._board.apply(job, lifecycle.accepted, external_id, batch.cluster)

        await self._board.pace.each([job for job in members if job.step is Step.SUBMIT], accept)
        await self._store.flush()
        if cancelled := [job.attempt.index for job in members if job.step is Step.REMOVE]:
            await self._backend.remove(batch, cancelled)
        await self._backend.release(batch)
        batch.released = True
        self._store.save_batch(batch)
        self._monitor.watch(batch, members)
        return None

    async def _submit(self, opened: OpenBatch) -> bool:
        """False if the members are to go in a new batch, whose folder and key nobody else uses."""
        batch = opened.batch
        receipt = await self._backend.find(batch) if opened.tried else None
        if receipt is None and opened.may_be_contested:
            return False
        opened.tried = True
        await self._board.pace.take(batch.size)
        receipt = receipt or await self._backend.submit(batch, list(map(Member.of, opened.members)))
        self._outages.has_answered = True
        batch.external_id, batch.cluster, batch.cursor = receipt.external_id, receipt.cluster, receipt.cursor
        self._store.save_batch(batch)
        return True

    def give_up(self, opened: OpenBatch, why: str | Rejected | None) -> None:
        opened.batch.abandoned = True
        self._store.save_batch(opened.batch)
        for job in opened.members:
            if isinstance(why, Rejected):
                self._board.apply(job, lifecycle.refused, refusal(why.source, str(why), why.site_limits))
            else:
                self._board.apply(job, lifecycle.turned_away, why)
