"""The names of jobs that were given none, and a command as one line."""

import re
import shlex
import unicodedata

from asyncrunner.model.placement import digest
from asyncrunner.model.spec import Job

# The job's identity, and its place among the jobs of its submission that have the same.
GENERATED_NAME = re.compile(r"([0-9a-f]{12})-([1-9][0-9]*)")
GAP = "..."  # in a display name, for a part of the command that is left out


def identity(job: Job) -> str:
    return digest((job.command, job.cwd, job.env))[:12]


def as_line(command: str | list[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def folded(text: str) -> str:
    """For searching, whatever the letter case and however a keyboard composes its accents."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
