"""A job's `after`: which jobs it waits for, and for what.

An entry is a key, perhaps behind `ended:` or `failed:`. A key stands for a set of jobs: `tool:NAME` for a tool's, and a
bare name for the job or the array of that name.
"""

from collections.abc import Iterable
from typing import Literal

Need = Literal["succeeded", "ended", "failed"]

TOOL = "tool:"


def parse_entry(entry: str) -> tuple[Need, str]:
    if entry.startswith("ended:"):
        return "ended", entry.removeprefix("ended:")
    if entry.startswith("failed:"):
        return "failed", entry.removeprefix("failed:")
    return "succeeded", entry


def keys_in(after: Iterable[str] | None) -> list[str]:
    return list(dict.fromkeys(parse_entry(entry)[1] for entry in after or ()))


def keys_of(name: str, tool: str | None, array: str | None) -> list[str]:
    """The keys by which an `after` can refer to this job."""
    return [key for key in (name, tool and TOOL + tool, array) if key]
