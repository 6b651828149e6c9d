"""A second sshd in front of the Slurm test bed, as strict as a test likes, and a person at a terminal."""

import hmac
import os
import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pexpect
import psutil

from tests.support.helpers import COMMAND, PATIENCE_S, wait_for, write

SECRET = b"not a secret at all!"
KEY_AND_CODE = {"AuthenticationMethods": "publickey,keyboard-interactive"}
CODE_PROMPT = r"One-time password \(OATH\) for `slurmtest':"
_PAM = """
{auth}
account required pam_permit.so
session required pam_permit.so
"""


def make_key(name, passphrase="", *options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, *options, "-f", name], check=True)
    return os.path.abspath(name)


def sign(key, authority, user, validity="-1m:+1d"):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", user, "-V", validity, key], check=True)


@contextmanager
def agent(monkeypatch):
    """An empty ssh-agent. Gives its socket, whose path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("SSH_AUTH_SOCK", path := f"{folder}/agent")
        with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: subprocess.run(["ssh-add", "-l"], capture_output=True).returncode == 1)
                yield path
            finally:
                process.terminate()


class LoginNode:
    """Its one-time codes are real: HOTP, checked by PAM. With `PasswordAuthentication`, they are the passwords too."""

    def __init__(self, cluster, name="sshd"):
        self._cluster, self._codes_used = cluster, 0
        self.folder = cluster.folder / name
        self.folder.mkdir()
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.host_key = make_key(self.folder / "host_key")
        self.known_host = f"[127.0.0.1]:{self.port} {Path(f'{self.host_key}.pub').read_text()}"
        self.authorized = Path(write(self.folder / "authorized", Path(f"{cluster.ssh['key']}.pub").read_text()))
        known_hosts = write(self.folder / "known_hosts", self.known_host)
        self.ssh = cluster.ssh | {"port": self.port, "known_hosts": known_hosts}

    @contextmanager
    def running(self, before="true", auth="auth required pam_oath.so usersfile={folder}/oath window=5", **options):
        """`before` is shell, for the namespaces of this sshd alone. `auth` is for PAM."""
        folder, user = self.folder, self.ssh["user"]
        write(folder / "oath", f"HOTP {user} - {SECRET.hex()}\n")
        write(folder / "pam/sshd", _PAM.format(auth=auth.format(folder=folder)))
        options = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": self.host_key,
            "AllowUsers": user,
            "AuthorizedKeysFile": self.authorized,
            "AuthenticationMethods": "publickey",
            "KbdInteractiveAuthentication": "yes",
            "PasswordAuthentication": "yes",
            "PermitOpen": "127.0.0.1:*",
            "PidFile": "none",
            "StrictModes": "no",
            "UsePAM": "yes",
            "LogLevel": "VERBOSE",
        } | options
        write(folder / "config", "".join(f"{key} {value}\n" for key, value in options.items()))
        start = f"mount --bind {folder}/pam /etc/pam.d && {before} && exec /usr/sbin/sshd -D -e -f {folder}/config"
        bed = ["nsenter", "--target", self._cluster.testbed("pid", "sshd").strip(), "--mount", "--pid", "--uts"]
        with open(folder / "log", "w") as log:
            self._process = psutil.Popen([*bed, "unshare", "--mount", "--uts", "sh", "-c", start], stderr=log)
        try:
            wait_for(lambda: "Server listening" in self.log or self._process.poll() is not None)
            assert self._process.poll() is None, self.log
            yield self
        finally:
            self.cut_connections()
            for listener in self._process.children():
                listener.kill()
            self._process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def count(self, words):
        return len(re.findall(words, self.log))

    @property
    def connections(self):
        return self.count("Connection from")

    @property
    def logins(self):
        return self.count(r"Accepted (?!key |certificate )")

    @property
    def wrong_answers(self):
        return self.count("Failed (password|keyboard)|PAM: Authentication failure")

    @property
    def open_connections(self):
        return [each for listener in self._process.children() for each in listener.children()]

    def cut_connections(self):
        for connection in self.open_connections:
            with suppress(psutil.NoSuchProcess):
                for each in [*connection.children(), connection]:
                    each.kill()

    def next_code(self):
        digest = hmac.digest(SECRET, self._codes_used.to_bytes(8), "sha1")
        self._codes_used += 1
        return f"{int.from_bytes(digest[digest[-1] % 16 :][:4]) % 2**31 % 10**6:06}"

    def host_block(self, name):
        """For ~/.ssh/config."""
        return (
            f"Host {name}\n HostName 127.0.0.1\n Port {self.port}\n User {self.ssh['user']}\n"
            f" IdentityFile {self.ssh['key']}\n UserKnownHostsFile {self.ssh['known_hosts']}\n"
        )


class Terminal(pexpect.spawn):
    def __init__(self, line):
        environment = os.environ | {"TERM": "xterm"}
        line = ["--default-signal=INT", *map(str, line)]
        super().__init__("env", line, env=environment, timeout=PATIENCE_S, encoding="utf-8", dimensions=(50, 400))
        self.screen = ""

    def read_nonblocking(self, *arguments, **options):
        self.screen += (text := super().read_nonblocking(*arguments, **options))
        return text

    def answer(self, prompt, text):
        self.expect(prompt)
        self.sendline(text)

    def until(self, condition):
        """It reads meanwhile, or the program would block on its output."""

        def has_happened():
            self.expect([pexpect.TIMEOUT, pexpect.EOF], timeout=0.05)
            return condition()

        wait_for(has_happened)

    def finish(self, status=0):
        self.expect(pexpect.EOF, timeout=280)
        self.close()
        assert (self.exitstatus, "Traceback" in self.screen) == (status, False), self.screen[-3000:]
        return re.sub(r"\x1b\[[\d;]*m", "", self.screen)


@contextmanager
def typed(*words, program=COMMAND):
    terminal = Terminal([*program, *words])
    try:
        yield terminal
    finally:
        terminal.close(force=True)
