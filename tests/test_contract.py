"""What every backend must do. The three schedulers are the real ones."""

import pytest
from msgspec.structs import replace

from asyncrunner import Job, Runner, backends
from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell import script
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
    until_problem,
    until_state,
    write,
)

REAL = {"slurm": "cluster", "htcondor": "pool", "kubernetes": "kube"}
BUNDLED = {"slurm bundles": "bundles_on_cluster", "htcondor bundles": "bundles_on_pool"}


@pytest.fixture(
    params=[
        pytest.param("machine", id="local"),
        *(pytest.param(fixture, id=name, marks=pytest.mark.cluster) for name, fixture in REAL.items()),
        *(pytest.param(fixture, id=name, marks=pytest.mark.cluster) for name, fixture in BUNDLED.items()),
    ]
)
def bed(request):
    return request.getfixturevalue(request.param)


def counted(bed, name, then="true"):
    """A job that counts its own runs, and goes on once the test has made the file `go`."""
    wait = f"until [ -e {bed.folder}/go ]; do sleep 0.1; done"
    return job(name, command=f"echo {name} >> {bed.folder}/runs; {wait}; {then}")


def runs(bed):
    return sorted(lines_of(bed.folder / "runs"))


THREE_CPU_SECONDS = "sh -c 'ulimit -t 3; while :; do :; done'; true"  # of CPU, however busy the machine is


async def test_a_stall_is_ended_and_a_checkpoint_is_continued_from(bed):
    saved = bed.folder / "saved"
    saving = f"[ -e {saved} ] || {{ trap 'touch {saved}; exit 0' USR1; sleep 100 & wait; }}"
    jobs = [
        job("hung", command="[ $ASYNCRUNNER_ATTEMPT = 2 ] || { trap 'exit 0' TERM; sleep 100 & wait; }", stall="2s"),
        job("busy", command=THREE_CPU_SECONDS, stall="2s"),
        job("kill 0", command="trap : TERM; sleep 100 & sleep 0.3; kill 0; trap - TERM; sleep 1", stall="1h"),
        job("saving", command=saving, checkpoint="USR1@9s", walltime="18s"),
    ]
    records = await run_all(bed.config(), jobs)
    assert [column(record, "cause") for record in records] == [
        ["stalled", None],
        [None],
        [None],
        ["checkpointed", None],
    ]
    assert column(records[3], "walltime_s") == [18, 18]


async def test_success_and_exit_codes(bed):
    commands = {
        "fine": f"echo out; echo err >&2; {THREE_CPU_SECONDS}",
        "three": "echo last words >&2; exit 3",
        "signal": "kill -SEGV $$",
        "codes": 'echo 8022 50660 > "$ASYNCRUNNER_EXIT_CODES_FILE"; exit 228',
        "says memory": "echo MemoryError >&2; exit 1",
        **({} if bed.name == "kubernetes" else {"in a session of its own": "setsid sh -c 'sleep 1; exit 4'"}),
    }
    async with Runner(bed.config(resubmit=[])) as runner:
        await runner.submit_many(job(name, command=command) for name, command in commands.items())
        records = [await runner.wait(name) for name in commands]
        assert "out\n" in await read_log(runner, "fine", stream="stdout")
        assert "err\n" in await read_log(runner, "fine")
    assert [(r.state, *column(r, "cause"), *column(r, "exit_codes")) for r in records] == [
        ("succeeded", None, [0]),
        ("failed", "error", [3]),
        ("failed", "error", [139]),
        ("failed", "error", [8022, 50660, 228]),
        ("failed", "memory", [1]),
        ("failed", "error", [4]),
    ][: len(commands)]
    assert "last words" in evidence(records[1].attempts[0])
    fine = records[0].attempts[0]
    assert 1 <= fine.cpu_s < 6
    assert bed.name not in ("slurm", "htcondor") or (fine.cores, fine.granted.cores) == (None, 1)
    assert all(a.node and a.queued_at - 5 < a.started_at <= a.ended_at for r in records for a in r.attempts)
    await until(lambda: not bed.jobs())


OUT_OF_HEAP = "(echo 'java.lang.OutOfMemoryError: Java heap space' >&2; exit 1)"


async def test_a_failure_that_a_pipeline_hides(bed):
    bed.provide_bash()
    jobs = [
        job("certain", command=f"{OUT_OF_HEAP} | gzip > /dev/null"),
        job("chain", command=f"{OUT_OF_HEAP} | gzip > /dev/null && echo indexed", stderr=f"{bed.folder}/err"),
        job("unexplained", command="(exit 4) | cat"),
        job("strict", command="(exit 4) | cat", pipefail=True),
        job("sigpipe", command="yes | head -n 1", pipefail=True),
    ]
    records = await run_all(bed.config(resubmit=[]), jobs)
    assert [(r.state, *column(r, "cause"), *column(r, "exit_code")) for r in records] == [
        ("failed", "memory", 1),
        ("failed", "memory", 1),
        ("succeeded", None, 0),
        ("failed", "error", 4),
        ("succeeded", None, 0),
    ]
    assert ("exit codes 4 | 0" in records[2].reason, records[4].reason) == (True, None)


async def test_a_string_runs_in_bash_with_the_variables_that_it_was_given(bed):
    bed.provide_bash()
    write(bed.folder / "x", "SOURCED=yes")
    special = {"RANDOM": "42", "UID": "7", "SECONDS": "9", "IFS": ":"}
    jobs = [
        job("redirected", command="( sleep 1; exit 13 ) &> log"),
        job("bashisms", command='source ./x && cat <(echo "$SOURCED") > bashisms'),
        job("string", command='sleep 1; echo "$RANDOM $UID $SECONDS $IFS" > string', env=special),
        job("list", command=["env"], env=special, stdout="list"),
        job("id", command='echo "$ASYNCRUNNER_SCHEDULER_ID" > id'),
    ]
    records = await run_all(bed.config(resubmit=[]), [replace(each, cwd=str(bed.folder)) for each in jobs])
    assert [column(record, "exit_code") for record in records] == [[13], [0], [0], [0], [0]]
    assert [lines_of(bed.folder / name) for name in ("bashisms", "string")] == [["yes"], ["42 7 9 :"]]
    assert {f"{name}={value}" for name, value in special.items()} <= set(lines_of(bed.folder / "list"))
    assert lines_of(bed.folder / "id") == column(records[-1], "external_id")


async def test_a_command_s_own_handler_hears_sigterm_once(bed):
    heard, ready = bed.folder / "heard", bed.folder / "ready"
    program = f"trap 'echo TERM >> {heard}; sleep 0.5; exit 1' TERM; touch {ready}; while :; do sleep 0.1; done"
    async with Runner(bed.config()) as runner:
        await runner.submit(job(command=["sh", "-c", program]))
        await until(ready.exists)
        await runner.cancel("j")
    assert lines_of(heard) == ["TERM"]


async def test_a_command_that_is_suspended_and_resumed_runs_to_its_end(bed, monkeypatch):
    """Even in its first moment, before the shell above it has begun to wait."""
    monkeypatch.setattr(script, "WAIT", f"for _ar_n in {{1..100000}}; do :; done\n{script.WAIT}")
    record = await run_one(bed.config(), command="(sleep 1; kill -CONT $$) & kill -STOP $$; wait")
    assert (record.state, column(record, "exit_code")) == ("succeeded", [0])


async def test_out_of_memory(bed):
    record = await run_one(bed.config(), command=f"exec {bed.hog(200)}", memory="128M")
    assert (column(record, "cause"), column(record, "memory_mb")) == (["memory", None], [128, 256])
    await until(lambda: not bed.jobs())


async def test_walltime_also_of_a_job_that_then_exits_0(bed):
    trapping = f"trap 'exit 0' TERM; {{ {FIRST_ATTEMPT_SLEEPS}; }} & wait"
    config = bed.config(
        walltime=bed.short_walltime, resubmit=[{"condition": "walltime_reached", "walltime": {"add": "1m"}}]
    )
    handler = f"trap 'echo saved > {bed.folder}/saved; exit 1' TERM; {{ {FIRST_ATTEMPT_SLEEPS}; }} & wait"
    jobs = [
        job(command=FIRST_ATTEMPT_SLEEPS),
        job("trap", command=trapping),
        job("list", command=["sh", "-c", handler]),
    ]
    records = await run_all(config, jobs)
    assert lines_of(bed.folder / "saved") == ["saved"]
    for record in records:
        assert (column(record, "cause"), column(record, "certainty")) == (["walltime", None], ["certain", None])
        assert record.attempts[1].walltime_s == record.attempts[0].walltime_s + 60


async def test_our_cancel_and_someone_else_s_are_not_retried(bed):
    async with Runner(bed.config(resubmit=[{"condition": "any_failure"}])) as runner:
        await runner.submit_many(counted(bed, name) for name in ("ours", "theirs", "spared"))
        await until(lambda: len(runs(bed)) == 3)
        bed.cancel(await running_id(runner, "theirs"))
        for record in (*await runner.cancel("ours"), await runner.wait("theirs")):
            assert (record.state, column(record, "cause")) == ("cancelled", ["cancelled"])
        (bed.folder / "go").touch()
        assert column(await runner.wait("spared"), "cause") == [None]
    await until(lambda: not bed.jobs())


async def test_a_refusal(bed):
    refused, fine = await run_all(bed.config(), [job(destination=bed.refused, memory="100M"), job("fine")])
    assert (refused.state, column(refused, "cause"), fine.state) == ("failed", ["rejected"], "succeeded")
    assert refused.attempts[0].evidence[0].text in refused.reason


@pytest.mark.parametrize("is_found", [True, False], ids=["found", "a late duplicate"])
async def test_a_lost_reply_to_a_submission(bed, is_found, monkeypatch):
    create = backends.create

    def create_unlucky(*arguments):
        backend = create(*arguments)
        submit, find = backend.submit, backend.find

        async def lose_reply(*batch):
            backend.submit = submit
            await submit(*batch)
            raise Unreachable("the reply was lost")

        async def find_too_early(batch):
            await find(batch)

        backend.submit, backend.find = lose_reply, find if is_found else find_too_early
        return backend

    monkeypatch.setattr(backends, "create", create_unlucky)
    (bed.folder / "go").touch()
    async with Runner(bed.config()) as runner:
        await runner.submit_many(counted(bed, name) for name in "ab")
        assert [column(await runner.wait(name), "cause") for name in "ab"] == [[None], [None]]
        await until(lambda: not bed.jobs())
    assert runs(bed) == ["a", "b"]


async def test_a_restart_with_jobs_in_flight(bed):
    config = bed.config(memory="128M")
    stays = f"until [ -e {bed.folder}/end ]; do sleep 0.1; done"
    async with Runner(config) as runner:
        await runner.submit_many(
            [counted(bed, "ends"), counted(bed, "grows", f"exec {bed.hog(200)}"), counted(bed, "stays", stays)]
        )
        await until(lambda: len(runs(bed)) == 3)
        await until_state(runner, "stays", "running")
    (bed.folder / "go").touch()
    async with Runner(config) as runner:
        assert [column(await runner.wait(name), "cause") for name in ("ends", "grows")] == [[None], ["memory", None]]
        (bed.folder / "end").touch()
        record = await runner.wait("stays")
    assert (column(record, "cause"), column(record, "restarts")) == ([None], [0])
    assert runs(bed) == ["ends", "grows", "grows", "stays"]


async def test_an_outage_is_shown_and_fails_no_job(bed):
    async with Runner(bed.config(bed.impatient)) as runner:
        await runner.submit(counted(bed, "a"))
        await until_state(runner, "a", "running")
        with bed.outage():
            await runner.submit(counted(bed, "b"))
            await until_problem(runner)
            assert (await runner.get("a")).state == "running"
            (bed.folder / "go").touch()
        assert [column(await runner.wait(name), "cause") for name in "ab"] == [[None], [None]]
    assert runs(bed) == ["a", "b"]


async def test_text_arrives_byte_for_byte(bed):
    text = f"{AWKWARD_TEXT}$(V) $$(V) $(Cluster) $ENV(HOME) \\"
    show = f'printf "%s|" "$1" "$V" "$ASYNCRUNNER_JOB" >> {bed.folder}/seen'
    as_list = Job(name=text, command=["sh", "-c", show, "sh", text], env={"V": text})
    as_line = job(command=f"cat > {bed.folder}/line <<'END'\n{text}\nEND", stderr=f"{bed.folder}/{text}.err")
    assert {record.state for record in await run_all(bed.config(), [as_list, as_line])} == {"succeeded"}
    assert (bed.folder / "seen").read_bytes() == f"{text}|".encode() * 3
    assert (bed.folder / "line").read_bytes() == f"{text}\n".encode()
    assert (bed.folder / f"{text}.err").exists()


async def test_setup_and_a_job_s_own_folder_and_logs(bed):
    command = (
        'echo "$GREETING $ASYNCRUNNER_ATTEMPT"; [ -e once ] || { touch once; echo std::bad_alloc > tool.log; exit 1; }'
    )
    config = bed.config(memory="100M", setup=["export GREETING=hello"])
    record = await run_one(config, command=command, cwd=str(bed.folder), stdout="logs/out", scan=["tool.log"])
    assert column(record, "cause") == ["memory", None]
    assert [lines_of(bed.folder / "logs" / name) for name in ("out.attempt1", "out")] == [["hello 1"], ["hello 2"]]


async def test_outputs_are_set_aside_before_a_retry(bed):
    """Without that, the first would end with 3,000 lines, and the second with 1,000."""
    produce = 'prod() { seq 1000; [ "$ASYNCRUNNER_ATTEMPT" != 1 ] || exit 1; seq 1000; }'
    commands = {"appends": "prod >> appends", "skips": "[ -s skips ] || prod > skips"}
    jobs = [
        job(name, command=f"{produce}; {command}", outputs=[name], cwd=str(bed.folder))
        for name, command in commands.items()
    ]
    records = await run_all(bed.config(resubmit=[{"condition": "attempt < 2"}]), jobs)
    assert [column(record, "exit_code") for record in records] == [[1, 0], [1, 0]]
    for name in commands:
        assert [len(lines_of(bed.folder / each)) for each in (name, f"{name}.attempt1")] == [2000, 1000]


async def test_a_retry_s_own_log_is_not_set_aside_with_the_outputs(bed):
    command = 'echo "try $ASYNCRUNNER_ATTEMPT"; [ "$ASYNCRUNNER_ATTEMPT" = 2 ]'
    jobs = [
        job(output, command=command, stdout=log, outputs=[output], cwd=str(bed.folder))
        for output, log in (("file", "file"), ("folder", "folder/log"))
    ]
    await run_all(bed.config(resubmit=[{"condition": "attempt < 2"}]), jobs)
    paths = ("file", "folder/log", "file.attempt1", "folder.attempt1/log.attempt1")
    assert [lines_of(bed.folder / path) for path in paths] == [["try 2"], ["try 2"], ["try 1"], ["try 1"]]
