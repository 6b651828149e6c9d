"""What a login over SSH does apart from any host. tests/clusters/test_ssh*.py have the real ones."""

import asyncio
import os

import pytest

from asyncrunner import Config, InputError, Runner, Unavailable, log_in
from asyncrunner.backends.base import LoginNeeded, Misconfigured, Unreachable
from asyncrunner.backends.shell import transport
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, master, needs_person, sockets
from asyncrunner.backends.shell.transport.ssh.connection import Connection, LoginRefused, Output
from asyncrunner.backends.shell.transport.ssh.unattended import UnattendedLogins
from asyncrunner.config.config import routing_of
from asyncrunner.model.clock import Clock
from tests.support import virtual_time
from tests.support.helpers import cli, until

CONFIG = Config(backends={"hpc": {"type": "slurm", "ssh": "login"}, "here": {"type": "local"}})


class Scripted(Connection):
    is_open = True

    def __init__(self, output=None):
        self.output = output

    async def run(self, command, stdin):
        return self.output

    async def close(self):
        pass


@pytest.mark.parametrize(
    ("ssh", "words"),
    [
        *(({"host": host}, "cannot be a host's name") for host in ("-oProxyCommand=id", "-V", "a;id", "$(id)", "`id`")),
        ({"host": "login", "client": "OpenSSH 9"}, "use asyncssh, or openssh"),
    ],
)
def test_settings_that_are_refused(ssh, words):
    with pytest.raises(InputError, match=words):
        Config(backends={"hpc": {"type": "slurm", "ssh": ssh}})


@pytest.mark.parametrize("user", ["me", "me@example.org"])
def test_a_host_may_be_given_with_its_user(user):
    [backend] = routing_of(Config(backends={"hpc": {"type": "slurm", "ssh": f"{user}@login"}})).backends.values()
    assert backend.ssh == SshSettings(host="login", user=user)


async def test_a_status_that_overtakes_the_output_is_no_answer(monkeypatch):
    async def borrow(settings):
        return Scripted(Output(0, b"asyncrunner-starts\nasyncrunner-output-begins\nhalf of the queue\n"))

    monkeypatch.setattr(clients, "borrow", borrow)
    with pytest.raises(Unreachable, match="broke before the command had ended"):
        await transport.connect(SshSettings(host="login"), (), 60, Clock()).run("squeue")


def test_a_master_ends_ten_minutes_after_its_last_user():
    class Writer:
        write = close = lambda *_: None

    async def seconds_it_lives():
        loop, keeper, reader = asyncio.get_running_loop(), master.Master(Scripted()), asyncio.StreamReader()
        began = loop.time()
        keeper.take_user(reader, Writer())
        loop.call_later(3600, reader.feed_eof)
        await keeper.until_over(master.LINGER_S)
        return loop.time() - began

    assert virtual_time.run(seconds_it_lives()) == pytest.approx(4200, abs=1)


AT_LONGER_PAUSES = [0, 0, 10, 310, 910, 1000, 1000, 1600]


@pytest.mark.parametrize(
    ("error", "site", "tries", "words"),
    [
        (LoginRefused("denied"), "", AT_LONGER_PAUSES, "keys that it took before; log in again"),
        (LoginRefused("denied"), "a stale certificate", AT_LONGER_PAUSES, "keys that it took before; log in again"),
        (Misconfigured("it hung up"), "", AT_LONGER_PAUSES, "it hung up"),
        (Misconfigured("it hung up"), "a reboot", [0, 0, 10, 11, 311, 911, 1000, 1000, 1600], "it hung up"),
        (LoginRefused("denied"), "a certificate that expires", [0, 0, 1000, 1000], "has expired; get a new one"),
        (LoginNeeded("it wants a code"), "", [0, 1000], "has ended; log in again"),
        (LoginRefused("denied"), "a passphrase", [1000], "has ended; log in again"),
    ],
)
def test_a_login_that_fails_is_seldom_tried_again(monkeypatch, tmp_path, error, site, tries, words):
    """Two backends ask for it every second of half an hour. After 1000 s, the user's credentials change."""
    settings, second, tried_at = SshSettings(host="login"), None, []

    async def log_in(settings, questions):
        if second is None:
            return Scripted()
        tried_at.append(second)
        raise Unreachable("it is down") if (site, second) == ("a reboot", 10) else error

    async def expired_certificate(settings):
        return "key-cert.pub" if "stale" in site or ("expires" in site and second is not None) else None

    async def last_complaint():
        nonlocal second
        backends = [UnattendedLogins(settings, Clock()) for _ in range(2)]
        for logins in backends:
            await logins.connect()
        if site == "a passphrase":
            needs_person.write(settings, "it asked", True, "0")
        for each in range(1800):
            second = each
            for logins in backends:
                with pytest.raises(Unreachable) as raised:
                    await logins.connect()
            await asyncio.sleep(1)
        return str(raised.value)

    monkeypatch.setattr(sockets, "SHORT_PATH", tmp_path)
    monkeypatch.setattr(clients, "log_in", log_in)
    monkeypatch.setattr(clients, "expired_certificate", expired_certificate)
    monkeypatch.setattr(needs_person, "credentials_at_hand", lambda *_, **__: asyncio.sleep(0, str(second // 1000)))
    assert words in virtual_time.run(last_complaint())
    assert tried_at == tries


async def test_an_idle_runner_keeps_the_login_open():
    path, visits = await sockets.master_path(SshSettings(host="login")), []
    try:
        async with (
            await asyncio.start_unix_server(lambda _, writer: visits.append(writer.close()), path),
            Runner(CONFIG),
        ):
            await until(lambda: visits)
    finally:
        path.unlink(missing_ok=True)


async def test_no_login_is_kept_in_a_folder_that_others_can_enter(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "SHORT_PATH", tmp_path)
    (folder := tmp_path / f"asyncrunner-{os.getuid()}").mkdir()
    folder.chmod(0o755)
    assert sockets.path_for(SshSettings(host="login")) is None
    with pytest.raises(Unavailable, match="with the mode 700"):
        await log_in(config=CONFIG)


async def test_login_needs_a_backend_with_ssh():
    with pytest.raises(InputError, match="no backend named 'here' has `ssh`; use one of: hpc"):
        await log_in("here", CONFIG)
    assert "no backend here has `ssh`" in cli("login", status=2).stderr
    assert os.listdir() == ["home"]
