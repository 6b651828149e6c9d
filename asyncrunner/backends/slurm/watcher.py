"""Following the batches on one cluster: one squeue a poll, and sacct only for what has ended."""

import asyncio
import math
from array import array
from collections.abc import Collection, Iterable, Sized
from operator import itemgetter

from msgspec.structs import replace

from asyncrunner.backends.base import Ended, Forbidden, Over, PollResult, Receipt, Unreachable
from asyncrunner.backends.shell.backend import ClusterWatcher
from asyncrunner.backends.shell.exit_record import NO_RECORD, UNREADABLE, ExitRecord, unproved
from asyncrunner.backends.slurm import pending, queue, verdict
from asyncrunner.backends.slurm.commands import Commands, NoAccounting
from asyncrunner.backends.slurm.output import Account, Accounts, QueueRow
from asyncrunner.backends.slurm.releases import RecentReleases
from asyncrunner.backends.tracker import Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.portions import portions
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch

# Seconds for which each condition must last before it is believed.
ACCOUNTING_LAG = 10  # for sacct to show an end. After that squeue's row is used, without a peak
REQUEUE_OFF, REQUEUE_ON = 2, 60  # a preempted job may come back under the same id
FORGOTTEN = 15  # gone from squeue and sacct, but with an exit record or known siblings
LOST = 60  # gone without a trace: an exit record can take this long to show on NFS
STALE_ACCOUNT = 300  # gone from the queue while accounting says that it runs

LARGE, SLICE = 100, 500  # tasks
SETTLED_AT_ONCE = 10_000  # tasks, which bounds the memory that their accounts take
_MAY_COME_BACK = frozenset({"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})


class _Watched:
    """A batch. A task that waits or runs has a place in a few arrays, and no object of its own."""

    def __init__(self, batch: Batch, indices: Collection[int], clock: Clock) -> None:
        assert batch.external_id
        self.batch = batch
        self.job_id = batch.external_id
        self.listing = queue.Listing(batch.size)
        self.is_live = bytearray(batch.size)  # by task: its end has not been reported
        for index in indices:
            self.is_live[index] = True
        self.shown = array("q", [0]) * batch.size  # the hash of what was last reported
        self.granted: list[Resources | None] = [None] * batch.size  # if it was last seen with a node
        self.left: dict[int, QueueRow | None] = {}  # the tasks that have ended, with their last row, or are missing
        self.removed: set[int] = set()
        self.tasks_left: Tracker[int] = Tracker(clock)
        self.reasons: Tracker[str] = Tracker(clock)  # the doubtful ones for which tasks are pending

    def still_there(self, indices: Iterable[int]) -> list[int]:
        """Those of the tasks that have not ended, left the queue or been cancelled by us."""
        return [i for i in indices if self.is_live[i] and i not in self.left and i not in self.removed]


def task_id(batch: Batch, index: int) -> str:
    return f"{batch.external_id}_{index}" if batch.size > 1 else str(batch.external_id)


class Watcher(ClusterWatcher[_Watched]):
    """Follows the batches on one Slurm cluster."""

    def __init__(
        self, commands: Commands, cluster: str | None, reject_after: float | None, clock: Clock, news: PollResult
    ) -> None:
        super().__init__(commands.transport, clock, news)
        self._commands = commands
        self._cluster = cluster
        self._reject_after = reject_after
        self._last_ran = -math.inf  # when any job of the user was last seen running
        self._accounting_problem: Unreachable | None = None
        self._has_accounting = False  # it answered the last question
        self._last_answer: int | None = None  # the hash of squeue's last answer
        self._held: list[queue.Identity] = []
        self.releases = RecentReleases(commands, cluster, clock)

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watched[batch.key] = _Watched(batch, indices, self._clock)

    def has_seen(self, key: str) -> bool:
        return key in self._watched and self._watched[key].listing.has_any

    def has_lane(self, lane: str) -> bool:
        return any(watched.batch.placement.lane == lane for watched in self._watched.values())

    def note_removal(self, key: str, indices: Collection[int]) -> None:
        if watched := self._watched.get(key):
            watched.removed.update(indices)

    async def look(self) -> Unreachable | None:
        asked_at = self._clock.monotonic()
        batches = list(self._watched.values())  # one that is added meanwhile may not be in this answer
        await self._read_queue(batches, asked_at)
        self._news.strays += [
            (key, Receipt(job_id, self._cluster))
            for key, job_id in self._held
            if not (key in self._watched and self._watched[key].job_id == job_id)
        ]
        await self._find_hopeless(batches)
        await self._find_held_again(asked_at)
        had_problem, self._accounting_problem, problem = self._accounting_problem, None, None
        groups = _in_groups([watched for watched in batches if watched.left])
        for group in groups:
            problem = await self._settle(group) or problem
        for watched in batches:
            is_held = (watched.batch.key, watched.job_id) in self._held and watched.batch.key in self._watched
            if not (watched.left or is_held):
                self._records.forget(watched.batch.folder)  # none of its records is wanted, so it is no outage
        if had_problem and batches and not groups:
            await self._ask_accounting([batches[0].job_id], ())  # only to learn when accounting is back
        return problem or self._accounting_problem

    async def _read_queue(self, batches: list[_Watched], asked_at: float) -> None:
        try:
            answer = await self._commands.whole_queue(self._cluster)
        except Unreachable:
            for watched in batches:
                watched.tasks_left.restart()
                watched.reasons.restart()
            raise
        await _yield_if_large(answer)  # it may have many megabytes, so each pass over it takes a while
        if b"|RUNNING|" in answer or b"|SUSPENDED|" in answer:
            self._last_ran = asked_at
        await _yield_if_large(answer)
        if hash(answer) != self._last_answer or any(watched.listing.is_new for watched in batches):
            self._last_answer = None
            known = {(watched.batch.key, watched.job_id): watched.listing for watched in batches}
            changed, self._held = await asyncio.to_thread(queue.compare, answer, known)
            for (key, _), lines in changed.items():
                watched = self._watched[key]
                for rows in portions(watched.listing.update(lines, answer), SLICE):
                    self._note_rows(watched, rows)
                    await _yield_if_large(rows)
            self._last_answer = hash(answer)

    def _note_rows(self, watched: _Watched, rows: Iterable[tuple[int, QueueRow | None]]) -> None:
        for index, row in rows:
            if not watched.is_live[index]:
                continue
            if row is None:
                watched.left.setdefault(index, None)
            elif row.is_final:
                watched.left[index], watched.shown[index] = row, 0
            else:
                if index in watched.left:
                    del watched.left[index]
                    watched.tasks_left.forget(index)
                watched.granted[index] = row.granted if row.node else None
                seen = verdict.progress(row)
                if hash(seen) != watched.shown[index]:
                    watched.shown[index] = hash(seen)
                    self._news.changes.append((watched.batch.key, index, seen))

    async def _find_hopeless(self, batches: list[_Watched]) -> None:
        for watched in batches:
            doubtful = {mark: row for mark, row in watched.listing.without_node.items() if pending.is_doubtful(row)}
            watched.reasons.keep_only({row.reason for row in doubtful.values()})
            for mark, row in doubtful.items():
                if (waited := watched.reasons.waited(row.reason)) < pending.patience(row):
                    continue
                limits, idle = await self._commands.limits(self._cluster), self._clock.monotonic() - self._last_ran
                if outcome := pending.rejection(row, limits, waited, idle, self._reject_after):
                    hopeless = watched.still_there(watched.listing.tasks_with(mark))
                    self._news.changes += [(watched.batch.key, index, Over(outcome)) for index in hopeless]
                    await _yield_if_large(hopeless)

    async def _find_held_again(self, asked_at: float) -> None:
        """Ends batches whose release was forgotten. Releasing them again could drain a node that had started one."""
        held = {(key, job_id): self._watched[key].listing for key, job_id in self._held if self.has_seen(key)}
        for key in await self.releases.forgotten(held, asked_at):
            if watched := self._watched.get(key):
                folder, waiting = watched.batch.folder, watched.still_there(range(watched.batch.size))
                for index, record in (await self._records.read({folder: waiting})).get(folder, {}).items():
                    self._news.changes.append((key, index, Over(verdict.after_a_crash(record))))

    async def _settle(self, batches: list[_Watched]) -> Unreachable | None:
        """Reports each task that has ended or left the queue, once its outcome is known."""
        ids: list[str] = []
        for watched in batches:
            # A task that never started is found only under its array's id.
            by_task = len(watched.left) < watched.batch.size and all(row and row.node for row in watched.left.values())
            ids += [task_id(watched.batch, index) for index in watched.left] if by_task else [watched.job_id]
        accounts = await self._ask_accounting(ids, batches)
        known_arrays = set(map(itemgetter(0), accounts))
        wanted = {watched.batch.folder: _need_records(watched, accounts) for watched in batches}
        read, problem = await self._records.read(wanted), None
        for watched in batches:
            left, folder = watched.left.copy(), watched.batch.folder
            records = read.get(folder) or dict.fromkeys(watched.removed.intersection(wanted[folder]), UNREADABLE)
            for index in set(wanted[folder]).difference(records):  # they wait for their folder
                watched.tasks_left.forget(index)
                del left[index]
            siblings_known = watched.listing.has_any or watched.job_id in known_arrays
            wrong_cluster = None if siblings_known else await self._wrong_cluster(watched.batch)
            problem = problem or wrong_cluster
            is_unheard = bool(self._accounting_problem or wrong_cluster)
            for indices in portions(left, SLICE):
                for index in indices:
                    account, record = accounts.get((watched.job_id, index)), records.get(index, NO_RECORD)
                    final = account if account and account.is_final else None
                    if left[index] or final:
                        if ended := await self._end_of(watched, index, final, record):
                            self._report(watched, index, ended, record)
                    elif is_unheard and index not in watched.removed:
                        watched.tasks_left.forget(index)  # time without an answer does not count as missing
                    elif outcome := self._if_forgotten(watched, index, account, record, siblings_known):
                        self._report(watched, index, Ended(outcome), record)
                await _yield_if_large(indices)
            watched.left = dict(watched.left)  # a dict does not shrink by itself
            watched.tasks_left.keep_only(watched.left)
        return problem

    def _report(self, watched: _Watched, index: int, ended: Ended, record: ExitRecord) -> None:
        if record.unreadable or (watched.batch.has_pipelines and not record.is_whole):
            ended = replace(ended, outcome=unproved(ended.outcome))
        self._news.changes.append((watched.batch.key, index, ended))
        del watched.left[index]
        watched.is_live[index] = False
        if True not in watched.is_live:
            del self._watched[watched.batch.key]

    async def _end_of(self, watched: _Watched, index: int, account: Account | None, record: ExitRecord) -> Ended | None:
        """For a task that the queue or accounting shows ended. None while more may yet be learned."""
        row, is_removed, node_trouble = watched.left[index], index in watched.removed, None
        if patience := self._patience(watched, index, account, record):
            waited = watched.tasks_left.waited(index)
            if waited < patience:
                self._news.unsettled |= waited < ACCOUNTING_LAG
                return None
        if verdict.was_cancelled_at_launch(row, account, record) and not is_removed:
            witness = row or account
            assert witness and witness.node
            node_trouble = await self._commands.prolog_trouble(self._cluster, witness.node)
        outcome = verdict.from_scheduler(task_id(watched.batch, index), row, account, record, node_trouble)
        if is_removed and outcome.cause == "node_failure" and not record.started_at:
            outcome = replace(outcome, cause="cancelled")  # run as root, our own scancel looks like Slurm's
        if verdict.is_false_start(row, account, record):
            return Ended(verdict.false_start(outcome), is_false_start=True)
        return Ended(outcome)

    def _patience(self, watched: _Watched, index: int, account: Account | None, record: ExitRecord) -> float:
        """How long a task must have been seen ended before that is reported."""
        row = watched.left[index]
        witness = row or account
        if watched.batch.has_pipelines and witness and witness.state == "COMPLETED" and not record.is_whole:
            return LOST
        if not (row and watched.listing.marks[index]) or index in watched.removed:
            return 0
        lag = ACCOUNTING_LAG if self._has_accounting and row.node and not account else 0
        return max(lag, REQUEUE_ON if row.may_requeue else REQUEUE_OFF) if row.state in _MAY_COME_BACK else lag

    def _if_forgotten(
        self, watched: _Watched, index: int, account: Account | None, record: ExitRecord, siblings_known: bool
    ) -> Outcome | None:
        """For a task that is not in the queue, and of whose end accounting knows nothing."""
        waited, granted, is_removed = watched.tasks_left.waited(index), watched.granted[index], index in watched.removed
        never_started = record.started_at is None and granted is None
        if never_started and is_removed:
            return Outcome(cause="cancelled", started=False)
        if never_started and siblings_known and not account and not record.unreadable:
            return verdict.cancelled_unseen() if waited >= FORGOTTEN else None
        if is_removed or (record.status is not None and not self._has_accounting):
            patience = 0
        else:
            patience = STALE_ACCOUNT if account else LOST if record.status is None else FORGOTTEN
        return verdict.from_record(record, granted) if waited >= patience else None

    async def _wrong_cluster(self, batch: Batch) -> Forbidden | None:
        """An alias in ~/.ssh/config, or SLURM_CONF, may now lead to another cluster than the batch's."""
        name = (await self._commands.configuration(self._cluster)).name if batch.cursor else None
        if name in (None, batch.cursor):
            return None
        return Forbidden(
            f"job {batch.external_id} is on cluster {batch.cursor}, but the backend now reaches {name}; "
            "put its `ssh` and `setup` back"
        )

    async def _ask_accounting(self, ids: list[str], batches: Collection[_Watched]) -> Accounts:
        """After one failure, accounting is not asked again in the same poll."""
        keys, arrays = {w.job_id: w.batch.key for w in batches}, [w.job_id for w in batches if w.batch.size > 1]
        accounts = None
        try:
            if not self._accounting_problem:
                accounts = await self._commands.accounts(self._cluster, ids, keys, arrays)
        except Unreachable as error:
            self._accounting_problem = error
        except NoAccounting:
            pass
        self._has_accounting = accounts is not None
        return accounts or {}


def _in_groups(batches: list[_Watched]) -> list[list[_Watched]]:
    groups: list[list[_Watched]] = []
    room = 0
    for watched in batches:
        if room <= 0:
            groups.append([])
            room = SETTLED_AT_ONCE
        groups[-1].append(watched)
        room -= len(watched.left)
    return groups


def _need_records(watched: _Watched, accounts: Accounts) -> list[int]:
    if watched.batch.has_pipelines:
        return list(watched.left)
    return [i for i, row in watched.left.items() if verdict.needs_its_record(row, accounts.get((watched.job_id, i)))]


async def _yield_if_large(handled: Sized) -> None:
    """Lets the event loop run, after handling many items."""
    if len(handled) > LARGE:
        await asyncio.sleep(0)
