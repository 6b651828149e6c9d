"""What conditions and delays may ask about a failed attempt."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from asyncrunner.model.errors import InputError, suggest
from asyncrunner.model.outcome import CAUSES, OWN_FAILURES, Cause, Diagnosis, Outcome
from asyncrunner.model.placement import ResubmitRule
from asyncrunner.model.state import AttemptState, JobState
from asyncrunner.policy.expressions import EvaluationError, Expression

# A condition matches these only if it names them: a rerun could undo a cancel, run a job twice, or never end.
NEVER_BY_ACCIDENT = frozenset({"cancelled", "lost", "rejected", "checkpointed"})


class Failure:
    """A failed attempt, as rules see it."""

    def __init__(self, job: JobState, attempt: AttemptState, now: float) -> None:
        assert attempt.outcome and attempt.diagnosis and attempt.diagnosis.cause
        self.job = job
        self.attempt = attempt
        self.outcome: Outcome = attempt.outcome
        self.diagnosis: Diagnosis = attempt.diagnosis
        self.cause: Cause = attempt.diagnosis.cause
        self.ended_at = attempt.ended_at or now
        self._values = of_cause(self.cause) | {name: read(self) for name, read in _OF_ATTEMPT.items()}

    def matches(self, condition: str) -> bool:
        """Raises EvaluationError."""
        return holds(condition, self._values)

    def seconds(self, delay: str) -> float:
        """Raises EvaluationError."""
        value = checked(delay).evaluate(self._values)
        if not isinstance(value, int | float) or not -math.inf < value < 2**40:
            raise EvaluationError(f"{value!r} is not a number of seconds")
        return max(0, value)

    @property
    def counted(self) -> list[AttemptState]:
        """The attempts so far that count against the job's budgets."""
        attempts = self.job.attempts[self.job.budget_from : self.attempt.number]
        return [each for each in attempts if not (each.was_interrupted or each.has_checkpointed)]

    def count_alike(self) -> int:
        return sum(1 for attempt in self.counted if attempt.diagnosis and attempt.diagnosis.cause == self.cause)

    def count_charged_to(self, rule: ResubmitRule) -> int:
        earlier = self.job.attempts[self.job.budget_from : self.attempt.number - 1]
        return sum(1 for attempt in earlier if attempt.charged_to == rule)

    def seconds_since(self, moment: float | None) -> float:
        return 0 if moment is None else max(0, self.ended_at - moment)


def of_cause(cause: Cause) -> dict[str, Any]:
    return {
        "cause": cause,
        # Galaxy's
        "memory_limit_reached": cause == "memory",
        "walltime_reached": cause == "walltime",
        "tool_timelimit_reached": False,
        "tool_detected_failure": cause in OWN_FAILURES,
        "unknown_error": cause not in ("memory", "walltime", *OWN_FAILURES),
        "any_failure": True,
        "any_potential_job_failure": True,
    }


_OF_ATTEMPT: dict[str, Callable[[Failure], Any]] = {
    # Galaxy's
    "attempt": lambda f: len(f.counted),
    "seconds_running": lambda f: f.seconds_since(f.attempt.started_at),
    "seconds_since_queued": lambda f: f.seconds_since(f.attempt.queued_at),
    # Ours
    "total_attempts": lambda f: f.attempt.number,
    "certain": lambda f: f.diagnosis.certainty == "certain",
    "failures": Failure.count_alike,
    "exit_code": lambda f: f.outcome.exit_code,
    "exit_codes": lambda f: f.outcome.exit_codes,
    "tool": lambda f: f.job.tool,
    "memory_mb": lambda f: f.attempt.request.memory_mb or f.outcome.granted.memory_mb,
    "peak_memory_mb": lambda f: f.outcome.peak_memory_mb,
}
VARIABLES = (*of_cause("error"), *_OF_ATTEMPT)


def holds(condition: str, values: Mapping[str, Any]) -> bool:
    """Raises EvaluationError."""
    if values["cause"] in NEVER_BY_ACCIDENT and values["cause"] not in _literals(condition):
        return False
    return bool(checked(condition).evaluate(values))


@lru_cache(maxsize=1024)
def checked(text: str) -> Expression:
    """Raises InputError if the text is no condition or delay."""
    expression = Expression(text, VARIABLES)
    for word in _compared_with_cause(expression.tree):
        if word not in CAUSES:
            raise InputError(f"there is no cause {word!r}; {suggest(word, CAUSES)}")
    return expression


@lru_cache(maxsize=1024)
def _literals(text: str) -> frozenset[str]:
    return frozenset(_strings(checked(text).tree))


def _strings(tree: ast.AST) -> Iterator[str]:
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _compared_with_cause(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=ast.Name(id="cause"), comparators=[ast.Constant() | ast.List() | ast.Tuple()]):
                yield from _strings(node)
            case ast.Compare(left=ast.Constant(), ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Name(id="cause")]):
                yield from _strings(node)
