"""Following attempts through two watches. A poll looks only at what they have brought, and at what is stalled.

An attempt whose Pod has ended is reported as over. Once that is stored, the engine asks for its removal: the log is
kept and the Job deleted. It has ended when both the Job and the Pod are gone.
"""

import asyncio
import re
from collections import defaultdict

from msgspec.structs import replace

from asyncrunner.backends.base import (
    Ended,
    Observation,
    Over,
    PollResult,
    Queued,
    Receipt,
    Running,
    Unreachable,
    cancel_all,
)
from asyncrunner.backends.kubernetes import limits, obstacles, suspension, verdict
from asyncrunner.backends.kubernetes.api import Api, pods_of
from asyncrunner.backends.kubernetes.manifest import KEY_LABEL, job_name
from asyncrunner.backends.kubernetes.mirror import Mirror
from asyncrunner.backends.kubernetes.objects import Job, Pod
from asyncrunner.backends.kubernetes.settings import DEFAULT_REJECT_AFTER, KubernetesSettings
from asyncrunner.backends.tracker import DUPLICATE_WATCH, Timer, Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Evidence, Outcome, refusal
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration

WATCH_LAG = 3  # seconds by which one watch may trail the other, or a request
POLLS_PER_LOOK = 40  # between checks of the attempts that have not started, and of the Events that say why
_IMAGE_TROUBLE = re.compile("ErrImage|ImagePull")
_FULL_NODES = re.compile("Insufficient |Too many pods|free ports|anti-affinity")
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
    """An attempt that is watched, and what was last reported of it."""

    def __init__(self, batch: Batch, now: float) -> None:
        self.batch = batch
        self.shown: Observation = Queued()
        self.waiting_since = now


class Watcher:
    """Turns what the watches of Jobs and Pods bring into observations."""

    def __init__(self, api: Api, settings: KubernetesSettings, clock: Clock) -> None:
        self._clock = clock
        self._api = api
        self._settings = settings
        self._mirrors = Mirror(api, Job, "jobs", self._job_changed), Mirror(api, Pod, "pods", self._pod_changed)
        self._running: list[asyncio.Task[None]] = []
        self.traces: dict[str, Trace] = defaultdict(Trace)
        self._tasks: dict[str, _Task] = {}
        self._touched: dict[str, None] = {}  # in order: one whose request fails goes to the back
        self._news = PollResult()
        self._between_looks = Timer(clock, POLLS_PER_LOOK * settings.poll)
        self._warnings: dict[str, str] = {}
        self._stopped: set[str] = set()
        self._stopped_is_fresh = Timer(clock, 1)  # so that a burst shares one list
        # Runs while any attempt of ours has run recently.
        self._ran_lately = Timer(clock, 2 * POLLS_PER_LOOK * settings.poll)
        self._in_doubt: Tracker[_Task] = Tracker(clock)
        self._obstructed: Tracker[_Task] = Tracker(clock)
        self.duplicates = Timer(clock, DUPLICATE_WATCH)

    @property
    def is_idle(self) -> bool:
        return not (self._tasks or self._news.changes or self.duplicates.is_running)

    @property
    def is_current(self) -> bool:
        return all(mirror.is_current for mirror in self._mirrors)

    def start(self) -> None:
        self._running = self._running or [asyncio.create_task(m.run(), name="asyncrunner watch") for m in self._mirrors]

    def watch(self, batch: Batch) -> None:
        self._tasks[batch.key] = _Task(batch, self._clock.monotonic())
        self._touched[batch.key] = None
        self.start()

    def has_no_node(self, key: str) -> bool:
        """Whether no node can take the Pod. Small nodes look like full ones, so those count only after a long wait."""
        task, obstacle = self._tasks.get(key), self.traces[key].obstacle if key in self.traces else None
        if not (task and obstacle and obstacle.startswith("Unschedulable")):
            return False
        patience = (self._settings.reject_after or DEFAULT_REJECT_AFTER) / 2
        return not _FULL_NODES.search(obstacle) or self._obstructed.waited(task) >= patience

    def note_sweep(self, key: str) -> None:
        if key in self._tasks:
            self.traces[key].is_swept = True
            self._touched[key] = None

    async def close(self) -> None:
        await cancel_all(self._running)

    async def poll(self) -> PollResult:
        self.start()
        self._news.problem = next(filter(None, (mirror.problem for mirror in self._mirrors)), None)
        if not self.is_current:
            if self._news.problem:
                self._in_doubt.restart()
                self._obstructed.restart()
            return self._news.take()
        try:
            for key in list(self._touched):
                del self._touched[key]
                try:
                    self._show(key, await self._observe(key))
                except BaseException:
                    self._touched[key] = None
                    raise
            await self._look_around()  # last, so that Events that cannot be read hold up nothing
        except Unreachable as error:
            self._news.problem = error
        return self._news.take()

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
            self._touched[key] = None
        elif not (trace.job or trace.pods):
            del self.traces[key]

    async def _look_around(self) -> None:
        if self._between_looks.is_running:
            return
        now, interval = self._clock.monotonic(), POLLS_PER_LOOK * self._settings.poll
        waiting = [key for key, task in self._tasks.items() if isinstance(task.shown, Queued)]
        if any(now - self._tasks[key].waiting_since > interval / 2 and self._is_unexplained(key) for key in waiting):
            self._warnings = await obstacles.latest_warnings(self._api)
        self._between_looks.start()
        self._touched |= dict.fromkeys(waiting)
        if any(isinstance(task.shown, Running) for task in self._tasks.values()):
            self._ran_lately.start()
        for key, trace in self.traces.items():
            if key not in self._tasks and trace.job and (trace.job.spec.suspend or suspension.queue_of(trace.job)):
                self._news.strays.append((key, Receipt(job_name(key))))

    def _is_unexplained(self, key: str) -> bool:
        return all(verdict.progress(pod) == Queued() for pod in self.traces[key].pods.values())

    async def _observe(self, key: str) -> Observation | None:
        task, trace = self._tasks[key], self.traces[key]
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
                self._ran_lately.start()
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
            trace.obstacle = None
            self._obstructed.forget(task)
            is_our_hold = suspension.is_held(job) and self._clock.monotonic() - task.waiting_since <= WATCH_LAG
            return Queued(None if is_our_hold else suspension.reason(job))
        warning = self._warnings.get(job.metadata.uid)
        if warning and limits.forbid_for_good(warning):
            return Over(refusal("pod", limits.with_advice(warning), limits.named_in(warning, task.batch.request)))
        return self._stalled(task, trace, warning)

    def _has_waited(self, key: str, task: _Task) -> bool:
        self._touched[key] = None
        return self._in_doubt.waited(task) >= WATCH_LAG

    async def _stopped_jobs(self) -> set[str]:
        if not self._stopped_is_fresh.is_running:
            self._stopped = await obstacles.stopped_jobs(self._api)
            self._stopped_is_fresh.start()
        return self._stopped

    async def _is_there(self, key: str) -> bool:
        """Asks the server itself, since a watch that trails far behind looks no different."""
        self._in_doubt.forget(self._tasks[key])
        if await self._api.get(Job, f"jobs/{job_name(key)}"):
            return True
        return bool(await pods_of(self._api, key))

    def _stalled(self, task: _Task, trace: Trace, obstacle: str | None) -> Queued | Over:
        self._in_doubt.forget(task)
        if obstacle is None:
            if not _IMAGE_TROUBLE.match(trace.obstacle or ""):  # a failing image pull shows no reason between tries
                trace.obstacle = None
                self._obstructed.forget(task)
            return Queued(trace.obstacle)
        is_crowded = limits.may_be_crowding(obstacle)
        # While our own attempts take up room, this one may only have to wait its turn.
        is_our_crowd = is_crowded and self._ran_lately.is_running
        if is_our_crowd or is_crowded != limits.may_be_crowding(trace.obstacle or ""):
            self._obstructed.forget(task)
        trace.obstacle, patience = obstacle, self._settings.reject_after
        if patience and self._obstructed.waited(task) >= patience and not obstacle.startswith("SchedulingGated"):
            why = f"it could not start within {format_duration(patience)}: {obstacle}"
            trace.outcome = refusal("pod", why, limits.named_in(obstacle, task.batch.request))
            return Over(trace.outcome)
        return Queued(obstacle)

    def _show(self, key: str, seen: Observation | None) -> None:
        task = self._tasks[key]
        if seen is None or seen == task.shown:
            return
        task.shown = seen
        self._news.changes.append((key, 0, seen))
        if isinstance(seen, Over):
            self.traces[key].outcome = seen.outcome
        if isinstance(seen, Ended):
            del self._tasks[key]
            self._touched.pop(key, None)
            self.traces.pop(key)
            self._in_doubt.forget(task)
            self._obstructed.forget(task)


def _is_kept(job: Job | None) -> bool:
    return job is not None and job.metadata.deletion_timestamp is None
