"""One call of sbatch: a script, its arguments, and the options from all three places."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from typing import Self

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.model.script import MAX_SCRIPT
from asyncrunner.sbatch import directives, options
from asyncrunner.sbatch.options import Options

_IS_SCRIPT = re.compile(rb"\A\s*#!\s*/|^#SBATCH", re.M)
_FIRST_LOOK = 64 * 1024


class Call(Struct, frozen=True, kw_only=True):
    path: str  # as typed. `wrap` for --wrap, and `sbatch` for standard input, which are also sbatch's names for those
    text: bytes
    arguments: list[str]
    options: Options
    environment: dict[str, str]
    is_for_slurm: bool  # and not just any script
    warnings: list[str]

    @classmethod
    def read(
        cls,
        path: str,
        text: bytes,
        arguments: Sequence[str],
        given: Options,
        environment: Mapping[str, str],
        is_for_slurm: bool = True,
    ) -> Self:
        """`given`, the command line's options, override SBATCH_* variables, which override the script's.

        Raises InputError.
        """
        text = _as_on_unix(text)
        has_directives = any(map(directives.DIRECTIVE.match, os.fsdecode(text).split("\n")))
        inherited = options.from_variables(environment) if is_for_slurm or has_directives else {}
        written, warnings = directives.read(os.fsdecode(text), path, "ignore-pbs" in inherited | given)
        try:
            chosen = options.merged(written, inherited, given)
        except InputError as error:
            raise InputError(error.problem, file=path) from None
        if is_for_slurm or has_directives:
            warnings += directives.check_commands(os.fsdecode(text), path, "no-requeue" not in chosen)
        text = text.lstrip()
        return cls(
            path=path,
            text=b"#!/bin/bash\n" + text if has_directives and not text.startswith(b"#!") else text,
            arguments=list(arguments),
            options=chosen,
            environment=dict(environment),
            is_for_slurm=is_for_slurm or has_directives,
            warnings=warnings,
        )

    def value(self, option: str) -> str | None:
        value = self.options.get(option)
        return None if value is True else value or None

    @property
    def job_name(self) -> str:
        """The job's name in Slurm."""
        return self.value("job-name") or os.path.basename(self.path)

    @property
    def name(self) -> str:
        """The job's name in asyncrunner, made so that `--dependency` can take it and cannot mistake it for an id."""
        name = re.sub(r"[\s:,?]+", "-", self.value("job-name") or os.path.splitext(self.job_name)[0])
        return f"job{name}" if re.fullmatch(r"[\d_+]*|singleton|-.*", name) else name


def is_script(path: str) -> bool:
    """Whether it has a #! or #SBATCH lines. A pipe is not looked into, since that would use it up."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return bool(_IS_SCRIPT.search(_as_on_unix(file.read(_FIRST_LOOK))))


def read_script(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SCRIPT + 1)
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror}); check the path", file=path) from None


def _as_on_unix(text: bytes) -> bytes:
    """sbatch refuses what an editor on Windows saves, and bash would misread it."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return text.replace(b"\r", b"\n") if b"\r" in text.partition(b"\n")[0] else text
