"""Following attempts through two watches. A poll looks only at what they have brought, and at what is stalled.

An attempt whose Pod has ended is reported as over. Once that is stored, the engine asks for its removal: the log is
kept and the Job deleted. It has ended when both the Job and the Pod are gone.
"""

import asyncio
import re
import time
from collections import defaultdict

from msgspec.structs import replace

from asyncrunner.backends.base import (
    DuplicateWatch,
    Ended,
    Observation,
    Over,
    PollResult,
    Queued,
    Receipt,
    Running,
    Unreachable,
)
from asyncrunner.backends.kubernetes import limits, obstacles, suspension, verdict
from asyncrunner.backends.kubernetes.api import Api, pods_of
from asyncrunner.backends.kubernetes.manifest import KEY_LABEL, job_name
from asyncrunner.backends.kubernetes.mirror import Mirror
from asyncrunner.backends.kubernetes.objects import Job, Pod
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.model.outcome import Evidence, Outcome, refusal
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration

WATCH_LAG = 3  # seconds by which one watch may trail the other, or a request
POLLS_PER_LOOK = 40  # at the attempts that have not started, and at the Events that say why
_IMAGE_TROUBLE = re.compile("ErrImage|ImagePull")
_SUSPENDED = Evidence("job", "it was suspended while it ran")


class Trace:
    """What the watches have shown under one key."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self.pods: dict[str, Pod] = {}  # by uid. There is one, unless the Job controller has slipped
        self.outcome: Outcome | None = None
        self.withdrawal: Outcome | None = None  # of a Pod whose Job was suspended or deleted, until we know which
        self.obstacle: str | None = None
        self.is_swept = False  # all has been deleted that we may delete


class _Task:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.shown: Observation = Queued()
        self.waiting_since = time.time()
        self.stalled_since: float | None = None
        self.in_doubt_since: float | None = None


class Watcher:
    def __init__(self, api: Api, settings: KubernetesSettings) -> None:
        self._api = api
        self._settings = settings
        self._mirrors = Mirror(api, Job, "jobs", self._job_changed), Mirror(api, Pod, "pods", self._pod_changed)
        self._running: list[asyncio.Task[None]] = []
        self.traces: dict[str, Trace] = defaultdict(Trace)
        self._tasks: dict[str, _Task] = {}
        self._touched: set[str] = set()
        self._next_look = 0.0
        self._warnings: dict[str, str] = {}
        self._stopped: tuple[float, set[str]] = 0, set()
        self._last_ran = 0.0  # when any attempt of ours was last seen running
        self.duplicates = DuplicateWatch()

    @property
    def is_idle(self) -> bool:
        return not self._tasks and self.duplicates.is_over

    @property
    def is_current(self) -> bool:
        return all(mirror.is_current for mirror in self._mirrors)

    def start(self) -> None:
        self._running = self._running or [asyncio.create_task(m.run(), name="asyncrunner watch") for m in self._mirrors]

    def watch(self, batch: Batch) -> None:
        self._tasks[batch.key] = _Task(batch)
        self._touched.add(batch.key)
        self.start()

    def note_sweep(self, key: str) -> None:
        if key in self._tasks:
            self.traces[key].is_swept = True
            self._touched.add(key)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def poll(self) -> PollResult:
        self.start()
        report = PollResult(problem=next(filter(None, (mirror.problem for mirror in self._mirrors)), None))
        if not self.is_current:
            for task in self._tasks.values() if report.problem else ():
                task.stalled_since = task.in_doubt_since = None  # time without an answer proves nothing
            return report
        try:
            await self._look_around(report)
            for key in self._touched & self._tasks.keys():
                self._touched.discard(key)
                try:
                    self._show(key, await self._observe(key), report)
                except BaseException:
                    self._touched.add(key)
                    raise
        except Unreachable as error:
            report.problem = error
        self._touched &= self._tasks.keys()
        return report

    def _job_changed(self, job: Job, is_gone: bool) -> None:
        key = job.metadata.labels.get(KEY_LABEL, "")
        self.traces[key].job = None if is_gone else job
        self._touch(key)

    def _pod_changed(self, pod: Pod, is_gone: bool) -> None:
        trace = self.traces[key := pod.metadata.labels.get(KEY_LABEL, "")]
        # Judged at first sight: it may be deleted within the second, and would then look cancelled.
        # One that is merely missing from a new list comes with an old status, and its Job knows better.
        if trace.outcome is None and verdict.is_withdrawn(pod):
            trace.withdrawal = verdict.of_pod(pod)
        elif trace.outcome is None and (verdict.has_ended(pod) or (is_gone and pod.metadata.deletion_timestamp)):
            trace.outcome = verdict.of_pod(pod, trace.obstacle)
        if is_gone:
            trace.pods.pop(pod.metadata.uid, None)
        else:
            trace.pods[pod.metadata.uid] = pod
        self._touch(key)

    def _touch(self, key: str) -> None:
        trace = self.traces[key]
        if key in self._tasks:
            self._touched.add(key)
        elif not (trace.job or trace.pods):
            del self.traces[key]

    async def _look_around(self, report: PollResult) -> None:
        now, interval = time.time(), POLLS_PER_LOOK * self._settings.poll
        if 0 < self._next_look - now <= interval:
            return
        waiting = [key for key, task in self._tasks.items() if isinstance(task.shown, Queued)]
        if any(now - self._tasks[key].waiting_since > interval / 2 and self._is_unexplained(key) for key in waiting):
            self._warnings = await obstacles.latest_warnings(self._api)
        self._next_look = now + interval
        self._touched.update(waiting)
        if any(isinstance(task.shown, Running) for task in self._tasks.values()):
            self._last_ran = now
        for key, trace in self.traces.items():
            if key not in self._tasks and trace.job and (trace.job.spec.suspend or suspension.queue_of(trace.job)):
                report.strays.append((key, Receipt(job_name(key))))

    def _is_unexplained(self, key: str) -> bool:
        return all(verdict.progress(pod) == Queued() for pod in self.traces[key].pods.values())

    async def _observe(self, key: str) -> Observation | None:
        task, trace, now = self._tasks[key], self.traces[key], time.time()
        if trace.withdrawal:
            await self._explain_withdrawal(key, trace)
        live = [pod for pod in trace.pods.values() if not verdict.has_ended(pod)]
        if trace.job is None and not live and not any(pod.metadata.owner_references for pod in trace.pods.values()):
            if trace.outcome:
                return Over(trace.outcome) if trace.pods and not trace.is_swept else Ended(trace.outcome)
            if not self._has_waited(key, task) or await self._is_there(key):
                return None
            if task.shown == Queued() and not trace.obstacle:
                return Ended(Outcome(cause="lost", evidence=(Evidence("job", "it is gone, and left no result"),)))
            return Ended(Outcome(cause="cancelled", evidence=(Evidence("job", "it was deleted"),), started=False))
        if trace.outcome:
            return Over(trace.outcome)
        if live:
            seen = verdict.progress(live[0])
            if isinstance(seen, Running):
                self._last_ran = now
                return seen
            return self._stalled(task, trace, seen.reason or obstacles.warning_for(live[0], self._warnings))
        if trace.job is None:  # its Pod has ended, and is about to go too
            return None
        return await self._without_pod(key, trace.job)

    async def _explain_withdrawal(self, key: str, trace: Trace) -> None:
        """A suspended Job is given up at once. If it were resumed, the same attempt would start again in a new Pod."""
        # The server is asked, since the watch of Jobs may not have brought a deletion yet.
        is_suspended = _is_kept(trace.job) and _is_kept(await self._api.get(Job, f"jobs/{job_name(key)}"))
        assert trace.withdrawal
        if is_suspended:
            if trace.withdrawal.started:  # else nothing is lost, and it can wait to be resumed
                trace.outcome = replace(trace.withdrawal, cause="preempted", evidence=(_SUSPENDED,))
            trace.withdrawal = None
        elif all(map(verdict.has_ended, trace.pods.values())):
            trace.outcome, trace.withdrawal = trace.outcome or trace.withdrawal, None

    async def _without_pod(self, key: str, job: Job) -> Observation | None:
        task, trace = self._tasks[key], self.traces[key]
        if outcome := verdict.of_job(job):
            if not self._has_waited(key, task):
                return None
            # A command that traps SIGTERM and exits 0 completes its Job too.
            if outcome.cause in (None, "lost") and job_name(key) in await self._stopped_jobs():
                stopped = Evidence("event", "its Pod was told to stop, and was gone before it could be seen why")
                return Over(Outcome(cause="cancelled", certainty="probable", evidence=(stopped,)))
            return Over(outcome)
        if job.spec.suspend:
            if not suspension.is_as_created(job) and job_name(key) in await self._stopped_jobs():
                return Over(Outcome(cause="preempted", evidence=(_SUSPENDED,)))
            trace.obstacle = task.stalled_since = None
            is_our_hold = suspension.is_held(job) and time.time() - task.waiting_since <= WATCH_LAG
            return Queued(None if is_our_hold else suspension.reason(job))
        warning = self._warnings.get(job.metadata.uid)
        if warning and limits.forbid_for_good(warning):
            return Over(refusal("pod", limits.with_advice(warning), limits.named_in(warning, task.batch.request)))
        return self._stalled(task, trace, warning)

    def _has_waited(self, key: str, task: _Task) -> bool:
        task.in_doubt_since = task.in_doubt_since or time.time()
        self._touched.add(key)
        return time.time() - task.in_doubt_since >= WATCH_LAG

    async def _stopped_jobs(self) -> set[str]:
        if abs(time.time() - self._stopped[0]) > 1:  # a burst shares one list
            names = await obstacles.stopped_jobs(self._api)
            self._stopped = time.time(), names
        return self._stopped[1]

    async def _is_there(self, key: str) -> bool:
        """Asks the server itself, since a watch that trails far behind looks no different."""
        self._tasks[key].in_doubt_since = None
        if await self._api.get(Job, f"jobs/{job_name(key)}"):
            return True
        return bool(await pods_of(self._api, key))

    def _stalled(self, task: _Task, trace: Trace, obstacle: str | None) -> Queued | Over:
        now, patience = time.time(), self._settings.reject_after
        task.in_doubt_since = None
        if obstacle is None:
            if not _IMAGE_TROUBLE.match(trace.obstacle or ""):  # which shows no reason between two tries
                trace.obstacle = task.stalled_since = None
            return Queued(trace.obstacle)
        is_crowded = limits.may_be_crowding(obstacle)
        # While our own attempts take up room, this one may only have to wait its turn.
        is_our_crowd = is_crowded and now - self._last_ran < 2 * POLLS_PER_LOOK * self._settings.poll
        if is_our_crowd or is_crowded != limits.may_be_crowding(trace.obstacle or ""):
            task.stalled_since = None
        trace.obstacle, task.stalled_since = obstacle, task.stalled_since or now
        if patience and now - task.stalled_since >= patience and not obstacle.startswith("SchedulingGated"):
            why = f"it could not start within {format_duration(patience)}: {obstacle}"
            trace.outcome = refusal("pod", why, limits.named_in(obstacle, task.batch.request))
            return Over(trace.outcome)
        return Queued(obstacle)

    def _show(self, key: str, seen: Observation | None, report: PollResult) -> None:
        task = self._tasks[key]
        if seen is None or seen == task.shown:
            return
        task.shown = seen
        report.changes.append((key, 0, seen))
        if isinstance(seen, Over):
            self.traces[key].outcome = seen.outcome
        if isinstance(seen, Ended):
            del self._tasks[key]
            self.traces.pop(key)


def _is_kept(job: Job | None) -> bool:
    return job is not None and job.metadata.deletion_timestamp is None
