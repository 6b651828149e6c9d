"""Groups failed jobs by their cause, and by their error line with the parts masked that vary from job to job."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from msgspec import Struct

from asyncrunner.model.names import as_line
from asyncrunner.model.outcome import Cause
from asyncrunner.model.records import FailureGroup
from asyncrunner.model.state import JobState
from asyncrunner.policy import accounts

MASK = "*"
# Something in quotes, or a word: which may be a path, a number, a time or an address.
_PART = re.compile(r"""((?<!\w)'[^']*'(?!\w)|"[^"]*"|\u2018[^\u2019]*\u2019|[\w./~+@%-]+(?<!\.))""")
_VARIES = re.compile(r"""[\d/'"\u2018]|\w\.[a-z]{1,8}$""")
_DIGITS = re.compile(r"\d+")
_LAST_WORD, _FIRST_WORD = re.compile(r"[^\W_]*$"), re.compile(r"^[^\W_]*")
_DAYS_AND_MONTHS = frozenset(
    re.findall(r"\w+", "Mon Tue Wed Thu Fri Sat Sun Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec")
)
_VARIANTS_TO_MERGE = 3

Shape = tuple[str, ...]  # a line's parts and what is between them, with MASK for those that vary


class _Key(Struct, frozen=True):
    cause: Cause | None
    before: str  # our own words, which are never masked
    shape: Shape
    after: str


class _Group(Struct):
    name_and_command: str  # of the group's first job
    jobs: list[tuple[int, str]] = []
    lines: set[str] = set()


def groups(jobs: Iterable[JobState]) -> list[FailureGroup]:
    """Groups the jobs that have failed, or that a rule has paused after a failure. The largest group comes first."""
    found: dict[_Key, _Group] = {}
    for job in filter(_has_failed, jobs):
        cause, before, line = _trouble(job)
        after = (accounts.cure_for_missing_file(job) if cause else "") + " (paused)" * (job.state == "paused")
        key = _Key(cause, before, _shape(_DIGITS.sub("0", line)), after)
        if key not in found:
            found[key] = _Group(f"{job.name} {as_line(job.spec.command)[:4000]}")
        found[key].jobs.append((job.id, job.name))
        found[key].lines.add(line)
    _merge_those_that_name_their_job(found)
    return [
        FailureGroup(
            count=len(group.jobs),
            cause=key.cause,
            message=key.before + _in_common(group.lines) + key.after,
            jobs=[name for _, name in sorted(group.jobs)],
        )
        for key, group in sorted(found.items(), key=lambda each: (-len(each[1].jobs), min(each[1].jobs)))
    ]


def _has_failed(job: JobState) -> bool:
    if job.state == "paused":
        decision = job.attempt.decision if len(job.attempts) > job.budget_from else None
        return not job.is_blocked and decision is not None and decision.action == "pause"
    return job.state == "failed"


def _trouble(job: JobState) -> tuple[Cause | None, str, str]:
    """The cause, what we say of it, and what the job or its scheduler said."""
    attempt = job.attempt if len(job.attempts) > job.budget_from else None
    if not (attempt and attempt.diagnosis and attempt.outcome) or (
        attempt.decision and attempt.decision.action == "retry"
    ):
        return None, "", job.reason or "failed"  # as when a resolver refuses it
    cause, line = attempt.diagnosis.cause, attempt.diagnosis.error_line
    if cause == "error":
        return cause, "" if line else accounts.silent_exit(attempt.outcome.exit_code), line or ""
    if cause == "rejected" and line:
        return cause, "rejected: ", line
    if cause == "transient" and line:
        return cause, "a transient fault that persisted: ", line
    return cause, re.sub(r"\b(ran|was) ", "", accounts.fate(attempt), count=1), ""


@lru_cache(maxsize=1024)  # most lines differ only in their digits
def _shape(line: str) -> Shape:
    parts = _PART.split(line)
    parts[1::2] = [MASK if _VARIES.search(part) or part in _DAYS_AND_MONTHS else part for part in parts[1::2]]
    parts[::2] = ["".join(between.split()) for between in parts[::2]]  # numbers are often padded
    return tuple(parts)


def _merge_those_that_name_their_job(found: dict[_Key, _Group]) -> None:
    """Masks a plain word such as `liver` if the job's command has it, and other jobs' lines differ only there."""
    variants: dict[_Key, list[_Key]] = defaultdict(list)
    for key, group in found.items():
        own = set(re.findall(r"[^\W_]+", group.name_and_command))
        for word in {part for part in key.shape[1::2] if own.issuperset(re.split("[_-]", part))}:
            masked = tuple(MASK if part == word else part for part in key.shape)
            if any(part != MASK for part in masked[1::2]):
                variants[_Key(key.cause, key.before, masked, key.after)].append(key)
    for masked_key, keys in sorted(variants.items(), key=lambda each: -len(each[1])):
        keys = [key for key in keys if key in found]
        if len(keys) + (masked_key in found) >= _VARIANTS_TO_MERGE:
            merged = found.setdefault(masked_key, _Group(""))
            for group in map(found.pop, keys):
                merged.jobs += group.jobs
                merged.lines |= group.lines


def _in_common(lines: set[str]) -> str:
    """Only what does differ is masked: `cannot open in/*.fq.gz`."""
    columns = zip(*map(_PART.split, sorted(lines)), strict=True)
    return "".join(_masked(column) if place % 2 else column[0] for place, column in enumerate(columns))


def _masked(parts: Sequence[str]) -> str:
    if len(distinct := list(set(parts))) == 1:
        return parts[0]
    start = _LAST_WORD.sub("", _common_start(distinct), count=1)
    end = _common_start([part[len(start) :][::-1] for part in distinct])[::-1]
    return start + MASK + _FIRST_WORD.sub("", end)


def _common_start(texts: Sequence[str]) -> str:
    pairs = zip(min(texts), max(texts), strict=False)
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
