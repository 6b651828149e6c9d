"""What a job_conf says, whichever form it has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct

from asyncrunner.config.galaxy.entries import EnvEntry, Resubmit
from asyncrunner.config.galaxy.params import TYPE_OF_RUNNER
from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.model.errors import InputError
from asyncrunner.model.records import Problem

Severity = Literal["error", "warning"]
DYNAMIC_RUNNERS = ("dynamic", "dynamic_tpv")


class Runner(Struct, frozen=True):
    """A runner plug-in that the job_conf loads."""

    load: str
    params: dict[str, Any]

    @property
    def module(self) -> str:
        """The module's name if it is a stock runner, as in `slurm` or `cli`."""
        return re.sub(r"^galaxy\.jobs\.runners\.|:.*", "", self.load)

    @property
    def backend_type(self) -> str | None:
        """The matching type of backend, if it is a stock runner for a scheduler that we support."""
        return TYPE_OF_RUNNER.get(self.module)


class Environment(Struct, kw_only=True):
    """A destination, which Galaxy's YAML calls an environment."""

    id: str
    keys: Keys
    runner: str
    tags: list[str]
    params: dict[str, Any]
    env: list[EnvEntry] = []
    rules: dict[int, Resubmit] = {}  # by position; one that cannot be read leaves a gap

    @property
    def is_dynamic(self) -> bool:
        return self.runner in DYNAMIC_RUNNERS

    @property
    def subject(self) -> str:
        return f"destination {self.id!r}"


class ToolMapping(Struct, frozen=True, kw_only=True):
    """An entry under `tools`, which sends a tool or a class of tools to a destination."""

    keys: Keys
    name: str
    is_class: bool
    target: str | None


class JobConf(Struct, kw_only=True):
    """All that was read from a job_conf, with the problems found so far."""

    file: TextFile
    is_xml: bool
    runners: dict[str, Runner] = {}
    rules_module: str = "galaxy.jobs.rules"
    environments: dict[str, Environment] = {}
    default: str | None = None
    tools: list[ToolMapping] = []
    limits: list[str] = []  # their types
    problems: list[Problem] = []

    def members(self, target: str) -> list[Environment]:
        """The destination with that id, and those with that tag."""
        return [each for each in self.environments.values() if target == each.id or target in each.tags]

    def note(self, severity: Severity, keys: Keys, message: str) -> None:
        problem = Problem(severity=severity, file=self.file.name, line=self.file.line_of(keys), message=message)
        self.problems.append(problem)

    @contextmanager
    def noting(self, keys: Keys, subject: str, severity: Severity = "error") -> Iterator[None]:
        """An input error raised inside becomes a problem, and the reading goes on."""
        try:
            yield
        except InputError as error:
            self.note(severity, (*keys, *error.keys), f"{subject}: {error}")
