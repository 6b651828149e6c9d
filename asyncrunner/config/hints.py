"""`markers`, `exit_codes` and `scan`, of a destination or a tool."""

from collections.abc import Mapping
from typing import Any, cast

from asyncrunner.config import fields
from asyncrunner.diagnosis.search import MAX_LITERAL
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import CAUSES, Cause
from asyncrunner.model.placement import Hints
from asyncrunner.model.spec import Destination

SHORTEST_MARKER = 3
_CAUSE = fields.one_of(*(cause for cause in CAUSES if cause not in ("cancelled", "rejected", "lost")))


def _marker(value: Any) -> str:
    text = fields.text(value)
    if len(text.strip()) < SHORTEST_MARKER or len(text.encode()) > MAX_LITERAL or "\n" in text or "\r" in text:
        raise InputError(f"a marker is a piece of one line, of {SHORTEST_MARKER} to {MAX_LITERAL} bytes")
    return text


def _by_cause(item: fields.Reader[Any], example: str) -> fields.Reader[dict[str, list[Any]]]:
    def read(value: Any) -> dict[str, list[Any]]:
        if not isinstance(value, Mapping) or any(str(key).isdecimal() for key in value):
            raise InputError(f"list them under their cause, as in `{example}`")
        given, seen = fields.map_of(fields.list_of(item), _CAUSE)(value), dict[str, str]()
        for cause, items in given.items():
            for each in items:
                other = seen.setdefault(str(each).lower(), cause)
                if other != cause:
                    raise InputError(f"{each!r} is also under {other}; remove one", cause)
        return given

    return read


READERS: dict[str, fields.Reader[Any]] = {
    "markers": _by_cause(_marker, "{memory: [table is full]}"),
    "exit_codes": _by_cause(fields.whole(), "{memory: [42]}"),
    "scan": fields.list_of(fields.filled),
}


def compile_hints(spec: Destination) -> Hints:
    return Hints(
        markers=tuple((text, cast(Cause, cause)) for cause, texts in spec.markers.items() for text in texts),
        exit_codes=tuple((code, cast(Cause, cause)) for cause, codes in spec.exit_codes.items() for code in codes),
        scan=tuple(spec.scan),
    )
