"""What the user's ssh config says of a host. `ssh -G` reads it, since no other reader takes all that OpenSSH does."""

import asyncio
import hashlib
import os
import pwd
import re
import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport import process
from asyncrunner.backends.shell.transport.base import one_line

MAX_JUMPS = 8
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<address>.+)\]|(?P<host>[^:]+))(?::(?P<port>\d+))?")
_USUAL_KNOWN_HOSTS = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")

Values = dict[str, list[str]]  # by the keyword, in lower case


class HostConfig(Struct, frozen=True):
    """For one host on the way."""

    settings: SshSettings
    values: Values
    defaults: Values | None  # what ssh has without any config. None if asyncssh has read the config in its place
    is_jump: bool

    def get(self, keyword: str) -> str | None:
        value = next(iter(self.values.get(keyword, ())), None)
        return None if value == "none" else value

    def is_set(self, keyword: str) -> bool:
        return self.values.get(keyword) != (self.defaults or {}).get(keyword)

    @property
    def hostname(self) -> str:
        return self.values["hostname"][0]

    @property
    def port(self) -> int:
        return int(self.values["port"][0])

    @property
    def user(self) -> str:
        return self.values["user"][0]

    def paths(self, keyword: str) -> list[str]:
        listed = (each for each in self.values.get(keyword, ()) if each != "none")
        filled = (re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], ""), each) for each in listed)
        return [self.expand(os.path.expanduser(each)) for each in filled]

    @property
    def certificates(self) -> list[str]:
        """Paths, at which there may be nothing."""
        return self.paths("certificatefile") or [f"{key}-cert.pub" for key in self.paths("identityfile")]

    @property
    def agent(self) -> str | None:
        """The path of its socket."""
        name = self.values.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        if name == "SSH_AUTH_SOCK" or re.fullmatch(r"\$\w+", name):
            return os.environ.get(name.removeprefix("$"))
        return next(iter(self.paths("identityagent")), None)

    @property
    def known_hosts(self) -> list[str]:
        """Files. The config cannot turn the check off."""
        own = [self.settings.known_hosts] if self.settings.known_hosts else []
        if own and not self.is_jump:
            return own

        def files(keyword: str) -> list[str]:
            # ssh -G puts them on one line, although a path may have spaces.
            parts = (part for line in self.values.get(keyword, ()) for part in re.split(" (?=[/~])", line))
            listed = (path for part in parts for path in ([part] if os.path.exists(part) else part.split()))
            return [path for path in listed if path not in ("none", os.devnull)]

        users = files("userknownhostsfile")
        if not (users and self.is_set("userknownhostsfile")):
            users = [*_USUAL_KNOWN_HOSTS, *users]
        everyone_s = files("globalknownhostsfile") or ["/etc/ssh/ssh_known_hosts"]
        return list(dict.fromkeys(map(os.path.expanduser, [*own, *users, *everyone_s])))

    @property
    def variables_to_send(self) -> list[str]:
        """Patterns. Not the locale's, since the host may lack it, or translate the messages that we read."""
        return [each for each in self.values.get("sendenv", ()) if not each.startswith(("LANG", "LC_"))]

    def expand(self, text: str, quote: Callable[[str], str] = str) -> str:
        """The tokens of ssh_config(5), which ssh -G leaves in commands and in the paths of keys."""
        here, host, alias = socket.gethostname(), self.hostname, self.settings.host
        tokens = {
            "H": self.get("hostkeyalias") or (host if self.port == 22 else f"[{host}]:{self.port}"),
            "I": "ORDER",  # with which a KnownHostsCommand is asked for all of the host's keys
            **dict.fromkeys("fKt", "NONE"),
            "C": hashlib.sha1(f"{here}{host}{self.port}{self.user}".encode(), usedforsecurity=False).hexdigest(),
            "d": os.path.expanduser("~"),
            "h": host,
            "i": str(os.getuid()),
            "k": self.get("hostkeyalias") or alias,
            "L": here.partition(".")[0],
            "l": here,
            "n": alias,
            "p": str(self.port),
            "r": self.user,
            "u": _account().pw_name,
        }
        return re.sub("%(.)", lambda match: quote(tokens[match[1]]) if match[1] in tokens else match[1], text)


async def hosts_on_the_way(settings: SshSettings, depth: int = 0) -> list[HostConfig]:
    """The jump hosts, then the host itself. We reach each ourselves, so that each one's key is verified."""
    host = await read(settings, is_jump=depth > 0)
    if not (listed := host.get("proxyjump")):
        return [host]
    if depth == MAX_JUMPS:
        raise unusable(settings, "its ProxyJump leads in a circle")
    first, *others = (_jump_host(each, settings) for each in host.expand(listed).split(","))
    return [*await hosts_on_the_way(first, depth + 1), *[await read(each, is_jump=True) for each in others], host]


async def read(settings: SshSettings, *, is_jump: bool = False) -> HostConfig:
    try:
        values = await _ask_ssh([*ssh_line(settings), "-G", "--", settings.host])
        defaults = await _ask_ssh(["ssh", "-F", os.devnull, "-G", "--", settings.host])
    except (FileNotFoundError, ValueError) as error:
        if settings.client == "asyncssh":
            from asyncrunner.backends.shell.transport.ssh.asyncssh_client import read_config

            return HostConfig(settings, await asyncio.to_thread(read_config, settings), None, is_jump)
        if isinstance(error, FileNotFoundError):
            raise Misconfigured("`ssh` is not on PATH; install OpenSSH, or leave `client: openssh` out") from None
        raise unusable(settings, error) from None
    return HostConfig(settings, values, defaults, is_jump)


def ssh_line(settings: SshSettings) -> list[str]:
    """The program, with the backend's keys as options. They come before the user's config."""
    line, config = ["ssh"], os.path.expanduser("~/.ssh/config")
    if os.path.expanduser("~") != _account().pw_dir and os.path.exists(config):  # ssh does not go by $HOME
        line += ["-F", config]
    if settings.port:
        line += ["-p", str(settings.port)]
    if settings.user:
        line += ["-l", settings.user]
    return [*line, f"-oIdentityFile={as_option(settings.key)}"] if settings.key else line


def as_option(path: str) -> str:
    """So that ssh sees no tokens in it, and one word."""
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", path).replace("%", "%%"))


def unusable(settings: SshSettings, why: object) -> Misconfigured:
    return Misconfigured(
        f"cannot use the SSH settings for {settings.host}: {why}; check `key`, `known_hosts` and ~/.ssh/config"
    )


async def _ask_ssh(line: list[str]) -> Values:
    status, stdout, stderr = await process.run([line[0], "-T", *line[1:]])
    if status:
        raise ValueError(one_line(os.fsdecode(stderr)))
    values: Values = {}
    for keyword, _, value in (each.partition(" ") for each in os.fsdecode(stdout).splitlines()):
        values.setdefault(keyword, []).append(value)
    return values


def _jump_host(text: str, target: SshSettings) -> SshSettings:
    if not (match := _JUMP.fullmatch(text.strip())):
        raise unusable(target, f"cannot read the jump host {text!r}")
    return SshSettings(
        host=match["address"] or match["host"],
        port=int(match["port"]) if match["port"] else None,
        user=match["user"],
        known_hosts=target.known_hosts,
        client=target.client,
    )


def _account() -> pwd.struct_passwd:
    with suppress(KeyError):  # as in a container
        return pwd.getpwuid(os.getuid())
    return pwd.struct_passwd((os.environ.get("USER", ""), "", os.getuid(), os.getgid(), "", "", ""))
