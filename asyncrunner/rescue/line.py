"""An sbatch line as accounting keeps it: its words joined by spaces, so that `a b` and `"a b"` look the same."""

import posixpath
import re

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.sbatch.options import Options, from_words

WRAP = re.compile(r" --wrap?[ =]")
_WRAPPED = b"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n"
_LOST = "accounting keeps the sbatch line without its quotes"
_VOUCH = "If no word of it had a space, add --unquoted; otherwise submit it again with `asyncrunner sbatch`"


class Line(Struct, frozen=True):
    options: Options
    script: str | None = None  # as typed. None with --wrap, or if it came on standard input
    arguments: list[str] = []
    wrapped: bytes | None = None  # the script that sbatch made of --wrap


def is_sbatch_line(line: str) -> bool:
    return posixpath.basename(line.partition(" ")[0]).startswith("sbatch")


def read(line: str, job_name: str, stored: bytes | None, unquoted: bool) -> Line:
    """`stored` is Slurm's copy of the script. Raises InputError if the line can be read in two ways."""
    if not is_sbatch_line(line):
        raise InputError(f"it was started by `{line.partition(' ')[0]}` and not by sbatch, so it has no script")
    if "\ufffd" in line:
        raise InputError("its sbatch line is not UTF-8; submit it again yourself")
    plain, wrapped = _without_wrap(line, job_name, stored)
    words = words_of(plain, job_name)
    if "" in words:
        raise InputError(f"{_LOST}, and `{line}` had an empty word or spaces within one; submit it again yourself")
    options, rest = from_words(words)
    if wrapped and rest:
        raise InputError(f"{_LOST}, and {rest[0]!r} must have been part of an option; submit it again yourself")
    if len(rest) > 2 and not unquoted:
        raise InputError(f"{_LOST}, so `{' '.join(rest[1:])}` may be {len(rest) - 1} arguments or fewer. {_VOUCH}")
    exported = str(options.get("export", ""))
    if "=" in exported and not words[len(words) - len(rest) - 1].endswith(exported) and not unquoted:
        raise InputError(f"{_LOST}, so the options after `--export={exported}` may be part of its value. {_VOUCH}")
    return Line(options, rest[0] if rest else None, rest[1:], wrapped)


def words_of(line: str, job_name: str) -> list[str]:
    """Splits the line at spaces, except in the job's name, which Slurm also stores separately."""
    named = rf"(?<= )(-J ?|--job-name[ =]){re.escape(job_name)}(?= |$)"
    line = re.sub(named, lambda match: match[1] + job_name.replace(" ", "\0"), line, count=1)
    return [word.replace("\0", " ") for word in line.split(" ")[1:]]


def _without_wrap(line: str, job_name: str, stored: bytes | None) -> tuple[str, bytes | None]:
    if not (match := WRAP.search(line)) or (stored and not stored.startswith(_WRAPPED)):
        return line, None
    before, after = line[: match.start()], line[match.end() :]
    if stored:
        command = stored.removeprefix(_WRAPPED).removesuffix(b"\n").decode(errors="replace")
        if not f"{after} ".startswith(f"{command} "):
            raise InputError("its sbatch line does not match the script that Slurm has kept; submit it again yourself")
        return before + after.removeprefix(command), stored
    if from_words(words_of(before, job_name))[1]:  # so it is an argument of a script
        return line, None
    if " -" in after:
        raise InputError(
            f"{_LOST}, so options in `--wrap {after}` may be sbatch's or the command's; "
            "submit it again with `asyncrunner sbatch`"
        )
    return before, _WRAPPED + f"{after}\n".encode()
