"""Which of our jobs is making a Snakemake job's outputs. It is how a run takes up the jobs of one that was killed.

A claim is written before the submission, and removed once Snakemake has dealt with the result. Each member of a group
has its own, since the next run may group them otherwise.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from asyncrunner.model.placement import digest
from asyncrunner.snakemake.resources import members

FOLDER = Path(".snakemake/asyncrunner")


class Claim(msgspec.Struct, frozen=True):
    name: str
    token: str  # among the job's labels, so that an earlier run of it is not taken for this one
    recipe: str
    inputs: dict[str, int | None]  # when each was last changed


class Claims:
    def __init__(self, persistence: Any) -> None:
        self._persistence = persistence
        self._folder = FOLDER.absolute()
        self._folder.mkdir(parents=True, exist_ok=True)

    def make(self, job: Any, name: str, token: str) -> None:
        outside = set(job.input)  # of a group, what it does not make itself
        for member in members(job):
            inputs = {str(path): _changed_at(path) for path in member.input if path in outside}
            self._file(member).write_bytes(msgspec.json.encode(Claim(name, token, self._recipe(member), inputs)))

    def release(self, job: Any) -> None:
        for member in members(job):
            self._file(member).unlink(missing_ok=True)

    def names(self, job: Any) -> set[str]:
        """Of the jobs that may still be writing its outputs."""
        return {claim.name for member in members(job) if (claim := self._read(member))}

    def standing(self, job: Any) -> Claim | None:
        """If one job has claimed all its members, and they would be made now as they were then."""
        claims = [self._read(member) for member in members(job)]
        for member, claim in zip(members(job), claims, strict=True):
            if not (claim and claims[0] and claim.token == claims[0].token and claim.recipe == self._recipe(member)):
                return None
            if any(_changed_at(path) != then for path, then in claim.inputs.items()):
                return None
        return claims[0]

    def _read(self, member: Any) -> Claim | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):  # cut short by a kill, so before its submission
            return msgspec.json.decode(self._file(member).read_bytes(), type=Claim)
        return None

    def _file(self, member: Any) -> Path:
        return self._folder / f"{identity(member)}.json"

    def _recipe(self, member: Any) -> str:
        """What Snakemake itself compares, to tell whether a finished job must run again."""
        known = self._persistence
        parts = (
            known._code(member.rule),
            known._params(member),
            known._input(member),
            known._software_stack_hash(member),
        )
        return digest(ascii(parts))


def identity(job: Any) -> str:
    """Two runs in one folder may have the same rule and wildcards, but never the same outputs."""
    described = (
        (each.rule.name, sorted(each.wildcards_dict.items()), list(map(str, each.output))) for each in members(job)
    )
    return digest(ascii(sorted(described)))


def _changed_at(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
