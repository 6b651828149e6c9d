"""One run of Snakemake: it takes up or submits each job, and reports how it ended."""

import os
import re
import secrets
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from snakemake.io import is_flagged
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from asyncrunner import AsyncrunnerError, Config, InputError, Job, JobRecord
from asyncrunner.handover.place import Place
from asyncrunner.model.folder_files import DEFAULT_CONFIGS, DEFAULT_STATE
from asyncrunner.model.printable import printable
from asyncrunner.model.state import ENDED_STATES, LIVE_STATES
from asyncrunner.snakemake import jobs, updates
from asyncrunner.snakemake.claims import Claims, identity
from asyncrunner.snakemake.groups import members
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.detached import DetachedJobs
from asyncrunner.synchronous.follower import failure_in_words

if TYPE_CHECKING:
    from asyncrunner.snakemake.plugin import Executor


_INDENT = "\n      "  # under the `message:` of Snakemake's report
_NO_SUCH_NODE = re.compile("Temporary disk specification|Requested node configuration|BadConstraints")  # Slurm's words


class Run:
    """Snakemake's thread calls its public methods, and the shared event loop calls `_end`."""

    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self._workflow: Any = executor.workflow
        self._logger: Any = executor.logger
        settings, started_in = self._workflow.executor_settings, self._workflow.rundir
        self._backend: str | None = settings.on
        config = _find_config(settings.config, started_in)
        self._check_can_run(config)
        state = _absolute(settings.state, started_in) if settings.state else os.path.abspath(DEFAULT_STATE)
        self._claims = Claims(self._workflow.persistence)
        self._waiting: dict[str, list[Any]] = defaultdict(list)  # Snakemake's jobs, by the name of ours
        self._has_tmp_disk = True
        self._script = ""
        try:
            self._config = Config.load(config) if config else Config()
            self._jobs = DetachedJobs(config, Place.from_here(state, started_in), state, self._end, self._give_up)
            loop.run(self._jobs.open(to_submit=True))
        except AsyncrunnerError as error:
            raise _for_snakemake(error) from None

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
        self._script = self._script or jobs.script_for(ready[0], self._executor)
        for job in ready:
            self._executor.run_job_pre(job)
        try:
            self._submit([job for job in ready if not self._take_up(job)])
        except AsyncrunnerError as error:
            self._give_up(error)

    def _submit(self, ready: list[Any]) -> None:
        named: dict[str, Any] = {}
        for job in ready:
            named[self._free_name(job, named)] = job
        self._stop_earlier({claim.name for job in ready for claim in self._claims.on(job)} | named.keys())
        new = []
        for name, job in named.items():
            self._undo_earlier_updates(job)
            try:
                ours = jobs.job_for(job, self._executor, self._config, self._backend, token := secrets.token_hex(6))
            except InputError as error:
                self._fail(job, None, f"asyncrunner cannot submit it: {printable(str(error))}")
                continue
            self._claims.make(job, name, token)
            self._await(job, name, token)
            new.append(replace(ours, name=name, disk=ours.disk if self._has_tmp_disk else None))
        if new:
            loop.run(self._jobs.submit(self._script, new))

    def release(self, job: Any) -> None:
        self._claims.release(job)
        jobs.inputs_file(job).unlink(missing_ok=True)

    def cancel(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        not_taken_up = {claim.name for job in self._workflow.dag.needrun_jobs() for claim in self._claims.on(job)}
        records = loop.run(self._jobs.cancel(waiting.keys() | not_taken_up))
        if left := sum(record.state not in ENDED_STATES for record in records):
            self._logger.warning(f"The scheduler has not yet ended {left} of the jobs. Their cancellation stands.")

    def close(self) -> None:
        loop.run(self._jobs.close())

    def _take_up(self, job: Any) -> bool:
        """Follows the job that a killed run submitted, if it is still valid. It may have succeeded since."""
        claim = self._claims.standing(job)
        record = claim and loop.run(self._jobs.find(claim.name))
        if not (claim and record and record.job.labels.get(jobs.TOKEN) == claim.token):
            return False
        if record.state not in LIVE_STATES and not (record.state == "succeeded" and self._may_keep_outputs(job)):
            return False
        self._logger.info(f"Taking up asyncrunner job {printable(record.name)}, which an earlier run submitted.")
        self._await(job, record.name, claim.token)
        loop.run(self._jobs.follow(record.name))
        return True

    def _may_keep_outputs(self, job: Any) -> bool:
        asked = self._workflow.dag_settings
        if asked.forceall or asked.forcetargets or asked.forcerun:
            return False
        needed = [
            path
            for member in members(job)
            for path in member.output
            if path in job.output or not _is_intermediate(path)
        ]
        return all(self._workflow.async_run(path.exists()) for path in needed)

    def _free_name(self, job: Any, taken: dict[str, Any]) -> str:
        plain, longer = jobs.names_for(job)
        record = loop.run(self._jobs.find(plain))
        is_anothers = plain in taken or (record and record.job.labels.get(jobs.IDENTITY) != identity(job))
        return longer if is_anothers else plain

    def _undo_earlier_updates(self, job: Any) -> None:
        """Restores the update() outputs of a job whose end Snakemake never saw. Any other backup is out of date."""
        persistence, claims = self._workflow.persistence, self._claims.on(job)
        for path in updates.updates(job):
            claim = next((each for each in claims if self._claims.is_marked(path, each)), None)
            if claim:
                updates.undo(path, persistence, was_absent=path in claim.absent)
            persistence.cleanup_backup(Path(path))

    def _stop_earlier(self, names: set[str]) -> None:
        """Cancels an earlier run's jobs, which would write the same outputs from outdated inputs or code."""
        records = [loop.run(self._jobs.find(name)) for name in names]
        while live := [record.name for record in records if record and record.state not in ENDED_STATES]:
            self._logger.info(f"Cancelling jobs of an earlier run that are out of date: {printable(', '.join(live))}")
            records = list(loop.run(self._jobs.cancel(live)))

    def _await(self, job: Any, name: str, token: str) -> None:
        """Registers the job before it is submitted, so that its outputs are marked incomplete before it can write."""
        self._executor.report_job_submission(SubmittedJobInfo(job, token))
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
        absent = {path for claim in self._claims.on(job) for path in claim.absent}
        for path in set(updates.updates(job)) - absent:
            updates.keep_if_untouched(path, self._workflow.persistence)
        if job.is_group():  # for which Snakemake shows no message
            self._logger.error(why)
        self._executor.report_job_error(SubmittedJobInfo(job, name), why)

    def _give_up(self, error: Exception) -> None:
        """Snakemake ends, and leaves the jobs to its next run."""
        self._workflow.scheduler.executor_error_callback(_for_snakemake(error))


def _for_snakemake(error: Exception) -> Exception:
    """Wraps our errors in WorkflowError, which Snakemake shows without a traceback."""
    if not isinstance(error, AsyncrunnerError):
        return error
    shown: Exception = WorkflowError(
        f"asyncrunner: {printable(str(error))}".replace("`--state", "`--asyncrunner-state")
    )
    return shown


def _is_intermediate(path: Any) -> bool:
    """Whether the file only passes from one member of a group to the next, and is then removed."""
    return any(is_flagged(path, flag) for flag in ("temp", "pipe", "service"))


def _find_config(given: str | None, started_in: str) -> str | None:
    """Snakemake has moved to its working folder by now."""
    if given:
        return _absolute(given, started_in)
    usual = (os.path.join(folder, name) for folder in (started_in, os.getcwd()) for name in DEFAULT_CONFIGS)
    return next(filter(os.path.lexists, usual), None)


def _absolute(path: str, folder: str) -> str:
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))
