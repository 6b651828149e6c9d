"""`serve`, and the commands that find it, as real processes."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.helpers import background, cli, cli_json, lines_of, on_a_terminal, sidecar, wait_for, write

EXAMPLES = Path(__file__).parents[1] / "examples"
TOKEN = "a-token-that-is-long-enough"
UNTIL_GO = "echo began >>began; until [ -e go ]; do sleep 0.05; done"


def logged(words):
    return [line for line in lines_of("serve.log") if words in line]


def test_submit_and_wait_through_the_state_folder(monkeypatch):
    state = os.path.abspath("state")
    with sidecar(state=state):
        os.mkdir("elsewhere")
        monkeypatch.chdir("elsewhere")
        write("jobs.txt", "touch here\nexit 3\n")
        assert "Submitted 2 jobs" in cli("submit", "--state", state, "jobs.txt").stdout
        assert cli_json("wait", "--state", state, status=1)["counts"]["failed"] == 1
        assert os.path.exists("here")
        assert (
            "Skipped 1 job that had succeeded.\nSkipped 1 job that had failed."
            in cli("submit", "--state", state, "jobs.txt").stdout
        )
        assert "`asyncrunner submit`" in cli("run", "--state", state, "--", "true", status=2).stderr
        monkeypatch.chdir("..")


def test_every_command_takes_a_url_and_neither_token_nor_secret_leaks(monkeypatch):
    monkeypatch.setenv("ASYNCRUNNER_TOKEN", TOKEN)
    with sidecar("--listen", "127.0.0.1:0", "--json", state="far") as process:
        monkeypatch.setenv("ASYNCRUNNER_URL", process.url)
        cli("submit", "--name", "j", "--env", "KEY=s3cret", "--", f'echo "[$ASYNCRUNNER_TOKEN]"; {UNTIL_GO}; false')
        wait_for(lambda: lines_of("began"))
        assert "Cancelled 1 job" in cli("cancel", "--all").stdout
        write("go", "")
        assert "Retrying 1 job" in cli("retry", "j").stdout
        assert f"explain --url {process.url} j" in cli("wait", "j", status=1).stdout
        assert (cli("logs", "j", "--stdout").stdout, cli_json("status")["has_runner"]) == ("[]\n", True)
        assert [attempt["cause"] for attempt in cli_json("explain", "j")["attempts"]] == ["cancelled", "error"]
        assert cli_json("report")["tools"][0]["attempts"] == 2
        assert "token is missing or wrong" in cli("status", "--token-file", write("t", "other"), status=2).stderr
        with socket.create_connection(("127.0.0.1", int(process.url.rpartition(":")[2]))) as garbled:
            garbled.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {TOKEN}\r\n\r\n".encode())
            assert b" 400 " in garbled.recv(100)
    records = [json.loads(line) for line in lines_of("serve.log")]
    assert [(record["job"], record["cause"]) for record in records[1:]] == [("j", "cancelled"), ("j", "error")]
    assert not logged(TOKEN) + logged("s3cret")


def test_a_hang_up_reloads_the_config_unless_it_is_bad():
    def memory_of(name):
        cli("submit", "--name", name, "--", "true")
        cli("wait", name)
        return cli_json("explain", name)["attempts"][0]["memory_mb"]

    write("asyncrunner.yaml", "destinations: {d: {memory: 1G}}")
    with sidecar() as process:
        for count, spoil in enumerate((lambda path: write(path, "destinations: {d: {memory: 2}}"), os.remove), 1):
            spoil("asyncrunner.yaml")
            process.send_signal(signal.SIGHUP)
            wait_for(lambda count=count: len(logged("the old one stands: asyncrunner.yaml")) == count)
        assert memory_of("old") == 1024
        write("asyncrunner.yaml", "destinations: {d: {memory: 2G}}")
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: logged("info reloaded"))
        assert memory_of("new") == 2048


def test_termination_leaves_jobs_running_and_a_wait_goes_on_through_the_restart():
    with sidecar() as process:
        cli("submit", "--name", "j", "--", UNTIL_GO)
        wait_for(lambda: lines_of("began"))
        with socket.socket(socket.AF_UNIX) as reader:
            reader.connect(".asyncrunner/sidecar.sock")
            reader.sendall(b"GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b" 200 " in reader.recv(100)
            process.terminate()
            assert process.wait(60) == 0
    assert "no runner is watching these jobs" in cli("wait", status=2).stderr
    with sidecar(), background("wait", "j") as waiting:
        write("go", "")
        assert (waiting.wait(120), lines_of("began")) == (0, ["began"])


def test_a_run_takes_jobs_too():
    assert "start `asyncrunner serve`" in cli("submit", "--", "true", status=2).stderr
    with background("run", "--", UNTIL_GO) as run:
        wait_for(lambda: lines_of("began"))
        cli("submit", "--name", "guest", "--", "touch go")
        assert "no jobs but asyncrunner's own" in cli("adopt", "local", "1", status=2).stderr
        assert run.wait(120) == 0


def test_markup_and_escapes_stay_text_on_the_terminal_and_in_the_log():
    text = "<img src=x onerror=alert(1)>\x1b]0;title\x07\x1b[2J\n2026 error forged\u202e"
    with sidecar():
        shown = [
            on_a_terminal("submit", "--name", text, "--tool", text, "--", "sh", "-c", 'echo "$0" >&2; false', text)
        ]
        shown += [on_a_terminal(*words) for words in (["wait"], ["status"], ["explain", text], ["logs", text])]
        wait_for(lambda: logged("ended with exit code"))
    for screen in (*shown, Path("serve.log").read_text()):
        assert "<img src=x onerror=alert(1)>\\x1b]0;title\\x07" in screen
        assert not any(sequence in screen for sequence in ("\x1b]0", "\x1b[2J", "\u202e"))
    assert not [line for line in lines_of("serve.log") if line.startswith("2026 error")]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--listen 127.0.0.1:0", "--listen needs a token"),
        ("--listen 127.0.0.1:0 --token-file short", "could be guessed"),
        ("--listen 127.0.0.1:0 --token-file missing", "missing: cannot read the token"),
        ("--listen 8642 --token-file token", "takes HOST:PORT"),
        ("--listen 0.0.0.0:0 --token-file token", "in the clear; give --tls-cert"),
        ("--listen 127.0.0.1:0 --token-file token --tls-cert token", "cannot use the certificate"),
        ("--listen 127.0.0.1:TAKEN --token-file token", "Address already in use); give another --listen"),
        ("--token-file token", "no effect without --listen"),
    ],
)
def test_a_port_that_is_unsafe_or_unusable_is_refused(words, complaint):
    write("token", f"{TOKEN}\r\n"), write("short", "secret")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert complaint in cli("serve", *words.replace("TAKEN", str(taken.getsockname()[1])).split(), status=2).stderr


def lines_in_examples():
    unit = (EXAMPLES / "sidecar/asyncrunner.service").read_text()
    yield re.search(r"^ExecStart=\S+ (.*)", unit, re.M)[1].split()
    yield json.loads(re.search(r"^CMD (.*)", (EXAMPLES / "sidecar/Dockerfile").read_text(), re.M)[1])
    yield manifests()[1]["spec"]["template"]["spec"]["initContainers"][0]["args"]


def manifests():
    return list(YAML(typ="safe").load_all(EXAMPLES / "kubernetes/sidecar.yaml"))


@pytest.mark.parametrize("line", list(lines_in_examples()), ids=["systemd", "docker", "kubernetes"])
def test_the_examples_command_lines_start_a_sidecar(monkeypatch, line):
    monkeypatch.setenv("ASYNCRUNNER_TOKEN", TOKEN)
    subcommand, *words = [word.lstrip("/").replace(":8642", ":0") for word in line]
    if "--config" in words:
        write(words[words.index("--config") + 1], manifests()[0]["data"]["asyncrunner.yaml"])
    with sidecar(*words):
        assert (subcommand, cli_json("status", "--state", words[words.index("--state") + 1])["has_runner"]) == (
            "serve",
            True,
        )


@pytest.mark.parametrize("words", [("serve",), ("run", "--", "sleep", "30")])
def test_a_command_whose_state_is_deleted_stops_and_names_its_jobs(words):
    write("asyncrunner.yaml", "backends: {here: {type: local, workdir: work}}")
    with background(*words) as process:
        wait_for(Path(".asyncrunner/sidecar.sock").exists)
        name = cli_json("submit", "--", "sleep", "30")["jobs"][0]["name"]
        wait_for(lambda: cli_json("explain", name)["state"] == "running")
        attempt = cli_json("explain", name)["attempts"][0]["external_id"]
        shutil.move(".asyncrunner", "moved")
        output = process.stdout.read()
    cli("cancel", "--all", "--state", "moved")
    assert (process.wait(), "was deleted or moved" in output, f"in flight: {attempt}" in output) == (2, True, True)
    assert "Traceback" not in output
