"""The real pool as sites set it up: with several schedds, wrappers, policies of their own, and failing machines."""

import json
import re

import psutil
import pytest
from ruamel.yaml import YAML

from asyncrunner import Resources, Runner, UnknownJob, check_config, diagnose
from asyncrunner.backends.base import Receipt
from asyncrunner.backends.htcondor.backend import HtcondorBackend
from asyncrunner.policy import lifecycle
from tests.support.beds import ROOT
from tests.support.helpers import (
    column,
    evidence,
    job,
    lines_of,
    run_all,
    run_one,
    running_id,
    until,
    until_problem,
    write,
)
from tests.support.htcondor_site import SECOND, second_schedd, wrap

QUICKLY = {"poll": "100ms"}


def waiting(pool, name, then="true", **fields):
    """A job that goes on once there is a file with its name."""
    return job(name, command=f"until [ -e {pool.folder}/{name} ]; do sleep 0.1; done; {then}", **fields)


def is_being_asked(pool, schedd):
    """By a condor_q of this pool's own."""
    lines = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return any(pool.settings["TESTBED_DIR"] in line and f"condor_q -name {schedd}" in line for line in lines)


async def test_jobs_stay_with_their_schedds_though_the_default_changes_and_their_ids_collide(pool):
    default = write(pool.folder / "default", "")
    config = pool.config(QUICKLY | {"timeout": "1h", "setup": [f"PATH={pool.bin}:$PATH", f". {default}"]}, resubmit=[])
    with second_schedd(pool) as second:
        async with Runner(config) as runner:
            await runner.submit(waiting(pool, "first", then="exit 3"))
            first_id = await running_id(runner, "first")
            write(default, f"export _CONDOR_SCHEDD_HOST={SECOND}")
            await runner.submit(job("second"))
            done = await runner.wait("second")
            assert (done.state, column(done, "external_id"), column(done, "cluster")) == (
                "succeeded",
                [first_id],
                [SECOND],
            )
            assert len(list(pool.folder.glob("jobs/events/*"))) == 1
            await runner.submit_many([waiting(pool, "stuck"), waiting(pool, "doomed")])
            await running_id(runner, "stuck"), await running_id(runner, "doomed")
            assert (await runner.get("first")).state == "running"
        write(default, "export _CONDOR_TOOL_TIMEOUT_MULTIPLIER=1000")  # so that to wait for the second is to hang
        second.suspend()
        async with Runner(config) as runner:  # which reads the log again, the other's success included
            await until(lambda: is_being_asked(pool, SECOND))
            await runner.cancel(["doomed"], timeout=0)
            (pool.folder / "first").touch()
            assert column(await runner.wait("first"), "exit_code") == [3]
            second.resume()
            (pool.folder / "stuck").touch()
            assert [column(await runner.wait(name), "cause") for name in ("stuck", "doomed")] == [[None], ["cancelled"]]
        global_id = pool.admin("condor_history", "-name", SECOND, first_id, "-af", "GlobalJobId")
        records = await diagnose("hpc", [first_id, global_id], config)
        assert [column(record, "exit_code") for record in records] == [[3], [0]]


async def test_a_wrapper_picks_another_schedd_and_loses_its_reply(pool):
    calls = pool.folder / "calls"
    elsewhere = f"""echo >> {calls}; echo Looking for a schedd; set -- -name {SECOND} "$@"
        if [ "$(wc -l < {calls})" = 1 ]; then
            description=$(cat)
            for copy in original duplicate; do {pool.bin}/condor_submit "$@" <<<"$description" >/dev/null; done
            kill -9 $$
        fi"""
    config = pool.config(QUICKLY | wrap(pool, "condor_submit", elsewhere), memory="128M")
    with second_schedd(pool):
        record = await run_one(config, command=f'[ "$ASYNCRUNNER_ATTEMPT" = 2 ] || {pool.hog(200, 100)}')
        assert (column(record, "cause"), column(record, "cluster")) == (["memory", None], [SECOND] * 2)
        assert pool.admin("condor_q", "-name", SECOND, "-constraint", "JobStatus == 5", "-af", "ClusterId") == ""
    assert len(lines_of(calls)) == 2


async def test_a_batch_on_another_schedd_is_neither_lost_nor_repeated_while_the_collector_is_silent(pool):
    calls, back = pool.folder / "calls", pool.folder / "back"
    wrap(
        pool, "condor_status", f"[ -e {back} ] || {{ echo >> {back}.asked; echo Failed to connect to it >&2; exit 1; }}"
    )
    config = pool.config(QUICKLY | wrap(pool, "condor_submit", f'echo >> {calls}; set -- -name {SECOND} "$@"'))
    with second_schedd(pool):
        async with Runner(config) as runner:
            await runner.submit(job())
            await until(lambda: len(lines_of(f"{back}.asked")) >= 3)
            back.touch()
            record = await runner.wait("j")
    assert (column(record, "cause"), column(record, "cluster"), len(lines_of(calls))) == ([None], [SECOND], 1)


async def test_a_wrapper_that_tells_of_a_silent_schedd_has_not_refused(pool):
    wrap(pool, "condor_status", "echo ap2.example.org; exit")
    wrap(pool, "condor_q", '[ "$2" != ap2.example.org ] || { echo Failed to fetch ads >&2; exit 1; }')
    settings = wrap(pool, "condor_submit", f"[ -e {pool.folder}/back ] || {{ echo ap2 is unavailable; exit 1; }}")
    async with Runner(pool.config(settings)) as runner:
        await runner.submit(job())
        await until_problem(runner, "ap2 is unavailable")
        (pool.folder / "back").touch()
        assert column(await runner.wait("j"), "cause") == [None]


async def test_the_history_is_read_where_the_schedd_serves_none(pool):
    record = await run_one(pool.config(resubmit=[]), command="exit 3")
    await until(lambda: not pool.jobs())
    named = f"{record.attempts[0].external_id}@{record.attempts[0].cluster}"
    with pool.reconfigured("HISTORY_HELPER_MAX_CONCURRENCY = 0"):
        assert [column(each, "exit_code") for each in await diagnose("hpc", named, pool.config())] == [[3]]


async def test_a_batch_of_the_last_release_has_no_schedd_and_is_no_duplicate_of_itself(pool, monkeypatch):
    async def without_schedd(self, ad):
        return Receipt(ad.cluster, cursor=f"0:{ad.text('UserLog')}")

    wait = {"params": {"requirements": "MY.Go =?= true"}}
    with monkeypatch.context() as last_release:
        last_release.setattr(HtcondorBackend, "_receipt", without_schedd)
        async with Runner(pool.config()) as runner:
            await runner.submit(job("old", destination=wait))
            await until(lambda: [line for line in pool.jobs() if line.endswith(" 1")])
    pool.admin("condor_hold", old := pool.jobs()[0].split()[0])
    async with Runner(pool.config(QUICKLY)) as runner:
        await runner.submit(job("new"))
        assert (await runner.wait("new")).state == "succeeded"
        pool.admin("condor_qedit", old, "Go", "true")
        pool.admin("condor_release", old)
        record = await runner.wait("old")
    assert (column(record, "cause"), column(record, "cluster")) == ([None], [None])


async def test_a_refusal_in_a_site_s_own_words_is_rejected_with_them(pool):
    wrapper = f"""description=$(cat); exec <<<"$description"
        case $description in
        *'"stdout"'*) echo Name a project; exit 0;;
        *'"stderr"'*) echo Your allocation has timed out >&2; exit 255;;
        *'"hiccup"'*) mkdir {pool.folder}/once 2>/dev/null && echo Sorry && exit 1;;
        *'"chatty"'*) {pool.bin}/condor_submit -; echo Thank you; exit 2;;
        esac"""
    site = """SUBMIT_REQUIREMENT_NAMES = Group
SUBMIT_REQUIREMENT_Group = Case =!= "requirement" && Banned =!= true
SUBMIT_REQUIREMENT_Group_REASON = "Authenticate with your group's communication office"
JOB_TRANSFORM_NAMES = Ban
JOB_TRANSFORM_Ban @=end
REQUIREMENTS Case =?= "transform"
SET Banned true
@end
"""
    words = {"stdout": "Name a project", "stderr": "Your allocation has timed out"}
    words |= dict.fromkeys(("requirement", "transform"), "Authenticate with your group's communication office")
    jobs = [job(case, destination={"params": {"+Case": f'"{case}"'}}) for case in (*words, "hiccup", "chatty")]
    with pool.reconfigured(site):
        *refused, hiccup, chatty = await run_all(pool.config(wrap(pool, "condor_submit", wrapper)), jobs)
    assert [(column(record, "cause"), evidence(record.attempts[0])) for record in refused] == [
        (["rejected"], f"condor_submit: {each}") for each in words.values()
    ]
    assert [column(record, "cause") for record in (hiccup, chatty)] == [[None], [None]]
    assert len(list(pool.folder.glob("jobs/*/tasks"))) == 2


async def test_an_outage_in_a_wrapper_s_words_fails_no_job_and_nor_does_a_denied_release(pool):
    wrap(pool, "condor_release", f"[ -e {pool.folder}/allowed ] || {{ echo Only staff may release jobs; exit; }}")
    settings = wrap(pool, "condor_submit", f'{pool.bin}/condor_submit "$@" 2>/dev/null || echo No luck; exit')
    async with Runner(pool.config(settings)) as runner:
        with pool.crashed():
            await runner.submit(job())
            await until_problem(runner, "No luck")
        await until_problem(runner, "Only staff may release jobs")
        assert [health.needs_repair for health in await runner.backends()] == [True]
    (pool.folder / "allowed").touch()
    assert column(await run_one(pool.config(settings)), "cause") == [None]


@pytest.mark.parametrize("shared", [True, False])
async def test_check_finds_the_destinations_whose_every_job_would_be_refused(pool, shared):
    wrapper = 'description=$(cat); exec <<<"$description"; [[ $description != *Banned* ]] || { echo Not you; exit 9; }'
    backend = pool.backend(shared_filesystem=shared, **wrap(pool, "condor_submit", wrapper))
    destinations = {"fine": {"memory": "1G"}, "typo": pool.refused, "banned": {"params": {"+Banned": 1}}}
    destinations["huge"] = {"memory": "900G"}
    config = {"backends": {"hpc": backend}, "default": "fine", "destinations": destinations}
    report = await check_config(write("config.yaml", json.dumps(config)), connect=True)
    expected = {"typo": "Parse error", "banned": "(Not you)", "huge": "memory 900G is over the limit of 64G"}
    assert len(report.problems) == len(expected)
    for problem, (name, words) in zip(report.problems, expected.items(), strict=True):
        assert (name in problem.message, words in problem.message) == (True, True), problem
    assert (pool.jobs(), list(pool.folder.glob("jobs/*"))) == ([], [])


async def test_a_job_that_fits_no_machine_is_told_the_most_there_is(pool, monkeypatch):
    limits, over = [], lifecycle.over
    monkeypatch.setattr(lifecycle, "over", lambda *given: limits.append(given[-1].site_limits) or over(*given))
    await run_one(pool.config(QUICKLY | {"reject_after": "100ms"}), memory="900G", cores=2)
    assert limits == [Resources(memory_mb=65536)]


async def test_the_manual_s_recipe_makes_a_site_s_time_attribute_grow_with_walltime(pool):
    [recipe] = re.findall(r"```yaml\n([^`]*MaxRuntime[^`]*)```", (ROOT / "docs/reference/htcondor.md").read_text())
    [destination] = YAML(typ="safe").load(recipe)["destinations"].values()
    site = """SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && time() - EnteredCurrentStatus > (MaxRuntime ?: 1)
SYSTEM_PERIODIC_REMOVE_REASON = "wall time exceeded allowed max"
"""
    destination |= {"walltime": "2s", "resubmit": [{"condition": "walltime_reached", "walltime": {"multiply": 300}}]}
    with pool.reconfigured(site):
        record = await run_one(pool.config(**destination), command="sleep $((ASYNCRUNNER_ATTEMPT == 1 ? 600 : 4))")
    assert column(record, "cause") == ["walltime", None]
    await until(lambda: not pool.jobs())
    ids = column(record, "external_id")
    assert [pool.admin("condor_history", each, "-limit", "1", "-af:r", "MaxRuntime") for each in ids] == [
        "2\n",
        "600\n",
    ]


async def test_a_folder_that_a_machine_cannot_see_is_not_the_job_s_fault(pool):
    unmounted = f"cd {pool.folder} && mkdir once 2>/dev/null && mv $(dirname jobs/*/tasks) once"
    record = await run_one(pool.config(wrap(pool, "condor_release", unmounted)))
    assert (column(record, "cause"), "code 14/2" in evidence(record.attempts[0])) == (["node_failure", None], True)


async def test_an_outer_job_s_variables_are_dropped_and_ids_are_taken_as_they_are_pasted(pool, monkeypatch):
    monkeypatch.chdir(pool.folder)
    monkeypatch.setenv("_CONDOR_JOB_AD", "/scratch/.job.ad")
    monkeypatch.setenv("_CONDOR_SCHEDD_HOST", "gone@localhost")
    monkeypatch.setenv("_condor_SCHEDD_ADDRESS_FILE", "/scratch/address")
    setup = [f"PATH={pool.bin}:$PATH", "export _CONDOR_JOB_DEFAULT_REQUESTMEMORY=77"]
    config = pool.config({"ssh": None, "setup": setup}, resubmit=[])
    records = await run_all(config, [job(str(n), command=f"exit {n}") for n in range(3)])
    cluster = records[0].attempts[0].external_id.partition(".")[0]
    for name in ("_CONDOR_SCHEDD_HOST", "_condor_SCHEDD_ADDRESS_FILE"):
        monkeypatch.delenv(name)
    await until(lambda: not pool.jobs())
    assert pool.admin("condor_history", cluster, "-limit", "1", "-af", "RequestMemory") == "77\n"
    pasted = {f"{cluster}.": [0, 1, 2], f"{cluster}.1-2": [1, 2], f"{cluster}.2, ({cluster}.000.000)": [2, 0]}
    for text, exit_codes in pasted.items():
        assert [record.attempts[0].exit_code for record in await diagnose("hpc", text, config)] == exit_codes
    with pytest.raises(UnknownJob):
        await diagnose("hpc", f"{cluster}.0,{cluster}.9", config)
