import os
import re
import subprocess
import sys

import pytest

from asyncrunner import Config, Destination, InputError, Job, Resources, Runner, load_jobs
from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.config.config import routing_of
from asyncrunner.model.clock import Clock
from tests.support.helpers import run_one, write

SLURM = "backends:\n  hpc: {type: slurm}\ndestinations:\n  d:\n"  # the destination's keys start on line 5


def terms_of(text, name="d"):
    return routing_of(write("c.yaml", text)).members(name)[0].placement().destination


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        ("backend: {}", 1, "did you mean 'backends'"),
        ("- a", 1, "expected keys and values"),
        ("backends:\n  hpc:\n    type: slrum", 3, "did you mean 'slurm'"),
        ("backends:\n  hpc:\n    poll: 5s", 2, "needs its type"),
        ("backends:\n  hpc:\n    type: slurm\n    poll: 30", 4, "needs a unit, as in 30s"),
        ("backends:\n  hpc:\n    type: slurm\n    ssh: {user: me}", 4, "`host` is missing"),
        ("backends:\n  hpc:\n    type: slurm\n    ssh: me@login:2222", 4, "give the parts apart"),
        ("backends:\n  hpc:\n    type: slurm\n    ssh:\n", 4, "`host` is missing"),
        ("backends:\n  here:\n    type: local\n    max_active: 0", 4, "whole number from 1"),
        ("backends:\n\thpc: {}", 2, "not YAML.*spaces, not tabs"),
        ("default: 'a\n\ntools: {}", 1, "not YAML"),
        ("default: a\n\ndefault: b", 3, "already set on line 1"),
        ("default: a\n---\ndefault: b", 3, "second document"),
        ("tools: &a {x: *a}", 1, "contains itself"),
        ("\ndefault: nowhere", 2, "no destination or tag 'nowhere'; use one of: local"),
        ("tools:\n  bwa: locl", 2, "did you mean 'local'"),
        ("destinations:\n  d:\n    params:\n      mem: 4G", 4, "a local backend has no options"),
        (SLURM + "    memory: 4", 5, "destinations.d.memory: the size '4' needs a unit, as in 4M or 4G"),
        (SLURM + "    walltime: 2:00", 5, "ambiguous; write 2h00m or 2m00s"),
        (SLURM + "    cores: 1.5", 5, "whole number"),
        (SLURM + "    backend: hcp", 5, "no backend 'hcp'"),
        (SLURM + "    memory: 8G\n    limits: {memory: 4G}", 6, "memory 8G is over the limit of 4G"),
        (SLURM + "    limits:\n    memory: 256G", 5, "limits: it is empty; indent the limits under it"),
        (SLURM + "    resubmit:\n    # - delay: 5", 5, "resubmit: it is empty; write .* for no rules"),
        (SLURM + "    resolver: rules.py:route\n    limits:", 6, "limits: it is empty"),
        (SLURM + "    params: {exclusive: no}", 5, "takes no 'no' for it; write true or false"),
        (SLURM + "    env: {A-B: 1}", 5, "letters, digits and _"),
        (SLURM + "    env: [A=1]", 5, "expected names and values"),
        (SLURM + "    tags: [d]", 5, "also a destination's name"),
        (SLURM + "    memory: 4G\n    params: {mem: 8G}", 6, "and so does `memory`"),
        (SLURM + "    params:\n      time: '2:00'", 6, "ambiguous"),
        (SLURM + "    params:\n      nativeSpecification: --mem=4", 6, "by its long name"),
        (SLURM + "    params:\n      cpus: 4", 6, "in full, as in `cpus-per-task`"),
        (SLURM + "    resubmit:\n      - {}\n      - condition: atempt < 3", 7, "did you mean 'attempt'"),
        (SLURM + "    resubmit:\n      - delay: 9**9**9", 6, "too large"),
        (SLURM + "    resubmit:\n      - memory: 8G", 6, "as in `{multiply: 2}`"),
        (SLURM + "    resubmit:\n      - memory: {multiply: 0.5}", 6, "would not grow"),
        (SLURM + "    resubmit:\n      - memory: {max: 8G}", 6, "either `multiply` or `add`"),
        (SLURM + "    resubmit:\n      - action: pause\n        delay: 5", 7, "no effect with `action: pause`"),
        (SLURM + "    resubmit:\n      - destination: big", 6, "no destination or tag 'big'"),
        (SLURM + "    resolver: missing.py:route", 5, "there is no file"),
        (SLURM + "    resolver: rules.py", 5, "name the function too"),
        (SLURM + "    resolver: rules.py:rout", 5, "did you mean 'route'"),
        (SLURM + "    resolver: rules.py:route", 5, "takes 'tool_name'"),
        (SLURM + "    resolver: broken.py:route", 5, r"NameError.*broken.py, line 2"),
        (SLURM + "    resolver: rules.py:route\n    memory: 4G", 6, "no effect beside `resolver`"),
    ],
)
def test_a_bad_config_gets_file_line_cause_and_cure(text, line, complaint):
    write("rules.py", "def route(tool_name): ...")
    write("broken.py", "\noops")
    write("c.yaml", text)
    with pytest.raises(InputError, match=rf"^c\.yaml:{line}: .*{complaint}"):
        Config.load("c.yaml")


@pytest.mark.parametrize(
    ("key", "option"),
    [
        *[(key, "job-name") for key in ("job-name", "--job-name", "job_name", "J", "-J", "job")],
        *[(key, "output") for key in ("output", "o", "out", "Output")],
        *[(key, key) for key in ("error", "requeue", "no-requeue", "array", "wait", "hold", "wrap", "chdir")],
    ],
)
def test_params_that_would_break_the_bookkeeping_are_refused_by_name(key, option):
    with pytest.raises(InputError, match=f"c.yaml:6: .*--{option} is asyncrunner's to set"):
        terms_of(f"{SLURM}    params:\n      {key}: x")


def test_params_that_set_a_resource_are_read_as_that_resource():
    params = (
        "{mem: 1500, time: 90, c: 4, tmp: 2G, gpus: 2, p: main, exclusive: true, spread_job: false, nodelist: [01, b]}"
    )
    destination = terms_of(f"{SLURM}    params: {params}")
    assert destination.request == Resources(cores=4, memory_mb=1500, walltime_s=5400, disk_mb=2048, gpus=2)
    assert destination.params == {"partition": "main", "exclusive": True, "nodelist": "01,b"}


def test_text_stays_as_typed():
    destination = terms_of(
        f"{SLURM}    env: {{A: no, B: 007, C: 1.10, D: True, E: null, F: 1:30, G: 2026-01-01, H: ''}}"
    )
    assert list(destination.env.values()) == ["no", "007", "1.10", "True", "null", "1:30", "2026-01-01", ""]


def test_anchors_and_merges():
    text = "destinations:\n  a: &a {memory: 1G, cores: 2}\n  d:\n    memory: 2G\n    <<: *a"
    assert terms_of(text).request == Resources(memory_mb=2048, cores=2)


def test_an_alias_bomb_is_refused():
    text = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    with pytest.raises(InputError, match="fewer aliases"):
        terms_of(text)


def test_a_config_from_python_is_checked_too():
    with pytest.raises(InputError, match=re.escape("destinations.d.resubmit[0].action: 'stop' is not known")):
        Config(destinations={"d": Destination(resubmit=[{"action": "stop"}])})


def test_an_empty_config_is_the_default_one():
    assert terms_of("# nothing yet\n", "local").backend == "local"


JOBS = {
    "j.txt": "# a comment\necho é\n\n  sleep 1  \n",
    "j.jsonl": '{"command": "echo é"}\n\n{"command": "sleep 1", "name": null}\n',
    "j.yaml": "---\n- command: echo é\n\n- {command: sleep 1, name: ~}\n",
    "j.json": '[{"command": "echo \\u00e9"},\n\t{"command": "sleep 1"}]',
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_jobs_files_however_saved(name, encoding, newline):
    path = write(f"my jöbs/{name}", JOBS[name].replace("\n", newline).encode(encoding))
    assert load_jobs(path, memory="1G") == [Job(command="echo é", memory="1G"), Job(command="sleep 1", memory="1G")]


def test_numbers_in_jobs_stay_as_typed():
    expected = [Job(command=["seq", "1.10"], name="7", env={"A": "1.50"}, cores=2)]
    assert (
        load_jobs(write("j.jsonl", '{"command": ["seq", 1.10], "name": 7, "env": {"A": 1.50}, "cores": 2}')) == expected
    )
    assert load_jobs(write("j.yaml", "- {command: [seq, 1.10], name: 7, env: {A: 1.50}, cores: 2}")) == expected


@pytest.mark.parametrize(
    ("name", "text", "line", "complaint"),
    [
        ("j.jsonl", '{"command": "a"}\n\n{"command": "b",}', 3, "not JSON"),
        ("j.jsonl", '{"command": "a", "command": "b"}', 1, "set twice"),
        ("j.jsonl", '\n{"comand": "a"}', 2, "did you mean 'command'"),
        ("j.jsonl", '{"name": "a"}', 1, "`command` is missing"),
        ("j.jsonl", '{"command": []}', 1, "it is empty"),
        ("j.jsonl", '{"command": "a\\u0000"}', 1, "NUL"),
        ("j.jsonl", '{"command": "\\ud800"}', 1, "not valid Unicode"),
        ("j.jsonl", "[" * 100_000, 1, "nested too deeply"),
        ("j.jsonl", '{"command": "a"}\n{"command": "b", "destination": "x"}', 2, "no destination or tag 'x'"),
        ("j.yaml", "- command: a\n- command: b\n  memory: 4", 3, "memory: the size '4' needs a unit"),
        ("j.yaml", "- {command: a, name: n}\n- command: b\n  name: n", 3, "also named 'n'"),
        ("j.yaml", "- command: new\n  name: taken", 2, "already named 'taken'"),
        ("j.yaml", "- command: a\n- command: echo 'run #3' > out", 2, "drop all from the # on"),
        ("j.yaml", "- command: a\n  name: run #3", 2, "drop all from the # on"),
        ("j.yaml", "- command: a\n  env:\n    COLOUR: #fff", 3, "drop all from the # on"),
        ("j.yaml", "- command: a\n  'name' : #3", 2, "drop all from the # on"),
        ("j.yaml", "- command: [cut, -f1,3, data.tsv]", 1, "split '-f1,3' at the comma"),
        ("j.json", '{"command": "a"}\n{"command": "b"}', 1, "end the file's name in .jsonl"),
        ("j.json", '[{"command": "a"},\n{"command": "b",}]', 2, "not JSON"),
        ("j.json", '\n[{"command":\n"a"}\n,\n{"command": "b", "command": "c"}]', 5, "set twice"),
        ("j.json", '[\n{"command": "a"},\n{"comand": "b"}]', 3, "did you mean 'command'"),
        ("j.json", "[" * 100_000, 1, "nested too deeply"),
        ("j.json", " [ ] ", 1, "no jobs in it"),
        ("j.yaml", "command: a", 1, "expected a list of jobs"),
        ("j.yaml", "- command: ! grep x", 1, "in quotes"),
        ("j.txt", 'a\n{"command": "b"}', 2, "end the file's name in .jsonl"),
        ("j.txt", "a\nbwa\xa0mem", 2, "no-break spaces"),
        ("j.yaml", "- name:\xa0a\n  command: b", 2, "no-break spaces"),
        ("j.sh", "#!/bin/bash\ncd build\nrm -r *", 1, "this is a script.*give it to `asyncrunner run`"),
        ("j.txt", "# mine\n#SBATCH --mem=4G\nbwa", 2, "this is a script"),
        ("j.yaml", "- {command: a, stderr: /x/log}\n- {command: b, stdout: /x/log}", 2, "also writes to /x/log"),
        ("j.txt", "- command: b", 1, "end the file's name in .yaml"),
        ("j.txt", "bwa mem \\\n  ref.fa", 1, "join the lines"),
        ("j.txt", b"a\ncaf\xe9", 2, "save it as UTF-8"),
        ("j.txt", "a\n" + "b" * 200_000, 2, "put it in a script"),
        ("j.txt", "# nothing\n", 1, "no jobs in it"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_jobs_file_gets_its_line_and_nothing_is_submitted(slurm, name, text, line, complaint):
    write(name, text)
    async with Runner(slurm.config()) as runner:
        await runner.submit(Job(command="old", name="taken"))
        with pytest.raises(InputError, match=rf"^{name}:{line}: .*{complaint}"):
            await runner.submit_many(load_jobs(name))
        assert [record.name for record in await runner.jobs()] == ["taken"]


def test_heavy_libraries_are_imported_only_when_needed():
    program = (
        "import sys, asyncrunner.cli; asyncrunner.scan_file; before = set(sys.modules); asyncrunner.Runner()\n"
        "print(sorted({'sqlalchemy', 'rich', 'asyncio'} & before), sorted({'asyncssh', 'uvloop'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] []\n"


def test_defaults_fill_in_single_variables():
    [job] = load_jobs(write("j.yaml", "- {command: a, env: {A: own}}"), env={"A": "default", "B": "default"})
    assert job.env == {"A": "own", "B": "default"}


async def test_variables_in_a_workdir(monkeypatch):
    with pytest.raises(InputError, match=r"\$SCRATCH is not set"):
        Config(backends={"b": {"type": "local", "workdir": "$SCRATCH/jobs"}})
    monkeypatch.setenv("SCRATCH", scratch := os.path.abspath("big disk"))
    record = await run_one(Config(backends={"b": {"type": "local", "workdir": "$SCRATCH/jobs"}}))
    assert record.attempts[0].stderr.startswith(f"{scratch}/jobs/")
    remote = DirectTransport((), 60, Clock())
    assert (await workdir.make(remote, "${SCRATCH}/$(x)", "Slurm", "sh", ""))[0] == f"{scratch}/$(x)"
    with pytest.raises(Misconfigured, match="NOPE: is not set"):
        await workdir.make(remote, "$NOPE/jobs", "Slurm", "sh", "")
