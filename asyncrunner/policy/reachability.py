"""Which rules of a list can never fire.

Conditions that only compare variables with constants change their answer only at those constants, so trying the values
around each one tries them all. Rules with other conditions are not judged.
"""

import ast
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.placement import ResubmitRule
from asyncrunner.policy.conditions import checked, holds, of_cause
from asyncrunner.policy.expressions import EvaluationError

MOST_CASES = 50_000
_COUNTS = ("attempt", "failures", "total_attempts")
_PLAIN = (ast.Expression, ast.BoolOp, ast.Compare, ast.Name, ast.Constant, ast.List, ast.Tuple, ast.UnaryOp)
_PLAIN_PARTS = (ast.boolop, ast.cmpop, ast.Not, ast.Load)


def why_never(rules: Sequence[ResubmitRule], position: int, max_attempts: int) -> str | None:
    rule = rules[position]
    if not _is_plain(rule.condition):
        return None
    # A rule with growth or `times` can be passed over, so it never hides a later rule.
    earlier = [each for each in rules[:position] if not (each.growth or each.times) and _is_plain(each.condition)]
    if (cases := _cases([rule, *earlier], max_attempts)) is None:
        return None
    why = "no failure meets its condition"
    if re.search(r"\bexit_code\b", rule.condition):
        why += " (`exit_code` is a number up to 255; for a reported code, use `CODE in exit_codes`)"
    for values in cases:
        if _meets(rule, values):
            is_last = values["attempt"] >= max_attempts
            first = next((e for e in earlier if not (is_last and e.action == "retry") and _meets(e, values)), None)
            if first is None and not (is_last and rule.action == "retry"):
                return None
            if first or not why.startswith("the"):
                why = f"the earlier rule `{first.condition}` comes first" if first else "max_attempts is reached first"
    return why


def constants_of(condition: str) -> list[Any]:
    return [node.value for node in ast.walk(checked(condition).tree) if isinstance(node, ast.Constant)]


def _is_plain(condition: str) -> bool:
    for node in ast.walk(checked(condition).tree):
        if not isinstance(node, _PLAIN + _PLAIN_PARTS):
            return False
        if isinstance(node, ast.Compare):
            names = [side.id for side in ast.walk(node) if isinstance(side, ast.Name)]
            is_membership = any(isinstance(op, ast.In | ast.NotIn) for op in node.ops)
            is_substring = (
                is_membership and names != ["exit_codes"] and not isinstance(node.comparators[-1], ast.List | ast.Tuple)
            )
            if len(names) > 1 or is_substring or (names == ["exit_codes"] and not is_membership):
                return False
    return True


def _meets(rule: ResubmitRule, values: dict[str, Any]) -> bool:
    with suppress(EvaluationError):
        return holds(rule.condition, values)
    return False


def _cases(rules: list[ResubmitRule], max_attempts: int) -> Iterator[dict[str, Any]] | None:
    """None if there are too many."""
    near: dict[str, set[Any]] = {"attempt": {max_attempts}}
    for node in (node for rule in rules for node in ast.walk(checked(rule.condition).tree)):
        if isinstance(node, ast.Compare | ast.Name):
            parts = list(ast.walk(node))
            for name in (part.id for part in parts if isinstance(part, ast.Name)):
                near.setdefault(name, set()).update(part.value for part in parts if isinstance(part, ast.Constant))
    choices = {name: _values(name, constants) for name, constants in near.items() if name not in of_cause("error")}
    if len(CAUSES) * math.prod(map(len, choices.values())) > MOST_CASES:
        return None
    cases = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    return (
        of_cause(cause) | case
        for case in cases
        if case.get("failures", 1) <= case["attempt"] <= min(max_attempts, case.get("total_attempts", max_attempts))
        for cause in CAUSES
    )


def _values(name: str, constants: set[Any]) -> list[Any]:
    numbers = {each for each in constants if isinstance(each, int | float) and math.isfinite(each)}
    if name == "certain":
        return [True, False]
    if name == "tool":
        return [None, "\0", "\U0010ffff", *(each for each in constants if isinstance(each, str))]
    if name == "exit_codes":
        sizes = range(len(numbers) + 1 if len(numbers) < 10 else 3)
        return [[-1], *(list(some) for size in sizes for some in itertools.combinations(numbers, size))]
    around = {math.floor(number) + step for number in numbers for step in (-1, 0, 1)}
    if name in _COUNTS:
        return sorted(count for count in {1, 2, 10**6, *around, *range(1, 21)} if count >= 1)
    if name.startswith("seconds"):
        return [0, 1, *(number + step for number in numbers for step in (-1e-6, 0, 1e-6) if number + step >= 0)]
    return [None, 0, 1, *(number for number in around if name != "exit_code" or 0 <= number <= 255)]
