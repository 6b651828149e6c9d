"""Files as people save and type them, and files past the limits."""

import json
import re
import tracemalloc

import pytest

from asyncrunner import Config, InputError, Job, Resources, Runner, import_job_conf, load_jobs
from asyncrunner.config import text_file
from asyncrunner.config.config import routing_of
from asyncrunner.config.jobs import check_jobs
from asyncrunner.config.jobs_file import CheckedFile
from tests.support.doors import through_a_client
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_jobs_file_however_saved(encoding):
    text = "\ufeffecho 😀\r\n\r\n# é\r\necho é\r\n"
    assert [job.command for job in load_jobs(write("j.txt", text.encode(encoding)))] == ["echo 😀", "echo é"]
    for line, complaint in (("a \\", "backslash"), ("#SBATCH -n 1", "a script"), ("a\0", "NUL")):
        with pytest.raises(InputError, match=f"j.txt:5: .*{complaint}"):
            load_jobs(write("j.txt", (text + line).encode(encoding)))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b".\0./ab.sh\0./cd.sh\0", 1),  # from `find -print0`, which begins as UTF-16 would
        ("echo a".encode("utf-16-le"), 1),
        (b"echo a\r" * 5000 + "echo é".encode("latin-1"), 5001),
        ("echo a\n".encode("utf-16") + b"e", 2),
    ],
    ids=["NULs", "no mark", "Latin-1", "cut short"],
)
def test_bytes_that_are_not_text_are_not_run(data, line):
    with pytest.raises(InputError, match=f"j.txt:{line}: this is not UTF-8"):
        load_jobs(write("j.txt", data))


@pytest.mark.parametrize("door", [Runner, through_a_client])
async def test_a_submitted_file_gives_the_jobs_that_loading_it_would(slurm, door):
    lines = [{"command": "a"}, {"command": "a"}, {"name": "n", "command": ["b", 1], "env": {"B": 2}}]
    lines.append({"command": "c", "destination": {"memory": "2G", "resubmit": [{"delay": 3}]}})
    path, defaults = write("j.jsonl", "\n".join(map(json.dumps, lines))), {"env": {"A": "1"}, "tool": "t"}
    expected = check_jobs(load_jobs(path, **defaults), routing_of(slurm.config()))
    async with door(slurm.config()) as runner:
        states = await runner.submit_file(path, **defaults)
        assert list(states.items()) == [(name, "waiting") for name, _ in expected]
        assert [(name, (await runner.get(name)).job) for name in states] == expected


def test_unnamed_jobs_keep_the_names_that_they_had():
    names = [name for name, _ in CheckedFile(write("j.txt", "a\nb\na"), {}, routing_of(None), None)]
    assert names == ["d43173e4e729-1", "661a0bcff335-1", "d43173e4e729-2"]


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([{"name": "n", "command": "a"}, {"name": "n", "command": ["a"]}], "3: name: an earlier job"),
        ([{"command": "a"}, {"name": "d43173e4e729-1", "command": "b"}], "3: name: an earlier job"),
        ([{"name": "d43173e4e729-1", "command": "b"}, {"command": "a"}], "3: name: an earlier job"),
        ([{"command": "a", "destination": "nowhere"}, {"command": ""}], "3: command: it is empty"),
    ],
)
def test_a_file_is_checked_whole_before_any_job_is_handed_on(lines, complaint):
    with pytest.raises(InputError, match=f"/j.jsonl:{complaint}"):
        CheckedFile(write("j.jsonl", "\n\n".join(map(json.dumps, lines))), {}, routing_of(None), None)


def test_a_job_is_not_passed_for_being_like_the_one_before():
    with pytest.raises(InputError, match=r"^\[1\].cores: expected a whole number"):
        check_jobs([Job(command="a", cores=1), Job(command="b", cores=True)], routing_of(None))
    with pytest.raises(InputError, match=r"^\[1\].command\[1\]: it has a NUL"):
        check_jobs([Job(command="a"), Job(command=["b", "\0"])], routing_of(None))


def test_a_file_of_long_commands_is_never_held():
    path, routing = write("j.txt", "".join(f"echo {n} {'x' * 50_000}\n" for n in range(400))), routing_of(None)
    tracemalloc.start()
    try:
        assert sum(1 for _ in CheckedFile(path, {}, routing, None)) == 400
        assert tracemalloc.get_traced_memory()[1] < 0.1 * 400 * 50_000
    finally:
        tracemalloc.stop()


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
