"""Where an attempt's logs are."""

from typing import Literal

from asyncrunner.model.state import AttemptState, JobState

Stream = Literal["stdout", "stderr"]


def batch_file(folder: str, index: int, suffix: str) -> str:
    return f"{folder}/{index}.{suffix}"


def kept_log(path: str, number: int) -> str:
    """Where a job's own log file goes when a later attempt needs its name."""
    return f"{path}.attempt{number}"


def has_started(attempt: AttemptState) -> bool:
    return attempt.outcome.started if attempt.outcome else attempt.started_at is not None


def _takes_name(later: AttemptState) -> bool:
    return has_started(later) and later.files is not None and not later.files.merged


def log_path(job: JobState, attempt: AttemptState, stream: Stream) -> str | None:
    if attempt.files is None or attempt.external_id is None:
        return None
    own: str | None = getattr(attempt.files, stream)
    if own is None or not has_started(attempt):
        if attempt.is_foreign:
            return own
        return batch_file(attempt.files.folder, attempt.index, "err" if attempt.files.merged else stream[3:])
    is_kept = not attempt.files.patterns and any(map(_takes_name, job.attempts[attempt.number :]))
    return kept_log(own, attempt.number) if is_kept else own
