"""Getting a connection with the backend's `client`."""

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import config, openssh_client, sockets
from asyncrunner.backends.shell.transport.ssh.connection import CertificateExpired, Connection, LoginRefused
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
    except LoginRefused:
        from asyncrunner.backends.shell.transport.ssh.asyncssh_auth import expired_certificate

        if not questions.were_asked and (path := next(filter(None, map(expired_certificate, hosts)), None)):
            raise CertificateExpired(f"the certificate {path} has expired; get a new one") from None
        raise


def _cannot_begin(settings: SshSettings, error: OSError) -> Unreachable:
    return Unreachable(f"cannot begin a login to {settings.host}: {error}")
