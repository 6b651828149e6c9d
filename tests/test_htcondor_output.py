"""HTCondor's event log and ads, on captures from two versions and on wordings from its source and from sites."""

import calendar
import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncrunner import Config, InputError, Resources
from asyncrunner.backends.base import Ended, Over, Queued, Running
from asyncrunner.backends.htcondor import ads, events, params, submission, verdict
from asyncrunner.backends.htcondor.ids import parse_ids
from asyncrunner.backends.htcondor.machines import shortfall
from asyncrunner.backends.htcondor.task import Task
from asyncrunner.backends.shell.exit_record import parse_record
from tests.support import virtual_time
from tests.support.helpers import write

CAPTURES = Path(__file__).parent / "captures/htcondor"
REQUEST = Resources(memory_mb=100)
ENDINGS = {
    "success": (Ended, None, 0),
    "exit3": (Ended, None, 3),
    "signal-segv": (Ended, None, 139),
    "child-killed": (Ended, None, 137),
    "memory": (Over, "memory", None),
    "disk": (Over, "disk", None),
    "job-duration": (Over, "walltime", None),
    "execute-duration-transfer": (Over, "walltime", None),
    "periodic-hold": (Over, "rejected", None),
    "site-policy": (Over, "rejected", None),
    "periodic-remove": (Ended, "cancelled", None),
    "rm": (Ended, "cancelled", None),
    "missing-executable": (Over, "rejected", None),
    "missing-input": (Over, "rejected", None),
    "vacate": (Ended, None, 0),
    "node-failure": (Ended, None, 0),
}


@pytest.fixture(params=["23.9.6", "25.14.1"])
def version(request):
    return CAPTURES / request.param


def after(log, until=None):
    task = Task()
    for event in events.parse(log.read_bytes() if isinstance(log, Path) else log.encode(), 0):
        task.hear(event, REQUEST, 0)
        if event.kind == until:
            break
    return task


def ads_of(path):
    return ads.parse(path.with_suffix(".json").read_text())


def gist(seen):
    return type(seen), seen.outcome.cause, seen.outcome.exit_code


@pytest.mark.parametrize("case", ENDINGS)
def test_endings(version, case):
    task = after(version / f"{case}.log")
    if case == "periodic-hold":  # only the ad shows that it had not exited
        task.compare(ads_of(version / case)[0], REQUEST, 0)
    assert gist(task.seen) == ENDINGS[case]


@pytest.mark.parametrize("case", [case for case in ENDINGS if case not in ("site-policy", "node-failure")])
def test_ads_agree_with_the_log_despite_stale_signals(version, case):
    found = ads_of(version / case)
    assert {gist(verdict.of_ad(verdict.Run(), ad, REQUEST))[1:] for ad in found} == {ENDINGS[case][1:]}


def test_usage_and_the_slot_s_size(version):
    outcome = after(version / "memory.log").seen.outcome
    expected = {"23.9.6": (308, 2), "25.14.1": (250, 1024)}[version.name]
    assert (outcome.peak_memory_mb, outcome.granted.disk_mb) == expected
    assert (outcome.granted.cores, outcome.granted.memory_mb, outcome.node) == (1, 128, "localhost")


def test_cpu_time_is_that_of_the_last_start_and_0_is_unknown(version):
    log = (version / "vacate.log").read_text()
    unmeasured = "Usr 0 00:00:00, Sys 0 00:00:00  -  Run Remote"
    evicted = log.replace(unmeasured, "Usr 0 00:00:09, Sys 0 00:00:00  -  Run Remote", 1)
    assert after(evicted).seen.outcome.cpu_s is None
    both = evicted.replace(unmeasured, "Usr 1 02:03:04, Sys 0 00:01:00  -  Run Remote")
    assert after(both).seen.outcome.cpu_s == 93844
    ad = ads.Ad({"JobStatus": 4, "ExitCode": 0, "RemoteUserCpu": 7.0, "RemoteSysCpu": 2.0, "CpusProvisioned": 4})
    outcome = verdict.of_ad(verdict.Run(), ad, REQUEST).outcome
    assert (outcome.cpu_s, outcome.granted.cores) == (9, 4)


def test_a_missing_output_does_not_hide_the_exit_code(version):
    task = after(version / "missing-output.log")
    assert (task.needs_ad, type(task.seen)) == (True, Running)
    task.compare(ads_of(version / "missing-output")[0], REQUEST, 0)
    assert gist(task.seen) == (Over, None, 3)


def write_script(**params):
    batch = SimpleNamespace(folder=os.getcwd(), placement=SimpleNamespace(destination=SimpleNamespace(params=params)))
    write("run.sh", submission.files(batch, [], shared=True)["run.sh"])


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("true", 0, None),
        ("exit 7", 7, None),
        ("kill -KILL $$", 137, "node_failure"),
        ("kill -INT $$; sleep 9", 130, "node_failure"),
        ("trap 'exit 0' TERM; kill $PPID; while :; do sleep 0.01; done", 143, "node_failure"),
    ],
)
def test_a_job_that_ended_by_itself_while_the_schedd_was_down_keeps_its_exit_code(version, command, status, cause):
    write("tasks", f"exec sh -c {shlex.quote(command)}\n")
    write_script()
    ran = subprocess.run(["env", "--default-signal=INT", "bash", "run.sh", "0"], capture_output=True)
    assert (ran.returncode, ran.stderr) == (status, b"")
    task = after(version / "node-failure.log", until=4)
    task.compare(ads.Ad({"JobStatus": 1, "NumJobStarts": 1}), REQUEST, 0)
    outcome = verdict.with_record(task.seen.outcome, parse_record(Path("0.exit").read_text(), ""))
    assert (outcome.cause, outcome.exit_code) == (cause, None if cause else status)


@pytest.mark.parametrize(
    ("end", "cause", "exit_code"),
    [("exit 0", None, 0), ("exit 255", None, 255), ("kill -KILL $PPID", "node_failure", None)],
)
def test_a_repeated_start_runs_nothing_and_the_first_one_s_end_counts(end, cause, exit_code):
    write("tasks", f"exec sh -c 'echo $$; {end}'\n")
    write_script()
    subprocess.run(["bash", "run.sh", "0"])
    output = Path("0.out").read_text()
    told = verdict.of_exit(verdict.Run(), None, subprocess.run(["bash", "run.sh", "0"]).returncode)
    outcome = verdict.with_record(told, parse_record(Path("0.exit").read_text(), ""))
    assert (outcome.cause, outcome.exit_code, Path("0.out").read_text()) == (cause, exit_code, output)
    assert told.exit_code, "only a failure has its record read"


def test_a_job_that_checkpoints_may_start_again():
    write("tasks", "exec echo ran\n")
    write_script(checkpoint_exit_code="85")
    assert [subprocess.run(["bash", "run.sh", "0"]).returncode for _ in range(2)] == [0, 0]
    assert Path("0.out").read_text() == "ran\nran\n"


def test_a_person_s_hold_is_no_end(version):
    assert after(version / "user-hold.log", until=12).seen.reason.startswith("held: via condor_hold")


@pytest.mark.parametrize(("case", "cause"), [("vacate", "preempted"), ("node-failure", "node_failure")])
def test_an_eviction_ends_the_attempt_once_the_job_is_idle_and_a_restart_is_followed(version, case, cause):
    task = after(version / f"{case}.log", until=4)
    assert type(task.seen) is Running
    task.compare(ads.Ad({"JobStatus": 1, "NumJobStarts": 1}), REQUEST, 0)
    assert gist(task.seen) == (Over, cause, None)
    assert after(version / f"{case}.log").run.restarts == 1


def test_a_log_may_be_cut_anywhere(version):
    data = (version / "memory.log").read_bytes()
    whole = list(events.parse(data, 0))
    for cut in range(len(data)):
        read = events.whole_part(data[:cut])
        assert [*events.parse(data[:cut], 0), *events.parse(data[read:], read)] == whole
        assert set(events.parse(data[cut:], cut)) <= set(whole)


@pytest.mark.parametrize(
    ("stamp", "moment"),
    [
        ("2026-12-25 05:24:24", (2026, 12, 25, 3, 24, 24)),
        ("2026-12-25 05:24:24.000Z", (2026, 12, 25, 5, 24, 24)),
        ("2026-12-25T05:24:24", (2026, 12, 25, 3, 24, 24)),
        ("12/31 23:00:00", (2026, 12, 31, 21, 0, 0)),
        ("01/15 02:00:00", (2027, 1, 15, 0, 0, 0)),
    ],
)
def test_dates_on_a_host_two_hours_east(stamp, moment):
    [event] = events.parse(f"001 (001.000.000) {stamp} Job executing\n...\n".encode(), 0)
    assert event.time(7200, now=virtual_time.EPOCH) == calendar.timegm(moment)  # in January 2027


NODE = "Error from slot1_1@memory-node: "
POLICY = "The system macro SYSTEM_PERIODIC_HOLD expression 'MemoryUsage > RequestMemory || Late' evaluated to TRUE"


@pytest.mark.parametrize(
    ("code", "subcode", "text", "cause"),
    [
        (34, 102, f"{NODE}Job has gone over cgroup memory limit of 100 megabytes. Last measured usage: 9", "memory"),
        (34, 0, f"{NODE}Job has gone over memory limit of 4096 megabytes. Peak usage: 4088 megabytes.", "memory"),
        (34, 0, "", "memory"),
        (34, 104, f"{NODE}Job has exceeded allocated disk (2 GB).", "disk"),
        (34, 0, f"{NODE}Job has exceeded request_disk (2 GB). Consider increasing the value of request_disk.", "disk"),
        (21, 101, f"{NODE}CPU usage exceeded request_cpus", "rejected"),
        (26, 0, "Job in status 2 put on hold by SYSTEM_PERIODIC_HOLD due to memory usage 3000000.", "memory"),
        (26, 104, "Used too much memory", "memory"),
        (26, 0, "Used too much GPU memory", "gpu_memory"),
        (26, 0, "Used too much disk space", "disk"),
        (26, 0, "Maximum wallclock time exceeded", "walltime"),
        (26, 0, "Too much memory or disk", "rejected"),
        (26, 0, POLICY, "rejected"),
        (6, 12, "Failed to execute: Cannot allocate memory", "node_failure"),
        (99, 0, "Something new about memory", "rejected"),
        (16, 0, "Spooling input data files", Queued),
        (1, 0, "it used too much memory (by user admin)", Queued),
    ],
)
def test_holds(code, subcode, text, cause):
    seen = verdict.of_hold(verdict.Run(starts=1, peak_mb=50), 0, (code, subcode, text), REQUEST)
    assert (Queued if isinstance(seen, Queued) else seen.outcome.cause) == cause


TO_NODE = (
    "Transfer input files failure at execution point slot1@n1 while receiving files from access point ap. Details:"
)
FROM_AP = "Transfer input files failure at access point ap while sending files to execution point slot1@n1. Details:"
BY_URL = "Transfer input files failure at execution point slot1@n1 using protocol https. Details:"
TO_AP = "Transfer output files failure at access point ap while receiving files from execution point slot1@n1. Details:"
NO_FOLDER = "Cannot access initial working directory /jobs/k: No such file or directory"
NO_STDERR = f"{NODE}Failed to open '/jobs/k/0.err' as standard error: No such file or directory (errno 2)"


@pytest.mark.parametrize(
    ("code", "subcode", "text", "ours", "foreign"),
    [
        (13, 28, f"{TO_NODE} (errno 28) No space left on device", "disk", "disk"),
        (13, 122, f"{TO_NODE} (errno 122) Disk quota exceeded", "disk", "disk"),
        (13, 13, f"{TO_NODE} (errno 13) Permission denied", "node_failure", "node_failure"),
        (13, 13, f"{FROM_AP} (errno 13) Permission denied", "rejected", "rejected"),
        (13, 2, f"{FROM_AP} (errno 2) No such file or directory", "rejected", "rejected"),
        (13, 104, f"{FROM_AP} (errno 104) Connection reset by peer", "node_failure", "node_failure"),
        (13, 28, f"{BY_URL} Operation timed out", "rejected", "rejected"),
        (13, 256, f"{BY_URL} write data: no space left on device", "disk", "disk"),
        (12, 122, f"{TO_AP} (errno 122) Disk quota exceeded", "disk", "disk"),
        (12, 2, f"{TO_AP} (errno 2) No such file or directory", "error", "error"),
        (14, 2, f"{NODE}{NO_FOLDER}", "node_failure", "node_failure"),
        (14, 2, NO_FOLDER, "node_failure", "rejected"),
        (14, 13, "Cannot access initial working directory /jobs/k: Permission denied", "rejected", "rejected"),
        (7, 2, NO_STDERR, "node_failure", "rejected"),
        (7, 116, f"{NODE}Stale file handle", "node_failure", "node_failure"),
        (6, 2, f"{NODE}Failed to execute '/bin/bash': No such file or directory", "rejected", "rejected"),
        (23, 0, f"{NODE}Failed to initialize user_priv", "node_failure", "node_failure"),
        (35, 0, f"{NODE}failed to register layer: no space left on device", "disk", "disk"),
    ],
)
def test_a_machine_s_trouble_is_told_from_the_job_s_fault(code, subcode, text, ours, foreign):
    runs = verdict.Run(), verdict.Run(is_foreign=True)
    assert [verdict.of_hold(run, 0, (code, subcode, text), REQUEST).outcome.cause for run in runs] == [ours, foreign]


@pytest.mark.parametrize(("exit_code", "cause"), [(0, "node_failure"), (3, None)])
def test_a_job_whose_output_was_lost_on_the_way_is_no_success(exit_code, cause):
    outcome = verdict.of_hold(verdict.Run(starts=1), 0, (12, 110, TO_AP), REQUEST, exit_code).outcome
    outcome = verdict.with_record(outcome, parse_record(f"started 1 n1\nexited 2 {exit_code}\n", ""))
    assert (outcome.cause, outcome.exit_code) == (cause, exit_code or None)


@pytest.mark.parametrize(
    ("asked", "most"),
    [
        ({"cores": 4, "memory_mb": 900}, None),
        ({"memory_mb": 2000}, {"memory_mb": 1000}),
        ({"cores": 16, "memory_mb": 900}, {"memory_mb": 500}),
        ({"gpus": 1, "memory_mb": 2000, "disk_mb": 99}, {"memory_mb": 200, "disk_mb": 10}),
    ],
)
def test_the_most_that_one_machine_offers(asked, most):
    sizes = [(8, 1000, 0), (64, 500, 0), (8, 200, 2)]
    machines = [Resources(cores=cores, memory_mb=memory, gpus=gpus, disk_mb=10) for cores, memory, gpus in sizes]
    assert shortfall(Resources(**asked), machines) == (most and Resources(**most))
    assert shortfall(Resources(**asked), []) is None


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("12.", [(None, "12", None)]),
        ("(012.003.000)", [(None, "12", range(3, 4))]),
        ("12.0-9", [(None, "12", range(10))]),
        ("12.0 - 12.9", [(None, "12", range(10))]),
        ("12.1, 13 14.0", [(None, "12", range(1, 2)), (None, "13", None), (None, "14", range(1))]),
        ("me@ap-1.example.org#12.3#1700000000", [("me@ap-1.example.org", "12", range(3, 4))]),
        ("12.3@ap.example.org", [("ap.example.org", "12", range(3, 4))]),
    ],
)
def test_ids_as_they_are_pasted(text, meant):
    assert parse_ids(text) == meant


@pytest.mark.parametrize("text", ["", "0", "12_3", "12.0 - 13.9", "12.3.4", "-all", "12@-pool", "12,x"])
def test_what_is_no_id(text):
    with pytest.raises(InputError, match="is not the id of an HTCondor job"):
        parse_ids(text)


def test_a_policy_that_names_no_cause_is_read_by_the_usage():
    outcome = verdict.of_hold(verdict.Run(starts=1, peak_mb=150), 0, (26, 0, POLICY), REQUEST).outcome
    assert (outcome.cause, outcome.certainty) == ("memory", "probable")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Job removed by SYSTEM_PERIODIC_REMOVE due to wall time exceeded allowed max.", "walltime"),
        ("Job removed by SYSTEM_PERIODIC_REMOVE due to disk usage exceeded allowed max", "disk"),
        ("wrong memory setting (by user me)", "cancelled"),
    ],
)
def test_removals(text, cause):
    assert verdict.of_removal(verdict.Run(starts=1), 0, text).cause == cause


def test_an_unknown_event_or_status_is_logged_and_tolerated(caplog):
    task = after("087 (001.000.000) 2026-12-25 05:24:24 Job was teleported.\n\tfar\n...\nrubbish\n...\n")
    assert task.seen == Queued()
    task.compare(ads.Ad({"JobStatus": 12}), REQUEST, 0)
    assert task.seen == Queued("status 12")
    assert ("unknown event 087" in caplog.text, "unknown status 12" in caplog.text) == (True, True)


def test_params_that_set_a_resource_are_read_in_htcondor_s_units():
    given = {"request_memory": 2048, "RequestDisk": 2048, "request_cpus": "4", "MY.Project": '"p"', "GetEnv": True}
    read = params.read_params(given | {"allowed_job_duration": 90})
    assert read.request == Resources(cores=4, memory_mb=2048, disk_mb=2, walltime_s=90)
    assert read.options == {"+Project": '"p"', "getenv": "true"}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"request_memroy": 1}, "did you mean 'request_memory'"),
        ({"request_memory": "MemoryUsage * 2"}, "not a plain amount"),
        ({"Executable": "x"}, "give the job a `command`"),
        ({"max_retries": 3}, "add a rule"),
        ({"+AsyncrunnerKey": '"k"'}, "asyncrunner's to set"),
        ({"rank": "1\nqueue 1000"}, "line break"),
        ({"rank": "1 \\"}, "final backslash"),
        ({"rank": "$$(nope)"}, "crashes some schedds"),
        ({"queue 5; x": 1}, "name a submit command"),
        ({"transfer_input_files": "a"}, "shared_filesystem: false"),
        ({"rank": 1, "RANK": 2}, "set twice"),
    ],
)
def test_bad_params(given, complaint):
    with pytest.raises(InputError, match=complaint):
        Config(backends={"b": {"type": "htcondor"}}, destinations={"d": {"params": given}})
