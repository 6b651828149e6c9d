"""`check` and `import` on Galaxy's job_conf."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from asyncrunner import Config, InputError, check_config, dry_run, import_job_conf
from tests.support.helpers import AWKWARD_TEXT, cli, cli_json, column, job, write

OUTSIDE_FILES = Path(__file__).parents[2] / "shared/reference/galaxy-job-confs"
QUICKLY = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])

XML = """<?xml version="1.0"?>
<job_conf>
  <macros>
    <import>more.xml</import>
    <token name="@QUEUE@">--partition=@NAME@</token>
    <xml name="slurm" tokens="id,memory" token_cores="1">
      <destination id="@ID@" runner="hpc" tags="cluster, all">
        <param id="nativeSpecification">@QUEUE@ -n @CORES@ --mem=@MEMORY@ -J mine</param>
        <yield/>
      </destination>
    </xml>
  </macros>
  <plugins>
    <plugin id="hpc" type="runner" load="galaxy.jobs.runners.slurm:SlurmJobRunner"/>
    <plugin id="pool" type="runner" load="galaxy.jobs.runners.condor:CondorJobRunner"/>
    <plugin id="cloud" type="runner" load="galaxy.jobs.runners.kubernetes:KubernetesJobRunner"/>
  </plugins>
  <destinations default="small">
    <expand macro="slurm" id="small" memory="1000">
      <resubmit condition="memory_limit_reached" destination="large" handler="h1" delay="attempt * 30"/>
    </expand>
    <expand macro="slurm" id="large" memory="2G" cores="4"><expand macro="onward" to="pool"/></expand>
    <destination id="pool" runner="pool">
      <param id="request_memory" from_environ="POOL_MB">3000</param>
      <expand macro="onward" to="cloud"/>
    </destination>
    <destination id="cloud" runner="cloud"><param id="limits_memory">4G</param></destination>
    <destination id="off" runner="cloud"><param id="enabled">false</param></destination>
  </destinations>
  <tools><tool id="spades" destination="large"/><tool class="local" destination="small"/></tools>
  <limits><limit type="walltime">24:00:00</limit></limits>
</job_conf>
"""
MORE = """<macros>
  <token name="@NAME@">main</token>
  <xml name="onward" tokens="to"><resubmit condition="memory_limit_reached" destination="@TO@"/></xml>
</macros>"""
HEAD = """runners:
  local: {load: "galaxy.jobs.runners.local:LocalJobRunner"}
  k8s: {load: "galaxy.jobs.runners.kubernetes:KubernetesJobRunner"}
dynamic: {rules_module: site.rules}
execution:
  default: a
  environments:
    b: {runner: local, tags: [t], resubmit: [{condition: walltime_reached, environment: a}]}
"""
RULES = """from asyncrunner.galaxy import JobDestination
def route(cores):
    return JobDestination(id=f"c{cores}", runner="local")
"""


@pytest.fixture(autouse=True)
def files():
    write("job_conf.xml", XML)
    write("more.xml", MORE)
    write("site/rules/mine.py", RULES)
    write("site/rules/old.py", "from galaxy.jobs import JobDestination\nopen('ran', 'w')\ndef old(): pass\n")


def imported(path):
    return Config.load(write("asyncrunner.yaml", import_job_conf(path)))


async def test_each_runners_resources_are_understood(monkeypatch):
    monkeypatch.setenv("POOL_MB", "3500")
    config = imported("job_conf.xml")
    record = await dry_run(job(), ["memory"] * 5, config)
    assert (record.state, column(record, "memory_mb")) == ("failed", [1000, 2048, 3500, 3815])
    assert column(await dry_run(job(tool="spades"), [], config), "cores") == [4]
    text = Path("asyncrunner.yaml").read_text()
    assert "partition: main" in text
    comments = [line for line in text.splitlines() if "# Left out" in line]
    assert [sum(word in line for line in comments) for word in ("--job-name", "class local", "limit wall")] == [2, 1, 1]
    assert "handler: h1" in text


def test_the_commands():
    assert cli_json("check", "job_conf.xml") == {
        "destinations": 4,
        "rules": 3,
        "problems": [],
        "default_rules": 0,
        "steps_passed": {},
    }
    assert cli("import", "job_conf.xml").stdout == import_job_conf("job_conf.xml")
    assert "more.xml:1: this is no job_conf" in cli("import", "more.xml", status=2).stderr
    with pytest.raises(InputError, match="it is empty"):
        import_job_conf(write("empty.xml", ""))
    with pytest.raises(InputError, match="convert it with `asyncrunner import`"):
        Config.load("job_conf.xml")


@pytest.mark.parametrize(
    ("a", "severity", "words"),
    [
        ("{runner: local, resubmit: [{condition: attempt < 3, destination: b}]}", "warning", "write `environment`"),
        ("{runner: dynamic, function: old, resubmit: [{environment: b}]}", "warning", "never fires"),
        ("{runner: local, resubmit: [{condition: time_running < 5}]}", "error", "unknown variable 'time_running'"),
        ("{runner: local, resubmit: [{condition: exit_code == 1}]}", "error", "unknown variable 'exit_code'"),
        ("{runner: local, resubmit: [{condition: attempt < 3, delay: attempt // 2}]}", "error", "cannot evaluate //"),
        ("{runner: local, resubmit: [{environment: c}]}", "error", "no destination or tag 'c'"),
        ("{runner: dynamic, function: rout}", "error", "has a function 'rout'; did you mean 'route'?"),
        ("{runner: dynamic, function: route}", "error", "route takes 'cores'"),
        ("{runner: dynamic, function: f, rules_module: gone}", "warning", "'gone' is not found"),
        ("{runner: local, resubmit: [{condition: unknown_error}]}", "warning", "unknown_error loops for ever"),
        ("{runner: local, resubmit: [{condition: attempt < 3}, {condition: attempt == 2}]}", "warning", "comes first"),
        ("{runner: locale}", "error", "no runner 'locale'"),
        ("{runner: local, params: {}, tmp_dir: true}", "warning", "ignores 'tmp_dir'"),
        ("{runner: k8s, limits_memory: 4GB}", "warning", "'4GB' is not an amount"),
    ],
)
async def test_a_trap_is_told_with_its_line_and_the_import_still_loads(a, severity, words):
    [problem] = (await check_config(write("conf", f"{HEAD}    a: {a}\n"))).problems
    assert (problem.severity, problem.line, words in problem.message) == (severity, 9, True), problem
    assert isinstance(imported("conf"), Config)
    assert f"# Line 9 there, {severity}: {problem.message}" in Path("asyncrunner.yaml").read_text()


async def test_a_loop_through_a_tag_is_told_once():
    [problem] = (await check_config(write("c", HEAD + "    a: {runner: local, resubmit: [{environment: t}]}"))).problems
    assert "walltime_reached loops for ever through b, a" in problem.message


async def test_a_time_that_slurm_and_its_drmaa_library_read_differently():
    [first, _] = (await check_config(write("c.xml", XML.replace("-J mine", "-t 2:00")))).problems
    assert (first.line, "as in 2:00:00" in first.message) == (8, True)


async def test_a_function_is_carried_over_once_it_no_longer_needs_galaxy():
    write(
        "c.yml", HEAD + "    a: {runner: dynamic, function: route, cores: 2}\n    z: {runner: dynamic, function: old}"
    )
    config = imported("c.yml")
    assert column(await dry_run(job(), [], config), "destination") == ["c2"]
    refused = await dry_run(job(destination="z"), [], config)
    assert (refused.state, "old of site.rules is not set up" in refused.reason) == ("failed", True)
    assert not Path("ran").exists()


CLI = """runners:
  cli: {load: "galaxy.jobs.runners.cli:ShellJobRunner"}
execution:
  default: far
  environments:
    far: &far
      runner: cli
      shell_plugin: ParamikoShell
      shell_hostname: login.example.org
      shell_username: galaxy
      shell_port: "2222"
      shell_private_key: /keys/id
      shell_password: hunter2
      job_plugin: Slurm
      job_time: "2:00"
      job_ncpus: 4
      job_partition: main
      job_--mem: 8G
      job_-A: lab
      job_--exclusive:
      job_unknown: 1
    same_host: {<<: *far, job_partition: long}
    other_host: {runner: cli, job_plugin: Slurm, shell_plugin: SecureShell, shell_hostname: me@other}
    here: {runner: cli, job_plugin: Slurm, job_--mem=1G: ""}
"""


async def test_the_cli_runner_for_slurm_becomes_a_backend_for_each_host():
    text = import_job_conf(write("c.yml", CLI))
    ours = YAML(typ="safe").load(text)
    assert ours["backends"] == {
        "cli": {
            "type": "slurm",
            "ssh": {"host": "login.example.org", "user": "galaxy", "port": 2222, "key": "/keys/id"},
        },
        "cli-2": {"type": "slurm", "ssh": {"host": "other", "user": "me"}},
        "cli-3": {"type": "slurm"},
    }
    assert [each["backend"] for each in ours["destinations"].values()] == ["cli", "cli", "cli-2", "cli-3"]
    assert ours["destinations"]["far"]["params"] == {"partition": "main", "account": "lab", "exclusive": True}
    assert ours["destinations"]["here"]["memory"] == "1G"
    [attempt] = (await dry_run(job(), [], imported("c.yml"))).attempts
    assert (attempt.cores, attempt.memory_mb, attempt.walltime_s) == (4, 8192, 120)
    assert [word in text for word in ("out: shell_password", "out: job_unknown", "hunter2")] == [True, True, False]


@pytest.mark.parametrize(
    ("runner", "params", "words"),
    [
        ({"load": "drmaa"}, {"nativeSpecification": "-l h_vmem=4G -pe smp 4"}, "DRMAA"),
        ({"load": "drmaa"}, {"nativeSpecification": "-P bignodes -R y"}, "DRMAA"),
        ({"load": "drmaa"}, {"nativeSpecification": "-q long -n 4 -M 4000"}, "DRMAA"),
        ({"load": "drmaa", "drmaa_library_path": "/opt/pbs/lib/libdrmaa.so"}, {}, "DRMAA"),
        ({"load": "drmaa", "drmaa_library_path": "/usr/lib/slurm-drmaa/lib/libdrmaa.so"}, {}, None),
        ({"load": "drmaa"}, {"nativeSpecification": "-n 4 --mem=4000"}, None),
        ({"load": "drmaa"}, {"nativeSpecification": "-p main"}, None),
        ({"load": "cli"}, {"job_plugin": "LSF", "job_memory": 4000}, "job_plugin is LSF"),
        ({"load": "cli"}, {"job_plugin": "Slurm", "shell_plugin": "SecureShell", "shell_port": "x"}, "port"),
        ({"load": "pbs"}, {"Resource_List": "walltime=1:00:00"}, "no backend like"),
        ({"load": "univa"}, {"nativeSpecification": "-q long"}, "no backend like"),
        ({"load": "pulsar"}, {"url": "https://pulsar.example.org"}, "no backend like"),
    ],
)
async def test_what_went_to_another_scheduler_runs_neither_here_nor_on_slurm(runner, params, words):
    runners = {"r": runner | {"load": f"galaxy.jobs.runners.{runner['load']}:Runner"}}
    write("c.yml", json.dumps({"runners": runners, "execution": {"environments": {"a": {"runner": "r", **params}}}}))
    record, text = await dry_run(job(), [], imported("c.yml")), Path("asyncrunner.yaml").read_text()
    if words:
        assert (record.attempts, words in record.reason, "NOT CARRIED OVER" in text) == ([], True, True)
    else:
        assert (record.state, "type: slurm" in text, "NOT CARRIED OVER" in text) == ("succeeded", True, False)


def macros(definitions, body=""):
    return f"<job_conf>\n<macros>{definitions}</macros>{body}</job_conf>"


DOUBLING = "".join(f'<xml name="m{n}">' + f'<expand macro="m{n + 1}"/>' * 2 + "</xml>" for n in range(40))
DOUBLING_TOKENS = "".join(f'<token name="@{n}@">@{n + 1}@@{n + 1}@</token>' for n in range(40))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('\n<!DOCTYPE a [<!ENTITY e SYSTEM "more.xml">]><job_conf>&e;</job_conf>', 2, "entities are not read"),
        ('<!DOCTYPE job_conf SYSTEM "more.xml"><job_conf/>', 1, "entities are not read"),
        ('<job_conf>\n<resubmit condition="attempt < 3"/>', 2, "&lt;"),
        ("<tool/>", 1, "no job_conf"),
        ("<job_conf>" * 1000, 1, "nested"),
        (macros(DOUBLING + f'<xml name="m40"><a>{"x" * 9999}</a></xml>', '<expand macro="m0"/>'), 2, "too far"),
        (macros(DOUBLING_TOKENS), 2, "too far"),
        (macros('<xml name="m"><expand macro="m"/></xml>', '<expand macro="m"/>'), 2, "expands itself"),
        (macros('<xml name="m" tokens="a"/>', '<expand macro="m"/>'), 2, "needs the attribute 'a'"),
        (macros("", '<expand macro="m"/>'), 2, "no macro 'm'"),
        (macros("<import>circle.xml</import>"), 2, "import itself"),
        (macros("<import>gone.xml</import>"), 2, "there is no file"),
        ("# {{ in_a_comment }}\nrunners:\n{% for each in runners %}\n", 3, "Jinja template"),
        ("<job_conf>\n<param>{{ memory }}</param></job_conf>", 2, "Jinja template"),
        ("runners: {}\nexecution: [a]", 2, "expected names and values"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_file_that_cannot_be_read(text, line, words):
    write("circle.xml", "<macros><import>circle.xml</import></macros>")
    [problem] = (await check_config(write("conf", text))).problems
    assert (problem.severity, problem.line, words in problem.message) == ("error", line, True), problem


def test_text_stays_text():
    text = AWKWARD_TEXT + "\u2028\x85😀 # {a: b}"
    own = {
        "runner": "r",
        text: 1,
        "limits_memory": "1Gi",
        "env": [{"execute": text}],
        "resubmit": [{"condition": text}],
    }
    conf = {"runners": {"r": {"load": text}}, "execution": {"environments": {text: own}}}
    with open("conf.yml", "w") as file:
        YAML(typ="safe").dump(conf, file)
    printed = import_job_conf("conf.yml")
    assert printed.replace("\n", "").isprintable()
    assert YAML(typ="safe").load(printed)["destinations"] == {
        text: {"backend": "r", "memory": "1G", "setup": [text], "resubmit": []}
    }


@pytest.mark.skipif(not OUTSIDE_FILES.is_dir(), reason=f"the public job_conf files are not in {OUTSIDE_FILES}")
async def test_public_files():
    rows = [line.split("|") for line in (OUTSIDE_FILES / "SOURCES.md").read_text().splitlines() if "job_conf." in line]
    assert len(rows) == len(list(OUTSIDE_FILES.glob("*ml"))) > 0
    for row in rows:
        path = OUTSIDE_FILES / row[1].strip()
        for report in (await check_config(path), await check_config(write("ours.yaml", import_job_conf(path)))):
            assert f"{report.destinations} / {report.rules}" == row[4].strip()
            assert not [problem for problem in report.problems if problem.severity == "error"]


NAMES = st.sampled_from(["a", "b", "007", "no", "é <&> \"'"])
VALUES = st.sampled_from(["4G", "512", "--mem=1G -t 2:00", "--x='", "true", "a: b", "$HOME", "1 +", "0"])
PARAMS = ["nativeSpecification", "request_memory", "limits_memory", "k8s_affinity", "enabled", "function", "rank"]
CONDITIONS = st.sampled_from(["attempt < 3", "any_failure", "walltime_reached", "x", "(", "1 / (attempt - 1)"])
RUNNERS = ["slurm", "condor", "kubernetes", "local", "pbs", "drmaa", "cli"]
DESTINATIONS = st.fixed_dictionaries(
    {
        "id": NAMES,
        "runner": st.sampled_from([*RUNNERS, "dynamic", "gone"]),
        "tags": st.lists(NAMES, max_size=2),
        "params": st.dictionaries(st.sampled_from(PARAMS), VALUES, max_size=3),
        "env": st.lists(st.fixed_dictionaries({"name": NAMES, "value": VALUES}), max_size=2),
        "resubmit": st.lists(st.fixed_dictionaries({"condition": CONDITIONS, "environment": NAMES}), max_size=2),
    }
)


def as_xml(each):
    parts = [f"<param id={quoteattr(key)}>{escape(value)}</param>" for key, value in each["params"].items()]
    parts += [f"<env id={quoteattr(entry['name'])}>{escape(entry['value'])}</env>" for entry in each["env"]]
    parts += [
        f"<resubmit condition={quoteattr(r['condition'])} destination={quoteattr(r['environment'])}/>"
        for r in each["resubmit"]
    ]
    attributes = f"id={quoteattr(each['id'])} runner='{each['runner']}' tags={quoteattr(','.join(each['tags']))}"
    return f"<destination {attributes}>{''.join(parts)}</destination>"


def reading_of(text):
    """Which has no traceback, and whose import loads."""
    report, printed = asyncio.run(check_config(write("conf", text))), None
    with suppress(InputError):
        printed = import_job_conf("conf")
    if printed:
        Config.load(write("ours.yaml", printed))
    return report, printed


@QUICKLY
@given(st.lists(DESTINATIONS, max_size=3))
def test_duplicates_in_xml_and_yaml_read_alike(destinations):
    plugins = "".join(f"<plugin id='{name}' type='runner' load='{name}'/>" for name in RUNNERS)
    body = f"<plugins>{plugins}</plugins><destinations default='a'>{''.join(map(as_xml, destinations))}</destinations>"
    runners = {name: {"load": name} for name in RUNNERS}
    duplicate = {"runners": runners, "execution": {"default": "a", "environments": destinations}}
    assert reading_of(f"<job_conf>{body}</job_conf>") == reading_of(json.dumps(duplicate))


@QUICKLY
@given(st.data())
def test_a_damaged_file_gets_problems_with_lines(data):
    whole = (
        HEAD + "    a: {runner: k8s, env: [{name: A, value: b}]}\ntools: [{id: x, environment: a}]\nlimits: [{type: t}]"
    )
    words = data.draw(st.sampled_from([XML, whole])).split(" ")
    places = [position for position, word in enumerate(words) if word]
    for position in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=2)):
        words[position] = data.draw(st.sampled_from([*words, "[]", "{}", "~", "[a],", "{a: b},"]))
    report, _ = reading_of(text := " ".join(words))
    assert all(1 <= problem.line <= text.count("\n") + 1 and problem.message for problem in report.problems)
