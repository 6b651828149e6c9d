"""What must hold of each parser whatever bytes it gets, with samples to start from. For tests and the fuzzer."""

import codecs
import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import replace

from asyncrunner import Config, InputError, Job, Resources, import_job_conf, load_jobs, load_sheet
from asyncrunner.backends.htcondor import ads, events
from asyncrunner.backends.htcondor.task import Task
from asyncrunner.backends.kubernetes import objects
from asyncrunner.backends.kubernetes import verdict as kubernetes_verdict
from asyncrunner.backends.shell.exit_record import ExitRecord
from asyncrunner.backends.slurm import complaints, configuration, limits, output
from asyncrunner.backends.slurm import verdict as slurm_verdict
from asyncrunner.config.jobs import read_job
from asyncrunner.config.text_file import TextFile
from asyncrunner.config.yaml_file import read_yaml
from asyncrunner.model import units
from asyncrunner.policy.conditions import VARIABLES, holds, of_cause
from asyncrunner.policy.expressions import EvaluationError
from asyncrunner.rescue import line as rescue_line
from asyncrunner.sbatch import submitting
from asyncrunner.sbatch.call import Call
from asyncrunner.sbatch.values import Dependency
from tests.support.helpers import write

ROOT = Path(__file__).parents[2]
REQUEST = Resources(memory_mb=100)
VALUES = dict.fromkeys(VARIABLES, 3) | of_cause("memory") | {"tool": "bwa", "exit_codes": [1], "peak_memory_mb": None}


def storable(value):
    """The store must be able to read back whatever is made of a scheduler's words."""
    msgspec.json.decode(msgspec.json.encode(value), type=type(value))


def conditions(data):
    with suppress(InputError, EvaluationError):
        assert holds(data.decode(errors="replace"), VALUES) in (True, False)


def quantities(data):
    text = data.decode(errors="replace")
    with suppress(InputError):
        assert units.parse_size(text) > 0
    with suppress(InputError):
        assert units.parse_walltime(text) >= units.parse_duration(text) > 0
    assert (objects.mebibytes(text) or 0) >= 0


def slurm(data):
    text = data.decode(errors="replace")
    if re.search(r"-\d{5}", text):  # an array of millions of tasks is slow, and rightly so
        return
    for row in filter(None, map(output.parse_queue_row, text.split("\n"))):
        assert all(index >= 0 for index in output.task_indices(row.tasks))
        slurm_verdict.progress(row)
        storable(slurm_verdict.from_scheduler("5", row, None, ExitRecord()))
    for account in output.parse_accounts(text, {"5": "key"}).values():
        storable(slurm_verdict.from_scheduler("5", None, account, ExitRecord()))
    assert complaints.classify(text) in get_args(complaints.Kind)
    config = configuration.parse(text)
    assert min(config.batch_limit, config.sampling_s) > 0
    storable(limits.Limits([text] * 6, None).most(limits.Request()))


def htcondor_ads(data):
    try:
        found = ads.parse(data.decode(errors="replace"))
    except ValueError:
        return
    for ad in found:
        (task := Task()).compare(ad, ad.request, 0)
        storable(task.seen)


def event_log(data):
    task = Task()
    for event in events.parse(data, 0):
        assert event.end <= events.whole_part(data)
        task.hear(event, REQUEST, event.time(0, now=1_800_000_000))
        storable(task.seen)


def kubernetes(data):
    try:
        pod, job = (msgspec.json.decode(data, type=kind) for kind in (objects.Pod, objects.Job))
    except (ValueError, RecursionError):
        return
    storable(kubernetes_verdict.of_pod(pod) if kubernetes_verdict.has_ended(pod) else kubernetes_verdict.progress(pod))
    storable(kubernetes_verdict.of_job(job))


def job_conf(data):
    try:
        printed = import_job_conf(write("job_conf", data))
    except InputError as error:
        assert error.file
    else:
        assert "destinations" in read_yaml(TextFile("", printed))


def config(data):
    if b"resolver" in data:  # it would import whichever module is named
        return
    try:
        Config.load(write("asyncrunner.yaml", data))
    except InputError as error:
        assert error.file and error.line


def jobs(data):
    for name in ("jobs.txt", "jobs.jsonl", "jobs.json", "jobs.yaml"):
        try:
            loaded = load_jobs(write(name, data))
        except InputError as error:
            assert error.file and error.line
        else:
            assert list(map(read_job, loaded)) == loaded


def directives(data):
    """Whatever is not refused makes jobs that a runner takes, and the script's commands are as they were."""
    if re.search(rb"\d{4}", data):  # a large array is slow, and rightly so
        return
    try:
        call = Call.read("a.sbatch", data, [], {}, {})
        Config().preview(replace(each, after=None) for each in submitting.preview(call, {}))
    except InputError:
        return
    assert not call.text.startswith(codecs.BOM_UTF8)


def sbatch_lines(data):
    """As accounting keeps them."""
    with suppress(InputError):
        line = rescue_line.read(f"sbatch {data.decode(errors='replace')}", "a", None, unquoted=True)
        assert not (line.script and line.wrapped)


def dependencies(data):
    with suppress(InputError):
        found = Dependency.read(text := data.decode(errors="replace"))
        assert all(each and each.rpartition(":")[2] in text for each in (*found.after, *found.corresponding))
        assert all(name in text for each in found.for_slurm for name in each.split(":")[1:])


def sheets(data):
    """However a cell is written, it is one word of the command."""
    try:
        loaded = load_sheet(write("sheet.csv", data), Job(command="bwa {sample} x{fastq}", env={"CELL": "{sample}"}))
    except InputError as error:
        assert error.file
        return
    for each in loaded:
        program, sample, _ = shlex.split(each.command)
        assert (program, sample) == ("bwa", each.env["CELL"])


def _files(pattern):
    return [path.read_bytes() for path in sorted(ROOT.glob(pattern))]


_OBJECTS = [json.loads(data) for data in _files("tests/captures/kubernetes/*.json")]
SAMPLES = {
    conditions: [
        b"memory_limit_reached and attempt <= 3 or cause in ('lost', 'disk')",
        b"not tool.startswith(('a', 'b')) and exit_codes[0] in range(1, 9) and peak_memory_mb is None",
        b"max(2 ** attempt, round(memory_mb / 1.5, 1)) % 7 if tool.split('_')[-1] * 2 else pow(2, 3, 5) << 1",
    ],
    quantities: [b"1.5 GiB", b"500m", b"1h 30min", b"1-12:00:00", b"2:00:00", b"12e6"],
    slurm: [
        b"5|3-4,6-20:2%5|FAILED|256|0:125|0|1|10|20|1-00:00:00|cpu=1,mem=2G,node=1|1|main|n1|None|/key|name\n",
        b"5_[1-3]|CANCELLED by 1|0:9|1|2|60|mem=1G,node=2||n1|/key|a\n5_1.0|OUT_OF_ME+|0:125|1|2|||49364K|n1||b\n",
        b"MaxArraySize = 1001\nJobAcctGatherFrequency = task=30\nsbatch: error: Batch job submission failed: no\n",
    ],
    htcondor_ads: _files("tests/captures/htcondor/25*/*.json"),
    event_log: _files("tests/captures/htcondor/*/*.log"),
    kubernetes: [json.dumps(each[kind]).encode() for each in _OBJECTS for kind in ("pod", "job") if each.get(kind)],
    job_conf: [
        *_files("examples/galaxy/job_conf.yml"),
        b"""<job_conf><macros><token name="@Q@">-p main</token><xml name="m" tokens="id"><destination id="@ID@"
        runner="s"><param id="nativeSpecification">@Q@ --mem=4G -t 1:00:00</param><yield/></destination></xml></macros>
        <plugins><plugin id="s" load="slurm"/></plugins><destinations default="a"><expand macro="m" id="a">
        <env id="A">b</env><resubmit condition="attempt &lt; 3" destination="a"/></expand></destinations></job_conf>""",
        b"""{runners: {k: {load: k8s}, c: {load: condor}}, tools: [{id: t, environment: b}], execution: {default: a,
        environments: {a: {runner: k, limits_memory: 1Gi, requests_cpu: 1}, b: {runner: c, request_memory: 90}}}}""",
    ],
    config: [
        *_files("examples/wmagent-tier0.yaml"),
        b"""{backends: {s: {type: slurm, ssh: h}, c: {type: htcondor}, k: {type: kubernetes, image: i}}, destinations: {
        a: &a {backend: s, params: {mem: 4G, t: 90}, resubmit: [{memory: {add: 1G}, delay: 5}]}, b: {<<: *a, cores: 2},
        c: {backend: c, params: {request_disk: 9}}, k: {backend: k, memory: auto, env: {A: no}}}}""",
    ],
    directives: [
        b"#!/bin/bash\n#SBATCH -J 'a b' --array=1-9:2%2 --mem=4G -t 1-2:30 # why\n#SBATCH -o %x-%3a.out -c2\nsrun a\n",
        b"#!/bin/sh\n#SBATCH --export=ALL,A='1,2' --begin=now+1hour --signal=B:USR1@60\n#SBATCH -d afterok:a:12\n:\n",
        b"#SBATCH --mem-per-cpu 500 -N2 --gres=gpu:1 --deadline=22:00 --open-mode=append -D /tmp --requeue\r\n",
    ],
    sbatch_lines: [b"--mem=1G -J a --export=ALL,A=1 a.sh s1 s2", b"-t 5 --wrap gzip big", b"-a1-3 --wrap=wc -c big"],
    dependencies: [b"afterok:align:12_3,afterany:merge,singleton", b"after:5+10?afternotok:6", b"aftercorr:align"],
    sheets: [
        b'sample,fastq\ns1,"a ""b"", c"\n$(s2),it\'s\n',
        b"\xef\xbb\xbfRun 7\r\n\r\nSample;#FASTQ;mem\r\n s1 ;x;1,5\r\n# a comment\r\n",
        "sample\tfastq\n\xe9\t\n".encode("utf-16"),
    ],
    jobs: [
        *_files("examples/demo/jobs.yaml"),
        b'{"command": ["a", 1.5], "env": {"A": "b"}, "memory": "4G", "destination": {"params": {"a": 1}}}\n',
        b"# a comment\necho 'a b'\n",
    ],
}
