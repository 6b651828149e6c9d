"""Sites that ask for more than a key: a real sshd with one-time codes, and a person at a terminal."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import pytest

from asyncrunner import Runner
from tests.support.helpers import (
    COMMAND,
    background_runner,
    cli,
    cli_json,
    hold_memory,
    job,
    lines_of,
    sidecar,
    stop,
    until_problem,
    wait_for,
    write,
)
from tests.support.login_node import CODE_PROMPT, KEY_AND_CODE, LoginNode, agent, make_key, sign, typed

both_clients = pytest.mark.parametrize("client", ["asyncssh", "openssh"])


@pytest.fixture
def node(cluster):
    return LoginNode(cluster)


def configure(cluster, ssh, **backend):
    backends = {"hpc": cluster.backend(ssh=ssh, **backend)}
    write("asyncrunner.yaml", json.dumps({"backends": backends, "destinations": {"d": {"memory": "60M"}}}))


def problem():
    return next((line for line in cli("status").stdout.splitlines() if line.startswith("Backend")), "")


@contextmanager
def control_master(node):
    """As the user opens it, with the settings that sites recommend."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        config = write("home/.ssh/config", f"{node.host_block('login')} ControlMaster auto\n ControlPath {folder}/%C\n")

        def open_it():
            with typed(
                "-F", config, "-fN", "-oControlPersist=60", "login", program=["--ignore-signal=HUP", "ssh"]
            ) as ssh:
                ssh.answer(CODE_PROMPT, node.next_code())
                ssh.finish()

        open_it()
        yield open_it


@pytest.mark.parametrize(
    ("client", "way", "sessions"),
    [("asyncssh", "prompt", 10), ("asyncssh", "prompt", 1), ("openssh", "prompt", 1), ("openssh", "master", 1)],
)
def test_one_code_serves_200_jobs_and_one_more_mends_a_cut(cluster, node, client, way, sessions):
    runs, go = cluster.folder / "runs", cluster.folder / "go"
    grows, waits = hold_memory(80, 0), f"until [ -e {go} ]; do sleep 1; done"
    work = [
        f"echo {n} $ASYNCRUNNER_ATTEMPT >>{runs}; {waits if n > 150 else ':'}; {':' if n % 20 else grows}"
        for n in range(200)
    ]
    write("jobs.txt", "\n".join(work))
    with (
        node.running(**KEY_AND_CODE, MaxSessions=sessions),
        control_master(node) if way == "master" else nullcontext() as open_master,
    ):
        configure(cluster, ({"host": "login"} if open_master else node.ssh) | {"client": client})
        with typed("run", "jobs.txt") as run:
            if not open_master:
                run.answer(CODE_PROMPT, node.next_code())
            run.until(lambda: len(lines_of(runs)) > 160)
            assert (node.connections, node.logins) == (1, 1)
            node.cut_connections()
            run.expect("log in again with `asyncrunner login --state")
            go.touch()
            assert "needs a login" in problem() and "log in again with" in problem()
            # A retry that was cut off between its submission and its release stays held until the next login.
            run.until(lambda: all("JobHeld" in line for line in cluster.jobs()))
            # Of the user's own master it cannot know what it took, so it offers the key once.
            assert node.connections == 1 + bool(open_master)
            if open_master:
                open_master()
            else:
                with typed("login") as login:
                    login.answer(CODE_PROMPT, node.next_code())
                    assert "Logged in to hpc." in login.finish()
            assert "200 succeeded" in run.finish()
        assert (node.logins, node.wrong_answers) == (2, 0)
        assert node.open_connections  # the user's master, or ours for the next command
    assert sorted(lines_of(runs)) == sorted([*(f"{n} 1" for n in range(200)), *(f"{n} 2" for n in range(0, 200, 20))])


@both_clients
def test_a_detached_run_and_later_commands_share_the_login(cluster, node, client):
    go = cluster.folder / "go"
    with node.running(**KEY_AND_CODE, MaxSessions=1):
        configure(cluster, node.ssh | {"client": client})
        with typed(
            "run", "--detach", "--name", "j", "-v", "--", "sh", "-c", f"env; until [ -e {go} ]; do sleep 1; done"
        ) as run:
            run.answer(CODE_PROMPT, code := node.next_code())
            assert code not in run.finish()
        wait_for(lambda: "SLURM_JOB_ID" in cli("logs", "j", "--stdout", status=None).stdout, pause=1)
        assert (node.connections, node.logins) == (1, 1)
        node.cut_connections()
        wait_for(lambda: "log in again" in problem(), pause=0.5)
        stop(background_runner())
        go.touch()
        cli("resume", "--detach")  # as from cron
        wait_for(lambda: Path(".asyncrunner/background.log").read_text().count("log in again") == 2)
        assert node.connections == 1
        with typed("login", "--state", os.path.abspath(".asyncrunner"), "hpc") as login:
            login.answer(CODE_PROMPT, node.next_code())
            login.finish()
        cli("wait")
        places = [
            path for folder in (".", cluster.folder / "jobs") for path in Path(folder).rglob("*") if path.is_file()
        ]
        assert not [path for path in places if code.encode() in path.read_bytes()]
        assert "Already logged in to hpc." in cli("login").stdout
        assert cli_json("login", "--close") == {"closed": ["hpc"]}
        wait_for(lambda: not node.open_connections)
    assert (node.connections, node.wrong_answers) == (2, 0)


@both_clients
@pytest.mark.parametrize("jump", ["ProxyJump gate", "ProxyCommand ssh -F {config} -W %h:%p gate"])
def test_a_passphrase_and_a_jump_host_s_password_are_asked_for_once(cluster, node, client, jump):
    gate, key = LoginNode(cluster, "gate"), make_key("home/.ssh/locked", "open sesame")
    node.authorized.write_text(Path(f"{key}.pub").read_text())
    jump = jump.format(config=os.path.abspath("home/.ssh/config"))
    write("home/.ssh/config", f"{gate.host_block('gate')}{node.host_block('login')} IdentityFile {key}\n {jump}\n")
    banner = write(node.folder / "banner", "Mind the \x1b[2J gap\n")
    with gate.running(AuthenticationMethods="password"), node.running(**KEY_AND_CODE, Banner=banner):
        configure(cluster, {"host": "login", "client": client})
        refused = cli("run", "--", "true", status=2).stderr
        assert "log in with `asyncrunner login" in refused and ("client: openssh" in refused) == (client == "asyncssh")
        assert (gate.connections, gate.count("Failed password")) == (1, 0)
        with typed("run", "--", "true") as run:
            run.answer("password: ", gate.next_code())
            run.answer("Enter passphrase for key", "a slip")
            run.answer("Enter passphrase for key", "open sesame")
            run.answer(CODE_PROMPT, node.next_code())
            screen = run.finish()
        assert "Mind the" in screen and "\x1b[2J gap" not in screen and "sesame" not in screen
        assert (gate.logins, node.connections, node.logins) == (1, 1, 1)


@both_clients
def test_wrong_codes_and_ctrl_c_end_the_login(cluster, node, client):
    with node.running(**KEY_AND_CODE):
        configure(cluster, node.ssh | {"client": client})
        with typed("login") as login:
            for _ in range(3):
                login.answer(CODE_PROMPT, "000000")
            assert "A one-time code works only once" in login.finish(status=2)
        with typed("run", "--", "true") as run:
            run.expect(CODE_PROMPT)
            assert not run.getecho()
            run.sendintr()
            run.until(run.getecho)
            run.finish(status=130)
        wait_for(lambda: not node.open_connections)
        assert "A one-time code works only once" in cli("run", "--", "true", status=2).stderr  # and it tries none
        assert re.search("no answer to its question .*; log in with .* in a terminal", cli("login", status=2).stderr)
    assert (node.connections, node.logins) == (3, 0)


@both_clients
def test_enter_passes_over_a_locked_key(cluster, node, client):
    key = make_key("key", "forgotten")
    node.authorized.write_text(Path(f"{key}.pub").read_text())
    with node.running(AuthenticationMethods="publickey password"):
        configure(cluster, node.ssh | {"client": client, "key": key})
        with typed("login") as login:
            login.answer("Enter passphrase", "")
            login.answer("password: ", node.next_code())
            assert login.finish().count("Enter passphrase") == 1


@both_clients
def test_a_tap_on_a_phone_is_waited_for_and_counts_as_a_person_s(cluster, node, client):
    """The phone is a PAM module that asks nothing, and takes longer than a silent host is given."""
    phone = "auth required pam_exec.so quiet /bin/sleep 16\nauth required pam_permit.so"
    with node.running(auth=phone, **KEY_AND_CODE):
        configure(cluster, node.ssh | {"client": client}, timeout="15s")
        with typed("login") as login:
            assert "Authenticated" not in login.finish()
        node.cut_connections()
        with sidecar():
            cli("submit", "--", "true")
            wait_for(lambda: "log in again" in problem(), pause=0.5)
    assert node.connections == 1


@both_clients
def test_what_a_proxy_says_while_it_waits_is_shown(cluster, node, client):
    config = os.path.abspath("home/.ssh/config")
    wait = f"until [ -e {os.getcwd()}/signed-in ]; do sleep 0.1; done"
    proxy = f"sh -c 'echo Open this link >&2; {wait}; exec ssh -F {config} -W %h:%p gate'"
    write(config, f"{node.host_block('gate')}{node.host_block('login')} ProxyCommand {proxy}\n")
    with node.running():
        configure(cluster, {"host": "login", "client": client})
        with typed("login") as login:
            login.expect("Open this link")
            write("signed-in", "")
            assert "Logged in" in login.finish()


def test_a_login_is_not_used_once_its_alias_leads_elsewhere(cluster, node):
    other = LoginNode(cluster, "other")
    with node.running(), other.running():
        configure(cluster, {"host": "login"})
        for each in (node, other):
            write("home/.ssh/config", each.host_block("login"))
            assert "Logged in to hpc." in cli("login").stdout
        cli("login", "--close")
        wait_for(lambda: not (node.open_connections or other.open_connections))
    assert (node.logins, other.logins) == (1, 1)


@both_clients
@pytest.mark.parametrize(
    "config", ["StrictHostKeyChecking no\nUserKnownHostsFile /dev/null", "StrictHostKeyChecking yes"]
)
def test_the_line_for_adding_a_host_key_adds_it(cluster, node, client, config):
    os.remove(node.ssh["known_hosts"])
    config = write("home/.ssh/config", f"{config}\n{node.host_block('login')}")
    with node.running():
        configure(cluster, {"host": "login", "client": client})
        line = re.search("logging in once with `ssh (.*?)`", cli("check", "--connect", status=2).stdout)[1]
        with typed("-F", config, *shlex.split(line), "true", program=["ssh"]) as ssh:
            ssh.answer("continue connecting", "yes")
            ssh.finish()
        cli("check", "--connect")


def test_the_code_stays_hidden_after_ctrl_z(cluster, node):
    with node.running(**KEY_AND_CODE), typed("--norc", program=["bash"]) as shell:
        configure(cluster, node.ssh)
        shell.sendline(f"{' '.join(COMMAND)} login")
        shell.expect(CODE_PROMPT)
        shell.sendcontrol("z")
        shell.answer("Stopped", "fg")
        shell.expect("asyncrunner login\r\n.*asyncrunner login|fg\r\n.*asyncrunner login")
        shell.until(lambda: not shell.getecho())
        shell.sendline(code := node.next_code())
        shell.expect("Logged in")
    assert code not in shell.screen


def test_retry_asks_before_it_starts_a_runner(cluster, node):
    with node.running(**KEY_AND_CODE):
        configure(cluster, node.ssh)
        with typed("run", "--name", "j", "--", "[ $ASYNCRUNNER_ATTEMPT = 2 ]") as run:
            run.answer(CODE_PROMPT, node.next_code())
            run.finish(status=1)
        cli("login", "--close")
        with typed("retry", "j") as retry:
            retry.answer(CODE_PROMPT, node.next_code())
            retry.finish()
        cli("wait")
    assert node.connections == 2


@both_clients
def test_an_idle_sidecar_whose_password_login_is_cut_tries_none(cluster, node, client):
    node.authorized.write_text("")
    with node.running(AuthenticationMethods="publickey password"):
        configure(cluster, node.ssh | {"client": client})
        with typed("login") as login:
            login.answer("password: ", node.next_code())
            login.finish()
        with sidecar():
            node.cut_connections()
            cli("submit", "--", "true")
            wait_for(lambda: "log in again" in problem(), pause=0.5)
    assert node.connections == 1


@both_clients
async def test_a_key_that_comes_back_into_the_agent_is_tried(cluster, node, client, monkeypatch):
    key = make_key("key")
    node.authorized.write_text(Path(f"{key}.pub").read_text())
    shutil.copy(key, "unlocked")
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "passphrase", "-f", key], check=True)
    with node.running(AuthenticationMethods="publickey password"), agent(monkeypatch):
        configure(cluster, node.ssh | {"client": client, "key": key})
        with typed("login") as login:
            login.answer("Enter passphrase", "passphrase")
            login.finish()
        node.cut_connections()
        async with Runner("asyncrunner.yaml") as runner:
            await runner.submit(job())
            await until_problem(runner, "log in again")
            subprocess.run(["ssh-add", "-q", "unlocked"], check=True)
            assert (await runner.wait("j")).state == "succeeded"
    assert node.connections == 2


def test_a_host_that_stops_waiting_ends_the_question(cluster, node):
    with node.running(**KEY_AND_CODE, LoginGraceTime=5):
        configure(cluster, node.ssh)
        with typed("login") as login:
            login.expect(CODE_PROMPT)
            assert "cannot connect to 127.0.0.1" in login.finish(status=2)


def test_a_program_on_a_terminal_asks_once_for_its_files_and_its_jobs(cluster, node):
    program = """
import asyncio, asyncrunner
async def main():
    async with asyncrunner.Workdir("asyncrunner.yaml") as workdir, asyncrunner.Runner("asyncrunner.yaml") as runner:
        await workdir.write({"input": b"text"})
        await runner.reload("asyncrunner.yaml")
        await runner.submit(asyncrunner.Job(name="j", command=["cat", f"{workdir.path}/input"]))
        print((await runner.wait("j")).state)
asyncio.run(main())
"""
    with node.running(**KEY_AND_CODE):
        configure(cluster, node.ssh)
        with typed("-c", program, program=[sys.executable]) as python:
            python.answer(CODE_PROMPT, node.next_code())
            assert "succeeded" in python.finish()
    assert node.connections == 1


def test_sbatch_asks_before_its_runner_detaches(cluster, node):
    with node.running(**KEY_AND_CODE):
        configure(cluster, node.ssh)
        with typed("sbatch", "--wait", "--chdir=/tmp", "--output=/dev/null", "--wrap", "true") as sbatch:
            sbatch.answer(CODE_PROMPT, node.next_code())
            sbatch.finish()
    assert node.connections == 1


@both_clients
def test_a_login_by_key_is_made_again_unasked_and_does_not_outlive_its_runner(cluster, node, client):
    go = cluster.folder / "go"
    with node.running(AuthenticationMethods="publickey password"):
        configure(cluster, node.ssh | {"client": client})
        with typed("run", "--", "sh", "-c", f"until [ -e {go} ]; do sleep 0.2; done") as run:
            run.until(cluster.jobs)
            keys = node.authorized.read_text()
            node.authorized.write_text("")  # as when the home folders are away
            node.cut_connections()
            run.until(lambda: node.count("Failed publickey"))
            node.authorized.write_text(keys)
            run.until(lambda: node.logins == 2)
            psutil.Process(run.pid).kill()
        wait_for(lambda: not node.open_connections)
        go.touch()
        cli("run", "--", "sh", "-c", f"until [ -e {go} ]; do sleep 0.2; done")
        wait_for(lambda: not node.open_connections)
    assert node.count("Failed password") == 0


@both_clients
async def test_an_expired_certificate_is_named_and_offered_once(cluster, node, client):
    authority, key = make_key(node.folder / "authority"), make_key("key")
    sign(key, authority, user := node.ssh["user"])
    with node.running(TrustedUserCAKeys=f"{authority}.pub"):
        configure(cluster, node.ssh | {"client": client, "key": key})
        async with Runner("asyncrunner.yaml") as runner:
            await runner.submit(job("first"))
            await runner.wait("first")
            sign(key, authority, user, "-2d:-1d")
            node.cut_connections()
            await runner.submit(job())
            await until_problem(runner, "key-cert.pub has expired; get a new one; log in again")
            sign(key, authority, user)
            assert (await runner.wait("j")).state == "succeeded"
    assert (node.connections, node.logins) == (3, 2)


def test_a_shell_on_the_only_channel_is_named_and_no_login_is_tried(cluster, node):
    with node.running(**KEY_AND_CODE, MaxSessions=1), control_master(node):
        configure(cluster, {"host": "login", "client": "openssh"}, timeout="5s")
        line = ["ssh", "-F", "home/.ssh/config", "login", "echo here; cat"]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
            assert shell.stdout.readline() == b"here\n"
            assert "another program has them all" in cli("check", "--connect", status=2).stdout
        cli("check", "--connect")
        assert len(node.open_connections) == node.connections == 1


@pytest.mark.parametrize(
    ("fault", "step", "cure"),
    [
        ({"ssh": {"port": 1}}, "login", "VPN"),
        ({"setup": "exit"}, "shell", "`setup` must not exit"),
        ({"setup": "hash -r; type() { false; }"}, "scheduler commands", "module load slurm"),
        ({"workdir": "/proc/jobs"}, "workdir", "set another `workdir`"),
        ({}, "test submission", "change its params"),
    ],
)
def test_check_says_which_step_fails(cluster, fault, step, cure):
    backend = cluster.backend(**fault | {"ssh": cluster.ssh | fault.get("ssh", {})})
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": backend}, "destinations": {"d": cluster.refused}}))
    steps = ["login", "shell", "scheduler commands", "workdir", "test submission"]
    *passed, failure, _ = cli("check", "--connect", status=2).stdout.splitlines()
    assert passed == [f"hpc: {each}: ok" for each in steps[: steps.index(step)]]
    assert f"the step `{step}` fails" in failure and cure in failure


def test_a_job_that_cannot_find_its_script_is_told_of_cwd(cluster):
    configure(cluster, cluster.ssh)
    write("jobs.txt", "bash align.sh\n./align\nperl scripts/call.pl\nbwa mem ref.fa\ncat /no/such.txt")
    assert "with no `cwd` it ran in a new, empty folder" in cli("run", "jobs.txt", status=1).stdout
    assert ["--cwd" in job["reason"] for job in cli_json("status")["jobs"]] == [True, True, True, False, False]
