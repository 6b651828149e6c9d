"""What a namespace's LimitRanges and ResourceQuotas say when they refuse a Pod."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal

from asyncrunner.backends.kubernetes.objects import GPU, quantity
from asyncrunner.model.resources import Resources

_FOR_GOOD = re.compile(
    r"(minimum|maximum) \S+ usage per (Container|Pod) is "
    r"|max limit to request ratio per "
    r"|must be less than or equal to \S+ limit"  # a LimitRange's default limit is below the request
    r"|failed quota: \S+ must specify "
)
_ABOUT_CPU_LIMIT = re.compile(
    r"less than or equal to cpu limit"
    r"|cpu max limit to request ratio"
    r"|maximum cpu usage per "
    r"|must specify .*limits\.cpu"
)
_MAXIMUM = re.compile(r"maximum (\S+) usage per (Container|Pod) is (\S+), but (?:limit|request) is ([\w.]*\w)")
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_KIND = re.compile(r"^(requests|limits)\.")
# Each resource's field in Resources, and that field's unit.
_FIELDS = {
    "cpu": ("cores", 1),
    "memory": ("memory_mb", 2**20),
    "ephemeral-storage": ("disk_mb", 2**20),
    GPU: ("gpus", 1),
}


def forbid_for_good(message: str) -> bool:
    """Whether the Pod can never be admitted. A small quota does not count: it may be lowered only for a while."""
    return _FOR_GOOD.search(message) is not None


def may_want_cpu_limit(message: str) -> bool:
    """Whether a Pod with no CPU limit of its own was refused for that, or for the default that it was given."""
    return _ABOUT_CPU_LIMIT.search(message) is not None or "limits.cpu" in _over_whole_quota(message)


def with_advice(message: str) -> str:
    if "must specify" in message or "is specified" in message:
        return f"{message}; the namespace demands it, so set `cores`, `memory` or `disk`"
    if "less than or equal to cpu limit" in message:
        return f"{message}; set `resources: {{limits: {{cpu: N}}}}` in the destination's `params`"
    return message


def may_be_crowding(obstacle: str) -> bool:
    """Whether the cluster may just be full. The scheduler words "never fits" the same, but a quota gives its size."""
    return obstacle.startswith("Unschedulable") or ("exceeded quota" in obstacle and not _over_whole_quota(obstacle))


def named_in(message: str, request: Resources) -> Resources:
    """The most that our container may have, of each resource of which `request` has too much."""
    maxima = [(_KIND.sub("", name), "Pod", asked, most) for name, asked, most in _quota_amounts(message)]
    maxima += [(name, per, _amount(asked), _amount(most)) for name, per, most, asked in _MAXIMUM.findall(message)]
    allowed: dict[str, int] = {}
    for name, per, asked, most in maxima:
        if name in _FIELDS:
            field, unit = _FIELDS[name]
            ours = getattr(request, field) or 0
            sidecars = asked - ours * unit if per == "Pod" else 0
            amount = math.floor((most - sidecars) / unit)
            if sidecars >= 0 and 0 < amount < allowed.get(field, ours):
                allowed[field] = amount
    return Resources(**allowed)


def _over_whole_quota(message: str) -> list[str]:
    return [name for name, asked, most in _quota_amounts(message) if asked > most]


def _quota_amounts(message: str) -> Iterator[tuple[str, Decimal, Decimal]]:
    """Each resource, what the Pod asks for, and the whole quota."""
    if match := _QUOTA.search(message):
        requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", amounts)) for amounts in match.groups())
        for name, most in limited.items():
            yield name, _amount(requested.get(name)), _amount(most)


def _amount(text: str | None) -> Decimal:
    return quantity(text) or Decimal(0)
