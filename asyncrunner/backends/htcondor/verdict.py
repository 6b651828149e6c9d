"""What a hold, a removal or a job's ad means. By code and subcode first, and only then by text."""

import re

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.backends.base import Ended, Over, Queued, Running, note_unknown
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.holds import OUTPUT_NOT_SENT, machine_fault
from asyncrunner.backends.shell.exit_record import ExitRecord
from asyncrunner.model.outcome import Cause, Certainty, Evidence, Outcome
from asyncrunner.model.resources import NOTHING, Resources

BY_A_PERSON, SUBMITTED_HELD, SPOOLING = 1, 15, 16
_CANNOT_SEE_FOLDER = ((7, 2), (14, 2))
_NOT_SHARED = "; if no machine sees `workdir`, set `shared_filesystem: false`"
HELD = "held with code"
_OWN_POLICY = 3
MAY_HIDE_AN_EXIT = (OUTPUT_NOT_SENT, _OWN_POLICY)  # holds after which the exit code is only in the ad
_PASSING_HOLDS = (BY_A_PERSON, SUBMITTED_HELD, SPOOLING)
_NODE_POLICY, _OUT_OF_RESOURCES = 21, 34
_POLICY_HOLDS = (_OWN_POLICY, _NODE_POLICY, 26, _OUT_OF_RESOURCES)  # 26 is the site's
_TIME_HOLDS = (46, 47)
_CANNOT_START = (0, 5, 6, 7, 8, 9, 10, 13, 14)  # hold codes for a bad program, folder or file
_CAUSE_OF_SUBCODE: dict[int, Cause] = {102: "memory", 104: "disk"}
_WORDINGS: dict[Cause, re.Pattern[str]] = {
    "gpu_memory": re.compile(r"gpu.?mem|\bvram\b", re.I),
    "memory": re.compile(r"(?<!gpu )(?<!gpu)(?<!gpu_)memory|\b(oom|rss|ram)\b", re.I),
    "disk": re.compile(r"disk|scratch space", re.I),
    "walltime": re.compile(r"wall.?(clock|time)|run.?time|time.?limit|duration|(ran|running) (for )?too long", re.I),
}
# A hold reason may quote a policy expression, which can name every cause.
_QUOTED_POLICY = re.compile(r"expression '.*' evaluated|^Error from \S+:", re.S)


class Run(Struct):
    """What is known of a job's time on a node."""

    starts: int = 0
    started_at: float | None = None
    node: str | None = None
    peak_mb: int = 0
    cpu_s: int = 0  # since `started_at`
    granted: Resources = NOTHING
    is_foreign: bool = False  # it was submitted by other means

    def absorb(self, ad: Ad) -> None:
        self.starts, self.peak_mb = max(self.starts, ad.starts), max(self.peak_mb, ad.peak_mb)
        self.started_at = self.started_at or ad.number("JobCurrentStartDate")
        self.node, self.cpu_s = self.node or ad.node, max(self.cpu_s, ad.cpu_s)
        self.granted = ad.granted if self.granted == NOTHING else self.granted

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    def outcome(
        self,
        when: float | None,
        cause: Cause | None,
        text: str | None,
        certainty: Certainty = "certain",
        exit_code: int | None = None,
    ) -> Outcome:
        started = bool(self.starts) or exit_code is not None
        return Outcome(
            cause=cause,
            certainty=certainty,
            evidence=(Evidence("htcondor", text),) if text else (),
            exit_code=exit_code,
            started=started,
            started_at=self.started_at if started else None,
            ended_at=when,
            node=self.node if started else None,
            peak_memory_mb=self.peak_mb or None,
            # 0 is also what it shows before it has measured.
            cpu_s=self.cpu_s or (0 if cause == "walltime" and self.peak_mb else None),
            granted=self.granted,
        )


def of_exit(run: Run, when: float | None, exit_code: int | None) -> Outcome:
    if exit_code is None:
        return run.outcome(when, "lost", "it ended, and no exit code is recorded")
    return run.outcome(when, None, None, exit_code=exit_code)


def with_record(outcome: Outcome, record: ExitRecord) -> Outcome:
    """A job that ends while its schedd is down is not found again, which HTCondor takes for the loss of its node."""
    outcome = record.add_codes_to(outcome)
    if outcome.cause is None and record.signalled and record.status == 0:
        told = Evidence("exit record", "it was sent a signal on its node, and only then exited 0")
        outcome = replace(outcome, cause="cancelled", certainty="probable", evidence=(told,), exit_code=0)
    was_held = any(each.text.startswith(HELD) for each in outcome.evidence)  # it may have exited 0, and lost its output
    return record.despite(outcome) if outcome.cause == "node_failure" and not was_held else record.correct(outcome)


def of_hold(
    run: Run, when: float | None, hold: tuple[int, int, str], request: Resources, exit_code: int | None = None
) -> Queued | Over:
    """Queued for a hold that someone, or the site, may yet lift."""
    code, subcode, text = hold
    told = f"{HELD} {code}/{subcode}: {text}"
    if code == SUBMITTED_HELD:
        return Queued("held since it was submitted", run.restarts)
    if code in _PASSING_HOLDS:
        return Queued(f"held: {text}", run.restarts)
    # A job that had failed by itself keeps its own exit code, whatever became of its output.
    if not (code == OUTPUT_NOT_SENT and exit_code) and (fault := machine_fault(*hold, run.is_foreign)):
        advice = _NOT_SHARED if (code, subcode) in _CANNOT_SEE_FOLDER and not run.is_foreign else ""
        return Over(run.outcome(when, fault[0], told + advice, fault[1]))
    if code == OUTPUT_NOT_SENT or (code == _OWN_POLICY and exit_code is not None and not _named_cause(text)):
        return Over(run.outcome(when, None if exit_code else "error", told, exit_code=exit_code))
    cause: Cause | None = "walltime" if code in _TIME_HOLDS else "rejected" if code in _CANNOT_START else None
    if code in (_NODE_POLICY, _OUT_OF_RESOURCES):
        cause = _CAUSE_OF_SUBCODE.get(subcode)
    if code in _POLICY_HOLDS and not cause:
        cause = _named_cause(text) or ("memory" if code == _OUT_OF_RESOURCES else None)
    if cause:
        return Over(run.outcome(when, cause, told))
    if not run.starts:
        return Queued(told)
    if code in _POLICY_HOLDS and request.memory_mb and run.peak_mb > request.memory_mb:
        return Over(run.outcome(when, "memory", f"{told} (it was using {run.peak_mb} MB)", "probable"))
    return Over(run.outcome(when, "rejected", told))


def of_removal(run: Run, when: float | None, text: str) -> Outcome:
    """Some sites remove a job that exceeds a limit, where others hold it. A user's own reason names no cause."""
    cause = None if "(by user " in text else _named_cause(text)
    return run.outcome(when, cause or "cancelled", f"removed: {text}")


def of_ad(run: Run, ad: Ad, request: Resources) -> Queued | Running | Over | Ended:
    """Ended here means only that the ad says so: a removed job stays in the queue until its processes are gone."""
    run.absorb(ad)
    when = ad.number("EnteredCurrentStatus")
    match ad.status:
        case Status.COMPLETED:
            return Ended(of_exit(run, when, ad.exit_code))
        case Status.HELD:
            return of_hold(run, when, ad.hold(), request, _hidden_exit(ad))
        case Status.REMOVED:
            was_held = ad.number("LastJobStatus") in (Status.HELD, None) and ad.hold(last=True)[2]
            if was_held and isinstance(held := of_hold(run, when, ad.hold(last=True), request, _hidden_exit(ad)), Over):
                return Ended(held.outcome)
            return Ended(of_removal(run, when, ad.text("RemoveReason") or "no reason is recorded"))
        case Status.RUNNING | Status.TRANSFERRING_OUTPUT | Status.SUSPENDED:
            return Running(run.started_at, run.node, run.restarts)
        case Status.IDLE:
            return Queued(ad.text("LastRejMatchReason"), run.restarts)
    note_unknown(f"HTCondor shows a job with the unknown status {ad.status}")
    return Queued(f"status {ad.status}", run.restarts)


def _hidden_exit(ad: Ad) -> int | None:
    """The signal in a held job's ad is the hold's own, unless it was held for how it exited."""
    return ad.exit_code if "OnExitHold" in ad.hold()[2] + ad.hold(last=True)[2] else ad.number("ExitCode")


def _named_cause(text: str) -> Cause | None:
    plain = _QUOTED_POLICY.sub("", text)
    named = [cause for cause, wording in _WORDINGS.items() if wording.search(plain)]
    return named[0] if len(named) == 1 else None
