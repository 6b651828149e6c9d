"""Each guide's commands, typed in order at a real Slurm. The programs that they name are stand-ins."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.beds import ROOT
from tests.support.helpers import cli_json, lines_of, write

OUT_OF_MEMORY = "{ echo 'terminate called after throwing an instance of std::bad_alloc' >&2; exit 134; }"
STAND_INS = {
    "bin/asyncrunner": f'exec {sys.executable} -m asyncrunner "$@"',
    "bin/bwa": f'echo "$3"; [ "$3 $ASYNCRUNNER_ATTEMPT" != "s3.fq 1" ] || {OUT_OF_MEMORY}',
    "bin/samtools": '[ "$1" != merge ] || cat s?.sam >all.bam',
    "bin/java": '[ "$1" != -Xmx819m ] || { echo java.lang.OutOfMemoryError >&2; exit 1; }; echo $1 >heap',
    "bin/Rscript": 'echo "$R_MAX_VSIZE $_JAVA_OPTIONS" >>heap',
    "bin/module": ":",
    "bin/mail": "cat >mail",
    "simulate": f"echo $ASYNCRUNNER_ATTEMPT; [ $ASYNCRUNNER_JOB$ASYNCRUNNER_ATTEMPT != rows1 ] || {OUT_OF_MEMORY}",
    "qc": '[ -e "$1" ] || { echo "qc: cannot open $1: No such file" >&2; exit 1; }\n'
    f'[ "$1" != in/S6.fq.gz ] || [ $ASYNCRUNNER_MEMORY_MB -gt 1000 ] || {OUT_OF_MEMORY}',
    "home/miniforge3/etc/profile.d/conda.sh": "conda() { export CONDA_DEFAULT_ENV=$2; touch activated-$2; }",
}
# How many attempts the jobs take between them, how many commands exit 1, and what files then have.
OUTCOMES = {
    "from-sbatch": (6, 0, {"all.bam": ["s1.fq", "s2.fq", "s3.fq", "s4.fq"]}),
    "sample-sheet": (3, 0, {"all.bam": ["reads/s1.fq", "reads/run 2/s2.fq"]}),
    "from-a-laptop": (1, 0, {}),
    "short-jobs": (200, 0, {"result-100.txt": ["2"]}),
    "heaps": (3, 0, {"heap": ["-Xmx1638m", "1024M -Xmx819m"]}),
    "conda-and-modules": (3, 0, {"activated-mapping": []}),
    "pipes-and-partial-output": (5, 0, {"rows.txt": ["2"], "rows.txt.attempt1": ["1"]}),
    "checkpoints": (2, 0, {}),
    "logging-out": (2, 0, {}),
    "why-did-it-fail": (12, 1, {}),
}


def as_a_script(page):
    """It writes the blocks that name a file, and types the others."""
    for language, name, text in re.findall(r"```(\w+)(?: file=(\S+))?\n(.*?)```", page, re.S):
        if name and name.endswith(".sh"):  # shown after the command that runs it
            os.chmod(write(name, text), 0o755)
        elif name:
            yield f"cat >{name} <<'END'\n{text}END"
        elif language in ("sh", "console"):
            yield text if language == "sh" else "\n".join(re.findall(r"^\$ (.*)", text, re.M))


@pytest.mark.parametrize("guide", sorted(page.stem for page in ROOT.glob("docs/guides/*.md")))
def test_its_commands_work(cluster, guide):
    for name, text in STAND_INS.items():
        os.chmod(write(name, f"#!/bin/bash\n{text}\n"), 0o755)
    for path in ("in/S1", "in/S3", "in/S4", "in/S6", "archive/S2", "archive/S5"):
        write(f"{path}.fq.gz", "")
    (cluster.folder / "project").mkdir()
    login = "HostName {host}\nPort {port}\nUser {user}\nIdentityFile {key}\nUserKnownHostsFile {known_hosts}\n"
    write("home/.ssh/config", login.format(**cluster.ssh))
    page = (ROOT / f"docs/guides/{guide}.md").read_text().replace("/scratch/me", str(cluster.folder))
    script = "\n".join(["trap 'echo $? >>statuses' ERR", *as_a_script(page)])
    environment = os.environ | cluster.client_env
    environment["PATH"] = f"{os.getcwd()}/bin:{environment['PATH']}"
    screen = subprocess.run(["bash", "-c", script], env=environment, stdout=subprocess.PIPE, text=True).stdout
    attempts, failures, files = OUTCOMES[guide]
    jobs = cli_json("status", "--all")["jobs"]
    assert ({job["state"] for job in jobs}, sum(job["attempt"] for job in jobs)) == ({"succeeded"}, attempts), screen
    assert lines_of("statuses") == ["1"] * failures
    assert {name: Path(name).read_text().splitlines() for name in files} == files
    shown = (line for block in re.findall(r"```console\n(.*?)```", page, re.S) for line in block.splitlines())
    printed = [line.split() for line in screen.splitlines()]
    assert not [line for line in shown if not line.startswith("$") and line.split() not in printed], screen
