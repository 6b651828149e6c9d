"""Which of our jobs is making each output. It is how a run takes up the jobs of one that was killed.

A claim is written before the submission, and removed once Snakemake has dealt with the result. It belongs to an output
and not to a job, since the next run may have other rules or groups for the same file.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from asyncrunner.model.placement import digest
from asyncrunner.snakemake.groups import members
from asyncrunner.snakemake.updates import absent_updates

FOLDER = Path(".snakemake/asyncrunner")


class Claim(msgspec.Struct, frozen=True):
    name: str
    token: str  # of one submission. It is among the job's labels, and in Snakemake's mark on each incomplete output
    recipe: str
    sources: dict[str, int | None]  # when each input or script was last changed
    absent: list[str]  # the update() outputs that did not exist before


class Claims:
    def __init__(self, persistence: Any) -> None:
        self._persistence = persistence
        self._folder = FOLDER.absolute()
        self._folder.mkdir(parents=True, exist_ok=True)

    def make(self, job: Any, name: str, token: str) -> None:
        outside = set(job.input)  # for a group, only the inputs that it does not make itself
        for member in members(job):
            paths = [*(str(path) for path in member.input if path in outside), *_script_of(member)]
            sources = {path: _changed_at(path) for path in paths}
            claim = Claim(name, token, self._recipe(member), sources, absent_updates(member))
            for file in self._files(member):
                file.write_bytes(msgspec.json.encode(claim))

    def release(self, job: Any) -> None:
        for member in members(job):
            for file in self._files(member):
                file.unlink(missing_ok=True)

    def on(self, job: Any) -> list[Claim]:
        """The claims on the job's outputs. The jobs that made those claims may still be writing."""
        return [claim for member in members(job) for claim in map(_read, self._files(member)) if claim]

    def standing(self, job: Any) -> Claim | None:
        """The claim of an earlier job that can be taken up.

        That job must have claimed all the outputs, nothing else may have made one since, and it must be up to date.
        """
        first = next(iter(self.on(job)), None)
        for member in members(job) if first else ():
            for claim in map(_read, self._files(member)):
                if not (claim and first and claim.token == first.token and claim.recipe == self._recipe(member)):
                    return None
            if not claim or any(_changed_at(path) != then for path, then in claim.sources.items()):
                return None
            if not all(self.is_marked(path, claim) for path in member.output):
                return None
        return first

    def is_marked(self, output: Any, claim: Claim) -> bool:
        """Whether the output is marked incomplete for that submission. Any other run of the rule changes the mark."""
        return bool(self._persistence.external_jobids(SimpleNamespace(output=[output])) == [claim.token])

    def _files(self, member: Any) -> list[Path]:
        keys = [digest(ascii(os.path.normpath(path))) for path in member.output] or [identity(member)]
        return [self._folder / f"{key}.json" for key in keys]

    def _recipe(self, member: Any) -> str:
        """A hash of all that Snakemake itself compares to tell whether a finished job must run again."""
        known, rule = self._persistence, member.rule
        code = known._code(rule), str(rule.script), str(rule.notebook), str(rule.wrapper)
        compared = known._params(member), known._input(member), known._software_stack_hash(member)
        return digest(ascii((identity(member), code, compared)))


def identity(job: Any) -> str:
    """Two runs in one folder may have the same rule and wildcards, but never the same outputs."""
    described = (
        (each.rule.name, sorted(each.wildcards_dict.items()), list(map(str, each.output))) for each in members(job)
    )
    return digest(ascii(sorted(described)))


def _read(file: Path) -> Claim | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):  # cut short by a kill, so before its submission
        return msgspec.json.decode(file.read_bytes(), type=Claim)
    return None


def _script_of(member: Any) -> Iterator[str]:
    if script := member.rule.script or member.rule.notebook:
        yield str(member._path_to_source_file(script).get_path_or_uri(secret_free=True))


def _changed_at(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
