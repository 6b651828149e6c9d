"""Scripts under the real sbatch and under us must see and write the same."""

import os
import re
import subprocess
from collections import Counter

from asyncrunner import Config, Runner
from asyncrunner.sbatch import options, submitting
from asyncrunner.sbatch.call import Call
from tests.support.helpers import AWKWARD_TEXT, until, write

SHOW = 'show() { for name; do echo "$name=${!name-unset}"; done; }'
ARRAY = "SLURM_ARRAY_{JOB_ID,TASK_ID,TASK_COUNT,TASK_MIN,TASK_MAX,TASK_STEP}"
ALLOCATION = (
    "SLURM_{JOB_NAME,JOB_PARTITION,NTASKS,NNODES,CPUS_PER_TASK,MEM_PER_NODE,MEM_PER_CPU} "
    "SLURM_{OPEN_MODE,EXPORT_ENV,SUBMIT_DIR} PWD; "
    "squeue -h -j $SLURM_JOB_ID -o '%j|%l|%m|%C|%k|%y|%P' | uniq"
)
VARIABLES = {"PLAIN": "1", "AWKWARD": AWKWARD_TEXT, "BASH_FUNC_greet%%": "() { echo hello; }", "EMPTY": ""}


def bash(directives, body):
    return "".join(["#!/bin/bash\n", *(f"#SBATCH {each}\n" for each in directives), SHOW, "\n", body, "\n"])


# Each is a script, sbatch's options, the script's arguments, and further variables.
CASES = {
    "plain": (bash([], f"show {ALLOCATION}; show {ARRAY}; echo warning >&2; umask; cat"), [], [], {}),
    "arguments": (bash([], 'echo $#; printf "<%s>" "$@"'), [], ["--mem=1", "", AWKWARD_TEXT], {}),
    "environment": (bash([], "show PLAIN AWKWARD EMPTY ONLY_THE_RUNNER_HAS PATH; greet"), [], [], {}),
    "no export": (bash(["--export=NONE"], "show PLAIN SLURM_EXPORT_ENV"), [], [], {}),
    "some exports": (bash([], "show PLAIN EMPTY A SLURM_EXPORT_ENV"), ["--export=PLAIN,A=b c"], [], {}),
    "more exports": (bash([], "show PLAIN EMPTY A B; srun printenv A"), ["--export=ALL,A='x,y',PLAIN=2,B="], [], {}),
    "precedence": (
        bash(["-J script --mem=60 -t 0-0:7", "--comment 'two words' # and a remark", "--nice=7"], f"show {ALLOCATION}"),
        ["--mem", "70M"],
        [],
        {"SBATCH_JOB_NAME": "a variable", "SBATCH_MEM_PER_NODE": "80"},
    ),
    "tasks": (bash(["-n2 -c1 --mem-per-cpu=40 -t5:30"], f"show {ALLOCATION}; srun -l pwd | sort"), [], [], {}),
    "array": (
        bash(
            ["--array=2-10:4%2 -o %x_%A_%3a.out -e err/%a.%u.%N"],
            f"show {ARRAY}; srun bash -c '{SHOW}; show {ARRAY}' >&2",
        ),
        [],
        [],
        {},
    ),
    "odd tasks": (bash([], f"show {ARRAY} {ALLOCATION}"), ["-a", "0,1,7"], [], {}),
    "one task": (bash(["-a 5"], f"show {ARRAY}"), [], [], {}),
    "log names": (bash(["-o '100%% %J %n %t %A.log'", "-e %9j-%a.err"], "echo out; echo err >&2"), [], [], {}),
    "folder": (bash(["--chdir=err --output=here.log --open-mode=append"], f"show {ALLOCATION}"), [], [], {}),
    "perl": ('#!/usr/bin/env perl\n#SBATCH --mem=50\nprint "@ARGV $ENV{PLAIN} \\xe9\\n"; exit 3', [], ["a", "b"], {}),
    "flags": ("#!/bin/sh -eu\n\n# prose\n#SBATCH -J first\necho $-\n#SBATCH -J late\nfalse\necho no", [], [], {}),
}


def what_was_written(folder):
    """With what must differ masked: the folder, and the ids."""

    def masked(text):
        text = re.sub(r"(?<=JOB_ID=)\d+", "ID", text.replace(str(folder), "FOLDER"))
        return re.sub(r"(?<=slurm-)\d+|(?<=job.sh_)\d+|(?<=100% )\d+|\d+(?=\.log)|(?<!\d)\d{9}(?!\d)", "ID", text)

    files = (path for path in folder.rglob("*") if path.is_file())
    return {masked(str(path)): masked(path.read_text("latin-1")) for path in files}


async def test_scripts_see_and_write_the_same_as_under_sbatch(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    environment, theirs = dict(os.environ) | VARIABLES, {}
    monkeypatch.setenv("ONLY_THE_RUNNER_HAS", "this")
    async with Runner(Config(backends={"hpc": cluster.backend(ssh=None)})) as runner:
        for case, (text, line, arguments, more) in CASES.items():
            for who in ("sbatch", "ours"):
                write(folder := cluster.folder / who / case / "job.sh", text)
                write(folder.with_name("err") / "here.log", "from before\n")
            words = ["sbatch", "--parsable", *line, "job.sh", *arguments]
            there = cluster.folder / "sbatch" / case
            theirs[case] = subprocess.run(words, cwd=there, env=environment | more, check=True, capture_output=True)
            monkeypatch.chdir(cluster.folder / "ours" / case)
            call = Call.read("job.sh", text.encode(), arguments, options.from_words(line)[0], environment | more)
            await submitting.submit_anew(call, runner, {})
        records = [await runner.wait(record.name) for record in await runner.jobs()]
    await until(lambda: not cluster.jobs())
    assert what_was_written(cluster.folder / "ours") == what_was_written(cluster.folder / "sbatch")
    assert Counter(attempt.exit_code for record in records for attempt in record.attempts) == {0: 17, 3: 1, 1: 1}


async def test_an_id_of_slurm_s_goes_to_slurm_and_holds_for_attempts_long_after(cluster):
    gate = cluster.folder / "go"
    first = cluster.admin("sbatch", "--parsable", "-o/dev/null", f"--wrap=until [ -e {gate} ]; do sleep 0.1; done")
    text = bash([f"-d afterok:{first.strip()} --chdir={cluster.folder}"], "true").encode()
    async with Runner(cluster.config()) as runner:
        name, _ = await submitting.submit_anew(Call.read("job.sh", text, [], {}, {}), runner, {})

        async def is_held():
            return (await runner.get(name)).reason == "Dependency"

        await until(is_held)
        gate.touch()
        assert (await runner.wait(name)).state == "succeeded"
        await until(lambda: first.strip() not in cluster.admin("squeue", "-h", "-t", "all", "-o", "%i").split())
        await submitting.resume(Call.read("job.sh", text, [], {}, {}), runner, {}, again=True)
        assert [attempt.cause for attempt in (await runner.wait(name)).attempts] == [None, None]
        for kind, state in (("afterok", "succeeded"), ("afternotok", "failed")):
            late = Call.read("job.sh", text, [], {"dependency": f"{kind}:{first.strip()}"}, {})
            assert (await runner.wait((await submitting.submit_anew(late, runner, {}))[0])).state == state
