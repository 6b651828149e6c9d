"""A note, for all of the user's processes, that a host's login needs a person.

Sites ban addresses whose logins fail. So while there is such a note, a login is tried unattended only with credentials
that have not been tried, as after `ssh-add`, `kinit` or a new certificate.
"""

import hashlib
import os
from contextlib import suppress

import msgspec

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport import process
from asyncrunner.backends.shell.transport.ssh import config, notes

_SUFFIX = ".person"
_REMEMBERED = 20  # sets of credentials. A runner, a shell and cron may each have other ones


class Note(msgspec.Struct, frozen=True):
    why: str
    was_cut: bool  # there was a login, and nobody meant it to end
    tried: list[str]  # digests of the credentials that did not suffice


def usual_reason(settings: SshSettings) -> str:
    return f"the login to {settings.host} needs a passphrase, a password or a code"


def read(settings: SshSettings) -> Note | None:
    return notes.read(settings, _SUFFIX, Note)


def write(settings: SshSettings, why: str, was_cut: bool, credentials: str) -> Note:
    earlier = read(settings)
    tried = [each for each in (earlier.tried if earlier else ()) if each != credentials]
    note = Note(why, was_cut, [*tried, credentials][-_REMEMBERED:])
    notes.write(settings, _SUFFIX, note)
    return note


def remove(settings: SshSettings) -> None:
    notes.remove(settings, _SUFFIX)


async def credentials_at_hand(settings: SshSettings, *, with_known_hosts: bool = False) -> str:
    """A digest of the ssh config, the keys' files, the agents' keys and the Kerberos tickets."""
    found: list[object] = []
    with suppress(OSError, Unreachable):
        for host in await config.hosts_on_the_way(settings):
            files = [*host.paths("identityfile"), *host.certificates, *(host.known_hosts if with_known_hosts else ())]
            found += [host.values, [(file, os.path.getmtime(file)) for file in files if os.path.exists(file)]]
            found.append(await _output_of("env", f"SSH_AUTH_SOCK={host.agent or ''}", "ssh-add", "-L"))
    found.append(await _output_of("klist"))
    return hashlib.sha256(os.fsencode(repr(found))).hexdigest()


async def _output_of(*line: str) -> bytes:
    with suppress(OSError):
        status, stdout, _ = await process.run(line)
        return b"" if status else stdout
    return b""
