"""What the front ends for Python functions share: their settings, a function's tool, and where its pickles go."""

import functools
import os
from typing import Any

from asyncrunner import Config, Job, Workdir
from asyncrunner.model.errors import of_one_job, under
from asyncrunner.model.folder_files import find_config


def absolute(path: str | os.PathLike[str]) -> str:
    """A program may change its folder later."""
    return os.path.abspath(os.path.expanduser(path))


def absolute_config(given: str | os.PathLike[str] | None) -> str | None:
    path = find_config(os.fspath(given) if given else None)
    return path and absolute(path)


def workdir_for(config: Config, job: Job) -> Workdir:
    """The Workdir of the job's one backend. The caller must confine the job to that backend, which has its pickles."""
    with of_one_job():
        [(_, routes)] = config.preview([job])
    backends = {route.backend for route in routes}
    with under("on"):
        return Workdir(config, backends.pop() if len(backends) == 1 else job.backend)


def tool_of(function: Any) -> str:
    """Lambdas are told apart by where they are written, since each may need its own amount of memory."""
    while isinstance(function, functools.partial):
        function = function.func
    own = getattr(function, "__qualname__", None)
    name = (own if isinstance(own, str) else type(function).__qualname__).rpartition("<locals>.")[2]
    if name.endswith("<lambda>") and hasattr(function, "__code__"):
        file = os.path.splitext(os.path.basename(function.__code__.co_filename))[0].strip("<>")
        return f"lambda.{file}.{function.__code__.co_firstlineno}"
    return name
