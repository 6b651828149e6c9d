"""What must hold of each parser whatever bytes it gets, with samples to start from. For tests and the fuzzer."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from asyncrunner import Config, InputError, Resources, import_job_conf, load_jobs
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
    jobs: [
        *_files("examples/demo/jobs.yaml"),
        b'{"command": ["a", 1.5], "env": {"A": "b"}, "memory": "4G", "destination": {"params": {"a": 1}}}\n',
        b"# a comment\necho 'a b'\n",
    ],
}
