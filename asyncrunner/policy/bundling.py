"""How large a bundle is, which jobs go in it, and how many are wanted."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from asyncrunner.model.resources import Resources, format_amount, overlaid
from asyncrunner.policy import sizing

CORES = 8
LEAST_MEMORY_MB, MOST_MEMORY_MB = 1024, 16 * 1024
HOUR = 3600
LONGEST_JOB = 0.9  # as a share of the bundle's walltime

FIRST_BUNDLES = 4  # while it is not known that the jobs need more
WORK_S = 300  # of work for each bundle beyond FIRST_BUNDLES, so that bundles are not short jobs themselves

_ASKS_FOR_MORE = re.compile(
    r"gres|gpus.*|tres-per-task|licenses|signal|self-requeue|input|machine_count|checkpoint_exit_code"
)
_COUNTS_TASKS = re.compile(r"nodes|ntasks.*")
_SRUN = re.compile(r"(?m)^[^#\n]*\bsrun\b")


@lru_cache(maxsize=64)
def size_for(given: Resources, first: Resources, limits: Resources) -> Resources:
    """What `bundle` leaves open is chosen from the job's first request, so that its retries join the same bundles.

    It is rounded up, so that jobs of similar sizes share bundles too.
    """
    cores = given.cores or min(CORES, limits.cores or CORES)
    all_memory = (first.memory_mb or 0) * max(1, cores // (first.cores or 1))
    memory = min(max(1 << (all_memory - 1).bit_length(), LEAST_MEMORY_MB), MOST_MEMORY_MB) if all_memory else None
    walltime = HOUR * max(1, math.ceil(2 * (first.walltime_s or 0) / HOUR))
    return overlaid(sizing.capped(Resources(cores=cores, memory_mb=memory, walltime_s=walltime), limits), given)


def smaller(refused: Resources, given: Resources, site_limits: Resources) -> Resources:
    """The size to try next. Amounts that the user did not give drop to the site's limits, or else by half."""
    within_limits = overlaid(sizing.capped(refused, site_limits), given)
    if within_limits != refused or given.cores or refused.cores in (None, 1):
        return within_limits
    assert refused.cores
    half = replace(refused, cores=refused.cores // 2, memory_mb=refused.memory_mb and refused.memory_mb // 2)
    return overlaid(half, given)


def usable_walltime_s(walltime_s: int) -> int:
    """The scheduler's clock starts before the supervisor's."""
    return walltime_s - min(60, walltime_s // 20)


def needs(request: Resources, bundle: Resources) -> tuple[int, int]:
    """Cores and MiB. A job that asks for no memory is counted with its cores' share."""
    cores = request.cores or 1
    return cores, request.memory_mb or (bundle.memory_mb or 0) * cores // (bundle.cores or 1)


@lru_cache(maxsize=64)
def why_too_large(request: Resources, bundle: Resources) -> str | None:
    if request.gpus or request.disk_mb:
        return f"a bundle has no {'GPUs' if request.gpus else 'disk'} to share out"
    most = {
        "cores": bundle.cores or 1,
        "memory_mb": bundle.memory_mb or 0,
        "walltime_s": int(LONGEST_JOB * (bundle.walltime_s or 0)),
    }
    for field, room in most.items():
        if (amount := getattr(request, field) or 0) > room:
            asked, has = format_amount(field, amount), format_amount(field, room or None)
            return f"they ask for {asked}{' cores' * (field == 'cores')}, and a bundle has room for {has}"
    return None


def why_not_params(params: dict[str, Any]) -> str | None:
    for key, value in params.items():
        if _ASKS_FOR_MORE.fullmatch(key.lower()) or (_COUNTS_TASKS.fullmatch(key) and str(value) not in ("1", "1-1")):
            return f"the jobs of a bundle cannot share its `{key}`"
    return None


def why_not_text(text: str) -> str | None:
    return "they call srun, which would take the whole bundle" if "srun" in text and _SRUN.search(text) else None


def share(request: Resources, bundle: Resources) -> float:
    """The fraction of a bundle that one attempt takes up."""
    cores, memory = needs(request, bundle)
    return 1 / max(1, min((bundle.cores or 1) // cores, (bundle.memory_mb or 0) // memory if memory else math.inf))


def wanted(all_at_once: float, durations: Sequence[float], walltime_s: int) -> int:
    """How many bundles to have. `all_at_once` is how many the unfinished attempts would fill.

    `durations` are those of recent attempts, and the ages of the running ones. So the number rises while jobs turn
    out to be long.
    """
    work_s = all_at_once * fmean(durations or [0])
    most = math.ceil(round(all_at_once, 6))
    return min(most, max(FIRST_BUNDLES, math.ceil(work_s / min(WORK_S, walltime_s / 2))))
