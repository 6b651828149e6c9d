"""What failed and why, what to call a job, and how long is left."""

import asyncio

import pytest

from asyncrunner import Job, Refused, Runner, StateFolder
from asyncrunner.diagnosis.error_line import error_line
from asyncrunner.policy.display_names import DisplayNames
from tests.support.doors import through_a_client
from tests.support.helpers import job, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate

PYTHON = 'Traceback (most recent call last):\n  File "a.py", line 3, in <module>\n    raise_error()\n'
JAVA = 'Exception in thread "main" java.lang.IllegalStateException: no index'


@pytest.fixture(params=[Runner, through_a_client], ids=["runner", "client"])
def door(request, either_database):
    return request.param


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (f"{PYTHON}KeyError: 'x'\nDone\n", "KeyError: 'x'"),
        (f"{PYTHON}KeyError: 'x'\nerror: see above\nmake: *** [all] Error 1\n", "KeyError: 'x'"),
        (f"cp: cannot stat 'a'\n{PYTHON}subprocess.CalledProcessError: 'cp' returned 1\n", "cp: cannot stat 'a'"),
        (JAVA + "\n" + "\tat a.b.Error.c(C.java:1)\n" * 150 + "\t... 3 more\n", JAVA),
        (
            "Error in f(x) : \n  object 'y' not found\nCalls: f\nExecution halted\n",
            "Error in f(x) : object 'y' not found",
        ),
        (
            "gzip: unexpected end of file\nsrun: error: n1: task 0: Exited with exit code 1\n",
            "gzip: unexpected end of file",
        ),
        ("srun: error: n1: task 0: Bus error\nsrun: Terminating job step 1.0\n", "srun: error: n1: task 0: Bus error"),
        ("the sample is empty\nwarning: could not remove tmp\nFinished with 0 errors\n", "the sample is empty"),
        ("ERROR: bad header\nFATAL ERROR, exiting\n\nreal\t0m1.0s\nuser\t0m0.1s\nsys\t0m0.0s\n", "ERROR: bad header"),
        ("ls: bad option\nTry 'ls --help' for more information.\n", "ls: bad option"),
        ("+ check a\na is odd\n+ exit 1\n", "a is odd"),
        ("cannot open the cache\n" + "working\n" * 20 + "no reads are left\n", "no reads are left"),
        ("/w/20260101-0123456789ab/run.sh: line 64: cd: /no: No such file\n", "cd: /no: No such file"),
        (f"{PYTHON}    raise Empty(missing)\nqc.Empty: no reads\nDone\n", "qc.Empty: no reads"),
        (f"cannot cache\n{PYTHON}StopIteration\nsaving what is left\n", "StopIteration"),
        (f"{PYTHON}    run(cp, stderr=err)\nsubprocess.CalledProcessError: cp\n", "subprocess.CalledProcessError: cp"),
        ("".join(f"\r{n:3}%|###" for n in range(100)) + "\rcurl: the peer has gone\r\n", "curl: the peer has gone"),
        ("/var/spool/job1/slurm_script: line 66: cd: /no: No such file\n", "cd: /no: No such file"),
        ("/var/spool/job1/slurm_script: line 6: bwa: command not found\n", "line 6: bwa: command not found"),
        ("Done\n", "Done"),
        ("x" * 5000, "x" * 297 + "..."),
        (" \n\n", ""),
    ],
)
def test_the_error_line(log, line):
    assert error_line(log) == line


@pytest.mark.parametrize(
    ("commands", "display_names"),
    [
        ([f"qc in/{s}.fq.gz > out/{s}.txt" for s in ("S01", "S02")], ["S01", "S02"]),
        ([f"bwa {s}_R1.fq {s}_R2.fq" for s in ("liver", "lung")], ["liver", "lung"]),
        (["sim --seed 1", "sim --seed 2"], ["seed 1", "seed 2"]),
        (
            [f"sim --a {a} --b {b}" for a in (1, 2) for b in (1, 2)],
            ["a 1 --b 1", "a 1 --b 2", "a 2 --b 1", "a 2 --b 2"],
        ),
        (["qc S1", "qc S2", "map -t 4 S1", "map -t 4 S2"], ["qc S1", "qc S2", "map -t 4 S1", "map -t 4 S2"]),
        (
            [f"go {a} {'--flag ' * 9}{b}" for a in ("A1", "A2") for b in ("B1", "B2")],
            ["A1...B1", "A1...B2", "A2...B1", "A2...B2"],
        ),
        (["sim --seed '1'", "sim --seed '2'"], ["seed '1'", "seed '2'"]),
        (["qc 'S1'", "qc 'S2'"], ["S1", "S2"]),
        (["make all", ":"], ["make all", ":"]),
    ],
)
def test_a_display_name_is_the_part_that_sets_a_command_apart(commands, display_names):
    known = DisplayNames(commands, is_sample=False)
    assert [known.of(command, "0123456789ab-1") for command in commands] == display_names


async def test_display_names_among_more_jobs_than_are_compared(slurm, door):
    jobs = [Job(command=f"sim --a {a} --b {b}", after=["first"]) for a in range(150) for b in range(20)]
    slurm.fate = lambda task: FOREVER
    async with door(slurm.config()) as runner:
        names = [each.name for each in await runner.submit_many([job("first"), *jobs, jobs[0]])]
        display_names = await runner.display_names([*names, "nobody"])
    assert [display_names[name] for name in ("first", "nobody")] == ["first", "nobody"]
    assert [display_names[names[place]] for place in (1, 143, -1)] == ["a 0 --b 0", "a 7 --b 2", "a 0 --b 0 #2"]
    assert len(set(display_names.values())) == len(display_names)


async def test_failures_are_grouped_by_cause_and_masked_line(slurm, door):
    said = {
        **{f"S{n}": f"qc: cannot open in/S{n}.fq.gz: No such file\nDone\n" for n in (1, 22, 333, 4)},
        **{name: f"sample {name} has no reads\n" for name in ("liver", "lung", "skin")},
        "t1": "Mon Jan  5 10:00:01 [ 7] KeyError: 'a'\n",
        "t2": "Tue Jan 13 11:30:00 [12] KeyError: 'b c'\n",
        "g1": "gzip: unexpected end of file\n",
        "g2": "gzip: unexpected start of file\n",
        "mute": "",
    }
    fates = {name: Fate("FAILED", 3, stderr=text) for name, text in said.items()} | {"big": OUT_OF_MEMORY}
    slurm.fate = lambda task: fates.get(task.name, SUCCESS)
    async with door(slurm.config(d={"memory": "80M", "limits": {"memory": "160M"}})) as runner:
        jobs = [job(name, tool=name[0]) for name in [*fates, "fine"]] + [job("merge", after=["big"])]
        for each in await runner.submit_many(jobs):
            await runner.wait(each.name)
        assert [(each.count, each.cause, each.message, each.jobs) for each in await runner.failure_groups()] == [
            (4, "error", "qc: cannot open in/*.fq.gz: No such file", ["S1", "S22", "S333", "S4"]),
            (3, "error", "sample * has no reads", ["liver", "lung", "skin"]),
            (2, "error", "* Jan  * *:*:* [ *] KeyError: '*'", ["t1", "t2"]),
            (1, "error", "gzip: unexpected end of file", ["g1"]),
            (1, "error", "gzip: unexpected start of file", ["g2"]),
            (1, "error", "exit code 3, and no message on stderr", ["mute"]),
            (1, "memory", "out of memory at 160M (your limit)", ["big"]),
        ]
        assert [each.jobs for each in await runner.failure_groups(tool="g")] == [["g1"], ["g2"]]
        first = await runner.get("S1")
        assert first.attempts[0].error_line == "qc: cannot open in/S1.fq.gz: No such file"
        assert first.reason == f"attempt 1 ended with exit code 3: {first.attempts[0].error_line}"


async def test_a_silent_crash_is_named(slurm):
    slurm.fate = lambda task: Fate("FAILED", 139)
    async with Runner(slurm.config()) as runner:
        record = await runner.wait((await runner.submit(job())).name)
        [group] = await runner.failure_groups()
    assert group.message == "exit code 139 (segmentation fault), and no message on stderr"
    assert record.reason == f"attempt 1 ended with {group.message}"


async def test_jobs_that_never_ran_or_that_a_rule_paused_are_grouped_too(slurm):
    def refuse(job, previous):
        raise Refused(f"no quota for {job.name}")

    slurm.fate = lambda task: OUT_OF_MEMORY
    slurm.refuse = lambda options, size: "Invalid partition name specified" if "partition" in options else None
    config = slurm.config(
        d={"resubmit": [{"action": "pause"}]}, p={"params": {"partition": "x"}}, r={"resolver": refuse}
    )
    async with Runner(config) as runner:
        for name in ("r1", "r2", "p1", "d1"):
            await runner.wait((await runner.submit(job(name, destination=name[0]))).name)
        refused, rejected, paused = await runner.failure_groups()
    assert (refused.cause, refused.jobs, refused.message.endswith("no quota for *")) == (None, ["r1", "r2"], True)
    assert rejected.message.startswith("rejected: ") and "Invalid partition" in rejected.message
    assert paused.message == "out of memory (paused)"


async def test_search_covers_commands_in_any_letter_case_but_no_secrets(slurm, door):
    jobs = [job("Ärger"), job("b", command=["qc", "in/S013.fq", "50%"], env={"KEY": "secret"}), job("c", tool="QC")]
    async with door(slurm.config()) as runner:
        await runner.submit_many(jobs)

        async def found(text, **how):
            return [each.name for each in (await runner.page(search=text, **how)).jobs]

        assert [await found(text) for text in ("ärger", " a\u0308rger ", "qc in/s013", "%", "secret", "command")] == [
            *(["Ärger"], ["Ärger"], ["b"], ["b"], [], [])
        ]
        page = await runner.page(search="qc", limit=1)
        assert ([each.name for each in page.jobs], await found("qc", cursor=page.next)) == (["c"], ["b"])


async def test_the_time_left_is_near_the_truth_once_each_tool_has_had_a_success(slurm):
    slurm.fate = lambda task: Fate(after=100 + 20 * (int(task.name[1:]) % 11) if task.name[0] == "a" else 50)
    clock, estimates = asyncio.get_running_loop().time, {}
    async with Runner(slurm.config({"max_active": 20})) as runner:
        await runner.submit(job("old", tool="b"))
        await runner.wait("old")
        await asyncio.sleep(1500)
        await runner.submit_many(job(f"{tool}{n}", tool=tool) for tool in "ab" for n in range(200))
        await until_state(runner, "a0", "running")
        assert (await runner.overview()).seconds_left is None
        while (await runner.counts())["succeeded"] < 401:
            await asyncio.sleep(100)
            estimates[clock()] = (await runner.overview()).seconds_left
        end, overview = clock(), await runner.overview()
    truths = {end - time: estimate for time, estimate in list(estimates.items())[3:]}
    assert len(truths) > 15 and all(abs(estimate - truth) < 0.2 * truth + 100 for truth, estimate in truths.items())
    assert [(each.tool, each.counts["succeeded"], round(each.typical_s, -1)) for each in overview.tools] == [
        *(("a", 200, 200), ("b", 201, 50))
    ]
    assert overview.seconds_left == 0


async def test_an_overview_has_running_times_and_reasons_and_no_estimate_without_a_runner(slurm):
    slurm.fate = lambda task: SUCCESS if task.name.startswith("done") else FOREVER
    slurm.pending_reason = lambda task: "Priority" if task.name.startswith("q") else None
    async with Runner(slurm.config()) as runner:
        jobs = map(job, ("runs", "q1", "q2", *(f"done{n}" for n in range(9))))
        await runner.submit_many([*jobs, job("last", tool="merge", after=["runs"])])
        await asyncio.sleep(600)
        overview = await runner.overview()
    assert [(count, "Priority" in reason) for reason, count in overview.queued_by_reason.items()] == [(2, True)]
    assert [(count, "runs" in reason) for reason, count in overview.waiting_by_reason.items()] == [(1, True)]
    assert 570 < overview.tools[1].longest_running_s <= 601 and overview.seconds_left > 0
    async with StateFolder() as folder:
        assert (await folder.overview()).seconds_left is None
