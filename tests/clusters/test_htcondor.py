"""What is particular to HTCondor, on the real pool and over SSH unless a test says otherwise."""

import os

import psutil

from asyncrunner import Job, Runner
from tests.support.helpers import (
    AWKWARD_TEXT,
    FIRST_ATTEMPT_SLEEPS,
    column,
    evidence,
    job,
    lines_of,
    read_log,
    run_all,
    run_one,
    running_id,
    until,
    until_reason,
    write,
)

UNSHARED = {"shared_filesystem": False}


async def test_directly_with_a_burst_in_one_cluster_and_no_text_of_a_job_in_its_ad(pool, monkeypatch):
    monkeypatch.chdir(pool.folder)
    config = pool.config({"ssh": None, "workdir": str(pool.folder / "my jöbs")}, params={"+Project": '"p"'})
    jobs = [
        job(f"secret{n}", command=f'echo "$V $HOME" > {n}; env | grep -q ^PATH=', env={"V": "secret"}) for n in range(8)
    ]
    records = await run_all(config, jobs)
    [cluster] = {record.attempts[0].external_id.partition(".")[0] for record in records}
    assert ({record.state for record in records}, lines_of("7")[0].split()[0]) == ({"succeeded"}, "secret")
    await until(lambda: not pool.jobs())
    ad = pool.admin("condor_history", cluster, "-limit", "1", "-long")
    assert ('Project = "p"' in ad, "secret" in ad) == (True, False)


async def test_an_exit_0_after_a_signal_on_the_node_is_no_success_unless_the_job_sent_it_to_its_own(pool):
    script = pool.folder / "script"
    jobs = [
        job("stopped", command=f"trap 'exit 0' TERM; echo $PPID > {script}; sleep 600 & wait"),
        job("tidy", command="trap 'trap \"\" TERM; kill 0' EXIT; sleep 600 &"),
    ]
    async with Runner(pool.config()) as runner:
        await runner.submit_many(jobs)
        await until(lambda: script.exists() and script.read_text())
        psutil.Process(int(script.read_text())).terminate()
        records = [await runner.wait(each.name) for each in jobs]
    assert [(r.state, *column(r, "exit_code")) for r in records] == [("cancelled", 0), ("succeeded", 0)]


async def test_without_a_shared_file_system(pool):
    folder = pool.folder / "it's $(x) here"
    write(folder / "input", "sent")
    check = '[ "$PWD" != "$ORIGIN" ] && cat input > result && printf %s "$V" && echo $ASYNCRUNNER_ATTEMPT >&2'
    env = {"V": AWKWARD_TEXT, "ORIGIN": str(folder)}
    sends = {"params": {"transfer_input_files": "input"}}
    jobs = [
        Job(name="files", command=check, cwd=str(folder), env=env, destination=sends, stdout="logs/out"),
        job("grows", command=f"echo before $ASYNCRUNNER_ATTEMPT >&2; {pool.hog(200)}", memory="128M", stderr="err"),
        job("codes", command='echo 8022 > "$ASYNCRUNNER_EXIT_CODES_FILE"; exit 2'),
        job("no output", command="exit 3", destination={"params": {"transfer_output_files": "absent"}}),
        job("no input", destination={"params": {"transfer_input_files": "absent"}}),
        job("disk", command="head -c 40000000 /dev/zero > big; sleep 600", disk="5M"),
        job("pipeline", command="false | cat", pipefail=True),
    ]
    async with Runner(pool.config(UNSHARED)) as runner:
        records = [await runner.wait(record.name) for record in await runner.submit_many(jobs)]
        assert [await read_log(runner, "grows", attempt=n) for n in (1, 2)] == ["before 1\n", "before 2\n"]
    assert [column(r, "cause") for r in records] == [
        [None],
        ["memory", None],
        ["error"],
        ["error"],
        ["rejected"],
        ["disk"],
        ["error"],
    ]
    assert [records[n].attempts[0].exit_codes for n in (2, 3)] == [[8022, 2], [3]]
    assert sorted(os.listdir(folder)) == ["input", "logs", "result"]
    assert ((folder / "result").read_text(), (folder / "logs/out").read_bytes()) == ("sent", AWKWARD_TEXT.encode())


async def test_without_a_shared_file_system_outputs_are_set_aside_where_they_came_back_to(pool):
    command = 'mkdir parts; touch "parts/$ASYNCRUNNER_ATTEMPT"; [ "$ASYNCRUNNER_ATTEMPT" = 2 ]'
    config = pool.config(UNSHARED, params={"transfer_output_files": "parts"}, resubmit=[{"condition": "attempt < 2"}])
    [record] = await run_all(config, [job(command=command, cwd=str(pool.folder), outputs=["parts"])])
    assert column(record, "exit_code") == [1, 0]
    assert [os.listdir(pool.folder / name) for name in ("parts", "parts.attempt1")] == [["2"], ["1"]]


async def test_without_a_shared_file_system_a_bad_path_fails_only_its_own_job(pool):
    jobs = [job("cwd", cwd="/no/such/folder"), job("stdout", stdout="/no/such/file"), job()]
    *bad, fine = await run_all(pool.config(UNSHARED), jobs)
    assert [("/no/such/" in evidence(record.attempts[0]), record.state) for record in bad] == [(True, "failed")] * 2
    assert fine.state == "succeeded"


async def test_on_exit_hold_does_not_hide_the_program_s_failure(pool):
    config = pool.config(params={"on_exit_hold": "ExitCode =!= 0"}, resubmit=[])
    records = await run_all(config, [job(command="echo MemoryError >&2; exit 1"), job("signal", command="kill -11 $$")])
    assert [(a.cause, a.exit_code) for record in records for a in record.attempts] == [("memory", 1), ("error", 139)]


async def test_a_person_s_hold_is_shown_and_left_alone_and_an_evicted_job_is_not_restarted_in_place(pool):
    command = f"echo $ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT >> {pool.folder}/runs; {FIRST_ATTEMPT_SLEEPS}"
    async with Runner(pool.config()) as runner:
        await runner.submit_many([job("held", command=command), job("evicted", command=command)])
        await until(lambda: len(lines_of(pool.folder / "runs")) == 2)
        pool.admin("condor_hold", held := await running_id(runner, "held"))
        pool.admin("condor_vacate_job", await running_id(runner, "evicted"))
        assert column(await runner.wait("evicted"), "cause") == ["preempted", None]
        await until_reason(runner, "held", "held: via condor_hold")
        assert ((await runner.get("held")).state, f"{held} 5" in pool.jobs()) == ("queued", True)
        pool.admin("condor_release", held)
        assert column(await runner.wait("held"), "cause") == ["preempted", None]
    assert sorted(lines_of(pool.folder / "runs")) == ["evicted 1", "evicted 2", "held 1", "held 2"]


async def test_a_site_s_policies(pool):
    site = """SYSTEM_PERIODIC_HOLD = JobStatus == 2 && (Policy =?= "hold" || MemoryUsage > 99999)
SYSTEM_PERIODIC_HOLD_NAMES = Time
SYSTEM_PERIODIC_HOLD_Time = JobStatus == 2 && Policy =?= "time"
SYSTEM_PERIODIC_HOLD_Time_REASON = "Maximum wallclock time exceeded"
SUBMIT_REQUIREMENT_NAMES = Size
SUBMIT_REQUIREMENT_Size = RequestMemory <= 4096
SUBMIT_REQUIREMENT_Size_REASON = "at most 4096 MB"
MAX_JOBS_PER_OWNER = 4
DEFAULT_USERLOG_FORMAT_OPTIONS = LEGACY JSON
"""
    jobs = [
        job(name, command="sleep 600", memory="100M", destination={"params": {"+Policy": f'"{name}"'}, "resubmit": []})
        for name in ("hold", "time")
    ]
    with pool.reconfigured(site):
        held, late, large, *rest = await run_all(pool.config(), [*jobs, job(memory="5G"), *map(job, "abcdef")])
    assert [column(record, "cause") for record in (held, late, large)] == [["rejected"], ["walltime"], ["rejected"]]
    assert ("code 26/0" in held.reason, large.reason.endswith(": at most 4096 MB")) == (True, True)
    assert [column(record, "cause") for record in rest] == [[None]] * 6


async def test_a_job_that_fits_no_machine_says_so_and_is_rejected_in_time(pool):
    async with Runner(pool.config({"reject_after": "2s", "poll": "100ms"})) as runner:
        await runner.submit(job(memory="900G"))
        await until_reason(runner, "j", "no machine in the pool is large enough")
        assert column(await runner.wait("j"), "cause") == ["rejected"]
    assert not pool.jobs()


async def test_the_queue_and_the_history_serve_when_the_event_log_is_deleted(pool):
    wait = f"until [ -e {pool.folder}/go ]; do sleep 0.1; done"
    config = pool.config({"poll": "100ms"}, memory="128M", resubmit=[])
    async with Runner(config) as runner:
        await runner.submit_many([job(command=f"{wait}; exit 3"), job("hog", command=f"{wait}; {pool.hog(300, 100)}")])
        await running_id(runner, "j"), await running_id(runner, "hog")
        [log] = pool.folder.glob("jobs/events/*")
        log.unlink()
        (pool.folder / "go").touch()
        ended, held = await runner.wait("j"), await runner.wait("hog")
    assert (column(ended, "exit_code"), column(held, "cause")) == ([3], ["memory"])
    assert "code 21/102" in evidence(held.attempts[0])


async def test_a_schedd_that_is_killed_comes_back_to_its_running_job(pool):
    async with Runner(pool.config()) as runner:
        await runner.submit(
            job(command=f"echo ran >> {pool.folder}/runs; until [ -e {pool.folder}/go ]; do sleep 0.1; done")
        )
        await running_id(runner)
        await until(lambda: pool.admin("condor_q", "-af", "NumJobStarts").strip() == "1")
        (schedd := pool.schedd()).kill()
        psutil.wait_procs([schedd])
        await runner.submit(job("later"))
        assert column(await runner.wait("later"), "cause") == [None]
        (pool.folder / "go").touch()
        assert column(await runner.wait("j"), "cause") == [None]
    assert lines_of(pool.folder / "runs") == ["ran"]


async def test_a_missing_folder_is_the_job_s_error(pool):
    record = await run_one(pool.config(), cwd="/no/such/folder")
    assert (column(record, "cause"), "/no/such/folder" in evidence(record.attempts[0])) == (["error"], True)


async def test_a_schedd_that_has_forgotten_a_start_does_not_run_the_command_again(pool):
    """As when it crashes before the shadow has told it."""
    go, tally = pool.folder / "go", pool.folder / "tally"
    async with Runner(pool.config()) as runner:
        await runner.submit(job(command=f"echo ran | tee -a {tally}; until [ -e {go} ]; do sleep 0.1; done"))
        job_id = await running_id(runner)
    await until(lambda: pool.admin("condor_q", job_id, "-af", "NumJobStarts").strip() == "1")
    pool.admin("condor_qedit", job_id, "NumJobStarts", "0")
    [starter] = [each for each in pool.schedd().parent().children(recursive=True) if each.name() == "condor_starter"]
    with pool.crashed():
        go.touch()
        await until(lambda: not starter.is_running())
    await until(lambda: not pool.jobs())
    async with Runner(pool.config()) as runner:
        [attempt] = (await runner.wait("j")).attempts
    assert (attempt.cause, attempt.exit_code, lines_of(tally), lines_of(attempt.stdout)) == (None, 0, ["ran"], ["ran"])
    assert lines_of(attempt.stdout.replace(".out", ".exit"))[-1] == "repeated"
