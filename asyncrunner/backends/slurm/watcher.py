"""Following the batches on one cluster: one squeue a poll, and sacct only for what has ended."""

import asyncio
import time
from collections.abc import Collection
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.backends.base import DuplicateWatch, Ended, Forbidden, Over, PollResult, Receipt, Unreachable
from asyncrunner.backends.shell.exit_record import ExitRecord
from asyncrunner.backends.slurm import pending, queue, verdict
from asyncrunner.backends.slurm.commands import Commands, NoAccounting
from asyncrunner.backends.slurm.output import Account, QueueRow, task_indices
from asyncrunner.backends.slurm.queue import Rows
from asyncrunner.backends.slurm.releases import RecentReleases
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.state import Batch

# How many seconds a thing must stay so before it is believed.
ACCOUNTING_LAG = 10  # after that, the queue's word serves, without the peak
REQUEUE_OFF, REQUEUE_ON = 2, 60  # a preempted job may come back under the same id
FORGOTTEN = 15  # gone from queue and accounting, but explained
LOST = 60  # unexplained: an exit record can take this long to show on NFS
STALE_ACCOUNT = 300  # gone from the queue while accounting says that it runs

LARGE = 100  # tasks
_MAY_COME_BACK = frozenset({"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})


class _Task(Struct, gc=False):
    row: QueueRow | None = None  # as last seen
    in_queue: bool = False
    since: float | None = None  # when it was first seen ended, missing, or pending for a doubtful reason
    removed: bool = False

    @property
    def final_row(self) -> QueueRow | None:
        return self.row if self.row and self.row.is_final else None

    @property
    def has_left(self) -> bool:
        return not self.in_queue or self.final_row is not None


class _Watched:
    def __init__(self, batch: Batch, indices: Collection[int]) -> None:
        assert batch.external_id
        self.batch = batch
        self.job_id = batch.external_id
        self.tasks = {index: _Task() for index in indices}
        self.rows: Rows | None = None  # until it has been looked for
        self.in_doubt: set[int] = set()  # the tasks whose `since` is set


def task_id(batch: Batch, index: int) -> str:
    return f"{batch.external_id}_{index}" if batch.size > 1 else str(batch.external_id)


class Watcher:
    def __init__(self, commands: Commands, cluster: str | None, reject_after: float | None) -> None:
        self._commands = commands
        self._cluster = cluster
        self._reject_after = reject_after
        self._last_ran = 0.0  # when any job of the user was last seen running
        self._watched: dict[str, _Watched] = {}
        self._accounting_problem: Unreachable | None = None
        self._last_answer: int | None = None  # its hash
        self._held: list[tuple[str, str]] = []
        self.duplicates = DuplicateWatch()
        self.releases = RecentReleases(commands, cluster)

    @property
    def is_idle(self) -> bool:
        return not self._watched and self.duplicates.is_over

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watched[batch.key] = _Watched(batch, indices)

    def has_seen(self, key: str) -> bool:
        return key in self._watched and bool(self._watched[key].rows)

    def has_lane(self, lane: str) -> bool:
        return any(watched.batch.placement.lane == lane for watched in self._watched.values())

    def note_removal(self, key: str, indices: Collection[int]) -> None:
        if watched := self._watched.get(key):
            for index in watched.tasks.keys() & indices:
                watched.tasks[index].removed = True

    async def poll(self, report: PollResult) -> None:
        asked_at = time.time()
        batches = list(self._watched.values())  # one that is added meanwhile may not be in this answer
        try:
            answer = await self._commands.whole_queue(self._cluster)
        except Unreachable:
            _restart_clocks(batches)
            raise
        if b"|RUNNING|" in answer or b"|SUSPENDED|" in answer:
            self._last_ran = asked_at
        if hash(answer) != self._last_answer or any(watched.rows is None for watched in batches):
            known = {(watched.job_id, watched.batch.key): watched.rows for watched in batches}
            changed, self._held = await asyncio.to_thread(queue.changes, answer, known)
            for watched in batches:
                if (rows := changed.get((watched.job_id, watched.batch.key))) is not None:
                    self._read(watched, rows, report)
                    await _make_way(watched.tasks)
            self._last_answer = hash(answer)
        report.strays += [
            (key, Receipt(job_id, self._cluster))
            for key, job_id in self._held
            if not (key in self._watched and self._watched[key].job_id == job_id)
        ]
        await self._find_hopeless(batches, report)
        await self._find_held_again(asked_at, report)
        if left := await _have_left(batches):
            await self._settle(left, report)
        elif self._accounting_problem and batches:
            await self._ask_accounting([batches[0].job_id], ())  # only to hear when it is back
        report.problem = report.problem or self._accounting_problem

    def _read(self, watched: _Watched, by_line: Rows, report: PollResult) -> None:
        watched.rows = by_line
        listed = sorted(filter(None, by_line.values()), key=lambda row: row.state != "REVOKED")  # so those give way
        rows = {index: row for row in listed for index in task_indices(row.tasks)}
        now = time.time()
        for index, task in watched.tasks.items():
            row, before = rows.get(index), task.row
            if row is not None and row is before and task.in_queue:
                continue
            had_left = task.has_left
            task.row, task.in_queue = row or before, row is not None
            if row and not row.is_final:
                shown = verdict.progress(row)
                if before is None or before.is_final or shown != verdict.progress(before):
                    report.changes.append((watched.batch.key, index, shown))
            if task.has_left or (row and pending.is_doubtful(row)):
                has_new_reason = not task.has_left and row and before and row.reason != before.reason
                if task.since is None or had_left != task.has_left or has_new_reason:
                    task.since = now
                watched.in_doubt.add(index)
            else:
                task.since = None
                watched.in_doubt.discard(index)

    async def _find_hopeless(self, batches: list[_Watched], report: PollResult) -> None:
        verdicts: dict[QueueRow, Outcome | None] = {}
        for watched in batches:
            await _make_way(watched.in_doubt)
            for index in watched.in_doubt:
                task = watched.tasks[index]
                if task.has_left or task.removed or not (row := task.row) or _waited(task) < pending.patience(row):
                    continue
                if row not in verdicts:
                    limits, idle = await self._commands.limits(self._cluster), time.time() - self._last_ran
                    verdicts[row] = pending.rejection(row, limits, _waited(task), idle, self._reject_after)
                if outcome := verdicts[row]:
                    report.changes.append((watched.batch.key, index, Over(outcome)))

    async def _find_held_again(self, asked_at: float, report: PollResult) -> None:
        """They are not released again: a node that is sent a job which it remembers starting is drained."""
        rows = {(key, job_id): w.rows for key, job_id in self._held if (w := self._watched.get(key)) and w.rows}
        for key in await self.releases.forgotten(rows, asked_at):
            if watched := self._watched.get(key):
                waiting = [index for index, task in watched.tasks.items() if not (task.removed or task.has_left)]
                for index, record in (await self._commands.records(watched.batch, waiting)).items():
                    report.changes.append((key, index, Over(verdict.after_a_crash(record))))

    async def _settle(self, left: dict[_Watched, list[int]], report: PollResult) -> None:
        ids: list[str] = []
        for watched, indices in left.items():
            # A task that never started is found only under its array's id.
            by_task = len(indices) < watched.batch.size and all(
                (row := watched.tasks[i].final_row) and row.node for i in indices
            )
            ids += [task_id(watched.batch, i) for i in indices] if by_task else [watched.job_id]
        accounts, accounting = await self._ask_accounting(ids, left)
        known_arrays = set(map(itemgetter(0), accounts))
        for watched, indices in left.items():
            final = {i: a for i in indices if (a := accounts.get((watched.job_id, i))) and a.is_final}
            troubled = [i for i in indices if verdict.needs_its_record(watched.tasks[i].final_row, final.get(i))]
            wanted = indices if watched.batch.has_pipelines else troubled
            records = await self._commands.records(watched.batch, wanted) if wanted else {}
            siblings_known = bool(watched.rows) or watched.job_id in known_arrays
            wrong_cluster = None if siblings_known else await self._wrong_cluster(watched.batch)
            report.problem = report.problem or wrong_cluster
            for index in indices:
                task, account = watched.tasks[index], accounts.get((watched.job_id, index))
                record, ended = records.get(index) or ExitRecord(), None
                if task.final_row or index in final:
                    if _is_settled(watched.batch, task, final.get(index), record, accounting):
                        ended = await self._end_of(watched.batch, index, task, final.get(index), record)
                    report.unsettled |= ended is None and _waited(task) < ACCOUNTING_LAG
                elif (self._accounting_problem or wrong_cluster) and not task.removed:
                    task.since = None  # its silence is no time spent missing
                elif outcome := _if_forgotten(task, account, record, accounting, siblings_known):
                    ended = Ended(outcome)
                if ended:
                    report.changes.append((watched.batch.key, index, ended))
                    del watched.tasks[index]
                    watched.in_doubt.remove(index)
            if not watched.tasks:
                del self._watched[watched.batch.key]
            await _make_way(indices)

    async def _end_of(
        self, batch: Batch, index: int, task: _Task, account: Account | None, record: ExitRecord
    ) -> Ended:
        row, node_trouble = task.final_row, None
        if verdict.was_cancelled_at_launch(row, account, record) and not task.removed:
            witness = row or account
            assert witness and witness.node
            node_trouble = await self._commands.prolog_trouble(self._cluster, witness.node)
        outcome = verdict.from_scheduler(task_id(batch, index), row, account, record, node_trouble)
        if task.removed and outcome.cause == "node_failure" and not record.started_at:
            outcome = replace(outcome, cause="cancelled")  # run as root, our own scancel looks like Slurm's
        if verdict.is_false_start(row, account, record):
            return Ended(verdict.false_start(outcome), is_false_start=True)
        return Ended(outcome)

    async def _wrong_cluster(self, batch: Batch) -> Forbidden | None:
        """An alias in ~/.ssh/config, or SLURM_CONF, may have come to mean another."""
        if not batch.cursor or (name := (await self._commands.configuration(self._cluster)).name) in (
            None,
            batch.cursor,
        ):
            return None
        return Forbidden(
            f"job {batch.external_id} is on cluster {batch.cursor}, but the backend now reaches {name}; "
            "put its `ssh` and `setup` back"
        )

    async def _ask_accounting(
        self, ids: list[str], batches: Collection[_Watched]
    ) -> tuple[dict[tuple[str, int], Account], bool]:
        """The accounts, and whether accounting answered."""
        self._accounting_problem = None
        keys, arrays = {w.job_id: w.batch.key for w in batches}, [w.job_id for w in batches if w.batch.size > 1]
        try:
            return await self._commands.accounts(self._cluster, ids, keys, arrays), True
        except Unreachable as error:
            self._accounting_problem = error
        except NoAccounting:
            pass
        return {}, False


async def _have_left(batches: list[_Watched]) -> dict[_Watched, list[int]]:
    left: dict[_Watched, list[int]] = {}
    for watched in batches:
        if indices := [index for index in watched.in_doubt if watched.tasks[index].has_left]:
            left[watched] = indices
            await _make_way(indices)
    return left


async def _make_way(handled: Collection[int]) -> None:
    """For the event loop's other work, after a large batch."""
    if len(handled) > LARGE:
        await asyncio.sleep(0)


def _waited(task: _Task) -> float:
    if task.since is None:
        task.since = time.time()
    return time.time() - task.since


def _restart_clocks(batches: list[_Watched]) -> None:
    """Time without an answer proves nothing."""
    for watched in batches:
        for index in watched.in_doubt:
            watched.tasks[index].since = None


def _is_settled(batch: Batch, task: _Task, account: Account | None, record: ExitRecord, accounting: bool) -> bool:
    row = task.final_row
    if row and task.in_queue and not task.removed:
        if row.state in _MAY_COME_BACK and _waited(task) < (REQUEUE_ON if row.may_requeue else REQUEUE_OFF):
            return False
        if accounting and row.node and not account and _waited(task) < ACCOUNTING_LAG:
            return False
    witness = row or account
    lacks_record = batch.has_pipelines and witness and witness.state == "COMPLETED" and record.status is None
    return not lacks_record or _waited(task) >= LOST


def _if_forgotten(
    task: _Task, account: Account | None, record: ExitRecord, accounting: bool, siblings_known: bool
) -> Outcome | None:
    """For a task that is not in the queue, and of whose end accounting knows nothing."""
    never_started = record.started_at is None and not (task.row and task.row.node)
    if never_started and task.removed:
        return Outcome(cause="cancelled", started=False)
    if never_started and siblings_known and not account:
        why = "it left the queue without starting while the rest of its array is known, as after `scancel`"
        cancelled = Outcome(cause="cancelled", certainty="probable", evidence=(Evidence("slurm", why),), started=False)
        return cancelled if _waited(task) >= FORGOTTEN else None
    if task.removed or (record.status is not None and not accounting):
        patience = 0
    else:
        patience = STALE_ACCOUNT if account else LOST if record.status is None else FORGOTTEN
    return verdict.from_record(record, task.row) if _waited(task) >= patience else None
