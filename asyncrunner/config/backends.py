"""The `backends` section."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from asyncrunner.backends.shell.workdir import VARIABLE
from asyncrunner.config import fields
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.settings import BackendSettings, SshSettings

TYPES: dict[str, type[BackendSettings]] = {kind.__struct_config__.tag: kind for kind in get_args(BackendSettings)}
_TYPE = fields.one_of(*TYPES)


def read_backend(value: Any, base: Path) -> BackendSettings:
    """Paths on this machine are relative to `base`."""

    def path_here(path: Any) -> str:
        return os.path.abspath(base / os.path.expanduser(VARIABLE.sub(_variable, fields.filled(path))))

    def ssh(value: Any) -> SshSettings:
        readers = {"host": _host, "port": fields.whole(most=65535), "user": fields.filled}
        given = fields.read_fields(
            {"host": value} if isinstance(value, str) else value,
            readers | {"key": path_here, "known_hosts": path_here},
            "{host: login.example.org}",
        )
        fields.require(given, "host", "login.example.org")
        return SshSettings(**given)

    if not isinstance(value, Mapping) or fields.is_absent(value.get("type")):
        raise InputError("a backend needs its type, as in `{type: slurm}` or `{type: local}`")
    with under("type"):
        kind = _TYPE(value["type"])
    if value.get("ssh") == "":
        raise InputError("`host` is missing; add it, or remove `ssh` to run the commands here", "ssh")
    readers: dict[str, fields.Reader[Any]] = {
        "workdir": fields.filled if value.get("ssh") else path_here,
        **dict.fromkeys(("poll", "timeout"), fields.interval),
        "max_active": fields.whole(),
        "ssh": ssh,
        "setup": lambda lines: tuple(fields.list_of(fields.text)(lines)),
        "shared_filesystem": fields.flag,
        "reject_after": lambda time: None if time == "never" else fields.interval(time),
        "kubeconfig": path_here,
        **dict.fromkeys(("context", "image"), fields.filled),
        "namespace": _namespace,
    }
    settings = TYPES[kind]
    its_own = {key: readers[key] for key in settings.__struct_fields__}
    given = fields.read_fields(value, its_own | {"type": _TYPE}, "{type: slurm}")
    del given["type"]
    return settings(**given)


def _variable(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1].strip("{}"))):
        raise InputError(f"{match[0]} is not set; set it, or write the path in full")
    return value


def _namespace(value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9-]{1,63}", name := fields.text(value)):
        raise InputError(f"{name!r} is no namespace; its name has only small letters, digits and -")
    return name


def _host(value: Any) -> str:
    host = fields.filled(value)
    if "@" in host or host.count(":") == 1 or len(host.split()) > 1:
        raise InputError("give the parts apart, as in `{host: login.example.org, user: me, port: 22}`")
    return host
