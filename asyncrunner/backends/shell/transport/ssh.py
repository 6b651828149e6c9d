"""Commands over one SSH connection, which is opened when needed and again whenever it breaks."""

import asyncio
import math
import os
import re
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.shell import snippets
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.base import INTERPRETER, Transport
from asyncrunner.model.clock import Clock

with warnings.catch_warnings():
    # asyncssh names ciphers that cryptography is retiring, which is nothing that our users can mend.
    warnings.filterwarnings("ignore", module=r"asyncssh\.")
    import asyncssh

KEEPALIVE_S = 15
CHANNEL_TRIES = 5
MAX_JUMPS = 8
PROFILE_TIMEOUT_S = 20
_DEFAULT_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<address>.+)\]|(?P<host>[^:]+))(?::(?P<port>\d+))?")


class SshTransport(Transport):
    """Each script is a channel of the one connection."""

    is_here = False

    def __init__(
        self, settings: SshSettings, setup: Sequence[str], timeout: float, clock: Clock, before_setup: str = ""
    ) -> None:
        super().__init__(setup, timeout, clock, before_setup)
        self.where = settings.host
        self._settings = settings
        self._chain: list[asyncssh.SSHClientConnection] = []  # the jump hosts, then the host itself
        self._connecting = asyncio.Lock()
        self._profile: bytes | None = None
        self._reading_profile = asyncio.Lock()
        # Closing a channel does not end its command, so the far side keeps the time limit too.
        self._command = shlex.join(["exec", "timeout", "-s", "KILL", str(math.ceil(timeout) + 1), *INTERPRETER])

    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        async with self._reading_profile:
            if self._profile is None:
                self._profile = await self._read_profile()
        return await self._communicate(self._profile + script)

    async def _read_profile(self) -> bytes:
        """Shell that sets up what a login does, so that commands and jobs find what the user finds by hand.

        sshd reads no profile for a command. It is read once, since at many sites that takes seconds.
        """
        limit = min(PROFILE_TIMEOUT_S, self.timeout / 3)
        script = f"{snippets.PRINT_PROFILE}\nprintf '\\0'; _ar_print_profile timeout -s KILL {limit:.1f}"
        _, stdout, _ = await self._communicate(script.encode())
        profile = stdout.rpartition(b"\0")[2] if b"\0" in stdout else b""
        keep_path = "PATH=$PATH:$_ar_path"  # which may have what only ~/.bashrc adds
        return os.fsencode(f"_ar_path=$PATH; eval {shlex.quote(os.fsdecode(profile))} 2>/dev/null; {keep_path}\n")

    async def _communicate(self, script: bytes) -> tuple[int, bytes, bytes]:
        try:
            process = await self._start()
            try:
                stdout, stderr = await process.communicate(script)
            finally:
                process.close()
        except (asyncssh.Error, OSError) as error:
            raise Unreachable(f"the connection to {self.where} broke: {error}") from None
        if process.exit_status is None or process.exit_signal:
            raise Unreachable(f"the connection to {self.where} broke before the command had ended")
        return process.exit_status, stdout or b"", stderr or b""

    async def _start(self) -> asyncssh.SSHClientProcess[bytes]:
        """Nothing has been sent when this fails, so it can simply try again."""
        tries = 0
        while True:
            connection = await self._connection()
            try:
                return await connection.create_process(self._command, encoding=None, request_pty=False)
            except asyncssh.ChannelOpenError:
                tries += 1
                if tries == CHANNEL_TRIES:
                    connection.abort()
                    raise
                await asyncio.sleep(0.05 * 2**tries)

    async def _connection(self) -> asyncssh.SSHClientConnection:
        async with self._connecting:
            if not self._chain or any(link.is_closed() for link in self._chain):
                self._drop()
                try:
                    await self._reach(self._settings, depth=0)
                except BaseException:
                    self._drop()
                    raise
            return self._chain[-1]

    async def _reach(self, host: SshSettings, depth: int) -> None:
        """Jump hosts are dialled here, not by asyncssh, so that their keys too are always verified."""
        with _explained(host):
            options = await asyncio.to_thread(_options, host)
            if isinstance(options.tunnel, str) and options.tunnel != "none" and not self._chain:
                if depth == MAX_JUMPS:
                    raise ValueError("its ProxyJump leads in a circle")
                for jump in options.tunnel.split(","):
                    await self._reach(_jump_host(jump, host.known_hosts), depth + 1)
            configured = options.known_hosts if isinstance(options.known_hosts, list) else []
            own = [host.known_hosts] if host.known_hosts else []
            files = own if own and depth == 0 else [*own, *(configured or _DEFAULT_KNOWN_HOSTS)]
            connection = await asyncssh.connect(
                host.host,
                host.port or (),
                options=options,
                known_hosts=await asyncio.to_thread(_known_hosts, files),
                tunnel=self._chain[-1] if self._chain else None,
            )
        self._chain.append(connection)

    def _drop(self) -> None:
        while self._chain:
            self._chain.pop().abort()

    async def close(self) -> None:
        for link in reversed(self._chain):
            link.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await link.wait_closed()
        self._drop()


def _options(host: SshSettings) -> asyncssh.SSHClientConnectionOptions:
    """Ours, over those of ~/.ssh/config."""
    given: dict[str, Any] = {"port": host.port, "username": host.user, "client_keys": host.key and [host.key]}
    return asyncssh.SSHClientConnectionOptions(
        host=host.host,
        config=(),  # the user's file; here the default is none
        keepalive_interval=KEEPALIVE_S,
        keepalive_count_max=3,
        agent_forwarding=False,
        ignore_encrypted=True,  # the agent has those
        **{key: value for key, value in given.items() if value},
    )


def _known_hosts(paths: Sequence[str]) -> asyncssh.SSHKnownHosts:
    """Always a list of keys, if an empty one: to asyncssh, none at all means "do not verify"."""
    known = asyncssh.SSHKnownHosts()
    for path in paths:
        with suppress(FileNotFoundError), open(os.path.expanduser(path), errors="replace") as file:
            for line in file:
                with suppress(ValueError):  # ssh skips a damaged line too
                    known.load(line)
    return known


def _jump_host(text: str, known_hosts: str | None) -> SshSettings:
    if not (match := _JUMP.fullmatch(text.strip())):
        raise ValueError(f"cannot read the jump host {text!r}")
    port = int(match["port"]) if match["port"] else None
    return SshSettings(host=match["address"] or match["host"], port=port, user=match["user"], known_hosts=known_hosts)


@contextmanager
def _explained(host: SshSettings) -> Iterator[None]:
    login = shlex.join(["ssh", *(["-p", str(host.port)] if host.port else []), host.host])
    try:
        yield
    except asyncssh.HostKeyNotVerifiable:
        raise Misconfigured(
            f"the host key of {host.host} is not in {host.known_hosts or '~/.ssh/known_hosts'}, or has changed; "
            f"check its fingerprint with the site, then add it, for instance by logging in once with `{login}`"
        ) from None
    except asyncssh.PermissionDenied as error:
        raise Misconfigured(
            f"{error.reason}; check `user` and `key`, and give a key that has a passphrase to the agent with `ssh-add`"
        ) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, ValueError) as error:
        raise Misconfigured(
            f"cannot use the SSH settings for {host.host}: {error}; check `key`, `known_hosts` and ~/.ssh/config"
        ) from None
    except (asyncssh.Error, OSError) as error:
        raise Unreachable(f"cannot connect to {host.host}: {str(error) or type(error).__name__}") from None
