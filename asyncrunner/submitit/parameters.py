"""From submitit's parameters to a job's fields, and to the script that starts its tasks."""

import math
import shlex
from typing import Any

from asyncrunner.model.errors import InputError, under
from asyncrunner.sbatch import values
from asyncrunner.submitit.environment import SIGNAL_DELAY, STARTED_AT
from asyncrunner.submitit.executor import JOB_FIELDS

# AutoExecutor's own names, and those of submitit's Slurm executor.
AS_FOR_SLURM = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
AS_FOR_SLURM |= {key: key for key in ("mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "stderr_to_stdout")}
_SIGNAL_DELAY_S = 90  # submitit's default


class Parameters:
    """`for_slurm` counts only on Slurm, as with submitit. Raises InputError."""

    def __init__(self, given: dict[str, Any], for_slurm: dict[str, Any], is_slurm: bool) -> None:
        left = {AS_FOR_SLURM[key]: value for key, value in given.items() if key in AS_FOR_SLURM}
        if is_slurm:
            left |= for_slurm
            left |= {key.replace("-", "_"): value for key, value in left.pop("additional_parameters", {}).items()}
        elif dependency := for_slurm.get("dependency") or for_slurm.get("additional_parameters", {}).get("dependency"):
            left["dependency"] = dependency  # or the job would read what its predecessor has yet to write
        self._is_slurm = is_slurm
        self._setup, self._teardown = left.pop("setup", []), left.pop("teardown", [])
        self._srun_args = list(left.pop("srun_args", []))
        self._signal_delay = int(left.pop("signal_delay_s", _SIGNAL_DELAY_S))
        self.merges_logs = bool(left.pop("stderr_to_stdout", False))
        self.at_once: int | None = left.pop("array_parallelism", None)
        self.tasks = int(left.get("nodes", 1)) * max(1, int(left.get("ntasks_per_node", 1)))
        self._uses_srun = left.pop("use_srun", True) and (self.tasks > 1 or bool(self._srun_args))
        own = {key: value for key, value in given.items() if key in JOB_FIELDS}
        if not isinstance(own.get("params", {}), dict):
            raise InputError('give a dict, as in {"partition": "main"}', "asyncrunner_params")
        fields = self._take_fields(left)
        params = {key: value for key, value in left.items() if is_slurm} | own.pop("params", {})
        self.fields = {key: value for key, value in (fields | own | {"params": params}).items() if value}

    def _take_fields(self, left: dict[str, Any]) -> dict[str, Any]:
        """Removes from `left` the parameters that are Job fields. The rest are sbatch options."""
        gigabytes, gpus = left.pop("mem_gb", None), left.pop("num_gpus", None) or left.pop("gpus_per_node", None)
        fields = {"tool": left.pop("job_name", None), "cores": left.pop("cpus_per_task", None)}
        if gigabytes is not None:
            left.setdefault("mem", f"{math.ceil(gigabytes * 1024)}M")
        for option, field, read in (("mem", "memory", values.size), ("time", "walltime", values.walltime)):
            with under(option):
                if option in left and (amount := read(str(left[option]))):
                    fields[field] = amount
                    del left[option]
        if gpus and self._is_slurm:
            left["gpus_per_node"] = gpus
        elif gpus:
            fields["gpus"] = gpus
        if "dependency" in left:
            dependency = values.Dependency.read(left.pop("dependency"))
            fields["after"] = dependency.after + dependency.corresponding
            if theirs := dependency.for_slurm + ["singleton"] * dependency.is_singleton:
                if not self._is_slurm:
                    raise InputError(f"{theirs[0]!r} needs Slurm; give the ids of asyncrunner's jobs", "dependency")
                left["dependency"] = ",".join(theirs)
        return fields

    def script(self, python: str) -> str:
        srun = shlex.join(["srun", "--unbuffered", "--kill-on-bad-exit=1", *self._srun_args]) if self._uses_srun else ""
        start = f'{srun} {python} -u -m asyncrunner.submitit.node "$@"'.strip()
        ending = ["trap : TERM", start, "status=$?", *self._teardown, "exit $status"]
        return "\n".join(
            [
                "#!/bin/bash",
                f"export SUBMITIT_EXECUTOR=asyncrunner {STARTED_AT}=$(date +%s) {SIGNAL_DELAY}={self._signal_delay}",
                *([] if self._is_slurm else ["unset ${!SLURM_@}  # the submitter's, if that is a job itself"]),
                *self._setup,
                *(ending if self._teardown else [f"exec {start}"]),
                "",
            ]
        )
