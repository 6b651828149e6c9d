"""From submitit's delayed submissions to pickles and jobs."""

import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from msgspec.structs import replace
from submitit.core.utils import DelayedSubmission, JobPaths

from asyncrunner import Config, InputError, Job, Rule
from asyncrunner.model.errors import of_one_job
from asyncrunner.submitit.environment import is_checkpointable
from asyncrunner.submitit.following import Whereabouts, following
from asyncrunner.submitit.job import AsyncrunnerJob
from asyncrunner.submitit.node import PYTHON
from asyncrunner.submitit.parameters import Parameters
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.functions import absolute, absolute_config, tool_of, workdir_for

_PREEMPTIONS = 100  # submitit sets no limit, but a rule needs one


class Submitter:
    def __init__(
        self,
        folder: Path,
        config: str | os.PathLike[str] | None,
        on: str | None,
        state: str | os.PathLike[str],
        python: str | None,
        max_num_timeout: int,
    ) -> None:
        self._folder = folder
        self._config = absolute_config(config)
        self._state = absolute(state)
        usual = "slurm" if shutil.which("sbatch") else "local"  # as AutoExecutor would choose
        self._on = on or (None if self._config else usual)
        self._python = python or shlex.quote(sys.executable)
        self._max_num_timeout = max(0, max_num_timeout)

    def submit(
        self, submissions: Sequence[DelayedSubmission], given: dict[str, Any], for_slurm: dict[str, Any]
    ) -> list[AsyncrunnerJob[Any]]:
        config = Config.load(self._config) if self._config else Config()
        workdir = workdir_for(config, self._probe(given))
        is_slurm = workdir.backend_type == "slurm"
        parameters = Parameters(given, for_slurm, is_slurm)
        if parameters.tasks > 1 and not is_slurm:
            raise InputError("a job with several tasks needs Slurm's srun; set `nodes` and `tasks_per_node` to 1")
        with of_one_job():
            fields = {"command": ["submitit"], "backend": workdir.backend} | parameters.fields
            [(template, routes)] = config.preview([fields])

        # It is no number, so that in `slurm_dependency` it is not taken for one of Slurm's ids.
        array = f"s{secrets.token_hex(5)}"
        ids = [f"{array}_{index}" for index in range(len(submissions))] if len(submissions) > 1 else [array]
        if len(ids) > 1:
            template = replace(template, array=array, at_once=parameters.at_once)
        for submission in submissions:
            submission.set_timeout(((routes and routes[0].request.walltime_s) or 0) // 60, self._max_num_timeout)

        where = Whereabouts(
            self._config, self._state, workdir.backend, None if workdir.is_here else f"submitit/{array}"
        )
        folder = self._store(where, dict(zip(ids, submissions, strict=True)))
        where.save(self._folder, array)
        jobs = [self._job(template, parameters, folder, *each) for each in zip(ids, submissions, strict=True)]
        if where.remote_folder:
            jobs = [replace(job, cwd=folder) for job in jobs]
        loop.run(following(where).submit(parameters.script(self._python), jobs))
        return [AsyncrunnerJob(self._folder, each, tasks=range(parameters.tasks)) for each in ids]

    def _probe(self, given: dict[str, Any]) -> Job:
        """A dummy job with the fields that decide where the real ones go."""
        tool = given.get("tool") or given.get("name")
        return Job(command="true", backend=self._on, destination=given.get("destination"), tool=tool)

    def _store(self, where: Whereabouts, submissions: dict[str, DelayedSubmission]) -> str:
        """Returns the folder as the nodes see it."""
        to_send = {}
        for job_id, submission in submissions.items():
            path = JobPaths(self._folder, job_id).submitted_pickle
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickled := cloudpickle.dumps(submission))
            if where.remote_folder:
                to_send[path.name] = pickled
        return loop.run(following(where).send(where, to_send)) if to_send else str(self._folder)

    def _job(
        self, template: Job, parameters: Parameters, folder: str, job_id: str, submission: DelayedSubmission
    ) -> Job:
        first, *others = (JobPaths(folder, job_id, task) for task in range(parameters.tasks))
        return replace(
            template,
            name=job_id,
            tool=template.tool or tool_of(submission.function),
            command=["submitit", folder, PYTHON],
            stdout=_literal(first.stdout),
            stderr=_literal(first.stdout if parameters.merges_logs else first.stderr),
            scan=[str(paths.stderr) for paths in others],
            resubmit=(template.resubmit or []) + (self._rules() if is_checkpointable(submission) else []),
        )

    def _rules(self) -> list[Rule]:
        """A callable that checkpoints goes on at the same size, which is often the most that a site allows."""
        again = "walltime_reached and certain"  # it is only probable when `checkpoint` has declined to go on
        return [
            Rule(condition="cause == 'preempted'", times=_PREEMPTIONS),
            *([Rule(condition=again, times=self._max_num_timeout)] if self._max_num_timeout else []),
            Rule(condition="walltime_reached", action="fail"),
        ]


def _literal(path: Path) -> str:
    """Escapes %, since the name of a script's log is a pattern."""
    return str(path).replace("%", "%%")
