"""The `backends` section. Its keys are the fields of each type's settings, and are read as they are annotated."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from msgspec import Meta
from msgspec.structs import fields as fields_of

from asyncrunner.backends.registry import TYPES
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.workdir import VARIABLE
from asyncrunner.config import fields
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.settings import BackendSettings, HostPath, LocalPath, Share, TimeOrNever

_TYPE = fields.one_of(*TYPES)


def read_backends(value: Any, base: Path) -> dict[str, BackendSettings]:
    if isinstance(value, Mapping) and isinstance(value.get("type"), str):
        raise InputError("each backend needs a name above its keys, as in `backends: {hpc: {type: slurm}}`")
    return fields.map_of(partial(read_backend, base=base), example="{hpc: {type: slurm}}")(value)


def read_backend(value: Any, base: Path) -> BackendSettings:
    """Paths on this machine are relative to `base`."""

    def path_here(path: Any) -> str:
        return os.path.abspath(base / os.path.expanduser(VARIABLE.sub(_variable, fields.filled(path))))

    def ssh(value: Any) -> SshSettings:
        if isinstance(value, str):
            parts = re.fullmatch(r"(?P<user>[^\s/]+)@(?P<host>.+)", value)
            value = parts.groupdict() if parts else {"host": value}
        given = fields.read_fields(value, readers_of(SshSettings), "{host: login.example.org}")
        fields.require(given, "host", "login.example.org")
        return SshSettings(**given)

    def readers_of(struct: Any) -> dict[str, fields.Reader[Any]]:
        return {field.name: partial(_read, field.type, readers) for field in fields_of(struct)}

    if not isinstance(value, Mapping) or fields.is_absent(value.get("type")):
        raise InputError("a backend needs its type, as in `{type: slurm}` or `{type: local}`")
    with under("type"):
        settings = TYPES[_TYPE(value["type"])]
    if value.get("ssh") == "":
        raise InputError("`host` is missing; add it, or remove `ssh` to run the commands here", "ssh")
    readers: dict[Any, fields.Reader[Any]] = {
        str: fields.filled,
        bool: fields.flag,
        int: fields.whole(),
        float: fields.interval,
        tuple[str, ...]: lambda lines: tuple(fields.list_of(fields.text)(lines)),
        TimeOrNever: lambda time: None if time == "never" else fields.interval(time),
        Share: fields.share,
        LocalPath: path_here,
        HostPath: fields.filled if value.get("ssh") else path_here,
        SshSettings: ssh,
    }
    given = fields.read_fields(value, readers_of(settings) | {"type": _TYPE}, "{type: slurm}", "backend")
    del given["type"]
    return settings(**given)


def _read(annotation: Any, readers: Mapping[Any, fields.Reader[Any]], value: Any) -> Any:
    if annotation in readers:
        return readers[annotation](value)
    inner, detail = get_args(annotation)
    if detail is NoneType:
        return _read(inner, readers, value)
    assert get_origin(annotation) is Annotated
    if isinstance(detail, Meta):
        return fields.whole(most=int(detail.le or 0))(value)
    result = _read(inner, readers, value)
    detail(result)
    return result


def _variable(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1].strip("{}"))):
        raise InputError(f"{match[0]} is not set; set it, or write the path in full")
    return value
