"""A destination's `resubmit` list."""

import re
from collections.abc import Callable
from typing import Any, get_args

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError
from asyncrunner.model.placement import Growth, ResubmitRule
from asyncrunner.model.resources import FIELD_OF
from asyncrunner.model.spec import Action, Rule
from asyncrunner.model.units import parse_duration, parse_size, parse_walltime
from asyncrunner.policy.conditions import checked

_GROWING: dict[str, tuple[fields.Reader[str], Callable[[str], int]]] = {
    "memory": (fields.size, parse_size),
    "walltime": (fields.walltime, parse_walltime),
    "disk": (fields.size, parse_size),
}


# What Slurm's users call a failure, and the condition that means it.
_CONDITION_FOR = {
    **dict.fromkeys(("out_of_memory", "oom", "memory"), "memory_limit_reached"),
    **dict.fromkeys(("timeout", "walltime"), "walltime_reached"),
    "node_fail": "cause == 'node_failure'",
    "preempted": "cause == 'preempted'",
    "failed": "cause == 'error'",
}


def read_rules(value: Any) -> list[Rule]:
    if isinstance(value, str | int):
        raise InputError("expected a list of rules, as in `[{condition: any_failure, times: 3}]`, or `[]` for none")
    return fields.list_of(read_rule)(value)


def read_rule(value: Any) -> Rule:
    given = fields.read_fields(value, _READERS, "condition: memory_limit_reached", "rule")
    action = given.get("action", "retry")
    if action != "retry":
        for key in sorted(given.keys() - {"condition", "action", "times"}):
            raise InputError(f"it has no effect with `action: {action}`; remove one of the two", key)
    if "jitter" in given and "delay" not in given:
        raise InputError("it varies the `delay`, and there is none; add one", "jitter")
    return Rule(**given)


def compile_rules(rules: list[Rule]) -> tuple[ResubmitRule, ...]:
    """The stored form of rules that `read_rule` has returned."""
    return tuple(
        fields.carried_over(
            rule,
            ResubmitRule,
            condition=rule.condition or "any_failure",
            target=rule.destination,
            delay=None if rule.delay is None else str(rule.delay),
            jitter=float(rule.jitter or 0),
            growth={
                FIELD_OF[key]: Growth(**growth | {how: parse(growth[how]) for how in ("add", "max") if how in growth})
                for key, (_, parse) in _GROWING.items()
                if (growth := getattr(rule, key))
            },
        )
        for rule in rules
    )


def _condition(value: Any) -> str:
    if text := fields.text(value).strip():
        try:
            checked(text)
        except InputError as error:
            unknown = re.match(r"(?:unknown variable|there is no cause) '(\w+)'", error.problem)
            if unknown and (ours := _CONDITION_FOR.get(unknown[1].lower())):
                raise InputError(f"{unknown[0]}; the condition for that is `{ours}`") from None
            raise
    return text


def _delay(value: Any) -> str:
    text = fields.filled(value).strip()
    try:
        return str(parse_duration(text))
    except InputError:
        if re.fullmatch(r"[0-9.]+ *[a-df-zA-DF-Z][a-zA-Z]*|[0-9]+:[0-9:]+", text):  # a time, and no expression
            raise
    checked(text)
    return text


def _growth(amount: fields.Reader[str]) -> fields.Reader[dict[str, Any]]:
    def read(value: Any) -> dict[str, Any]:
        readers: dict[str, fields.Reader[Any]] = {"multiply": _factor, "add": amount, "max": amount}
        given = fields.read_fields(value, readers | {"per_core": fields.flag}, "{multiply: 2}")
        if ("multiply" in given) == ("add" in given):
            raise InputError("give either `multiply` or `add`, as in `{multiply: 2}`")
        return given

    return read


def _factor(value: Any) -> float:
    factor = fields.number(value)
    if factor <= 1:
        raise InputError(f"a factor of {factor:g} would not grow it; use more than 1, as in 1.5")
    return factor


_READERS = fields.readers_of(
    Rule,
    condition=_condition,
    action=fields.one_of(*get_args(Action)),
    delay=_delay,
    jitter=fields.share,
    **{key: _growth(amount) for key, (amount, _) in _GROWING.items()},
)
