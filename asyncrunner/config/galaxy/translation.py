"""What a Galaxy destination's params come to on one kind of backend."""

import re
from typing import Any

from msgspec import Struct

NOT_FOR_THE_SCHEDULER = "Galaxy's runner does not pass it to the scheduler"


class Translation(Struct):
    """A Galaxy destination's params in one backend's terms, with what could not be carried over."""

    params: dict[str, Any] = {}  # as under a destination's `params`
    expressions: dict[str, str] = {}  # amounts that only the scheduler can work out, which `params` would refuse
    left_out: dict[str, str] = {}  # why, for each param or option
    doubts: dict[str, str] = {}  # for each param that may have been meant otherwise


def seconds_of(time: str, bare_unit: int) -> int | None:
    """Slurm's forms: N, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None for any other text."""
    match = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", time)
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1) if len(parts) == 2 else (bare_unit,)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
