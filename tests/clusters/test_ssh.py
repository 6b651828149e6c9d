"""The SSH transport, against the test bed's real sshd."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest

from asyncrunner import Runner
from asyncrunner.backends.base import LogFile, Misconfigured, Unreachable
from asyncrunner.backends.shell import transport
from asyncrunner.backends.shell.logs import FIRST_LOOK
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import retries
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.catalogue import Authority
from asyncrunner.model.clock import Clock
from benchmarks.proxy import Link
from tests.support.helpers import cli, column, job, until, until_problem, until_state, write
from tests.support.login_node import LoginNode, agent, make_key


@asynccontextmanager
async def connected(cluster, setup=(), timeout=60, **changes):
    settings = cluster.ssh | {"port": int(cluster.ssh["port"])} | changes
    link = transport.connect(SshSettings(**settings), setup, timeout, Clock())
    try:
        yield link
    finally:
        await link.close()


def by_alias(cluster, config):
    ssh = cluster.ssh
    common = f"Host *\n HostName {ssh['host']}\n Port {ssh['port']}\n User {ssh['user']}\n IdentityFile {ssh['key']}\n"
    write("home/.ssh/config", f"{config}\n{common}")
    return connected(cluster, host="login", port=None, user=None, key=None, known_hosts=None)


@pytest.fixture(autouse=True, params=["asyncssh", "openssh"])
def each_client(request, cluster, monkeypatch):
    monkeypatch.setitem(cluster.ssh, "client", request.param)


async def test_a_burst_of_commands_shares_one_connection(cluster):
    async with connected(cluster, setup=["echo chatter; echo chatter >&2"]) as link:
        results = await asyncio.gather(*(link.run(f'echo {n} "$SSH_CONNECTION"') for n in range(100)))
    assert [int(result.text.split()[0]) for result in results] == list(range(100))
    assert len({(result.text.partition(" ")[2], result.stderr) for result in results}) == 1


async def test_a_script_larger_than_any_argument(cluster):
    async with connected(cluster) as link:
        assert (await link.run(f"wc -c <<'END'\n{'x' * 2_000_000}\nEND")).text == "2000001\n"


async def test_a_command_over_its_time_limit_ends_on_both_sides(cluster):
    def is_running():
        return any(process.info["cmdline"] == ["sleep", "987"] for process in psutil.process_iter(["cmdline"]))

    async with connected(cluster, timeout=5) as link:
        hanging = asyncio.create_task(link.run("sleep 987"))
        await until(is_running)
        with pytest.raises(Unreachable, match=r"no answer from .* within 5s"):
            await hanging
        await until(lambda: not is_running())
        assert (await link.run("echo back")).text == "back\n"


@pytest.mark.parametrize("jump", ["", "ProxyJump gate", "ProxyJump gate,other-gate"])
async def test_the_user_s_config_and_jump_hosts(cluster, jump):
    os.mkdir("home/.ssh")
    shutil.copy(cluster.ssh["known_hosts"], "home/.ssh/known_hosts")
    async with by_alias(cluster, f"Host login\n {jump}") as link:
        client_port = int((await link.run("echo $SSH_CLIENT")).text.split()[1])
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        is_ours = client_port in [connection.laddr.port for each in ours for connection in each.net_connections("tcp")]
    assert is_ours == (not jump)


@pytest.mark.parametrize(
    "lax", ["", "StrictHostKeyChecking no\n UserKnownHostsFile /dev/null", "UserKnownHostsFile none"]
)
@pytest.mark.parametrize("host", ["login", "gate"])
async def test_host_keys_are_verified_whatever_the_config_says(cluster, lax, host):
    config = f"Host {host}\n {lax}\nHost login\n ProxyJump gate\n"
    config += f"Host {host}\n HostKeyAlias {host}\n"  # by which ssh's complaint tells the two apart
    config += f"Host {'gate' if host == 'login' else 'login'}\n UserKnownHostsFile {cluster.ssh['known_hosts']}"
    async with by_alias(cluster, config) as link:
        with pytest.raises(Misconfigured, match=f"the host key of {host} is not in"):
            await link.run("true")


async def test_a_key_in_the_agent(cluster, monkeypatch):
    with agent(monkeypatch):
        subprocess.run(["ssh-add", "-q", cluster.ssh["key"]], check=True)
        for key in (None, make_key("locked", "passphrase")):
            async with connected(cluster, key=key) as link:
                assert (await link.run("whoami")).text.strip() == cluster.ssh["user"]


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("known_hosts", "changed_hosts", "the host key of 127.0.0.1 is not in"),
        ("known_hosts", "missing", "the host key of 127.0.0.1 is not in"),
        ("key", "other", "check `user` and `key`"),
        ("key", "missing", "No such file"),
    ],
)
def test_a_login_that_cannot_work_is_explained(cluster, key, value, complaint):
    with open(f"{make_key('other')}.pub") as public:
        write("changed_hosts", f"[127.0.0.1]:{cluster.ssh['port']} {public.read()}")
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend(ssh=cluster.ssh | {key: value})}}))
    assert complaint in cli("run", "--", "true", status=2).stderr


async def test_a_host_that_hangs_up_on_an_account_is_not_tried_for_every_command(cluster, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", [3600])
    with LoginNode(cluster).running(auth="auth required pam_permit.so\naccount required pam_deny.so") as node:
        async with connected(cluster, **node.ssh) as link:
            for _ in range(3):
                with pytest.raises(Misconfigured, match="hung up during the login"):
                    await link.run("true")
    assert node.connections == 1


async def test_the_status_255_is_a_command_s_and_a_cut_answer_is_none(cluster):
    with LoginNode(cluster).running() as node:
        async with connected(cluster, **node.ssh) as link:
            assert (await link.run("echo out; exit 255")).status == 255
            cut = asyncio.create_task(link.run(f"echo half; touch {cluster.folder}/half; sleep 100"))
            await until((cluster.folder / "half").exists)
            node.cut_connections()
            with pytest.raises(Unreachable, match="broke before the command had ended"):
                await cut


async def test_on_one_channel_a_poll_waits_for_one_transfer_at_most(cluster):
    log, turns = write(cluster.folder / "log", os.urandom(3 * 2**20)), cluster.folder / "turns"
    note = f'tail() {{ echo piece >>{turns}; command tail "$@"; }}'

    async def fetch():
        return b"".join([piece async for piece in RemoteLogs(link).read(log, 0)])

    with LoginNode(cluster).running(MaxSessions=1) as node:
        async with connected(cluster, setup=[note], **node.ssh) as link:
            await asyncio.gather(*(link.run("sleep 0.1") for _ in range(5)))
            fetches = asyncio.gather(*(fetch() for _ in range(6)))
            while not fetches.done():
                await link.run(f"echo poll >>{turns}")
    assert set(fetches.result()) == {Path(log).read_bytes()}
    assert "piece\npiece" not in turns.read_text()
    assert node.connections == 1


@pytest.mark.parametrize("where", [f"= {FIRST_LOOK}", f"!= {FIRST_LOOK}"], ids=["its end", "the rest"])
async def test_on_one_channel_polls_go_on_while_a_log_hangs(cluster, where):
    """It hangs until a poll has seen it do so for the second time."""
    log = write(cluster.folder / "log", "MemoryError\n" + "all is well\n" * 20_000)
    hang = f"if [ $2 {where} ]; then echo >>tries; until [ -e go ]; do sleep 0.1; done; fi"
    os.chmod(write(cluster.folder / "bin/tail", f'#!/bin/sh\n{hang}\nexec /usr/bin/tail "$@"'), 0o755)
    setup = [f"cd {cluster.folder}; PATH=$PWD/bin:$PATH"]

    async def inspect():
        return [clues async for _, clues in RemoteLogs(link).inspect([LogFile(log, Authority.PROGRAM)])]

    with LoginNode(cluster).running(MaxSessions=1) as node:
        async with connected(cluster, setup=setup, **node.ssh) as link:
            inspecting = asyncio.create_task(inspect())
            while not inspecting.done():
                await link.run("touch tries; if [ $(wc -l <tries) -ge 2 ]; then touch go; fi")
    assert [(clues.why_unread, clues.finding) for clues in inspecting.result()] == [(None, scanner.scan_file(log))]


@pytest.mark.parametrize(("ending", "output"), [("exec tcsh", "loaded here\n"), ("exit", "")])
async def test_a_profile_that_leaves_bash_is_read_or_named(cluster, caplog, ending, output):
    node = LoginNode(cluster)
    write(
        node.folder / "profile/site.sh",
        f"export SITE=here; module() {{ echo loaded $SITE; }}\n{ending}",
    )
    with node.running(f"mount --bind {node.folder}/profile /etc/profile.d"):
        async with connected(cluster, **node.ssh) as link:
            assert (await link.run("module")).text == output
    assert ("login profile on 127.0.0.1 could not be read" in caplog.text) == (not output)


@pytest.mark.parametrize("sees_the_workdir", [True, False])
async def test_a_login_name_that_leads_to_another_node(cluster, sees_the_workdir):
    go, nodes = cluster.folder / "go", [LoginNode(cluster, name) for name in ("login1", "login2")]
    nodes[1].port = nodes[0].port
    keys = [f"[127.0.0.1]:{nodes[0].port} {Path(f'{node.host_key}.pub').read_text()}" for node in nodes]
    write(nodes[0].ssh["known_hosts"], "".join(keys))

    def running(node, before="true"):
        profile = write(node.folder / "profile/node.sh", f"export LOGIN_NODE={node.folder.name}")
        return node.running(
            f"hostname {node.folder.name} && mount --bind {Path(profile).parent} /etc/profile.d && {before}"
        )

    async with Runner(cluster.config({"ssh": nodes[0].ssh})) as runner:
        with running(nodes[0]):
            await runner.submit(job(command=f"until [ -e {go} ]; do sleep 0.1; done; true | true"))
            await until_state(runner, "j", "running")
        go.touch()
        if not sees_the_workdir:
            with running(nodes[1], f"mount -t tmpfs none {cluster.folder}/jobs"):
                await until_problem(runner, "has led to login2, which cannot see")
                assert (await runner.get("j")).state == "running"
        with running(nodes[1]):
            await runner.submit(job("next", command="[ $LOGIN_NODE = login2 ]"))
            assert [column(await runner.wait(name), "cause") for name in ("j", "next")] == [[None], [None]]


async def test_a_command_that_is_cancelled_as_it_starts_frees_the_only_channel(cluster):
    with LoginNode(cluster).running(MaxSessions=1) as node:
        async with Link(node.port, round_trip_s=0.1).listening() as port:
            known_hosts = write("known_hosts", node.known_host.replace(str(node.port), str(port), 1))
            async with connected(cluster, port=port, known_hosts=known_hosts) as link:
                for seconds in (0.05, 0.15, 0.25):  # within each of a channel's round trips
                    await link.run("sleep 0.2")
                    with suppress(TimeoutError):
                        await asyncio.wait_for(link.run("true"), seconds)
                assert (await link.run("echo free")).text == "free\n"
    assert node.connections == 1
