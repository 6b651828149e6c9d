"""Runs one task of a submitit job:  python -m asyncrunner.submitit.node FOLDER SUBMITTERS_PYTHON"""

import os
import sys
from pathlib import Path

from submitit.core.submission import process_job
from submitit.core.utils import JobPaths

from asyncrunner.submitit.environment import AsyncrunnerJobEnvironment

PYTHON = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"


def main(folder: str, submitters_python: str) -> None:
    if submitters_python != PYTHON:
        problem = f"the Python on the node, {sys.executable}, is {PYTHON}, and cannot run a function from"
        sys.exit(f"error: {problem} {submitters_python}; give AutoExecutor an `asyncrunner_python` of that version")
    environment = AsyncrunnerJobEnvironment()
    paths = JobPaths(folder, environment.job_id, environment.global_rank)
    _clear_earlier_attempt(paths)
    if paths.task_id:  # the first task has the job's own logs
        for stream, path in ((1, paths.stdout), (2, paths.stderr)):
            with open(path, "w") as log:
                os.dup2(log.fileno(), stream)
    try:
        process_job(folder)
    except SystemExit as exit:
        if not exit.code:
            sys.exit("error: the function called sys.exit, so it has no result; return one instead")
        raise


def _clear_earlier_attempt(paths: JobPaths) -> None:
    """submitit refuses to save a file while a half-written one is there."""
    for path in (paths.result_pickle, f"{paths.result_pickle}.save_tmp", f"{paths.submitted_pickle}.save_tmp"):
        Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
