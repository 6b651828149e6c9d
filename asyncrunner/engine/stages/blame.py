"""Puts a failure down to its node, if that is where the fault lies.

The first jobs that a bad node fails look like any others. Once they are reported as failed, a workflow may act on that,
and it is too late to run them again. So a plain error is held briefly, if other attempts may soon show the cause.
"""

import logging
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.outcome import Diagnosis, Evidence
from asyncrunner.model.records import BadNode
from asyncrunner.model.state import JobState, Step
from asyncrunner.model.units import format_duration
from asyncrunner.policy import lifecycle, nodes, rules
from asyncrunner.policy.nodes import Ledger, Running

log = logging.getLogger("asyncrunner")

POLLS_IN_DOUBT = 6
MOST_SLOTS_LENT = 5  # for each node

# In seconds.
USUAL_DOUBT = 60  # or POLLS_IN_DOUBT, if those take longer
FOR_OTHERS_TO_START = 10
LONGEST_TO_OUTLIVE = 600  # to wait for other jobs to run well past the point where one failed
BETWEEN_LOOKS = 1
PAUSE_FOR_EACH_JOB = 2e-5  # between reviews, since each looks at all jobs in memory


class _Doubt(Struct):
    job: JobState
    diagnosis: Diagnosis
    node: str
    since: float  # on the monotonic clock
    is_shown: bool = False
    has_lent_slot: bool = False


class BlameStage(Worker):
    """On a backend with `avoid_bad_nodes`, every diagnosis passes through this stage."""

    def __init__(
        self, name: str, ledger: Ledger, poll_s: float, live: LiveJobs, show: Callable[[list[BadNode]], None]
    ) -> None:
        super().__init__(live)
        self._name = name
        self._ledger = ledger
        self._poll_s = poll_s
        self._show = show
        self._shown = dict(ledger.avoided)
        self._doubts: list[_Doubt] = []
        self._not_before = 0.0

    def take(self, job: JobState, diagnosis: Diagnosis) -> None:
        node, cause = nodes.node_of(job.attempt), diagnosis.cause
        if node and cause is None:
            self._ledger.note_success(job, node)
        elif node and cause in nodes.POSSIBLE_NODE_FAULTS and not (job.cancelling or job.attempt.was_interrupted):
            self._ledger.note_failure(job, node)
            self.wake()
            if cause == "error":
                self._doubts.append(_Doubt(job, diagnosis, node, self._clock.monotonic()))
                return
        self._live.apply(job, lifecycle.diagnosed, diagnosis)

    async def turn(self) -> float | None:
        if (wait := self._not_before - self._clock.monotonic()) > INSTANT:
            return wait
        self._not_before = self._clock.monotonic() + PAUSE_FOR_EACH_JOB * len(self._live.jobs)
        doubts, self._doubts = self._doubts, []
        ours = [job for job in self._live.jobs.values() if job.plan.placement and self._is_ours(job)]
        started = (job for job in ours if job.step is Step.WATCH and job.state == "running")
        running = Running(started, self._clock.now() - self._poll_s)
        self._ledger.review(running, self._clock.now())
        doubted = {each.job.name for each in doubts}
        ending = {job.attempt.node for job in ours if job.step is Step.DIAGNOSE and job.name not in doubted}
        more_will_start = any(job.state in ("waiting", "queued") and job.step is not Step.RESOLVE for job in ours)
        outlook: dict[tuple[str | None, str, int], float] = {}

        def settle(doubt: _Doubt) -> None:
            if (kind := (doubt.job.tool, doubt.node, round(doubt.job.attempt.seconds_running))) not in outlook:
                outlook[kind] = self._patience(*kind, running, ending, more_will_start)
            self._settle(doubt, outlook[kind])

        await self._live.in_slices(doubts, settle)
        self._publish()
        expiries = [node.until - self._clock.now() for node in self._ledger.avoided.values()]
        return min([*expiries, *[BETWEEN_LOOKS] * bool(self._doubts)], default=None)

    def _is_ours(self, job: JobState) -> bool:
        assert job.plan.placement
        return job.plan.placement.destination.backend == self._name

    def _patience(
        self,
        tool: str | None,
        node: str,
        seconds: int,
        running: Running,
        ending: set[str | None],
        more_will_start: bool,
    ) -> float:
        """How long to wait for evidence from other attempts, after one has failed that ran for `seconds`."""
        sound, failing = self._ledger.elsewhere(tool, node, running)
        may_fail_more = more_will_start or node in ending or node in running.nodes
        if not may_fail_more and self._ledger.failures_on(node) < nodes.LEAST_FAILURES:
            return 0
        if ending - {node} or (sound and (more_will_start or running.nodes or ending)):
            outliving = nodes.OUTLIVES_BY * seconds
            return max(USUAL_DOUBT, POLLS_IN_DOUBT * self._poll_s) + outliving * (outliving <= LONGEST_TO_OUTLIVE)
        return FOR_OTHERS_TO_START + self._poll_s if more_will_start and not failing else 0

    def _settle(self, doubt: _Doubt, patience: float) -> None:
        job, ledger, diagnosis = doubt.job, self._ledger, doubt.diagnosis
        is_in_doubt = ledger.is_in_doubt(job.name, doubt.node) and self._clock.monotonic() - doubt.since < patience
        if why := ledger.blame_for(job.name, doubt.node):
            diagnosis = Diagnosis("transient", "probable", (Evidence("other jobs", why), *diagnosis.evidence))
        elif is_in_doubt and not job.cancelling and (doubt.is_shown or self._would_be_rerun(job)):
            if not doubt.is_shown:
                why = f"it has failed; other jobs are about to show whether node {doubt.node} is at fault"
                self._live.apply(job, lifecycle.explained, why)
                doubt.is_shown = True
                # Free its slot, so that other jobs can test the node. Only a few: the brake has not counted these.
                doubt.has_lent_slot = patience >= USUAL_DOUBT and ledger.failures_on(doubt.node) <= MOST_SLOTS_LENT
                if doubt.has_lent_slot:
                    self._live.count_slot(job.plan, -1)
            self._doubts.append(doubt)
            return
        else:
            ledger.note_own_failure(job.name, doubt.node)
        if doubt.has_lent_slot:
            self._live.count_slot(job.plan, 1)  # taken back, since the diagnosis frees it again
        self._live.apply(job, lifecycle.diagnosed, diagnosis)

    def _would_be_rerun(self, job: JobState) -> bool:
        """Whether the rules would retry the job if its failure were blamed on the node."""
        attempt = replace(job.attempt, diagnosis=Diagnosis("transient", "probable"))
        supposed = replace(job, attempts=(*job.attempts[:-1], attempt))
        return not job.adopted and rules.decide(supposed, attempt, self._clock.now())[1] is not None

    def _publish(self) -> None:
        avoided = self._ledger.avoided
        if avoided == self._shown:
            return
        for name in avoided.keys() - self._shown.keys():
            lasting = format_duration(max(1, round(avoided[name].until - self._clock.now())))
            log.warning(
                "backend %s: node %s fails jobs, though similar ones succeed elsewhere; avoiding it for %s",
                self._name,
                name,
                lasting,
            )
        self._shown = dict(avoided)
        self._show(list(avoided.values()))
