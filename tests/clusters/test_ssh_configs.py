"""Each config is tried by `ssh` and by both clients, which must agree with it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell import transport
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.model.clock import Clock
from tests.support.helpers import write
from tests.support.login_node import LoginNode, agent, make_key, sign

# Each comes before `Host *` with the address, the user, the known hosts and, unless it has a key of its own, the key.
WORK = {
    "nothing more": "",
    "a ProxyCommand that needs a shell": "Host login\n ProxyCommand ssh -F {config} gate -W $(echo %h):%p",
    "a ProxyCommand with tokens": "Host login\n ProxyCommand ssh -F {config} -W %h:%p %r@gate-of-%n",
    "ProxyCommand none before another": "Host login\n ProxyCommand none\nHost *\n ProxyCommand false",
    "ProxyCommand before ProxyJump": "Host login\n ProxyCommand ssh -F {config} -W %h:%p gate\n ProxyJump nobody@gate",
    "a jump with user and port": "Host login\n ProxyJump ssh://{user}@gate:{port}",
    "a jump host with a jump host": "Host login\n ProxyJump gate\nHost gate\n ProxyJump outer",
    "a jump with a token": "Host login\n ProxyJump %r@gate",
    "known hosts by relative paths": "UserKnownHostsFile missing hosts",
    "known hosts by a command": "UserKnownHostsFile {folder}/missing\nKnownHostsCommand /bin/grep -F %H {known_hosts}",
    "a folder among the known hosts": "UserKnownHostsFile {folder} {known_hosts}",
    "a missing command for known hosts": "KnownHostsCommand /no/such %H",
    "another host's key is revoked": "RevokedHostKeys {folder}/wrong.pub",
    "a card reader that is missing": "PKCS11Provider {folder}/missing.so",
    "another key's certificate beside the key": "IdentityFile {folder}/$HOME",
    "three jumps": "Host login\n ProxyJump a,b,c",
    "a jump with a ProxyCommand": "Host login\n ProxyJump gate\nHost gate\n ProxyCommand ssh -F {config} -W %h:%p x",
    "a missing key beside a good one": "IdentityFile {folder}/missing\nIdentityFile {key}",
    "a damaged key beside a good one": "IdentityFile {folder}/garbage\nIdentityFile {key}",
    "a folder beside a good key": "IdentityFile {folder}\nIdentityFile {key}",
    "a locked key beside a good one": "IdentityFile {folder}/locked\nIdentityFile {key}",
    "a wrong key beside a good one": "IdentityFile {folder}/wrong\nIdentityFile {key}\nIdentitiesOnly yes",
    "a key with spaces and tokens": 'IdentityFile "{folder}/key of %r"',
    "a key by a variable": "IdentityFile ${{KEY_OF_THE_TEST}}",
    "a certificate beside its key": "IdentityFile {folder}/signed",
    "a certificate elsewhere": "IdentityFile {folder}/bare\nCertificateFile {folder}/signed-cert.pub",
    "an expired certificate after a good one": (
        "IdentityFile {folder}/bare\nCertificateFile {folder}/signed-cert.pub\nCertificateFile {folder}/bare-old.pub"
    ),
    "a missing certificate": "CertificateFile {folder}/missing",
    "a public key, with the agent": "IdentityAgent {agent}\nIdentitiesOnly yes\nIdentityFile {folder}/only.pub",
    "the last of many keys in the agent": "IdentityAgent {agent}\nIdentityFile {folder}/only.pub",
    "wrong keys both in the agent and in files": (
        "IdentityAgent {agent}\nIdentitiesOnly yes\nIdentityFile {folder}/many0\nIdentityFile {folder}/many1\n"
        "IdentityFile {folder}/many2\nIdentityFile {folder}/signed"
    ),
    "an agent by a variable": "IdentityAgent $AGENT_OF_THE_TEST\nIdentityFile {folder}/only.pub",
    "an agent that is gone": "IdentityAgent {folder}/missing",
    "Include": "Include {folder}/conf.d/* {folder}/missing\nIdentityFile {folder}/wrong",
    "Match exec": 'Match originalhost login exec "test %n = login"\n IdentityFile {key}',
    "Match final": "Match final host 127.0.0.1\n IdentityFile {key}",
    "negation": "Host * !login\n User nobody",
    "equals signs and odd case": "HOST=login\n\tuSeR = {user}  # me",
    "options of a Mac": "IgnoreUnknown UseKeychain\nUseKeychain yes\nAddKeysToAgent yes",
    "a remote command with a terminal": "RemoteCommand tmux attach\nRequestTTY force",
    "a forwarding that fails": "LocalForward 127.0.0.1:{port} 127.0.0.1:{port}\nForwardAgent yes",
    "algorithms": "KexAlgorithms sntrup761x25519-sha512@openssh.com,ecdh-sha2-nistp256\nCiphers +aes128-cbc",
    "compression and times": "Compression yes\nConnectTimeout 1m\nServerAliveInterval 2m\nRekeyLimit 1G 1h",
    "variables": 'SetEnv A="b c" D=e\nSendEnv X_* LANG',
    "a host key alias": "HostKeyAlias cluster\nUserKnownHostsFile {folder}/by-alias",
    "hashed and odd known hosts": 'UserKnownHostsFile {folder}/missing "{folder}/hosts of %r"',
    "a ControlMaster that is not open": "ControlMaster auto\nControlPath {agent}-%p",
    "quiet": "LogLevel QUIET\nBatchMode yes\nPreferredAuthentications password,publickey",
}
FAIL = {
    "only a wrong key": "IdentityFile {folder}/wrong",
    "only a missing key": "IdentityFile {folder}/missing",
    "the agent is ruled out": "IdentityAgent {agent}\nIdentitiesOnly yes\nIdentityFile {folder}/wrong",
    "no keys allowed": "PubkeyAuthentication no",
    "another user": "User nobody",
    "an unknown host key": "UserKnownHostsFile {folder}/by-alias",
    "a revoked host key": "RevokedHostKeys {folder}/host_key.pub",
    "a ProxyCommand that fails": "ProxyCommand no-such-program %h",
    "no common cipher": "Ciphers aes128-cbc",
}


@pytest.fixture(scope="module")
def site(slurm_bed):
    """The values for a config, with the files and the agent that they name."""
    slurm_bed.begin_test()
    node = LoginNode(slurm_bed)
    folder, key, user = node.folder, node.ssh["key"], node.ssh["user"]
    write(folder / "garbage", "-----BEGIN OPENSSH PRIVATE KEY-----\nnot one\n")
    write(folder / "conf.d/keys", f"Host login\n IdentityFile {key}\n")
    write(folder / "by-alias", f"cluster {node.known_host.partition(' ')[2]}")
    hashed = write(folder / f"hosts of {user}", node.known_host)
    subprocess.run(["ssh-keygen", "-Hf", hashed], check=True, capture_output=True)
    write(hashed, f"# a comment\ndamaged line\n{Path(hashed).read_text()}")
    shutil.copy(key, folder / f"key of {user}")
    shutil.copy(f"{key}.pub", folder / "only.pub")
    make_key(folder / "wrong"), make_key(folder / "locked", "passphrase")
    signed, authority = make_key(folder / "signed"), make_key(folder / "authority")
    sign(signed, authority, user, "-2d:-1d")
    shutil.move(f"{signed}-cert.pub", folder / "bare-old.pub")
    sign(signed, authority, user)
    shutil.copy(signed, folder / "bare")
    shutil.copy(key, folder / "$HOME"), shutil.copy(f"{signed}-cert.pub", folder / "$HOME-cert.pub")
    with (
        pytest.MonkeyPatch.context() as patch,
        agent(patch) as path,
        node.running(TrustedUserCAKeys=f"{authority}.pub"),
    ):
        subprocess.run(["ssh-add", "-q", *(make_key(folder / f"many{n}") for n in range(7)), key], check=True)
        yield node.ssh | {"folder": folder, "agent": path}


def write_config(site, text, monkeypatch):
    shutil.copy(site["known_hosts"], "hosts")
    monkeypatch.setenv("KEY_OF_THE_TEST", site["key"])
    monkeypatch.setenv("AGENT_OF_THE_TEST", site["agent"])
    text += "\nHost *\n HostName {host}\n Port {port}\n User {user}\n UserKnownHostsFile {known_hosts}\n"
    text += "" if "IdentityFile" in text else " IdentityFile {key}\n"
    return write("home/.ssh/config", text.format(**site, config=os.path.abspath("home/.ssh/config")))


async def outcome(client):
    link = transport.connect(SshSettings(host="login", client=client), (), 60, Clock())
    try:
        return (await link.run("whoami")).text
    except Unreachable as error:
        print(client, error)
        return ""
    finally:
        await link.close()


@pytest.mark.parametrize("name", [*WORK, *FAIL])
async def test_both_clients_agree_with_ssh(site, name, monkeypatch):
    config = write_config(site, (WORK | FAIL)[name], monkeypatch)
    line = ["ssh", "-F", config, "-T", "-oRemoteCommand=none", "-oBatchMode=yes", "login", "whoami"]
    by_hand = subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout
    expected = f"{site['user']}\n" if name in WORK else ""
    assert [by_hand, await outcome("asyncssh"), await outcome("openssh")] == [expected] * 3


@pytest.mark.parametrize("name", ["a jump host with a jump host", "a missing key beside a good one", "Include"])
async def test_asyncssh_needs_no_ssh_program(site, name, monkeypatch):
    write_config(site, WORK[name], monkeypatch)
    monkeypatch.setenv("PATH", "/nowhere")
    assert [await outcome("asyncssh"), await outcome("openssh")] == [f"{site['user']}\n", ""]


async def test_a_circle_of_jumps_is_refused(site, monkeypatch, capsys):
    """Not tried by `ssh`, which would start itself without end."""
    write_config(site, "Host login\n ProxyJump gate\nHost gate\n ProxyJump login", monkeypatch)
    assert [await outcome("asyncssh"), await outcome("openssh")] == ["", ""]
    assert capsys.readouterr().out.count("leads in a circle") == 2
