"""`check`, the dry run, and the WMAgent-style rules that it shows."""

import json
import os
from pathlib import Path

import pytest

from asyncrunner import Config, InputError, Runner, check_config, dry_run
from tests.support.helpers import cli, cli_json, column, job, write
from tests.support.simulated_slurm import Fate

ROOT = Path(__file__).parents[1]
TIER_0 = ROOT / "examples/wmagent-tier0.yaml"


async def problems_of(text):
    return [(each.severity, each.line, each.message) for each in (await check_config(write("c.yaml", text))).problems]


async def test_every_fault_is_told_at_once_with_its_line():
    text = """\
backends:
  hpc: {type: slurm, pol: 3s}
destinations:
  a:
    memroy: 4G
    env: {PATH: "/opt/bin:$PATH", N: "${ASYNCRUNNER_CORES}"}
    resubmit:
      - condition: memory_limit_raeched
      - {condition: walltime_reached, destination: nowhere}
      - {condition: any_failure, action: fail}
      - {condition: memory_limit_reached, memory: {multiply: 2}}
  b:
    resolver: absent.py:route
  c:
    resubmit: [{condition: tool_detected_failure}]
"""
    expected = [
        ("error", 2, "did you mean 'poll'"),
        ("error", 5, "did you mean 'memory'"),
        ("warning", 6, "$PATH reaches the job as it is"),
        ("error", 8, "did you mean 'memory_limit_reached'"),
        ("error", 9, "no destination or tag 'nowhere'"),
        ("warning", 11, "the earlier rule `any_failure` comes first"),
        ("error", 13, "there is no file"),
        ("warning", 15, "only max_attempts ends"),
    ]
    found = await problems_of(text)
    assert [problem[:2] for problem in found] == [problem[:2] for problem in expected]
    assert [words for (*_, message), (*_, words) in zip(found, expected, strict=True) if words not in message] == []


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("{condition: memory_limit_reached and walltime_reached}", "no failure meets"),
        ("{condition: attempt > 5 and attempt < 3}", "no failure meets"),
        ("{condition: attempt > 30, action: pause}", "no failure meets"),
        ("{condition: tool_timelimit_reached}", "no failure meets"),
        ("""{condition: 'exit_code == "137"'}""", "no failure meets"),
        ("{condition: exit_code == 50660, times: 1}", "use `CODE in exit_codes`"),
        ("{condition: attempt <= 3}, {condition: memory_limit_reached and attempt < 3}", "`attempt <= 3` comes first"),
        ("{condition: 7 in exit_codes, action: fail}, {condition: 7 in exit_codes and certain}", "comes first"),
        ("{condition: any_failure}", "only max_attempts"),
        ("{condition: memory_limit_reached, memory: {multiply: 2}}", "failing with memory"),
        ("{condition: 8021 in exit_codes}", "failing with 8021"),
        ("{condition: walltime_reached, destination: d}", "failing with walltime"),
        ("{condition: any_failure, times: 3}, {condition: any_failure, action: pause}", None),
        (
            "{condition: memory_limit_reached, memory: {multiply: 2, max: 8G}}, {condition: certain, action: pause}",
            None,
        ),
        ("{condition: failures <= 2}, {condition: failures == 3, action: pause}", None),
        ("""{condition: any_failure, action: fail}, {condition: "cause == 'lost' and attempt < 3"}""", None),
        ("{condition: attempt % 7 == 0, action: pause}, {condition: 3 < seconds_running < 4, times: 1}", None),
        ("""{condition: "'bw' in tool and tool != 'bw'", times: 1}""", None),
    ],
)
async def test_rules_that_never_fire_and_loops(rules, words):
    found = await problems_of(f"destinations:\n  d: {{resubmit: [{rules}]}}")
    assert [(severity, words in message) for severity, _, message in found] == [("warning", True)] * bool(words)


async def test_a_tool_s_missing_destination_hides_nothing():
    text = "tools:\n  x:\n    destination: gone\n    scouts: -1\n  y: away\n  z: {resubmit: [{destination: nowhere}]}"
    assert [problem[:2] for problem in await problems_of(text)] == [("error", line) for line in (3, 4, 5, 6)]


async def test_a_loop_is_not_blamed_on_a_bounded_rule_with_the_same_condition():
    text = "destinations:\n  d:\n    resubmit:\n      - {times: 2}\n      - {delay: 5s}"
    assert [problem[:2] for problem in await problems_of(text)] == [("warning", 5)]


async def test_a_loop_through_a_resolver_is_found_without_calling_it():
    write("r.py", "def route():\n    open('called', 'w')")
    text = "destinations:\n  d:\n    resolver: r.py:route\n    resubmit: [{condition: unknown_error, destination: d}]"
    assert ([problem[:2] for problem in await problems_of(text)], os.path.exists("called")) == ([("warning", 4)], False)


def test_the_command_its_exit_status_and_its_dry_run():
    write("asyncrunner.yaml", "destinations: {d: {memory: 1G, walltime: 1h}}")
    assert "no problems; every backend answers" in cli("check", "--connect").stdout
    attempts = cli_json("check", "--failures", "memory,memory,walltime")["attempts"]
    assert [(a["memory_mb"], a["walltime_s"]) for a in attempts] == [
        (1024, 3600),
        (2048, 3600),
        (4096, 3600),
        (4096, 7200),
    ]
    assert "memory 8G -> 16G" in cli("check", "--failures", "memory", "--memory", "8G").stdout
    assert "2 more failures in the list would not" in cli("check", "--failures", "error,memory,memory").stdout
    assert "did you mean 'memory'" in cli("check", "--failures", "memroy", status=2).stderr
    write("c.yaml", "tools: {t: {resubmit: [{}]}}")
    assert "c.yaml:1: warning" in cli("check", "c.yaml", status=1).stdout
    write("c.yaml", "backends:\n  b: {type: slurm, setup: PATH=/nowhere}")
    assert json.loads(cli("check", "c.yaml", "--json").stdout) == {
        "destinations": 1,
        "rules": 0,
        "problems": [],
        "default_rules": 5,
        "steps_passed": {},
    }
    assert (
        "c.yaml:2: error: backends.b: the step `scheduler commands` fails: Slurm's commands are not on PATH"
        in cli("check", "c.yaml", "--connect", status=2).stdout
    )
    assert not os.path.exists(".asyncrunner")


async def test_the_dry_run_gives_the_attempts_that_the_engine_gives(slurm):
    def route(previous):
        return "large" if previous else "small"

    move = {"condition": "memory_limit_reached", "destination": "routed", "delay": "1h"}
    config = slurm.config(
        routed={"resolver": route},
        small={
            "memory": "1G",
            "resubmit": [{"condition": "memory_limit_reached", "memory": {"add": "1G", "max": "2G"}}, move],
        },
        large={"memory": "16G", "walltime": "1h"},
    )
    fates = [Fate("OUT_OF_MEMORY", 137), Fate("OUT_OF_MEMORY", 137), Fate("TIMEOUT", None), Fate()]
    slurm.fate = lambda task: fates[task.attempt - 1]
    async with Runner(config) as runner:
        await runner.submit(job())
        real = await runner.wait("j")
    dry = await dry_run(job(), ["memory", "memory", "walltime"], config)
    for field in ("destination", "memory_mb", "walltime_s", "cause", "decision", "sized_by"):
        assert column(dry, field) == column(real, field)
    assert column(dry, "memory_mb") == [1024, 2048, 16384, 16384]


async def test_a_dry_run_takes_one_failure_without_a_list():
    assert column(await dry_run(job(memory="1G"), "memory"), "memory_mb") == [1024, 2048]


def of_tool(*rules, **destination):
    return Config(destinations={"d": destination}, tools={"t": {"resubmit": list(rules)}})


async def test_a_tool_s_rules_come_first_and_each_exit_code_has_a_budget():
    config = of_tool(
        {"condition": "8021 in exit_codes", "times": 2}, {"condition": "8028 in exit_codes", "times": 1}, memory="1G"
    )
    record = await dry_run(job(tool="t"), [8021, "memory", 8028, 8021, 8021, 8021], config)
    assert (record.state, column(record, "memory_mb")) == ("failed", [1024, 1024, 2048, 2048, 2048])
    assert (await dry_run(job(), [8021], config)).state == "failed"
    with pytest.raises(InputError, match="neither a cause nor an exit code"):
        await dry_run(job(), ["memory:disk"], config)


@pytest.mark.parametrize(
    ("growth", "memory"),
    [({"add": "500M"}, [8000, 10000, 12000, 12400]), ({"multiply": 1.25}, [8000, 10000, 12400])],
)
async def test_growth_for_each_core(growth, memory):
    config = of_tool({"condition": "50660 in exit_codes", "memory": growth | {"max": "3100M", "per_core": True}})
    assert column(await dry_run(job(tool="t", cores=4, memory="8000M"), [50660] * 9, config), "memory_mb") == memory


def delays(record):
    return [attempt.decision.changes.get("delay_s", 0) for attempt in record.attempts if attempt.decision]


@pytest.mark.parametrize(
    ("delay", "waits"),
    [
        ("5", [5, 5, 5]),
        ("5 * (attempt - 1)", [0, 5, 10]),
        ("5 * (attempt - 1) ** 2", [0, 5, 20]),
        ("5 ** (attempt - 1)", [1, 5, 25]),
    ],
)
async def test_wmagent_s_delays(delay, waits):
    assert delays(await dry_run(job(tool="t"), ["error"] * 3, of_tool({"delay": delay}))) == waits


async def test_rules_with_one_condition_each_have_their_own_budget():
    record = await dry_run(job(tool="t"), ["error"] * 9, of_tool({"times": 2}, {"times": 1, "delay": "5s"}))
    assert (record.state, delays(record)) == ("failed", [0, 0, 5, 0])


async def test_jitter_spreads_a_burst():
    config = of_tool({"delay": "100s", "jitter": "20%"})
    waits = sorted([delays(await dry_run(job(str(n), tool="t"), [1], config))[0] for n in range(100)])
    assert (80 <= waits[0] < 85, 115 < waits[-1] <= 120, len(set(waits))) == (True, True, 100)


def wmagent(code, is_processing):
    """What Tier-0's WMAgent does after each failure: a pause, or the seconds that it waits."""
    p = {70: 0, 50660: 0, 50661: 1, 50664: 0, 71304: 1}.get(code, 3) if is_processing else 3
    return ["pause" if p == 0 or (n > 0 and n % p == 0) else 10 * n * n for n in range(30)] + ["fail"]


@pytest.mark.parametrize(
    ("tool", "code"),
    [("Processing", 70), ("Processing", 50660), ("Processing", 50661), ("Processing", 8021), ("Merge", 50660)],
)
async def test_the_tier_0_example_with_an_operator_who_always_resumes(slurm, tool, code):
    text = TIER_0.read_text().replace("{type: htcondor}", "{type: slurm, ssh: login, workdir: /jobs}")
    write("c.yaml", text.replace("** 2", "** 2 / 128"))  # even a virtual day takes its time
    slurm.fate = lambda task: Fate("FAILED", code % 256, codes=f"8001 {code}")
    async with Runner("c.yaml") as runner:
        await runner.submit(job(tool=tool))
        while (record := await runner.wait("j")).state == "paused":
            await runner.retry("j")
    actions = [a.decision.action for a in record.attempts]
    done = [128 * wait if action == "retry" else action for action, wait in zip(actions, delays(record), strict=True)]
    assert done == wmagent(code, tool == "Processing")


@pytest.mark.parametrize(
    ("failure", "waits"),
    [("lost", [0, 10, 40]), ("rejected", [0, 10, 40]), ("cancelled", [0, 10, 40]), ("walltime", [0])],
)
async def test_the_tier_0_example_retries_what_the_scheduler_ended(failure, waits):
    record = await dry_run(job(tool="Processing"), [failure] * 9, TIER_0)
    assert (record.state, delays(record)[:-1]) == ("paused", waits)
