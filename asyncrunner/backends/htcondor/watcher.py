"""Following one schedd's batches: a poll reads what their event logs have gained, and now and then asks the queue.

A batch's stored cursor is where its events begin. After a restart they are read again from there, which rebuilds each
attempt's state exactly, with no need to store progress in step with what it led to.

An event names its job by cluster and proc alone, and two schedds may give out the same cluster id. A batch that finds
another with its id in its log ignores the log from then on, and is followed in the queue and the history.
"""

from collections.abc import Collection
from shlex import quote

from msgspec.structs import replace

from asyncrunner.backends.base import Ended, Observation, Over, PollResult, Queued, Receipt, Unreachable
from asyncrunner.backends.htcondor import events, verdict
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import MOST_READ, Commands
from asyncrunner.backends.htcondor.events import Event, Kind
from asyncrunner.backends.htcondor.machines import NO_MACHINE, shortfall
from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.htcondor.submission import KEY_ATTRIBUTE
from asyncrunner.backends.htcondor.task import Task
from asyncrunner.backends.shell.backend import ClusterWatcher
from asyncrunner.backends.shell.exit_record import UNREADABLE, ExitRecord, unproved
from asyncrunner.backends.tracker import Timer, Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration

POLLS_PER_QUERY = 30
POLLS_PER_QUERY_IN_DOUBT = 3
LOST = 60  # seconds in neither the queue, the log nor the history


class _Watched:
    """A batch's attempts, and how far its event log has been read."""

    def __init__(self, batch: Batch, indices: Collection[int]) -> None:
        offset, _, self.log = (batch.cursor or "0:").partition(":")
        self.offset = int(offset)
        self.batch = batch
        self.tasks = {index: Task() for index in indices}
        self._has_been_submitted = self._is_ambiguous = False

    def hear(self, news: list[Event], utc_offset: int, now: float) -> list[int]:
        """Applies the events that have this batch's cluster id. Returns the tasks that they concern."""
        for event in news:
            if event.kind == Kind.SUBMITTED and event.proc == 0:  # a duplicate has even the same key
                self._is_ambiguous |= self._has_been_submitted or self.batch.key not in event.body
                self._has_been_submitted = True
        ours = [] if self._is_ambiguous else [event for event in news if event.proc in self.tasks]
        for event in ours:
            self.tasks[event.proc].hear(event, self.batch.request, event.time(utc_offset, now))
        return [event.proc for event in ours]


Touched = set[tuple[_Watched, int]]


class Watcher(ClusterWatcher[_Watched]):
    """Follows the batches on one schedd."""

    def __init__(
        self, commands: Commands, settings: HtcondorSettings, schedd: str | None, clock: Clock, news: PollResult
    ) -> None:
        super().__init__(commands.transport, clock, news)
        self._commands = commands
        self._settings = settings
        self._schedd = schedd
        self._touched: Touched = set()  # not yet reported
        self._between_queries = Timer(clock, POLLS_PER_QUERY * settings.poll)
        self._missing: Tracker[Task] = Tracker(clock)  # tasks that are missing, or whose exit record is
        self._stalled: Tracker[Task] = Tracker(clock)
        self._queue_problem: Unreachable | None = None
        self.is_silent = False  # the last query has had no answer, or none yet

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watched[batch.key] = _Watched(batch, indices)
        if self._queue_problem:  # the schedd has taken a batch since, so it may be back
            self.query_soon(polls=0)

    def note_removal(self, key: str, indices: Collection[int]) -> None:
        if watched := self._watched.get(key):
            for index in watched.tasks.keys() & indices:
                watched.tasks[index].removed = True
            self.query_soon()

    async def look(self) -> Unreachable | None:
        batches = list(self._watched.values())  # one that is added meanwhile may not be in the answer
        # The queue is asked before the log is read, so that whatever has left it has its last event there by then.
        queue = await self._ask_queue(batches)
        heard, is_behind = await self._read_logs(batches)
        if queue is not None:
            self._news.strays += self._strays(queue)
        if queue is not None and not is_behind:
            try:
                await self._reconcile(batches, queue, heard)
            except Unreachable as error:
                self._queue_problem = error
        if needs_ads := any(watched.tasks[index].needs_ad for watched, index in heard):
            self.query_soon(polls=0)
        await self._report()
        self._news.unsettled |= is_behind or needs_ads
        return self._queue_problem

    def query_soon(self, polls: int = POLLS_PER_QUERY_IN_DOUBT) -> None:
        self._between_queries.end_within(polls * self._settings.poll)

    async def _ask_queue(self, batches: list[_Watched]) -> list[Ad] | None:
        if self._between_queries.is_running:
            return None
        self._between_queries.start()
        self.is_silent = True
        try:
            queue = await self._commands.queue(self._schedd, f"-constraint {quote(f'{KEY_ATTRIBUTE} =!= undefined')}")
        except Unreachable as error:  # the log still tells of the jobs that run
            self._queue_problem = error
            if batches:
                self.query_soon()
            self._missing.restart()
            self._stalled.restart()
            return None
        self._queue_problem, self.is_silent = None, False
        return queue

    async def _read_logs(self, batches: list[_Watched]) -> tuple[Touched, bool]:
        """The tasks that had events, and whether more is left to read."""
        offsets: dict[str, int] = {}
        for watched in batches:
            offsets[watched.log] = min(watched.offset, offsets.get(watched.log, watched.offset))
        texts, utc_offset = await self._commands.read_logs(offsets) if offsets else ({}, 0)
        heard: Touched = set()
        for log, text in texts.items():
            if not text:
                continue
            readers = [watched for watched in batches if watched.log == log]
            by_cluster: dict[str | None, list[Event]] = {}
            for event in events.parse(text, offsets[log]):
                by_cluster.setdefault(event.cluster, []).append(event)
            end = offsets[log] + (events.whole_part(text) or (len(text) if len(text) == MOST_READ else 0))
            for watched in readers:
                new = [event for event in by_cluster.get(watched.batch.external_id, ()) if event.end > watched.offset]
                heard.update((watched, index) for index in watched.hear(new, utc_offset, self._clock.now()))
                watched.offset = max(watched.offset, end)
        self._touched |= heard
        return heard, any(len(text) == MOST_READ for text in texts.values())

    async def _reconcile(self, batches: list[_Watched], queue: list[Ad], heard: Touched) -> None:
        """Compares tasks with their ads, since events can be missing. A task with a new event is newer than its ad."""
        ads = {(ad.text(KEY_ATTRIBUTE), ad.cluster, ad.proc): ad for ad in queue}
        machines: list[Resources] | None = None
        for watched in batches:
            batch, missing = watched.batch, []
            for index, task in watched.tasks.items():
                if (watched, index) in heard or isinstance(task.seen, Ended):
                    continue
                self._touched.add((watched, index))
                if not (ad := ads.get((batch.key, str(batch.external_id), index))):
                    missing.append(index)
                    continue
                self._missing.forget(task)
                task.compare(ad, batch.request, self._clock.now())
                if task.needs_ad or task.removed:
                    self.query_soon()
                obstacle, most = None, None
                if isinstance(task.seen, Queued) and task.seen.reason:
                    if ad.status == Status.IDLE:
                        machines = await self._commands.machines() if machines is None else machines
                        most = shortfall(batch.request, machines)
                        obstacle = NO_MACHINE if most else None
                    elif task.seen.reason.startswith(verdict.HELD):
                        obstacle = task.seen.reason
                self._note_obstacle(task, obstacle, most or NOTHING)
            if missing:
                await self._find_missing(watched, missing)

    def _note_obstacle(self, task: Task, obstacle: str | None, site_limits: Resources) -> None:
        if not obstacle:
            self._stalled.forget(task)
            return
        task.seen, patience = Queued(obstacle), self._settings.reject_after
        if patience and self._stalled.waited(task) >= patience:
            why = f"it could not start within {format_duration(patience)}: {obstacle}"
            limits = NOTHING if site_limits.gpus == 0 else site_limits  # a try with no GPU would be another job
            task.seen = Over(replace(task.run.outcome(self._clock.now(), "rejected", why), site_limits=limits))

    async def _find_missing(self, watched: _Watched, indices: list[int]) -> None:
        batch, now = watched.batch, self._clock.now()
        missing = constraint(batch.key, str(batch.external_id), indices)
        ads = {ad.proc: ad for ad in await self._commands.history(self._schedd, missing, len(indices))}
        for index in indices:
            task = watched.tasks[index]
            patience = POLLS_PER_QUERY_IN_DOUBT * self._settings.poll if task.removed else LOST
            if index in ads and isinstance(seen := verdict.of_ad(task.run, ads[index], batch.request), Ended):
                task.end(seen.outcome)
            elif self._missing.waited(task) >= patience:
                task.end(task.run.outcome(now, "lost", "it is in neither the queue, the event log nor the history"))
            else:
                self.query_soon()

    async def _report(self) -> None:
        changed: dict[_Watched, list[int]] = {}
        for watched, index in self._touched:
            if watched.tasks[index].seen != watched.tasks[index].shown:
                changed.setdefault(watched, []).append(index)
        wanted = {
            watched.batch.folder: {index for index in indices if _needs_its_record(watched.batch, watched.tasks[index])}
            for watched, indices in changed.items()
        }
        read = await self._records.read(wanted)
        self._touched = set()
        for watched, indices in changed.items():
            folder = watched.batch.folder
            for index in sorted(indices):
                task = watched.tasks[index]
                seen: Observation | None = task.seen
                if index in wanted[folder]:
                    seen = self._with_record(watched.batch, task, read.get(folder, {}).get(index))
                if seen is None:
                    self._touched.add((watched, index))
                    continue
                task.shown = task.seen
                self._news.changes.append((watched.batch.key, index, seen))
                if isinstance(seen, Ended):
                    del watched.tasks[index]
                    self._missing.forget(task)
                    self._stalled.forget(task)
            if not watched.tasks:
                del self._watched[watched.batch.key]
            if not any((watched, index) in self._touched for index in wanted[folder]):
                self._records.forget(folder)

    def _with_record(self, batch: Batch, task: Task, record: ExitRecord | None) -> Over | Ended | None:
        """None while the task waits for its folder to be readable, or for a record that NFS may show late."""
        assert isinstance(task.seen, Over | Ended)
        if record is None and not task.removed:
            return None
        record = record or UNREADABLE
        outcome = verdict.with_record(task.seen.outcome, record)
        # Without a shared file system, only the codes come back.
        is_whole = record.is_whole if self._settings.shared_filesystem else not record.unreadable
        if batch.has_pipelines and not is_whole and unproved(outcome) != outcome:
            if not task.removed and self._missing.waited(task) < LOST:
                return None
            outcome = unproved(outcome)
        return replace(task.seen, outcome=outcome)

    def _strays(self, queue: list[Ad]) -> list[tuple[str, Receipt]]:
        held = {
            (key, Receipt(ad.cluster, ad.schedd))
            for ad in queue
            if ad.status == Status.HELD and (key := ad.text(KEY_ATTRIBUTE))
        }
        ours = {(key, watched.batch.external_id) for key, watched in self._watched.items()}
        return [(key, stray) for key, stray in held if (key, stray.external_id) not in ours]


def constraint(key: str, cluster: str, indices: Collection[int] | None = None) -> str:
    """With the key, because ids start again when a schedd is rebuilt."""
    procs = "" if indices is None else f" && member(ProcId, {{{','.join(map(str, sorted(indices)))}}})"
    return f'ClusterId == {cluster} && {KEY_ATTRIBUTE} =?= "{key}"{procs}'


def _needs_its_record(batch: Batch, task: Task) -> bool:
    outcome = task.seen.outcome if isinstance(task.seen, Ended | Over) else None
    return outcome is not None and (bool(outcome.exit_code) or outcome.cause == "node_failure" or batch.has_pipelines)
