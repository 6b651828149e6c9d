"""Amounts of cores, memory, time, disk and GPUs."""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.units import format_duration, format_size, parse_size, parse_walltime

# Each resource's key in configs, and its field in Resources.
FIELD_OF = {"cores": "cores", "memory": "memory_mb", "walltime": "walltime_s", "disk": "disk_mb", "gpus": "gpus"}
KEY_OF = {field: key for key, field in FIELD_OF.items()}


class Resources(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Amounts of resources. `_mb` is MiB and `_s` is seconds. None means neither requested nor enforced."""

    cores: int | None = None
    memory_mb: int | None = None
    walltime_s: int | None = None
    disk_mb: int | None = None
    gpus: int | None = None


NOTHING = Resources()


@lru_cache(maxsize=4096)
def parse_resources(
    cores: int | None = None,
    memory: str | None = None,
    walltime: str | None = None,
    disk: str | None = None,
    gpus: int | None = None,
) -> Resources:
    request = Resources(
        cores=cores,
        memory_mb=None if memory is None else parse_size(memory),
        walltime_s=None if walltime is None else parse_walltime(walltime),
        disk_mb=None if disk is None else parse_size(disk),
        gpus=gpus,
    )
    return NOTHING if request == NOTHING else request  # which is left out of what is stored


def overlaid(under: Resources, over: Resources) -> Resources:
    amounts = {field: getattr(over, field) for field in KEY_OF}
    return replace(under, **{field: amount for field, amount in amounts.items() if amount is not None})


def format_amount(field: str, amount: int | None) -> str:
    if amount is None:
        return "unset"
    if field.endswith("_mb"):
        return format_size(amount)
    return format_duration(amount) if field.endswith("_s") else str(amount)


def format_resources(resources: Resources) -> str:
    amounts = ((field, getattr(resources, field)) for field in KEY_OF)
    return ", ".join(f"{KEY_OF[field]} {format_amount(field, n)}" for field, n in amounts if n is not None)


def excess(request: Resources, limits: Resources) -> str | None:
    """In words, the first resource of which `request` has more than `limits` allows."""
    if limits != NOTHING:
        for field, key in KEY_OF.items():
            amount, limit = getattr(request, field), getattr(limits, field)
            if amount is not None and limit is not None and amount > limit:
                return f"{key} {format_amount(field, amount)} is over the limit of {format_amount(field, limit)}"
    return None
