"""Executor and submitit on the real schedulers, from our installed wheel."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.front_ends import environment
from tests.support.helpers import write

# Calls 0, 10, 20, 30 and 40 are short of memory: the odd tens are killed for it, and the others are refused it.
WORK = """
import json, os, time

def work(number):
    if number % 10 == 0 and int(os.environ["ASYNCRUNNER_MEMORY_MB"]) < 200:
        if number % 20 == 0:
            raise MemoryError
        held = b"x" * (150 << 20)
        time.sleep(60)
    return number * number

def report(results, records):
    print(json.dumps([results, [[each.cause for each in record.attempts] for record in records]]))
"""
PROGRAMS = {
    "Executor": """
from asyncrunner import Executor

with Executor(memory="128M") as pool:
    futures = [pool.submit(work, number) for number in range(50)]
    large = os.urandom(3 << 20)
    assert list(pool.map(lambda data: data[::-1], [large])) == [large[::-1]]
report([future.result() for future in futures], [future.record() for future in futures])
""",
    "submitit": """
import submitit

executor = submitit.AutoExecutor("logs", cluster="asyncrunner")
executor.update_parameters(mem_gb=0.125, timeout_min=5)
jobs = executor.map_array(work, range(50))
results = [job.result() for job in jobs]
assert "Job completed successfully" in jobs[0].stdout() and "MemoryError" in jobs[0].stderr()
report(results, [job.record() for job in jobs])
""",
}


@contextmanager
def running(installed, text, **variables):
    line = [installed / "python", write("main.py", text)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment(**variables)) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output = process.communicate(timeout=280)[0]
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.parametrize("front_end", PROGRAMS)
@pytest.mark.parametrize("way", ["slurm", "ssh", "htcondor"])
def test_fifty_calls_of_which_five_are_short_of_memory(installed, request, way, front_end):
    bed = request.getfixturevalue("pool" if way == "htcondor" else "cluster")
    # Over SSH, the cluster's user cannot read this folder, so whatever it gets is carried.
    backend = bed.backend(max_active=12, **({"ssh": None} if way == "slurm" else {}))
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": backend}, "learn": False}))
    with running(installed, WORK + PROGRAMS[front_end], **(bed.client_env if way == "slurm" else {})) as process:
        results, causes = output_of(process)
    assert results == [number * number for number in range(50)]
    assert causes == [["memory", None] if number % 10 == 0 else [None] for number in range(50)]
    assert not [*bed.folder.glob("jobs/calls-*"), *bed.folder.glob("jobs/submitit/*/*.pkl")]


def test_submitit_checkpoints_through_two_limits_and_runs_tasks_with_slurm_s_parameters(installed, cluster):
    """Both at once, since the first mostly waits."""
    text = """
import json, os, submitit, time

class Count(submitit.helpers.Checkpointable):
    seconds = 0

    def __call__(self, until):
        self.starts = getattr(self, "starts", 0) + 1
        while self.starts < until:
            time.sleep(1)
            self.seconds += 1
        return self.seconds

executor = submitit.AutoExecutor("logs", cluster="asyncrunner")
executor.update_parameters(timeout_min=1, mem_gb=0.15, slurm_partition="small", slurm_setup=["export SET=up"])
counting = executor.submit(Count(), 3)
executor.update_parameters(tasks_per_node=2)
both = executor.submit(Count(), 2)

def where():
    env = submitit.JobEnvironment()
    print("rank", env.global_rank)
    return env.global_rank, env.num_tasks, env.hostnames, os.environ["SLURM_JOB_PARTITION"], os.environ["SET"]

tasks = executor.submit(where)
tasks.wait()
assert "rank 1" in tasks.task(1).stdout()
both.wait(), counting.wait()
attempts = [[(each.cause, each.walltime_s) for each in job.record().attempts] for job in (counting, both)]
print(json.dumps([counting.result(), attempts, tasks.results()]))
"""
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend(ssh=None)}}))
    with running(installed, text, **cluster.client_env) as process:
        seconds, attempts, tasks = output_of(process)
    assert attempts == [[["walltime", 60], ["walltime", 60], [None, 60]], [["walltime", 60], [None, 60]]]
    assert seconds > 30  # more than one attempt can count
    assert tasks == [[rank, 2, ["node1"], "small", "up"] for rank in (0, 1)]
