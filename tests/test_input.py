"""Files as people save and type them, and files past the limits."""

import json
import re

import pytest

from asyncrunner import Config, InputError, Resources, import_job_conf, load_jobs
from asyncrunner.config import text_file
from asyncrunner.config.config import routing_of
from tests.support.helpers import write

CONFIG = """\
backends:
  no:
    type: local
    workdir: mes tâches

destinations:
  2024:
    backend: no
    memory: 4 GB
    walltime: 1-00:00:00
    env: {DEBUG: no, VERSION: 1.10}
default: 2024
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_config_however_saved(encoding, newline, tmp_path):
    routing = routing_of(write("où ça/my config.yaml", CONFIG.replace("\n", newline).encode(encoding)))
    destination = routing.members("2024")[0].placement().destination
    assert routing.backends["no"].workdir == str(tmp_path / "où ça/mes tâches")
    assert destination.request == Resources(memory_mb=4096, walltime_s=86400)
    assert destination.env == {"DEBUG": "no", "VERSION": "1.10"}


def test_a_pasted_condition_is_told_of_its_spaces():
    with pytest.raises(InputError, match="no-break spaces"):
        Config(destinations={"d": {"resubmit": [{"condition": "attempt\xa0<\xa03"}]}})


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_under_the_wrong_name_is_told_the_right_one(indent):
    with pytest.raises(InputError, match=r"j.jsonl:1: .*end the file's name in \.json$"):
        load_jobs(write("j.jsonl", json.dumps([{"command": "a"}], indent=indent)))


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_is_read_as_json_and_not_as_yaml(ensure_ascii):
    command = "echo 😀 b  \x85 c"
    [job] = load_jobs(write("j.json", json.dumps([{"command": command}], ensure_ascii=ensure_ascii)))
    assert job.command == command


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ("echo a # a comment", "echo a"),
        ("echo a#b", "echo a#b"),
        ("'echo #3' #a comment", "echo #3"),
        ("echo\n  memory: 4G #was 2G", "echo"),
        ("[echo,a,\n    b]", ["echo", "a", "b"]),
        ("[cut, '-f1,3',data]", ["cut", "-f1,3", "data"]),
    ],
)
def test_comments_and_commas_that_are_plainly_meant(typed, command):
    assert load_jobs(write("j.yaml", f"- command: {typed}"))[0].command == command


CHAIN = "- &a0 {command: a}\n" + "".join(f"- &a{n + 1} {{<<: *a{n}}}\n" for n in range(600))
PAST_A_LIMIT = {
    "lines.txt": (lambda: "true\n" * 1_000_001, "over 1,000,000 lines"),
    "long.yaml": (lambda: "- command: a\n" * 400_000, "over 4,000,000 characters"),
    "long.jsonl": (lambda: '{"command": [' + "1," * 2_000_000 + "1]}", "over 4,000,000 characters"),
    "brackets.yaml": (lambda: "[" * 100_000, "more than 50 deep"),
    "merges.yaml": (lambda: CHAIN, "over 50 deep"),
    "texts.yaml": (lambda: f"- command: [&a {'x' * 100_000}{', *a' * 2000}]", "fewer aliases"),
    "arguments.jsonl": (lambda: json.dumps({"command": ["a" * 100_000] * 21}), "command: its 21 arguments take"),
    "many.jsonl": (lambda: json.dumps({"command": ["abc"] * 200_000}), "command: its 200,000 arguments take"),
    "variables.jsonl": (
        lambda: json.dumps({"command": "a", "env": {f"V{n}": "v" * 100_000 for n in range(30)}}),
        "env: its 30 variables take",
    ),
    "variable.jsonl": (lambda: json.dumps({"command": "a", "env": {"A": "é" * 65_535}}), "env.A: .*131,071 bytes"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name):
    text, complaint = PAST_A_LIMIT[name]
    with pytest.raises(InputError, match=rf"{name}:\d+: .*{complaint}"):
        load_jobs(write(name, text()))


def test_at_a_limit():
    job = {"command": ["a" * 131_071] * 14, "env": {"A": "b" * 131_069}}
    [loaded] = load_jobs(write("j.jsonl", "\n" * 999_999 + json.dumps(job) + "\n"))
    assert (loaded.command, loaded.env) == (job["command"], job["env"])


@pytest.mark.parametrize("load", [load_jobs, Config.load, import_job_conf])
def test_an_endless_file_is_not_read_to_its_end(load, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="larger than 1 MiB"):
        load("/dev/zero")


@pytest.mark.parametrize(
    "directive",
    [
        "#DISBATCH BARRIER",
        "#disBatch PREFIX cd /data ; ",
        "#SWARM -t 4",
        "#$ -cwd",
        "  #SBATCH --mem=4G",
        "#FLUX: -n 2",
        "# @ job_type = serial",
    ],
)
def test_another_tool_s_directive_is_refused_by_name(directive):
    with pytest.raises(InputError, match=f"jobs.txt:2: `{re.escape(directive.strip())}` is another tool's directive"):
        load_jobs(write("jobs.txt", f"echo a\n{directive}\necho b\n"))


def test_a_comment_is_no_directive():
    comments = "#STAR --runMode x\n#TODO more\n##SBATCH --mem=4G\n# SWARM of bees\n#$HOME/tool\n#BBMAP=1\n"
    assert [job.command for job in load_jobs(write("jobs.txt", f"{comments}echo a"))] == ["echo a"]


@pytest.mark.parametrize("name", ["PPID", "SHELLOPTS", "BASHPID", "BASH_VERSINFO", "_ar_files"])
def test_a_variable_that_bash_keeps_for_itself_is_refused(name):
    with pytest.raises(InputError, match=f"env.{name}: the shell that starts the job sets this variable itself"):
        Config(destinations={"d": {"env": {name: "1"}}})
