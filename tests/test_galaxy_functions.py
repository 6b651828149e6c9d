"""Galaxy's rule functions as resolvers."""

import subprocess
import sys

import pytest

from asyncrunner import Config, Job, dry_run
from asyncrunner.config.galaxy.answers import as_ours
from asyncrunner.galaxy import JobDestination, JobMappingException, JobNotReadyException
from tests.support.beds import ROOT
from tests.support.helpers import column, job, lines_of, run_all, run_one

SHED_ID = "shed.example.org/repos/lab/mappers/BWA/1.2"


def routed(function, backend="slurm", **more):
    return Config(backends={"b": {"type": backend}}, destinations={"routed": {"resolver": function, **more}})


async def test_the_example():
    record = await dry_run(job(), ["error"] * 5, ROOT / "examples/galaxy/asyncrunner.yaml")
    assert (record.state, column(record, "memory_mb")) == ("failed", [1024, 1536, 2048])


@pytest.mark.parametrize("spelling", ["destination", "environment"])
async def test_a_function_builds_on_the_params_of_the_attempt_before(spelling):
    def route(job):
        factor = int(job.destination_params["FACTOR"]) * 2 if job.destination_params else 1
        destination = JobDestination(id="slurm", runner="drmaa", params={"FACTOR": factor})
        destination.params["nativeSpecification"] = f"--mem={factor}G"
        destination["resubmit"] = [{"condition": "attempt < 3", spelling: "routed", "handler": "h", "delay": None}]
        return destination

    record = await dry_run(job(), ["memory"] * 5, routed(route))
    assert (record.state, column(record, "memory_mb")) == ("failed", [1024, 2048, 4096])


async def test_it_has_no_rules_unless_it_states_some():
    config = routed(lambda: JobDestination(params={"nativeSpecification": "--mem=1G"}), resubmit=[{"times": 2}])
    assert column(await dry_run(job(), ["memory"], config), "cause") == ["memory"]


async def test_the_arguments():
    seen = []

    def route(app, rule_helper, job_wrapper, referrer, resource_params, tool, tool_id, user, user_email, job, job_id):
        seen.extend([tool.id, tool_id, tool.old_id, user.email, user_email, job.user.email, job.id, job_id])
        seen.extend([job.command, job.destination_params, referrer.id, referrer.params, resource_params])
        return JobDestination()

    await dry_run(job(tool=SHED_ID, user="a@b"), [], routed(route, params={"x": 1}))
    assert seen == [SHED_ID, SHED_ID, "BWA", "a@b", "a@b", "a@b", "j", "j", "true", None, "routed", {"x": 1}, {}]


async def test_a_function_of_our_own_kind_still_gets_the_job_itself():
    kinds = []
    route = eval("lambda job: kinds.append(type(job))", {"kinds": kinds})  # as in a file with nothing of Galaxy's
    await dry_run(job(), [], routed(route))
    assert kinds == [Job]


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("function", "state", "words"),
    [
        (lambda: throw(JobMappingException("too big")), "failed", "refused the job: too big"),
        (lambda: throw(JobNotReadyException(message="full")), "waiting", "is not ready: full"),
        (lambda app: app.job_config, "failed", "only Galaxy has `app.job_config`"),
        (lambda job: job.input_datasets, "failed", "only Galaxy has `job.input_datasets`"),
        (lambda: JobDestination(runner="pbs"), "failed", "there is no backend 'pbs'"),
        (lambda: JobDestination(resubmit=[{"enviroment": "x"}]), "failed", "did you mean 'environment'?"),
        (lambda: JobDestination(env=[{"value": "x"}]), "failed", "env[0]: give a variable's name"),
    ],
)
async def test_what_goes_wrong_is_told(function, state, words):
    record = await dry_run(job(), [], routed(function))
    assert (record.state, words in record.reason) == (state, True), record.reason


async def test_env_is_set_in_order_and_expands_as_in_galaxy():
    env = [{"name": "A", "value": 'it\'s "a"'}, {"execute": "B=b"}, {"name": "C", "value": "$A $B"}]
    env += [{"name": "A", "value": "'$B'", "raw": True}]
    assert as_ours(JobDestination(env=env))["env"] == {"A": 'it\'s "a"'}
    await run_one(routed(lambda: JobDestination(runner="local", env=env), "local"), command='echo "$A|$C" > out')
    assert lines_of("out") == ['$B|it\'s "a" b']


@pytest.mark.parametrize(("named", "calls"), [("tool_id", 2), ("user_email", 3), ("job_id", 6), ("job", 6)])
async def test_jobs_share_a_call_only_if_their_arguments_are_equal(slurm, named, calls):
    seen = []
    source = f"lambda app, referrer, resource_params, {named}: seen.append(1) or JobDestination()"
    route = eval(source, {"seen": seen, "JobDestination": JobDestination})
    await run_all(
        slurm.config(routed={"resolver": route}), [job(f"j{n}", tool=f"t{n % 2}", user=f"u{n % 3}") for n in range(6)]
    )
    assert len(seen) == calls


def test_the_import_is_light():
    code = "import sys, asyncrunner.galaxy; print([m for m in ('galaxy', 'aiohttp', 'sqlalchemy') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
