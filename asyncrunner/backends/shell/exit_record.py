"""What an attempt's script notes about its start and its end, and the codes that its command reports."""

import re

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.outcome import CHECKPOINTED, Cause, Evidence, GuardAct, Outcome

_STOPPED_FROM_OUTSIDE = (129, 130, 137, 143)  # by SIGHUP, SIGINT, SIGKILL or SIGTERM


class ExitRecord(Struct, gc=False):
    """What an attempt's `.exit` and `.codes` files say. The defaults mean that neither exists."""

    started_at: float | None = None
    node: str | None = None
    ended_at: float | None = None
    status: int | None = None
    signalled: bool = False
    unprepared: bool = False
    repeated: bool = False
    preempted_at: float | None = None
    warned_of: Cause | None = None  # what an exit 0 means, after the scheduler's warning of the time limit
    warning_signal: int = 0
    guard_s_act: GuardAct | None = None
    codes: tuple[int, ...] = ()
    pipeline_codes: tuple[int, ...] = ()
    unreadable: bool = False  # a file or their folder could not be read, so a missing field proves nothing

    @property
    def is_whole(self) -> bool:
        return self.status is not None and not self.unreadable

    @property
    def evidence(self) -> tuple[Evidence, ...]:
        if self.unprepared and not self.signalled:
            return (Evidence("exit record", "the command was not started: its folder, log files or `setup` failed"),)
        return ()

    def add_codes_to(self, outcome: Outcome) -> Outcome:
        if not (self.codes or self.pipeline_codes or self.guard_s_act):
            return outcome
        return replace(
            outcome, reported_codes=self.codes, pipeline_codes=self.pipeline_codes, guard_s_act=self.guard_s_act
        )

    def after_warning(self, outcome: Outcome) -> Outcome:
        """A script that ends once it is warned has not finished, even if it exits 0."""
        if not self.warned_of or self.status is None or outcome.cause not in (None, "error"):
            return outcome
        has_saved = self.status in (0, CHECKPOINTED)
        if not (has_saved or self.status == 128 + self.warning_signal):
            return outcome
        told = Evidence("exit record", f"it exited with {self.status} after the signal that warns of its time limit")
        cause = self.warned_of if has_saved else "walltime"
        return replace(outcome, cause=cause, certainty="probable", evidence=(told, *outcome.evidence))

    def correct(self, outcome: Outcome) -> Outcome:
        """If the scheduler reports the exit of a repeated start, which ran nothing, this gives the first one's."""
        if not self.repeated or outcome.cause not in (None, "error"):
            return outcome
        told = Evidence("exit record", "the scheduler lost track of it and started it again, which ran nothing")
        lost = replace(outcome, cause="node_failure", evidence=(told,), exit_code=None, peak_memory_mb=None, cpu_s=None)
        return self.despite(replace(lost, started_at=self.started_at, node=self.node or outcome.node))

    def despite(self, loss: Outcome) -> Outcome:
        """Replaces `loss` with the command's own exit, if it finished while the scheduler was out of touch."""
        if self.status is None or self.status in _STOPPED_FROM_OUTSIDE or self.signalled:
            return loss
        told = Evidence("exit record", f"exit code {self.status}, while the scheduler was out of touch with the job")
        end = replace(
            loss,
            cause=None,
            evidence=(told, *self.evidence),
            exit_code=self.status,
            ended_at=self.ended_at,
            cpu_s=None,  # the scheduler's count ends where it lost touch
            witnessed=False,
        )
        return end if self.is_whole else unproved(end)


NO_RECORD, UNREADABLE = ExitRecord(), ExitRecord(unreadable=True)
MAX_RECORD = 16384  # bytes. A file that has more is unreadable


def unproved(outcome: Outcome) -> Outcome:
    """Turns an exit 0 into `lost`. Use it where success needs the exit record, and that is not whole."""
    if outcome.cause or outcome.exit_code != 0:
        return outcome
    why = "it exited 0, but its exit record is missing or unreadable, and only that shows a signal or a failed pipeline"
    return replace(outcome, cause="lost", evidence=(Evidence("exit record", why), *outcome.evidence))


def parse_record(notes: str | None, codes: str | None) -> ExitRecord:
    """Parses the texts of the `.exit` and `.codes` files. None stands for a file that cannot be read."""
    if notes is None or codes is None:
        return replace(parse_record(notes or "", codes or ""), unreadable=True)
    record = ExitRecord()
    for line in notes.split("\n")[:-1]:  # an unfinished line is still being written
        match line.split():
            case ["started", time, node] if time.isdecimal():
                record = ExitRecord(started_at=int(time), node=node)  # the scheduler may have restarted it
            case ["exited", time, status] if time.isdecimal() and status.isdecimal():
                record.ended_at, record.status = int(time), int(status)
            case ["preempted", time] if time.isdecimal():
                record.preempted_at = int(time)
            case ["signalled"]:
                record.signalled = True
            case ["warned", kind, signal]:
                record.warning_signal = int(signal) if signal.isdecimal() else 0
                record.warned_of = "checkpointed" if kind == "requeue" else "walltime"
            case ["repeated"]:
                record.repeated = True
            case ["unprepared"]:
                record.unprepared = True
    record.codes = _numbers(codes)
    record.guard_s_act = "stalled" if " stalled\n" in codes else "checkpoint" if " checkpoint\n" in codes else None
    if pipeline := re.search(r"\bpipeline=([0-9:]+)", f"{codes}\n{notes}"):
        record.pipeline_codes = _numbers(pipeline[1].replace(":", " "))
    return record


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(code) for code in re.split(r"[\s,]+", text) if re.fullmatch(r"-?[0-9]{1,9}", code))
