"""Whether a job's predecessors let it start."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from asyncrunner.model.after import TOOL, Need, parse_entry
from asyncrunner.model.state import LIVE_STATES, State

Members = Mapping[State, str]  # for each state in which a key has jobs, the name of the newest

_NAMED = 3  # entries of `after` that a reason names
_TROUBLE: dict[State, str] = {"failed": "has failed", "cancelled": "was cancelled", "paused": "is paused"}


class Verdict(Struct, frozen=True):
    action: Literal["start", "wait", "pause", "cancel"]
    text: str = ""  # why it pauses or is cancelled. If it waits, the name of a job whose end must come first


def judge(after: Sequence[str], members: Mapping[str, Members]) -> Verdict:
    awaited = None
    for need, key in map(parse_entry, after):
        found = members.get(key, {})
        if not found:  # its jobs have been given another tool or array since
            return Verdict("pause", f"it comes after {key}, which has no jobs")
        for state in pausing_states(need):
            if state in found:
                return Verdict("pause", f"{found[state]} {_TROUBLE[state]}; this goes on once that is retried")
        if need == "failed" and found.keys() == {"succeeded"}:
            return Verdict("cancel", f"it was to run only if {key} failed, and {key} has succeeded")
        awaited = next((found[state] for state in LIVE_STATES if state in found), awaited)
    return Verdict("wait", awaited) if awaited else Verdict("start")


def pausing_states(need: Need) -> Sequence[State]:
    return list(_TROUBLE) if need == "succeeded" else ["paused"]


def in_words(after: Sequence[str]) -> str:
    """The `reason` of a job that waits for these predecessors."""
    parts = []
    for need, key in map(parse_entry, after[:_NAMED]):
        who = f"the jobs of tool {key.removeprefix(TOOL)}" if key.startswith(TOOL) else key
        parts.append(who + {"succeeded": "", "ended": " to end", "failed": " to fail"}[need])
    more = f" and {len(after) - _NAMED:,} more" if len(after) > _NAMED else ""
    return f"waiting for {', '.join(parts)}{more}"
