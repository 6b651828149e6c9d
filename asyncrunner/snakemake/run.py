"""One run of Snakemake: it takes up or submits each job, and reports how it ended."""

import os
import re
import secrets
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace
from snakemake.io import is_flagged
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from asyncrunner import AsyncrunnerError, Config, InputError, Job, JobRecord
from asyncrunner.handover.place import Place
from asyncrunner.model.folder_files import DEFAULT_CONFIGS, DEFAULT_STATE
from asyncrunner.model.printable import printable
from asyncrunner.model.state import ENDED_STATES, LIVE_STATES
from asyncrunner.snakemake import jobs
from asyncrunner.snakemake.claims import Claims, identity
from asyncrunner.snakemake.resources import members
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.detached import DetachedJobs
from asyncrunner.synchronous.follower import failure_in_words

if TYPE_CHECKING:
    from asyncrunner.snakemake.plugin import Executor

T = TypeVar("T")

_INDENT = "\n      "  # under the `message:` of Snakemake's report
_NO_SUCH_NODE = re.compile("Temporary disk specification|Requested node configuration|BadConstraints")  # Slurm's words


class Run:
    """Snakemake's thread calls its public methods, and the shared event loop calls `_end`."""

    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self._workflow: Any = executor.workflow
        self._logger: Any = executor.logger
        settings, started_in = self._workflow.executor_settings, self._workflow.workdir_init
        self._backend: str | None = settings.on
        config = _find_config(settings.config, started_in)
        self._check_can_run(config)
        state = _absolute(settings.state, started_in) if settings.state else os.path.abspath(DEFAULT_STATE)
        self._claims = Claims(self._workflow.persistence)
        self._waiting: dict[str, list[Any]] = defaultdict(list)  # Snakemake's jobs, by the name of ours
        self._has_tmp_disk = True
        self._script = ""
        with _as_workflow_error():
            self._config = Config.load(config) if config else Config()
            self._jobs = DetachedJobs(config, Place.from_here(state, started_in), state, self._end, self._give_up)
            loop.run(self._jobs.open(to_submit=True))

    def _check_can_run(self, config: str | None) -> None:
        if not (config or self._backend):
            raise WorkflowError(
                "asyncrunner does not know where to run the jobs; add `--asyncrunner-on slurm` (or htcondor, or "
                "local), or give a config as asyncrunner.yaml or with --asyncrunner-config"
            )
        if self._workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError(
                "with asyncrunner, Snakemake must stay to hear of each job; leave out --immediate-submit"
            )
        if not self._workflow.storage_settings.assume_common_workdir:
            raise WorkflowError("with asyncrunner, the nodes must see the working folder; leave out --shared-fs-usage")

    def start(self, ready: list[Any]) -> None:
        new: dict[str, tuple[Any, Job]] = {}
        self._script = self._script or jobs.script_for(ready[0], self._executor)
        for job in ready:
            self._executor.run_job_pre(job)
            try:
                if not self._take_up(job):
                    name = self._free_name(job, new)
                    new[name] = job, self._job_for(job, name)
            except InputError as error:
                self._fail(job, None, f"asyncrunner cannot submit it: {printable(str(error))}")
        self._stop_earlier({name for job, _ in new.values() for name in self._claims.names(job)} | new.keys())
        for name, (job, ours) in new.items():
            self._claims.make(job, name, ours.labels[jobs.TOKEN])
            self._await(job, name)
        if new:
            _run(self._jobs.submit(self._script, [ours for _, ours in new.values()]))

    def release(self, job: Any) -> None:
        self._claims.release(job)
        jobs.inputs_file(job).unlink(missing_ok=True)

    def cancel(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        records = _run(self._jobs.cancel(list(waiting)))
        if left := sum(record.state not in ENDED_STATES for record in records):
            self._logger.warning(f"The scheduler has not yet ended {left} of the jobs. Their cancellation stands.")

    def close(self) -> None:
        loop.run(self._jobs.close())

    def _take_up(self, job: Any) -> bool:
        """A job of a run that was killed. It may have succeeded since."""
        claim = self._claims.standing(job)
        record = claim and _run(self._jobs.find(claim.name))
        if not (claim and record and record.job.labels.get(jobs.TOKEN) == claim.token):
            return False
        if record.state not in LIVE_STATES and not (record.state == "succeeded" and self._may_keep_outputs(job)):
            return False
        self._logger.info(f"Taking up asyncrunner job {printable(record.name)}, which an earlier run submitted.")
        self._await(job, record.name)
        _run(self._jobs.follow(record.name))
        return True

    def _may_keep_outputs(self, job: Any) -> bool:
        asked = self._workflow.dag_settings
        if asked.forceall or asked.forcetargets or asked.forcerun:
            return False
        needed = [path for member in members(job) for path in member.output if path in job.output or not _passes(path)]
        return all(self._workflow.async_run(path.exists()) for path in needed)

    def _free_name(self, job: Any, taken: dict[str, Any]) -> str:
        plain, longer = jobs.names_for(job)
        record = _run(self._jobs.find(plain))
        is_anothers = plain in taken or (record and record.job.labels.get(jobs.IDENTITY) != identity(job))
        return longer if is_anothers else plain

    def _job_for(self, job: Any, name: str) -> Job:
        ours = jobs.job_for(job, self._executor, self._config, self._backend)
        labels = {jobs.IDENTITY: identity(job), jobs.TOKEN: secrets.token_hex(6)}
        return replace(ours, name=name, labels=labels, disk=ours.disk if self._has_tmp_disk else None)

    def _stop_earlier(self, names: set[str]) -> None:
        """They would write the same outputs, from what has changed since."""
        records = [_run(self._jobs.find(name)) for name in names]
        while live := [record.name for record in records if record and record.state not in ENDED_STATES]:
            self._logger.info(f"Cancelling jobs of an earlier run that are out of date: {printable(', '.join(live))}")
            records = list(_run(self._jobs.cancel(live)))

    def _await(self, job: Any, name: str) -> None:
        """Its outputs are marked as incomplete before it can write any."""
        self._executor.report_job_submission(SubmittedJobInfo(job, name))
        self._waiting[name].append(job)

    def _end(self, record: JobRecord) -> None:
        if record.job.disk and _NO_SUCH_NODE.search(record.reason or "") and record.name in self._waiting:
            loop.start(self._submit_without_disk(record.job))
            return
        for job in self._waiting.pop(record.name, []):
            if record.state == "succeeded":
                self._executor.report_job_success(SubmittedJobInfo(job, record.name))
            else:
                self._fail(job, record.name, failure_in_words(record, self._jobs.place).replace("\n", _INDENT))

    async def _submit_without_disk(self, refused: Job) -> None:
        """Most clusters declare no local disk. Snakemake's Slurm plug-in asks for none, so its Snakefiles run there."""
        if self._has_tmp_disk:
            self._logger.warning("Slurm has no node for a job with disk_mb, so from now on it is asked for no disk.")
        self._has_tmp_disk = False
        try:
            await self._jobs.submit(self._script, [replace(refused, disk=None)])
        except Exception as error:
            self._give_up(error)

    def _fail(self, job: Any, name: str | None, why: str) -> None:
        if job.is_group():  # for which Snakemake shows no message
            self._logger.error(why)
        self._executor.report_job_error(SubmittedJobInfo(job, name), why)

    def _give_up(self, error: Exception) -> None:
        is_ours = isinstance(error, AsyncrunnerError)
        self._workflow.scheduler.executor_error_callback(WorkflowError(f"asyncrunner: {error}") if is_ours else error)


def _passes(path: Any) -> bool:
    """From one member of a group to the next, and then goes."""
    return any(is_flagged(path, flag) for flag in ("temp", "pipe", "service"))


def _find_config(given: str | None, started_in: str) -> str | None:
    """Snakemake has moved to its working folder by now."""
    if given:
        return _absolute(given, started_in)
    usual = (os.path.join(folder, name) for folder in (started_in, os.getcwd()) for name in DEFAULT_CONFIGS)
    return next(filter(os.path.lexists, usual), None)


def _absolute(path: str, folder: str) -> str:
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    with _as_workflow_error():
        return loop.run(coroutine)


@contextmanager
def _as_workflow_error() -> Iterator[None]:
    """Which Snakemake shows without a traceback."""
    try:
        yield
    except AsyncrunnerError as error:
        raise WorkflowError(f"asyncrunner: {printable(str(error))}") from None
