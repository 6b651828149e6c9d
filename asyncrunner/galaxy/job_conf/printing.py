"""Writing YAML with comments, in which any text stays text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_PLAIN = re.compile(r"[A-Za-z_/](?:[\w./ -]*[\w./-])?|[0-9]+[dhmsMG][0-9hms]*", re.ASCII)
_WORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def comments(notes: Iterable[str], indent: str = "") -> Iterator[str]:
    return (f"{indent}# {_escaped(note)}" for note in notes)


def entry(key: str, value: Any, indent: str = "", notes: Iterable[str] = ()) -> Iterator[str]:
    """Each key of a mapping, and each item of a list, gets a line."""
    if not (value and isinstance(value, Mapping | list)):
        yield from comments(notes, indent)
        yield f"{indent}{_inline(key)}: {_inline(value)}"
        return
    yield f"{indent}{_inline(key)}:"
    yield from comments(notes, indent + "  ")
    if isinstance(value, list):
        yield from (f"{indent}  - {_inline(item)}" for item in value)
    else:
        yield from (line for inner, item in value.items() for line in entry(inner, item, indent + "  "))


def _inline(value: Any) -> str:
    match value:
        case Mapping():
            return "{{{}}}".format(", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in value.items()))
        case list():
            return f"[{', '.join(map(_inline, value))}]"
        case str() if not _PLAIN.fullmatch(value) or value.lower() in _WORDS:
            return '"{}"'.format(_escaped(value.replace("\\", "\\\\").replace('"', '\\"')))
        case str():
            return value
    return "null" if value is None else str(value).lower()


def _escaped(text: str) -> str:
    """Python's escapes are YAML's too."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
