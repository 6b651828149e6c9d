"""A job's `outputs`, and what it puts over its destination: `backend`, `params`, `scouts`, `brake`, `resubmit`."""

import asyncio
import re
from pathlib import Path

import pytest

from asyncrunner import Config, Destination, InputError, Resources, Route, Runner, dry_run
from tests.support.helpers import column, evidence, job, lines_of, run_all, run_one
from tests.support.simulated_slurm import FOREVER, Fate
from tests.test_dispatch import many

RETRIES = Config(destinations={"d": {"resubmit": [{"condition": "attempt < 3"}]}})
SITE = {
    "backends": {"here": {"type": "local"}, "hpc": {"type": "slurm", "ssh": "login"}, "pool": {"type": "htcondor"}},
    "destinations": {
        "small": {"backend": "here", "resubmit": []},
        "main": {"backend": "hpc", "memory": "2G", "params": {"partition": "main", "qos": "q", "exclusive": True}},
    },
    "default": "small",
}


def route(config, **fields):
    [(_, [found])] = Config(**config).preview([job(**fields)])
    return found


async def test_folders_and_links_are_set_aside_too_and_the_first_attempt_touches_nothing():
    Path("kept").write_text("before\n")
    command = 'cat kept >> seen; mkdir "a dir" && ln -s nowhere link && [ "$ASYNCRUNNER_ATTEMPT" = 3 ]'
    record = await run_one(RETRIES, command=command, outputs=["a dir/", "link", "kept", "never made"])
    assert (record.state, lines_of("seen"), lines_of("kept.attempt1")) == ("succeeded", ["before"], ["before"])
    assert sorted(map(str, Path().glob("a dir*"))) == ["a dir", "a dir.attempt1", "a dir.attempt2"]


@pytest.mark.parametrize("output", ["../work", "../../project"])
async def test_a_folder_in_which_the_job_runs_is_not_moved_from_under_it(output):
    Path("project/work").mkdir(parents=True)
    command = 'echo "$ASYNCRUNNER_ATTEMPT" >> out; [ "$ASYNCRUNNER_ATTEMPT" != 1 ]'
    record = await run_one(RETRIES, command=command, cwd="project/work", outputs=[output])
    assert (record.state, lines_of("project/work/out")) == ("failed", ["1"])
    assert f"cannot set {output} aside" in evidence(record.attempts[1])


@pytest.mark.parametrize("path", [".", "..", "/", "~", "a/.."])
def test_what_cannot_be_set_aside(path):
    with pytest.raises(InputError, match="cannot be set aside"):
        route({}, outputs=[path])


@pytest.mark.parametrize("kind", ["local", "slurm", "htcondor", "kubernetes"])
def test_with_no_backends_any_type_will_do(kind):
    found = route({}, backend=kind)
    assert (found.destination, found.backend, found.backend_type) == (kind, kind, kind)


@pytest.mark.parametrize(
    ("backend", "destination"),
    [(None, "small"), ("local", "small"), ("slurm", "main"), ("hpc", "main"), ("pool", "pool")],
)
def test_a_backend_is_reached_by_the_config_s_destination_on_it(backend, destination):
    assert route(SITE, backend=backend).destination == destination


TWO_WAYS = SITE | {"destinations": SITE["destinations"] | {"large": {"backend": "hpc", "limits": {"memory": "1G"}}}}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"backend": "slrum"}, "backend: there is no backend 'slrum'; did you mean 'slurm'?"),
        ({"backend": "kubernetes"}, "backend: there is no backend 'kubernetes' in the config; add one"),
        ({"backend": "slurm"}, "backend: there are several ways to slurm, and none is the `default`; name one of"),
        ({"backend": "slurm", "destination": "small"}, "backend: the job's destination is not on slurm"),
        ({"backend": "slurm", "destination": "mian"}, "destination: there is no destination or tag 'mian'"),
        ({"params": {"qos": "q"}}, "params.qos: the job would run on this machine"),
        ({"backend": "pool", "params": {"account": "a"}}, "params.account: the job would run on htcondor"),
        ({"destination": "main", "params": {"output": "o"}}, "params.output: --output is asyncrunner's to set"),
        ({"destination": "large", "params": {"mem": "2G"}}, "params: its memory 2G is over the limit"),
        ({"scouts": 2}, "scouts: it counts the jobs of a tool"),
        ({"brake": {"share": "50%"}}, "brake: it counts the jobs of a tool"),
    ],
)
def test_a_job_that_does_not_fit(fields, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        route(TWO_WAYS, **fields)


def test_destinations_without_backends_are_not_passed_over_in_silence():
    config = {"destinations": {"big": {"memory": "1G", "limits": {"memory": "2G"}}}}
    assert route(config, backend="local").destination == "big"
    with pytest.raises(InputError, match=re.escape("would not apply on slurm; add `backends: {hpc: {type: slurm}}`")):
        route(config, backend="slurm")
    assert route(config | {"backends": {"hpc": {"type": "slurm"}}}, backend="slurm").destination == "big"


async def test_no_rule_takes_a_job_off_its_backend():
    destinations = {"main": {"backend": "hpc", "resubmit": [{"destination": "small"}]}, "small": {"backend": "here"}}
    record = await dry_run(job(backend="slurm"), ["error"], Config(**SITE | {"destinations": destinations}))
    assert (record.state, len(record.attempts)) == ("paused", 1)
    assert "confined to slurm, and destination 'small' is elsewhere" in record.reason


def test_params_go_over_the_destination_s():
    assert route(SITE, backend="slurm", cores=2, params={"p": "himem", "exclusive": False, "time": 90}) == Route(
        destination="main",
        backend="hpc",
        backend_type="slurm",
        address="on login",
        request=Resources(cores=2, memory_mb=2048, walltime_s=5400),
        params={"partition": "himem", "qos": "q"},
    )
    assert route(SITE, backend="slurm", cores=3, params={"mem-per-cpu": "1G"}).request.memory_mb == 3072
    assert route(SITE, backend="slurm", params={"mem": 0}).request.memory_mb is None


def test_one_field_of_a_pod_leaves_the_others():
    usual = {"serviceAccountName": "runner", "nodeSelector": {"zone": "a"}}
    config = {"backends": {"k": {"type": "kubernetes", "image": "i"}}, "destinations": {"d": {"params": usual}}}
    pod = route(config, params={"nodeSelector": {"disk": "ssd"}}).params["pod"]
    assert pod == {"serviceAccountName": "runner", "nodeSelector": {"zone": "a", "disk": "ssd"}}


def test_a_preview_has_a_route_for_each_member_of_a_tag_and_calls_no_resolver():
    destinations = {
        "a": {"tags": ["t"], "cores": 2},
        "r": {"tags": ["t"], "resolver": lambda: pytest.fail("it was called")},
    }
    [(checked, routes)] = Config(destinations=destinations, default="t").preview([{"command": "a"}])
    assert checked.name == "d43173e4e729-1"
    assert [(each.destination, each.backend, each.request.cores) for each in routes] == [
        ("a", "local", 2),
        ("r", None, None),
    ]


def test_with_a_database_a_job_may_be_for_another_handler():
    [(_, routes)] = Config(database="postgresql://host/jobs").preview([job(destination="theirs")])
    assert routes == ()


async def test_jobs_with_other_params_are_submitted_apart(slurm):
    jobs = [job("a", params={"partition": "himem"}), job("b"), job("c", params={"partition": "himem"})]
    await run_all(slurm.config(d={"params": {"partition": "main", "qos": "q"}}), jobs)
    options = [slurm.of(name)[0].options for name in "abc"]
    assert [(each["partition"], each["qos"]) for each in options] == [("himem", "q"), ("main", "q"), ("himem", "q")]


@pytest.mark.parametrize(("usual", "own", "started"), [(None, 2, 2), (1, 3, 3), (1, 0, 5), (1, None, 1)])
async def test_scouts(slurm, usual, own, started):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config(d={"scouts": usual})) as runner:
        await runner.submit_many(many(5, tool="t", scouts=own))
        await asyncio.sleep(100)
        assert (await runner.counts())["running"] == started


@pytest.mark.parametrize(
    ("usual", "own", "state"), [(None, {"share": 1, "of": 2}, "paused"), ({"share": 1, "of": 2}, False, "failed")]
)
async def test_the_brake(slurm, usual, own, state):
    slurm.fate = lambda task: Fate("FAILED", 1)
    records = await run_all(slurm.config(d={"brake": usual}), many(6, tool="t", brake=own, array="a", at_once=1))
    assert (records[0].state, records[-1].state) == ("failed", state)


@pytest.mark.parametrize(("others", "memory"), [({}, [7]), ({"here": {"type": "local"}}, [None])])
async def test_a_job_for_a_backend_goes_by_the_default_resolver_if_that_can_send_it_nowhere_else(others, memory):
    destinations = {"r": {"resolver": lambda: Destination(backend="hpc", memory="7M")}}
    config = Config(backends={"hpc": {"type": "slurm"}} | others, destinations=destinations, default="r")
    assert column(await dry_run(job(backend="slurm"), [], config), "memory_mb") == memory


async def test_a_job_s_own_rules_come_first_and_add_to_its_attempts():
    own = [{"condition": "walltime_reached", "times": 3}]
    config = Config(max_attempts=2)
    record = await dry_run(job(walltime="1m", resubmit=own), ["walltime"] * 3, config)
    assert (record.state, [each.walltime_s for each in record.attempts]) == ("succeeded", [60, 60, 60, 60])
