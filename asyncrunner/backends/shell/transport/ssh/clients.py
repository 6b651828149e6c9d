"""Getting a connection with the backend's `client`."""

import os
from contextlib import suppress

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import config, openssh_client, sockets
from asyncrunner.backends.shell.transport.ssh.connection import Connection, LoginRefused
from asyncrunner.backends.shell.transport.ssh.master_client import MasterConnection
from asyncrunner.backends.shell.transport.ssh.questions import Questions


async def borrow(settings: SshSettings) -> Connection | None:
    """A login that is open already. Nothing is sent to the host."""
    try:
        if sockets.masters(settings) and (ours := await MasterConnection.open(await sockets.master_path(settings))):
            return ours
        return await openssh_client.borrow(settings) if settings.client == "openssh" else None
    except OSError as error:
        raise _cannot_begin(settings, error) from None


async def log_in(settings: SshSettings, questions: Questions) -> Connection:
    """With nobody to ask, it offers only keys and tickets. Raises LoginNeeded where it is sure that more is wanted."""
    try:
        if settings.key:
            open(settings.key, "rb").close()  # either client would pass it over in silence
    except OSError as error:
        raise config.unusable(settings, error) from None
    try:
        hosts = await config.hosts_on_the_way(settings)
        if settings.client == "openssh":
            return await openssh_client.log_in(hosts, questions)
        from asyncrunner.backends.shell.transport.ssh import asyncssh_client

        return await asyncssh_client.log_in(hosts, questions)
    except OSError as error:
        raise _cannot_begin(settings, error) from None
    except LoginRefused as error:
        if path := await expired_certificate(settings):
            raise LoginRefused(f"{error}. Note that the certificate {path} has expired") from None
        raise


async def expired_certificate(settings: SshSettings) -> str | None:
    """The path of one, where a host on the way has certificates and none of them is still valid."""
    with suppress(OSError, Unreachable):
        for host in await config.hosts_on_the_way(settings):
            if any(map(os.path.exists, host.certificates)):
                from asyncrunner.backends.shell.transport.ssh import asyncssh_auth

                if path := asyncssh_auth.expired_certificate(host):
                    return path
    return None


def _cannot_begin(settings: SshSettings, error: OSError) -> Unreachable:
    return Unreachable(f"cannot begin a login to {settings.host}: {error}")
