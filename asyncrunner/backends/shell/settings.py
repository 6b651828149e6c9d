"""The config keys of every scheduler that is driven by commands."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from asyncrunner.backends.base import ClusterSettings
from asyncrunner.model.errors import InputError
from asyncrunner.model.settings import HostPath, LocalPath, TimeOrNever

_NOT_A_HOST = re.compile(r"""^-|[\s\x00-\x1f'"`$\\;&<>|(){}]""")  # unsafe as an argument of ssh, or in a ProxyCommand


def _check_host(host: str) -> None:
    if "@" in host or host.count(":") == 1 or len(host.split()) > 1:
        raise InputError("give the parts apart, as in `{host: login.example.org, user: me, port: 22}`")
    if _NOT_A_HOST.search(host):
        raise InputError(f"{host!r} cannot be a host's name; give one such as login.example.org")


def _check_client(client: str) -> None:
    if client not in ("asyncssh", "openssh"):
        raise InputError(f"there is no client {client!r}; use asyncssh, or openssh for the `ssh` program")


class SshSettings(Struct, frozen=True, kw_only=True):
    """How to log in to a submit host. What is unset comes from ~/.ssh/config."""

    host: Annotated[str, _check_host]
    port: Annotated[int, Meta(le=65535)] | None = None
    user: str | None = None
    key: LocalPath | None = None
    known_hosts: LocalPath | None = None
    client: Annotated[str, _check_client] = "asyncssh"


class ShellSettings(ClusterSettings, frozen=True, kw_only=True):
    """Where the commands run, and where jobs' scripts and logs go."""

    ssh: SshSettings | None = None
    workdir: HostPath = "~/.asyncrunner-jobs"
    setup: tuple[str, ...] = ()
    poll: float = 10
    timeout: float = 90  # a stalled slurmdbd takes 45 s to say so
    max_active: int = 5000  # half of Slurm's default MaxJobCount, which all users share
    reject_after: TimeOrNever = 3600

    @property
    def is_here(self) -> bool:
        return self.ssh is None

    @property
    def address(self) -> str:
        if self.ssh is None:
            return super().address
        user = f"{self.ssh.user}@" if self.ssh.user else ""
        port = "" if self.ssh.port in (None, 22) else f":{self.ssh.port}"
        return f"on {user}{self.ssh.host}{port}"
