"""What a client gives once it has logged in, and the ways in which it fails to."""

import shlex
import shutil
from abc import ABC, abstractmethod

from msgspec import Struct

from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh.config import HostConfig, as_option

KEEPALIVE_S = 15


class Output(Struct, frozen=True):
    status: int | None  # None if the command was killed, or the connection broke
    stdout: bytes = b""
    stderr: bytes = b""


class ChannelRefused(Exception):
    """The host allows no more commands at once on this connection. Nothing was run."""


class LoginRefused(Misconfigured):
    """The host has taken none of the keys, tickets and answers."""


class Connection(ABC):
    """One login."""

    is_borrowed = False  # from a master, so `close` leaves the login as it is
    is_the_user_s = False  # that master is a ControlMaster of the user's

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    async def run(self, command: str, stdin: bytes) -> Output:
        """On a channel of its own, which is closed when this is cancelled. Raises ChannelRefused."""

    @abstractmethod
    async def close(self) -> None: ...


def missed_keepalives(is_attended: bool) -> int:
    """After which a connection counts as broken. One that a person made is worth waiting for."""
    return 8 if is_attended else 3


def by_hand(host: SshSettings, *options: str) -> str:
    """The line with which the user logs in."""
    port, user = ["-p", str(host.port)] if host.port else [], ["-l", host.user] if host.user else []
    return shlex.join(["ssh", *options, *port, *user, host.host])


def other_client(host: SshSettings) -> str:
    """The end of a message."""
    if host.client == "openssh" or not shutil.which("ssh"):
        return ""
    return f". If `{by_hand(host)}` works for you, add `client: openssh` to the backend's `ssh`"


def unknown_host_key(host: HostConfig) -> Misconfigured:
    """The line that it gives stores the key where we look, also if the user's config stores none."""
    file, options = host.known_hosts[0], []
    if not (host.get("userknownhostsfile") or "").startswith(file):
        options.append(f"-oUserKnownHostsFile={as_option(file) if ' ' in file else file}")
    if host.get("stricthostkeychecking") not in ("ask", None):
        options.append("-oStrictHostKeyChecking=ask")
    hint = "" if options else other_client(host.settings)
    return Misconfigured(
        f"the host key of {host.settings.host} is not in {file}, or has changed; check its fingerprint with the site, "
        f"then add it, for instance by logging in once with `{by_hand(host.settings, *options)}`. "
        f"A name that stands for several login nodes needs the key of each{hint}"
    )


def hung_up(host: SshSettings, words: str) -> Misconfigured:
    """It counts as a failed login there."""
    return Misconfigured(
        f"{host.host} hung up during the login ({words}); the account may be locked, or the host closed for maintenance"
    )


def refusal(words: str, takes_passwords: bool, was_asked: bool) -> LoginRefused:
    if was_asked:
        return LoginRefused(f"{words}; check `user` and what you typed. A one-time code works only once")
    cure = "check `user` and `key`, and give a key that has a passphrase to the agent with `ssh-add`"
    return LoginRefused(f"{words}; {cure}{'. To type a password, run `asyncrunner login`' * takes_passwords}")
