"""From the scheduler's word, the site's knowledge and the logs' clues to one diagnosis.

The scheduler's verdict outranks the log, and a program's own words never fail an attempt that exited 0, unless a
pipeline hid a failure.
"""

from collections.abc import Mapping
from itertools import islice

from msgspec.structs import replace

from asyncrunner.diagnosis.catalogue import Authority
from asyncrunner.diagnosis.error_line import error_line
from asyncrunner.diagnosis.scanner import Clues, Weight, clean, weightiest
from asyncrunner.model.outcome import CHECKPOINTED, IN_WORDS, OWN_FAILURES, Cause, Diagnosis, Evidence, Outcome
from asyncrunner.model.placement import SIGNAL_NUMBERS, ResolvedDestination
from asyncrunner.model.units import format_duration

_SUCCESS = Diagnosis()
CANNOT_RUN = (126, 127)  # the shell's exit codes for a command that it could not start
_SIGNALS: dict[int | None, tuple[Cause, str]] = {
    128 + 9: ("memory", "137: killed by SIGKILL, which is how the kernel ends a process for memory"),
    128 + 4: ("transient", "132: killed by SIGILL, as on a processor that is older than the program needs"),
    128 + 24: ("walltime", "152: killed by SIGXCPU, for its limit on processor time"),
}
# SIGILL, ABRT, BUS, FPE, KILL, SEGV, XCPU and XFSZ. Unlike an exit 1, as from grep, none is part of a healthy pipeline.
_CRASHED_OR_KILLED = frozenset(128 + number for number in (4, 6, 7, 8, 9, 11, 24, 25))


def authority_needed(outcome: Outcome, destination: ResolvedDestination) -> Authority | None:
    """Whose lines in the logs could change the diagnosis. None if the logs need not be read."""
    outcome = _as_with_pipefail(outcome)
    if not outcome.started or _of_guard(outcome, destination):
        return None
    match outcome.cause:
        case None if outcome.exit_code == 0:
            return None if outcome.witnessed else Authority.SCHEDULER
        case None:
            return Authority.SCHEDULER if _known_code(outcome, destination) else Authority.PROGRAM
        case "cancelled" | "lost":
            return Authority.VERDICT  # Slurm without cgroups reports a memory kill as a cancellation
    return None


def diagnose(
    outcome: Outcome, logs: Mapping[str, Clues], destination: ResolvedDestination, pipefail: bool | None = None
) -> Diagnosis:
    """`logs` are named as evidence should call them, with standard error first. `pipefail` is the job's own."""
    strict = _as_with_pipefail(outcome)
    if diagnosis := _of_guard(strict, destination):
        return diagnosis
    diagnosis = _weigh(strict, logs, destination)
    unread = [Evidence(name, clues.why_unread) for name, clues in logs.items() if clues.why_unread]
    if unread:  # logs are read after an exit 0 only where they may show that it was no success
        return Diagnosis(diagnosis.cause or "lost", diagnosis.certainty or "probable", (*diagnosis.evidence, *unread))
    if outcome.hidden_exit_code and outcome.exit_code == 0 and not outcome.cause:
        has_certain_cause = diagnosis.cause not in OWN_FAILURES and diagnosis.certainty == "certain"
        has_died = not _CRASHED_OR_KILLED.isdisjoint(outcome.pipeline_codes)
        if not (has_certain_cause or has_died or (destination.pipefail if pipefail is None else pipefail)):
            return Diagnosis(evidence=diagnosis.evidence)
    if destination.tolerate_oom and diagnosis.cause == "memory" and strict.exit_code == 0:
        return Diagnosis(evidence=diagnosis.evidence)
    return diagnosis


def _of_guard(outcome: Outcome, destination: ResolvedDestination) -> Diagnosis | None:
    """For an attempt that `stall` or `checkpoint` has cut short."""
    checkpoint, cause = destination.checkpoint, outcome.cause
    if cause not in (None, "walltime") or not outcome.started:
        return None
    if outcome.guard_s_act == "stalled":
        told = f"it wrote nothing and used next to no CPU for {format_duration(destination.stall_s or 0)}"
        return Diagnosis("stalled", "certain", (Evidence("stall", told), *outcome.evidence))
    if checkpoint is None or not (cause or outcome.guard_s_act):
        return None
    if cause:
        return Diagnosis(
            "checkpointed", "certain", (Evidence("checkpoint", "it reached its time limit"), *outcome.evidence)
        )
    if outcome.exit_code == CHECKPOINTED:
        told = f"it exited with 0 or {CHECKPOINTED} after SIG{checkpoint.signal}"
        return Diagnosis("checkpointed", "certain", (Evidence("checkpoint", told),))
    if outcome.exit_code == 128 + SIGNAL_NUMBERS[checkpoint.signal]:
        told = (
            f"it was killed by SIG{checkpoint.signal} before its time limit; handle that, and exit with {CHECKPOINTED}"
        )
        return Diagnosis("walltime", "certain", (Evidence("checkpoint", told), *outcome.evidence))
    return None


def _as_with_pipefail(outcome: Outcome) -> Outcome:
    if not outcome.hidden_exit_code:
        return outcome
    told = Evidence("pipeline", f"its members exited with {outcome.pipeline_in_words}")
    return replace(outcome, exit_code=outcome.hidden_exit_code, evidence=(*outcome.evidence, told))


def _weigh(outcome: Outcome, logs: Mapping[str, Clues], destination: ResolvedDestination) -> Diagnosis:
    clean_exit = outcome.cause is None and outcome.exit_code == 0
    known = None if clean_exit or outcome.cause else _known_code(outcome, destination)
    best = weightiest(clues for clues in logs.values() if clues.finding)
    if best and best.finding and (_is_from_scheduler(best) or _may_be_the_cause(best, outcome, known is not None)):
        name = next(name for name, clues in logs.items() if clues is best)
        return Diagnosis(
            best.finding.cause, best.finding.certainty, (Evidence(name, best.finding.line), *outcome.evidence)
        )
    if clean_exit:
        return Diagnosis(evidence=outcome.evidence) if outcome.evidence else _SUCCESS
    if outcome.cause:
        return Diagnosis(outcome.cause, outcome.certainty, outcome.evidence)
    if known:
        meaning = Evidence("exit code", f"{known[0]}: by the config, it {IN_WORDS[known[1]]}")
        return Diagnosis(known[1], "certain", (meaning, *outcome.evidence))
    if signal := _SIGNALS.get(outcome.exit_code):
        return Diagnosis(signal[0], "probable", (Evidence("exit code", signal[1]), *outcome.evidence))
    said = (Evidence(name, line) for name, clues in logs.items() if (line := error_line(clean(clues.ending))))
    return Diagnosis("error", "certain", (*outcome.evidence, *islice(said, 1)))


def _is_from_scheduler(clues: Clues) -> bool:
    return (
        clues.authority is not Authority.PROGRAM and clues.finding is not None and clues.finding.certainty == "certain"
    )


def _may_be_the_cause(clues: Clues, outcome: Outcome, has_known_code: bool) -> bool:
    """Whether the exit status allows a program's message to be the cause."""
    if has_known_code or (outcome.cause is None and outcome.exit_code == 0):
        return False
    if outcome.exit_code in CANNOT_RUN:
        return clues.weight in (Weight.TRANSIENT, Weight.MESSAGE, Weight.SITE)
    signal = _SIGNALS.get(outcome.exit_code)
    return clues.weight > Weight.TRANSIENT or not signal or not clues.finding or clues.finding.cause == signal[0]


def _known_code(outcome: Outcome, destination: ResolvedDestination) -> tuple[int, Cause] | None:
    meanings = dict(destination.hints.exit_codes)
    return next(((code, meanings[code]) for code in outcome.exit_codes if code in meanings), None)
