"""What Snakemake loads. It does so at every start, on the nodes too, so the rest is imported on first use."""

import shlex
import sys
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecMode, ExecutorSettingsBase, SharedFSUsage

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # they go in the job's `env`, which no listing shows
    auto_deploy_default_storage_provider=False,
)


def _setting(help: str, metavar: str) -> Any:
    return field(default=None, metadata={"help": help, "metavar": metavar})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    """The --asyncrunner-* options. Snakemake understands `Optional[str]`, but not `str | None`."""

    config: Optional[str] = _setting("asyncrunner's config file. Default: asyncrunner.yaml.", "FILE")  # noqa: UP045
    on: Optional[str] = _setting("Where to run: slurm, htcondor, local or a backend's name.", "BACKEND")  # noqa: UP045
    state: Optional[str] = _setting("The state folder. Default: .asyncrunner in the working folder.", "DIR")  # noqa: UP045


class Executor(RealExecutor):  # type: ignore[misc]
    """Not a RemoteExecutor, which does its own polling, and whose jobs need a folder that is removed when it exits."""

    def __post_init__(self) -> None:
        from asyncrunner.snakemake.run import Run

        self._run = Run(self)

    def run_jobs(self, jobs: list[Any]) -> None:
        self._run.start(jobs)

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def handle_job_success(self, job: Any) -> None:
        self._run.release(job)

    def handle_job_error(self, job: Any) -> None:
        self._run.release(job)

    def cancel(self) -> None:
        self._run.cancel()
        self.shutdown()

    def shutdown(self) -> None:
        self._run.close()

    @property
    def cores(self) -> int | str:
        cores: int | None = self.workflow.resource_settings.cores
        return "all" if cores in (None, sys.maxsize) else cores

    def get_job_args(self, job: Any) -> str:
        """So that one script serves all the jobs of a run. Each has `own_args` as its command."""
        return '"$@"'

    def own_args(self, job: Any) -> str:
        # With all cores, a group would run as many members at once as the node has, whatever was allocated.
        return str(super().get_job_args(job, cores=job.threads if job.is_group() else self.cores))

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        """Snakemake goes on with `-m snakemake` and its arguments, which node.py then gets."""
        is_shared = SharedFSUsage.SOFTWARE_DEPLOYMENT in self.workflow.storage_settings.shared_fs_usage
        return f"exec {shlex.quote(sys.executable) if is_shared else 'python'} -m asyncrunner.snakemake.node"
