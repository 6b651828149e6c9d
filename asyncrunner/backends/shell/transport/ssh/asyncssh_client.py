"""`client: asyncssh`, the default. Each command is a channel of one connection in this process."""

import asyncio
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from asyncrunner.backends.base import LoginNeeded, Misconfigured, Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport import process
from asyncrunner.backends.shell.transport.ssh import config, connection
from asyncrunner.backends.shell.transport.ssh.asyncssh_auth import Authentication, asyncssh
from asyncrunner.backends.shell.transport.ssh.config import HostConfig, Values
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection, LoginRefused, Output
from asyncrunner.backends.shell.transport.ssh.openssh_client import why_ssh_failed
from asyncrunner.backends.shell.transport.ssh.programs import Program
from asyncrunner.backends.shell.transport.ssh.questions import Questions, when_slow

# The keywords that asyncssh reads as OpenSSH does.
_PASSED_ON = """addressfamily bindaddress casignaturealgorithms ciphers compression enablesshkeysign
    gssapidelegatecredentials hostbasedauthentication hostkeyalgorithms hostkeyalias kbdinteractiveauthentication
    kexalgorithms macs passwordauthentication preferredauthentications pubkeyacceptedalgorithms
    pubkeyauthentication tcpkeepalive"""
_OURS_TO_READ = "CertificateFile GlobalKnownHostsFile IdentityAgent IdentityFile ProxyJump SendEnv UserKnownHostsFile"
_USUAL_KEYS = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"]


class AsyncsshConnection(Connection):
    def __init__(self) -> None:
        self._links: list[asyncssh.SSHClientConnection] = []  # the jump hosts, then the host itself
        self._proxy: Program | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._links) and not any(link.is_closed() for link in self._links)

    async def run(self, command: str, stdin: bytes) -> Output:
        try:
            channel = await self._start(command)
            try:
                stdout, stderr = await channel.communicate(stdin)
            finally:
                channel.close()
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, asyncssh.ChannelOpenError) and self.is_open:
                raise ChannelRefused from None
            return Output(None, stderr=str(error).encode())
        return Output(None if channel.exit_signal else channel.exit_status, stdout or b"", stderr or b"")

    async def _start(self, command: str) -> asyncssh.SSHClientProcess[bytes]:
        """asyncssh leaves a channel open if it is cancelled while opening it, and the host may allow only one."""

        def close_it(opening: asyncio.Future[asyncssh.SSHClientProcess[bytes]]) -> None:
            if not opening.cancelled() and not opening.exception():
                opening.result().close()

        opening: asyncio.Future[asyncssh.SSHClientProcess[bytes]]
        opening = asyncio.ensure_future(self._links[-1].create_process(command, encoding=None, request_pty=False))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(close_it)
            raise

    async def close(self) -> None:
        try:
            for link in reversed(self._links):
                link.close()
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await link.wait_closed()
        finally:
            for link in self._links:
                link.abort()
            if self._proxy:
                await self._proxy.stop()

    async def go_on_to(self, host: HostConfig, questions: Questions) -> None:
        """From the host that has been reached so far."""
        async with AsyncExitStack() as stack:
            authentication = Authentication(host, questions)
            stack.enter_context(self._explained(host, authentication, questions))
            options: dict[str, Any] = await stack.enter_async_context(authentication.options())
            if not self._links and (command := host.get("proxycommand")):
                options["sock"] = await self._start_proxy(host, command, questions)
            await stack.enter_async_context(when_slow(partial(self._show_news, authentication)))
            link = await asyncssh.connect(
                **stack.enter_context(_from_config(host)),
                **options,
                port=host.port,
                username=host.user,
                known_hosts=await _known_hosts(host),
                tunnel=self._links[-1] if self._links else None,
                proxy_command=None,
                send_env=host.variables_to_send,
                agent_forwarding=False,
                x11_forwarding=False,
                keepalive_interval=connection.KEEPALIVE_S,
                keepalive_count_max=connection.missed_keepalives(questions.is_attended),
                login_timeout=0,  # the caller keeps the time
            )
            self._links.append(link)

    async def _show_news(self, authentication: Authentication) -> None:
        if self._proxy:
            await self._proxy.show_messages()
        await authentication.show_banner()

    async def _start_proxy(self, host: HostConfig, command: str, questions: Questions) -> socket.socket:
        if host.get("proxyusefdpass") == "yes":
            raise ValueError("asyncssh cannot do ProxyUseFdpass")
        self._proxy = Program(host.settings.host, questions)
        line = [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {host.expand(command, shlex.quote)}"]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await self._proxy.start(line, theirs.fileno())
            return ours.dup()

    @contextmanager
    def _explained(self, host: HostConfig, authentication: Authentication, questions: Questions) -> Iterator[None]:
        settings, hint = host.settings, connection.other_client(host.settings)
        try:
            yield
        except asyncssh.HostKeyNotVerifiable:
            raise connection.unknown_host_key(host) from None
        except asyncssh.PermissionDenied as error:
            if authentication.needs_more_than_a_key and not questions.is_attended:
                raise LoginNeeded(f"the login to {settings.host} needs more than a key") from None
            refusal = connection.refusal(error.reason, authentication.takes_passwords, questions.were_asked)
            raise LoginRefused(f"{refusal}{hint * (not questions.were_asked)}") from None
        except (FileNotFoundError, PermissionError, IsADirectoryError, ValueError) as error:
            raise Misconfigured(f"{config.unusable(settings, error)}{hint}") from None
        except (asyncssh.Error, OSError) as error:
            words = str(error) or type(error).__name__
            if "Too many authentication failures" in words:
                raise LoginRefused(f"{connection.refusal(words, False, questions.were_asked)}{hint}") from None
            if authentication.has_begun and not questions.were_asked:
                raise connection.hung_up(settings, words) from None
            if self._proxy and not self._links:
                raise why_ssh_failed(self._proxy.messages or words, [host], questions) from None
            might_help = isinstance(error, asyncssh.KeyExchangeFailed) or os.path.exists(host.get("controlpath") or "")
            raise Unreachable(f"cannot connect to {settings.host}: {words}{hint * might_help}") from None


async def log_in(hosts: list[HostConfig], questions: Questions) -> Connection:
    made = AsyncsshConnection()
    try:
        for host in hosts:
            await made.go_on_to(host, questions)
    except BaseException:
        await made.close()
        raise
    return made


def read_config(settings: SshSettings) -> Values:
    """Where there is no `ssh` that can."""
    try:
        options = asyncssh.SSHClientConnectionOptions(
            host=settings.host, port=settings.port or (), username=settings.user or (), config=(), client_keys=None
        )
    except (OSError, ValueError) as error:
        raise config.unusable(settings, error) from None
    values = {"hostname": [options.host], "port": [str(options.port)], "user": [options.username]}
    for keyword in _OURS_TO_READ.split():
        if value := options.config.get(keyword):
            values[keyword.lower()] = list(map(str, value)) if isinstance(value, list) else [str(value)]
    own = [settings.key.replace("%", "%%")] if settings.key else []
    values["identityfile"] = [*own, *values.get("identityfile", ())] or _USUAL_KEYS
    values["identitiesonly"] = ["yes" if options.config.get("IdentitiesOnly") else "no"]
    values["proxycommand"] = [shlex.join(options.proxy_command or ["none"]).replace("%", "%%")]
    return values


@contextmanager
def _from_config(host: HostConfig) -> Iterator[dict[str, Any]]:
    """Arguments for `asyncssh.connect`. A file is how it takes a list with algorithms that it does not know."""
    if host.defaults is None:
        yield {"host": host.settings.host}
        return
    with NamedTemporaryFile("w") as file:
        for keyword in filter(host.is_set, _PASSED_ON.split()):
            print(keyword, shlex.quote(host.values[keyword][0]), file=file, flush=True)
        variables = dict(each.split("=", 1) for each in host.values.get("setenv", ()))
        provider = host.get("pkcs11provider") or ""
        provider = provider if os.path.exists(provider) and find_spec("pkcs11") else ""
        yield {"host": host.hostname, "config": [file.name], "env": variables, "pkcs11_provider": provider}


async def _known_hosts(host: HostConfig) -> asyncssh.SSHKnownHosts:
    """Always a list of keys, if an empty one: to asyncssh, none at all means "do not verify"."""
    listed = b""
    if command := host.get("knownhostscommand"):
        with suppress(OSError):  # as ssh does, here and for a file that it cannot read
            _, listed, _ = await process.run([host.expand(word) for word in shlex.split(command)])

    def load() -> asyncssh.SSHKnownHosts:
        texts, known = [listed], asyncssh.SSHKnownHosts()
        for path in host.known_hosts:
            with suppress(OSError):
                texts.append(Path(path).read_bytes())
        for path in host.paths("revokedhostkeys"):
            if (revoked := Path(path).read_bytes()).startswith(b"SSHKRL"):
                raise ValueError("asyncssh cannot read the KRL that RevokedHostKeys names")
            texts += [b"@revoked * " + line for line in revoked.splitlines()]
        for line in b"\n".join(texts).decode(errors="replace").splitlines():
            with suppress(ValueError):  # ssh skips a damaged line too
                known.load(line)
        return known

    return await asyncio.to_thread(load)
