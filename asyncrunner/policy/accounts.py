"""A job's `reason`: how an attempt ended, and what follows, in words."""

import re

from asyncrunner.model.names import as_line
from asyncrunner.model.outcome import HEAP_IS_CAPPED, IN_WORDS, Decision
from asyncrunner.model.resources import FIELD_OF, KEY_OF, Resources, format_amount, format_resources
from asyncrunner.model.state import AttemptState, JobState
from asyncrunner.model.units import format_duration

_CRASHES = {
    128 + 4: "illegal instruction",
    128 + 6: "aborted",
    128 + 7: "bus error",
    128 + 8: "arithmetic fault",
    128 + 11: "segmentation fault",
}
_NO_SUCH_FILE = re.compile(
    r"no such file|(?<!command )not found|(can't|cannot|could not|unable to) (open|access)|does not exist", re.I
)
_RELATIVE_PATH = re.compile(r"""(?<![^\s='"<])(?:[\w.+-]+/[\w./+-]+|[\w+][\w.+-]*\.[A-Za-z]\w*)""")


def fate(attempt: AttemptState) -> str:
    """As in `ran out of memory at 160M (your limit)`."""
    diagnosis = attempt.diagnosis
    assert diagnosis and diagnosis.cause
    if attempt.was_interrupted:
        return "was interrupted in its bundle" if attempt.batch and attempt.batch.bundle else "was interrupted"
    words = f"{'probably ' if diagnosis.certainty == 'probable' else ''}{IN_WORDS[diagnosis.cause]}"
    field = FIELD_OF.get(diagnosis.cause) if diagnosis.cause in ("memory", "walltime") else None
    if field and (amount := getattr(attempt.request, field)):
        is_limit = amount == getattr(attempt.placement.destination.limits, field)
        words += f" at {format_amount(field, amount)}{' (your limit)' * is_limit}"
    if diagnosis.is_heap_capped:
        return f"{words}: {HEAP_IS_CAPPED}"
    return f"{words}, and had been idle" if diagnosis.was_idle else words


def silent_exit(code: int | None) -> str:
    """Describes an exit with nothing on stderr, and names the signal if the code is that of a crash."""
    crash = f" ({_CRASHES[code]})" if code in _CRASHES else ""
    return f"{'an error' if code is None else f'exit code {code}'}{crash}, and no message on stderr"


def account(attempt: AttemptState, was_grown: bool = False) -> str:
    assert attempt.outcome and attempt.diagnosis
    cause, line = attempt.diagnosis.cause, attempt.diagnosis.error_line
    words = f"attempt {attempt.number} {fate(attempt)}"
    if cause == "error" and attempt.outcome.exit_code is not None:
        code = attempt.outcome.exit_code
        words = f"attempt {attempt.number} ended with {f'exit code {code}' if line else silent_exit(code)}"
    if cause == "rejected" and was_grown:
        words += f" asking for {format_resources(attempt.request)}"
    return f"{words}: {line}" if line and cause in ("error", "transient", "rejected") else words


def cure_for_missing_file(job: JobState) -> str:
    """Over SSH a job with no `cwd` starts in an empty folder, where a path in its command then leads nowhere."""
    diagnosis, files = job.attempt.diagnosis, job.attempt.files
    line = diagnosis.error_line if diagnosis and diagnosis.cause == "error" else None
    if not (line and files and files.make_cwd and _NO_SUCH_FILE.search(line)):
        return ""
    paths = _RELATIVE_PATH.findall(as_line(job.spec.command)[:4000])
    is_meant = files.cwd in line or any(re.search(rf"(?<![\w/]){re.escape(path)}\b", line) for path in paths)
    return "; with no `cwd` it ran in a new, empty folder, so give `cwd` or --cwd" if is_meant else ""


def what_follows(decision: Decision) -> str:
    words = ["trying again"]
    if amounts := {field: change["to"] for field, change in decision.changes.items() if field in KEY_OF}:
        words.append(f"with {format_resources(Resources(**amounts))}")
    if move := decision.changes.get("destination"):
        words.append(f"on {move['to']}")
    if delay := decision.changes.get("delay_s"):
        words.append(f"after {format_duration(delay)}")
    return " ".join(words)
