"""The items of a Galaxy destination's `env` and `resubmit` lists."""

import re
from typing import Any

from msgspec import Struct

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError

_TRUTHS = ("true", "yes", "on", "y", "t", "1")


class Resubmit(Struct, frozen=True, kw_only=True):
    """One of Galaxy's resubmit rules, as it was written."""

    condition: str = ""
    environment: str = ""
    destination: str = ""  # the other spelling
    delay: str = ""
    handler: str = ""

    def as_ours(self) -> dict[str, str]:
        """The keys of one of our rules."""
        ours = {"condition": self.condition, "destination": self.environment or self.destination, "delay": self.delay}
        ours["handler"] = self.handler
        return {key: value.strip() for key, value in ours.items() if value.strip()}


class EnvEntry(Struct, frozen=True):
    """One item of Galaxy's `env`: a variable, a file to source or a command."""

    line: str  # of shell
    plain: dict[str, str] = {}  # the variable, if a shell would make no difference to it


def is_true(value: Any) -> bool:
    return fields.text(value).strip().lower() in _TRUTHS


def read_resubmit(value: Any) -> Resubmit:
    readers = dict.fromkeys(Resubmit.__struct_fields__, fields.text)
    return Resubmit(**fields.read_fields(value, readers, "{condition: memory_limit_reached, environment: large}"))


def read_env_entry(value: Any) -> EnvEntry:
    readers: dict[str, fields.Reader[Any]] = dict.fromkeys(("name", "value", "file", "execute"), fields.text)
    given = fields.read_fields(value, readers | {"raw": is_true}, "{name: TMPDIR, value: /scratch}")

    def word(text: str) -> str:
        """In double quotes, so that variables expand on the node."""
        return text if given.get("raw") else '"{}"'.format(text.replace('"', '\\"'))

    if given.get("file"):
        return EnvEntry(f". {word(given['file'])}")
    if given.get("execute"):
        return EnvEntry(given["execute"])
    if "name" not in given:
        raise InputError("give a variable's name and value, a file to source, or a command to execute")
    [(name, text)] = fields.environment({given["name"]: given.get("value", "")}).items()
    is_plain = not (given.get("raw") or re.search(r"[$`\\]", text))
    return EnvEntry(f"export {name}={word(text)}", {name: text} if is_plain else {})


def env_and_setup(entries: list[EnvEntry]) -> dict[str, Any]:
    """Keeps Galaxy's order: `env` comes before `setup`, so once an entry needs a shell, the rest go in `setup`."""
    first = next((position for position, entry in enumerate(entries) if not entry.plain), len(entries))
    env = {name: text for entry in entries[:first] for name, text in entry.plain.items()}
    return {"env": env, "setup": [entry.line for entry in entries[first:]]}
