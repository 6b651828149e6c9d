"""The plug-in for submitit, on this machine. tests/clusters/test_functions.py has the real schedulers."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from asyncrunner import InputError
from asyncrunner.submitit.parameters import Parameters
from tests.support.helpers import background_runner, cli_json, column, stop, wait_for, write


@pytest.fixture(autouse=True)
def functions_by_value():
    """So that a job need not import pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def executor(folder="logs", **parameters):
    made = submitit.AutoExecutor(folder, cluster="asyncrunner", asyncrunner_on="local", slurm_max_num_timeout=2)
    made.update_parameters(**parameters)
    return made


def attempt():
    return int(os.environ["ASYNCRUNNER_ATTEMPT"])


class Counter(submitit.helpers.Checkpointable):
    def __init__(self):
        self.starts = 0

    def __call__(self, starts):
        self.starts += 1
        print(f"start {self.starts}")
        while self.starts < starts:
            time.sleep(0.05)
        return self.starts


def test_submit_map_array_and_batch():
    made = executor("100% logs/%A", name="sums", mem_gb=0.25, cpus_per_task=1, timeout_min=3, slurm_partition="gpu")
    one = made.submit(lambda: print("hello") or submitit.JobEnvironment().job_id)
    several = made.map_array(pow, [2, 3], [2, 2])
    with made.batch():
        gathered = [made.submit(abs, number) for number in (-1, -2)]
    assert [job.result() for job in (one, *several, *gathered)] == [one.job_id, 4, 9, 1, 2]
    assert "hello\n" in one.stdout()
    assert (one.state, one.get_info()["State"]) == ("COMPLETED", "COMPLETED")
    [last] = (told := cli_json("explain", several[1].job_id))["attempts"]
    assert (told["tool"], last["memory_mb"], last["walltime_s"]) == ("sums", 256, 180)


def test_a_failed_attempt_s_result_is_not_seen():
    def function():
        if attempt() == 1:
            raise MemoryError
        return "done"

    rules = [{"condition": "memory_limit_reached", "action": "pause"}]
    job = executor(mem_gb=0.25, asyncrunner_resubmit=rules).submit(function)
    wait_for(lambda: job.record().state == "paused")
    assert job.paths.result_pickle.exists()
    assert not job.done(force_check=True)
    cli_json("retry", job.job_id)
    assert job.result() == "done"


def test_failures_raise_submitit_s_errors_with_the_diagnosis():
    def killed():
        if attempt() == 1:
            raise MemoryError
        os.abort()

    made = executor(mem_gb=0.25)
    plain, twice, quitting = made.submit(int, "x"), made.submit(killed), made.submit(sys.exit, 0)
    with pytest.raises(FailedJobError, match="ValueError: invalid literal"):
        plain.result()
    assert (plain.state, len(plain.record().attempts)) == ("FAILED", 1)
    assert type(twice.exception()) is UncompletedJobError
    assert "attempt 1 ran out of memory" in str(twice.exception())
    assert column(twice.record(), "memory_mb") == [256, 512]
    assert "called sys.exit" in str(quitting.exception())


def test_cancel():
    job = executor().submit(time.sleep, 600)
    wait_for(lambda: job.state == "RUNNING")
    job.cancel()
    with pytest.raises(UncompletedJobError, match="was cancelled"):
        job.result()
    assert job.state == "CANCELLED"


def test_a_checkpointing_callable_goes_on_at_the_same_size_as_often_as_it_may():
    """The test sends the timer's signal, so that it need not wait."""
    made = executor(timeout_min=5)
    enough, endless = made.submit(Counter(), 3), made.submit(Counter(), 9)
    for job, starts in ((enough, (1, 2)), (endless, (1, 2, 3))):
        for start in starts:
            wait_for(lambda job=job, start=start: f"start {start}" in (job.stdout() or ""))
            os.kill(node_process(job), signal.SIGUSR2)
    assert enough.result() == 3
    assert column(enough.record(), "cause") == ["walltime", "walltime", None]
    assert column(enough.record(), "walltime_s") == [300] * 3
    assert "start 1" in enough.stdout()
    assert "ran out of time" in str(endless.exception())
    assert (endless.state, len(endless.record().attempts)) == ("TIMEOUT", 3)


def test_a_log_may_be_renamed_while_it_is_read(monkeypatch):
    """As the next attempt does when it starts."""
    job, read_text = executor().submit(print, "hello"), Path.read_text
    job.wait()

    def renamed_first(path, **options):
        if path == job.paths.stdout and path.exists():
            path.rename(f"{path}.attempt1")
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", renamed_first)
    job.stdout()
    assert job.stdout().count("hello\n") == 1


def test_a_checkpoint_that_returns_none_ends_the_job():
    class Last(Counter):
        def checkpoint(self, *_):
            return None

    job = executor(timeout_min=5).submit(Last(), 2)
    wait_for(lambda: "start 1" in (job.stdout() or ""))
    os.kill(node_process(job), signal.SIGUSR2)
    assert "checkpoint function returned None" in str(job.exception())
    assert len(job.record().attempts) == 1


def node_process(job):
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_node = "asyncrunner.submitit.node" in (process.info["cmdline"] or ())
        if is_node and process.info["environ"].get("ASYNCRUNNER_JOB") == job.job_id:
            return process.pid
    raise AssertionError("it is not running")


def test_jobs_outlive_the_program_and_its_runner_and_another_program_gets_their_results():
    write(
        "main.py",
        """
import os, pickle, submitit, time

def function():
    while not os.path.exists("go"):
        time.sleep(0.05)
    if os.environ["ASYNCRUNNER_ATTEMPT"] == "1":
        raise MemoryError
    return 7

executor = submitit.AutoExecutor("logs", cluster="asyncrunner")
executor.update_parameters(mem_gb=0.25)
open("job.pickle", "wb").write(pickle.dumps(executor.submit(function)))
""",
    )
    write("asyncrunner.yaml", "backends: {here: {type: local}}")
    assert subprocess.run([sys.executable, "main.py"], capture_output=True, check=True).stderr == b""
    stop(background_runner())
    write("go", "")
    job = pickle.loads(Path("job.pickle").read_bytes())
    assert job.result() == type(job)("logs", job.job_id).result() == 7


def test_it_captures_no_other_executor():
    made = submitit.AutoExecutor("logs", cluster="local")
    assert submitit.AutoExecutor.which() != "asyncrunner"
    others = submitit.SlurmExecutor._valid_parameters() | submitit.LocalExecutor._valid_parameters()
    assert not [new for old, new in made._deprecated_args.items() if old in others and new.startswith("asyncrunner")]
    code = "import submitit, sys; submitit.AutoExecutor('logs', cluster='local'); print('msgspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_slurm_s_parameters_count_on_slurm_alone():
    made = executor(timeout_min=5, slurm_time="1:30", slurm_partition="gpu", slurm_mem="1GB", gpus_per_node=2)
    made.update_parameters(slurm_additional_parameters={"mail-type": "END"}, slurm_dependency="afterok:s01:77")
    made.update_parameters(slurm_setup=["module load x"], slurm_array_parallelism=4)
    given = made._executor.parameters, made._executor._for_slurm
    on_slurm = Parameters(*given, is_slurm=True)
    params = {"partition": "gpu", "mail_type": "END", "gpus_per_node": 2, "dependency": "afterok:77"}
    assert on_slurm.fields == {"memory": "1GB", "walltime": "2m", "after": ["s01"], "params": params}
    assert (on_slurm.at_once, "module load x" in on_slurm.script("python")) == (4, True)
    with pytest.raises(InputError, match="'afterok:77' needs Slurm"):
        Parameters(*given, is_slurm=False)
    made.update_parameters(slurm_dependency="afterok:s01")
    assert Parameters(*given, is_slurm=False).fields == {"walltime": "5m", "gpus": 2, "after": ["s01"]}
    made.update_parameters(timeout_min=7, mem_gb=2)
    assert Parameters(*given, is_slurm=True).fields.items() >= {"walltime": "7m", "memory": "2048M"}.items()


def test_what_cannot_run_is_refused_at_submission():
    with pytest.raises(FailedSubmissionError, match="needs Slurm's srun"):
        executor(tasks_per_node=2).submit(abs, 1)
    with pytest.raises(FailedSubmissionError, match="no destination or tag 'big'"):
        executor(asyncrunner_destination="big").submit(abs, 1)


def test_a_job_gets_the_environment_of_its_submission(monkeypatch):
    made, jobs = executor(), []
    for seed in "123":
        monkeypatch.setenv("SEED", seed)
        jobs.append(made.submit(os.getenv, "SEED"))
    assert [job.result() for job in jobs] == ["1", "2", "3"]


def test_a_retry_by_the_command_and_a_new_state_folder_are_noticed():
    job = executor().submit(lambda: 1 / (attempt() - 1))
    assert "ZeroDivisionError" in str(job.exception())
    cli_json("retry", job.job_id)
    assert job.result() == 1
    wait_for(lambda: not background_runner())
    shutil.rmtree(".asyncrunner")
    assert executor().submit(abs, -2).result() == 2


def test_cancel_at_deletion_holds_at_the_program_s_end():
    code = """
import submitit, time
executor = submitit.AutoExecutor("logs", cluster="asyncrunner", asyncrunner_on="local")
kept = executor.submit(time.sleep, 600).cancel_at_deletion()
executor.submit(time.sleep, 600).cancel_at_deletion()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
    wait_for(lambda: cli_json("status")["counts"]["cancelled"] == 2)
