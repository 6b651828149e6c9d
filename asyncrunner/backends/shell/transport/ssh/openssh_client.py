"""`client: openssh`. Each command is a run of `ssh` through a ControlMaster: the user's, or else one of our own."""

import asyncio
import os
import re
import shlex
from itertools import pairwise
from pathlib import Path

from asyncrunner.backends.base import LoginNeeded, Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport import process
from asyncrunner.backends.shell.transport.base import one_line
from asyncrunner.backends.shell.transport.ssh import config, connection
from asyncrunner.backends.shell.transport.ssh.config import HostConfig, as_option
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection, Output
from asyncrunner.backends.shell.transport.ssh.programs import Program
from asyncrunner.backends.shell.transport.ssh.questions import Questions, when_slow
from asyncrunner.backends.shell.transport.ssh.sockets import Lease

_LOOK_S = 0.02  # between looks for the socket of a master that is logging in
_SSH_FAILED = 255
_ALWAYS = (
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "GlobalKnownHostsFile=/dev/null",  # we list those among the user's
    "UpdateHostKeys=no",
    "ClearAllForwardings=yes",  # the ports may be those of the user's own session
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "ControlPersist=no",
    "LogLevel=VERBOSE",  # which tells how far the login has come
    f"ServerAliveInterval={connection.KEEPALIVE_S}",
)
_WHERE_KNOWN = {"forkafterauthentication": "no", "stdinnull": "no"}  # to this version of ssh


class OpensshConnection(Connection):
    def __init__(self, host: HostConfig, lease: Lease, own_master: Program | None) -> None:
        self._lease = lease
        self._own_master = own_master
        self.is_borrowed = self.is_the_user_s = own_master is None
        variables = [f"-oSendEnv={pattern}" for pattern in host.variables_to_send]
        # Where the master fails it, ssh would log in by itself. The ProxyCommand keeps it from that.
        options = ["-S", _with_no_tokens(lease.path), "-oProxyCommand=false", "-oBatchMode=yes", *variables]
        self._line = ["ssh", "-F", os.devnull, "-T", *options, "--", host.settings.host]

    @property
    def is_open(self) -> bool:
        return self._lease.is_valid

    async def run(self, command: str, stdin: bytes) -> Output:
        try:
            status, stdout, stderr = await process.run([*self._line, command], stdin)
        except OSError as error:
            return Output(None, stderr=f"cannot start ssh: {error.strerror}".encode())
        if status == _SSH_FAILED and not stdout and b"Session open refused by peer" in stderr:
            raise ChannelRefused
        return Output(None if status == _SSH_FAILED or status < 0 else status, stdout, stderr)

    async def close(self) -> None:
        self._lease.close()
        if self._own_master:
            await self._own_master.stop()


async def borrow(settings: SshSettings) -> Connection | None:
    """The ControlMaster that the user has open, if any."""
    host = await config.read(settings)
    path = host.get("controlpath")
    lease = await Lease.take(Path(path) if path else None)
    return OpensshConnection(host, lease, None) if lease else None


async def log_in(hosts: list[HostConfig], questions: Questions) -> Connection:
    host, proxy = hosts[-1], list[str]()
    for jump, following in pairwise(hosts):
        control = _with_no_tokens(jump.get("controlpath") or "none")  # the user may have a master there
        onward = ["-oControlMaster=no", "-S", control, "-W", f"[{following.hostname}]:{following.port}"]
        line = [*_login_line(jump, questions), *proxy, *onward, "--", jump.settings.host]
        proxy = [f"-oProxyCommand={_with_no_tokens(shlex.join(line))}"]
    master = Program(host.settings.host, questions)
    try:
        path = master.folder / "master"
        await master.start([*_login_line(host, questions), *proxy, "-MNT", "-S", str(path), "--", host.settings.host])
        async with when_slow(master.show_messages):
            while not (lease := await Lease.take(path)):
                if master.has_ended:
                    raise why_ssh_failed(master.messages, hosts, questions)
                await asyncio.sleep(_LOOK_S)
    except BaseException:
        await master.stop()
        raise
    questions.were_asked |= 'using "keyboard-interactive"' in master.stderr  # perhaps on a phone, unseen by us
    return OpensshConnection(host, lease, master)


def why_ssh_failed(messages: str, hosts: list[HostConfig], questions: Questions) -> Unreachable:
    name = hosts[-1].settings.host
    if questions.unanswered:
        return questions.unanswered
    if "Host key verification failed" in messages:
        said = re.search(r"(?i)host key (?:is known )?for \[?([^\s\]]+)", messages)
        named = (each for each in hosts if said and said[1] in (each.hostname, each.get("hostkeyalias")))
        return connection.unknown_host_key(next(named, hosts[-1]))
    if denied := re.search(r"(?m)^.*Permission denied \((.*)\)", messages):
        methods = denied[1].split(",")
        takes_passwords = bool({"password", "keyboard-interactive"} & set(methods))
        if takes_passwords and "publickey" not in methods and not questions.is_attended:
            return LoginNeeded(f"the login to {name} needs more than a key")
        return connection.refusal(denied[0], takes_passwords, questions.were_asked)
    if too_many := re.search("(?m)^.*Too many authentication failures", messages):
        return connection.refusal(too_many[0], False, questions.were_asked)
    last_words = one_line("\n".join(messages.strip().splitlines()[-3:]))  # a banner comes first
    has_begun = "kex_exchange_identification" not in messages  # which is what ssh says of a hang-up before that
    if "Connection closed by" in last_words and has_begun and not questions.were_asked:
        return connection.hung_up(hosts[-1].settings, last_words)
    return Unreachable(f"cannot connect to {name}: {last_words or 'the connection was closed'}")


def _login_line(host: HostConfig, questions: Questions) -> list[str]:
    options = [
        *_ALWAYS,
        *(f"{keyword}={value}" for keyword, value in _WHERE_KNOWN.items() if keyword in host.values),
        f"UserKnownHostsFile={' '.join(map(as_option, host.known_hosts))}",
        f"ServerAliveCountMax={connection.missed_keepalives(questions.is_attended)}",
        *(() if questions.is_attended else ["BatchMode=yes"]),
    ]
    return [*config.ssh_line(host.settings), *(f"-o{option}" for option in options)]


def _with_no_tokens(text: object) -> str:
    return str(text).replace("%", "%%")
