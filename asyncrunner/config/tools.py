"""The `tools` section."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from asyncrunner.config import fields, hints, learning
from asyncrunner.config.rules import read_rule
from asyncrunner.model.placement import NO_HINTS, Hints
from asyncrunner.model.spec import Rule


class Tool(Struct, frozen=True, kw_only=True, eq=False):
    destination: str | None = None
    resubmit: list[Rule] = []
    hints: Hints = NO_HINTS
    learning: dict[str, Any] = {}


ANY_TOOL = Tool()


def read_tool(value: Any) -> Tool:
    """A name alone is its destination."""
    if not isinstance(value, Mapping):
        return Tool(destination=fields.name(value))
    readers = {"destination": fields.name, "resubmit": fields.list_of(read_rule), **hints.READERS, **learning.READERS}
    given = fields.read_fields(value, readers, "{destination: large}")
    return Tool(
        destination=given.get("destination"),
        resubmit=given.get("resubmit", []),
        hints=hints.compile_hints(given.get("markers", {}), given.get("exit_codes", {}), given.get("scan", [])),
        learning={key: given[key] for key in learning.READERS if key in given},
    )
