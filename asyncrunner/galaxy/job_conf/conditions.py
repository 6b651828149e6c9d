"""Conditions and delays as Galaxy takes them, which is with fewer variables and forms than we do."""

import ast
from contextlib import suppress

from asyncrunner.model.errors import InputError
from asyncrunner.policy.expressions import EvaluationError, Expression

FAILURES = (
    "memory_limit_reached",
    "walltime_reached",
    "tool_detected_failure",
    "unknown_error",
    "tool_timelimit_reached",
)
_AFTER_MANY_ATTEMPTS = {
    **dict.fromkeys(("any_failure", "any_potential_job_failure"), True),
    **dict.fromkeys(("seconds_running", "seconds_since_queued"), 0),
    "attempt": 10**6,
}
_VARIABLES = (*FAILURES, *_AFTER_MANY_ATTEMPTS)
_REFUSED = {
    ast.USub: "a minus sign",
    ast.UAdd: "a plus sign",
    ast.FloorDiv: "//",
    ast.RShift: ">>",
    ast.Tuple: "a tuple",
    ast.IfExp: "if and else",
    ast.Slice: "a slice",
}


def check_expression(text: str) -> None:
    """Raises InputError."""
    for node in ast.walk(Expression(text.strip(), _VARIABLES).tree):
        is_missing = isinstance(node, ast.Name) and node.id in ("log", "exp", "sqrt", "ceil", "floor")
        what = ast.unparse(node) if is_missing else _REFUSED.get(type(node))
        if what:
            raise InputError(f"Galaxy cannot evaluate {what}, and fails the job; write it another way")
    if text[:1] in " \t":
        raise InputError("Galaxy cannot evaluate text that starts with a blank, and fails the job; remove it")


def holds_for_ever(condition: str, failure: str) -> bool:
    """Whether the condition still holds for a job that has failed this way, at once, any number of times."""
    with suppress(InputError, EvaluationError):
        values = _AFTER_MANY_ATTEMPTS | {each: each == failure for each in FAILURES}
        return bool(Expression(condition.strip() or "any_failure", _VARIABLES).evaluate(values))
    return False
