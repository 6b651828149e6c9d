"""The executor that submitit loads. Every program that uses submitit does so, so the rest is imported on first use."""

import inspect
import os
from pathlib import Path
from typing import Any

from submitit import AutoExecutor
from submitit.core import core
from submitit.core.utils import DelayedSubmission, FailedSubmissionError

# None may have the name of a parameter of submitit's own executors: given without a prefix, it would become ours.
JOB_FIELDS = frozenset({"destination", "memory", "walltime", "disk", "params", "env", "labels", "tool", "resubmit"})


class AsyncrunnerExecutor(core.Executor):
    """AutoExecutor passes on its `asyncrunner_*` keywords. `python` is a line of shell, as for submitit's Slurm."""

    def __init__(
        self,
        folder: str | Path,
        config: str | os.PathLike[str] | None = None,
        on: str | None = None,
        state: str | os.PathLike[str] = ".asyncrunner",
        python: str | None = None,
        max_num_timeout: int | None = None,
    ) -> None:
        from asyncrunner.submitit.job import AsyncrunnerJob
        from asyncrunner.submitit.submitting import Submitter

        super().__init__(folder)
        self.job_class = AsyncrunnerJob
        for_slurm = _slurm_keywords()
        max_num_timeout = for_slurm.get("max_num_timeout", 3) if max_num_timeout is None else max_num_timeout
        python = python or for_slurm.get("python")
        self._submitter = Submitter(self.folder, config, on, state, python, max_num_timeout)
        self._for_slurm: dict[str, Any] = {}

    @classmethod
    def affinity(cls) -> int:
        """0, so that AutoExecutor picks this executor only when it is named."""
        return 0

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return set(JOB_FIELDS)

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        from asyncrunner.submitit.parameters import AS_FOR_SLURM

        for_slurm = _slurm_keywords()
        # As with submitit, the later call wins, whichever name it uses.
        for shared, own in (*AS_FOR_SLURM.items(), ("mem_gb", "mem")):
            if shared in kwargs:
                self._for_slurm.pop(own, None)
        self._for_slurm |= {AS_FOR_SLURM.get(key, key): value for key, value in for_slurm.items()}
        self.parameters.update(kwargs)

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[core.Job[Any]]:
        from asyncrunner import AsyncrunnerError

        try:
            return list(self._submitter.submit(delayed_submissions, self.parameters, self._for_slurm))
        except AsyncrunnerError as error:
            raise FailedSubmissionError(str(error)) from None


def _slurm_keywords() -> dict[str, Any]:
    """The `slurm_*` keywords of the call to AutoExecutor that is under way, without that prefix.

    It hands a plug-in none of them, and a program that lost its `slurm_partition` would run in the wrong place.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), AutoExecutor):
        frame = frame.f_back
    keywords: dict[str, Any] = frame.f_locals["kwargs"] if frame else {}
    return {key.removeprefix("slurm_"): value for key, value in keywords.items() if key.startswith("slurm_")}
