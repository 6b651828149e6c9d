"""One attempt at HTCondor, as its events and its ad show it."""

from asyncrunner.backends.base import Ended, Observation, Over, Queued, Running, note_unknown
from asyncrunner.backends.htcondor import verdict
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.events import LAST_KNOWN_EVENT, Event, Kind
from asyncrunner.model.outcome import Cause, Outcome
from asyncrunner.model.resources import Resources

_NODE_LOST = 1008
_QUEUED = Queued()


class Task:
    """What is known of one attempt, and what was last reported of it."""

    __slots__ = ("interruption", "needs_ad", "removed", "run", "seen", "shown")

    def __init__(self) -> None:
        self.run = verdict.Run()
        self.seen: Observation = _QUEUED
        self.shown: Observation = _QUEUED
        self.interruption: tuple[Cause, str] | None = None
        self.needs_ad = False  # only the schedd knows what followed the last event
        self.removed = False

    def hear(self, event: Event, request: Resources, when: float | None) -> None:
        run, kind = self.run, event.kind
        if kind in (Kind.EXECUTING, Kind.EVICTED, Kind.TERMINATED, Kind.SIZE):
            run.peak_mb, run.granted = max(run.peak_mb, event.memory_used), event.granted or run.granted
            run.cpu_s = 0 if kind == Kind.EXECUTING else event.cpu_s or run.cpu_s
        match kind:
            case Kind.EXECUTING:
                # The ad may have told of this start already.
                run.starts += not (isinstance(self.seen, Running) and run.starts and not self.interruption)
                run.started_at, run.node = when, event.node
                self.interruption, self.needs_ad = None, False
                self.seen = Running(run.started_at, run.node, run.restarts)
            case Kind.TERMINATED:
                self.seen = Ended(verdict.of_exit(run, when, event.exit_code))
            case Kind.ABORTED:
                self.end(verdict.of_removal(run, when, event.reason))
            case Kind.HELD:
                self.needs_ad = event.codes[0] in verdict.MAY_HIDE_AN_EXIT
                if not self.needs_ad:
                    self.see(verdict.of_hold(run, when, (*event.codes, event.reason), request))
            case Kind.RELEASED:
                self.needs_ad = bool(run.starts)
                self.see(Queued(None, run.restarts))
            case Kind.RECONNECTION_FAILED | Kind.SHADOW_FAILED | Kind.REMOTE_ERROR:
                self.interruption = "node_failure", event.reason
                self.needs_ad |= kind != Kind.REMOTE_ERROR
            case Kind.EVICTED:
                cause: Cause = "node_failure" if event.codes[0] == _NODE_LOST else "preempted"
                self.interruption, self.needs_ad = self.interruption or (cause, "it was evicted from its node"), True
            case _ if kind > LAST_KNOWN_EVENT:
                note_unknown(f"HTCondor has logged the unknown event {kind:03}")

    def compare(self, ad: Ad, request: Resources, now: float) -> None:
        """Updates the task from its ad in the queue."""
        seen = verdict.of_ad(self.run, ad, request)
        self.needs_ad &= ad.status in (Status.RUNNING, Status.REMOVED)
        if ad.status == Status.IDLE and self.run.starts:  # and our requirements keep it from starting again
            cause, text = self.interruption or ("preempted", "it was stopped, and is idle again")
            self.see(Over(self.run.outcome(now, cause, text)))
        elif ad.status == Status.COMPLETED:  # a site may leave such jobs in the queue
            self.seen = seen
        elif not isinstance(seen, Ended) and not (isinstance(seen, Running) and not self.run.starts):
            self.see(seen)

    def see(self, seen: Observation) -> None:
        """Once the task is Over or Ended, that verdict stays."""
        if not isinstance(self.seen, Over | Ended):
            self.seen = seen

    def end(self, outcome: Outcome) -> None:
        is_our_doing = isinstance(self.seen, Over) and outcome.cause in ("cancelled", "lost")
        self.seen = Ended(self.seen.outcome if isinstance(self.seen, Over) and is_our_doing else outcome)
