"""How an attempt ended, from its supervisor's journal."""

from msgspec.structs import replace

from asyncrunner.backends.shell.exit_record import NO_RECORD, ExitRecord, parse_record, unproved
from asyncrunner.backends.supervised import messages
from asyncrunner.backends.supervised.script import BEGUN
from asyncrunner.diagnosis.usage import Measures
from asyncrunner.model.outcome import Cause, Evidence, Outcome
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration, format_size

SOURCE = "supervisor"
MEASURES = Measures(peak_without_cache=True, cpu_of_killed_processes=True)


def of_entry(batch: Batch, entry: messages.Ended, started_at: float | None, opened: messages.Opened) -> Outcome:
    record = NO_RECORD if entry.notes == entry.codes == "" else parse_record(entry.notes, entry.codes)
    outcome = of_end(batch.request, entry.verdict, entry.status, entry.peak_mb, record)
    evidence = outcome.evidence
    if entry.status and opened.scheduler_id and not outcome.cause:
        evidence = (Evidence("bundle", f"exit code {entry.status}, in job {opened.scheduler_id}"), *evidence)
    outcome = replace(
        outcome,
        evidence=evidence,
        started_at=started_at,
        ended_at=entry.time,
        node=opened.node,
        bundle=opened.scheduler_id,
        cpu_s=entry.cpu_s if entry.verdict == "walltime" else entry.cpu_s or None,
        has_no_stderr=entry.has_no_stderr,
        rerun="apart" if entry.verdict == "suspect" else None,
    )
    is_proved = not batch.has_pipelines or (not record.unreadable and (entry.notes or "").startswith(BEGUN))
    return outcome if is_proved else unproved(outcome)


def of_end(
    request: Resources, verdict: messages.Verdict | None, status: int | None, peak_mb: int | None, record: ExitRecord
) -> Outcome:
    """The outcome, without its times and node."""
    cause, why = _cause_of(verdict, request, peak_mb or 0) if verdict else (None, "")
    evidence = (Evidence(SOURCE, why),) if cause else record.evidence
    return record.add_codes_to(
        Outcome(cause=cause, evidence=evidence, exit_code=status, peak_memory_mb=peak_mb or None)
    )


def _cause_of(verdict: messages.Verdict, request: Resources, peak_mb: int) -> tuple[Cause, str]:
    match verdict:
        case "memory":
            return verdict, f"killed at {format_size(peak_mb)}, over its {format_size(request.memory_mb or 0)}"
        case "walltime":
            return verdict, f"stopped at its time limit of {format_duration(request.walltime_s or 0)}"
        case "suspect":
            return "preempted", "the kernel killed a process in its bundle for memory, and it may have been this job's"
    return "cancelled", "it was sent SIGTERM"


def never_started(cause: Cause, why: str) -> Outcome:
    return Outcome(cause=cause, evidence=(Evidence(SOURCE, why),), started=False)


def lost(why: str, started: bool) -> Outcome:
    return replace(never_started("lost", why), started=started)
