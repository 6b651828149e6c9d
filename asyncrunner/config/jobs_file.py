"""Files of jobs: JSON lines, a JSON or YAML list, or one command a line."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.jobs import READERS, check_jobs, read_job
from asyncrunner.config.routing import Routing
from asyncrunner.config.text_file import MAX_PARSED, TextFile
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.handler import Handler
from asyncrunner.model.spec import Job

_FORMATS = "use .jsonl, .yaml, or plain text with one command a line"
# Running such lines as commands would be a misreading.
_DATA_NOT_COMMANDS = {
    ".jsonl": re.compile(r'\[?\s*\{\s*"\w+"\s*:|\[$'),
    ".yaml": re.compile(r"---$|- +\{?\s*\w+:( |$)|(backends|destinations|jobs):"),
}
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")
_SCRIPT = re.compile(r"\A#! ?/|^#(SBATCH|PBS|BSUB) +-", re.M)
# Of schedulers and of tools that run lists of commands. By name, since `#STAR --runMode` is only a comment.
_DIRECTIVE = re.compile(
    r"^[ \t]*(#(?:(?i:DISBATCH)|SBATCH|SLURM|PBS|BSUB|MSUB|QSUB|SWARM|COBALT|OAR|PJM|HQ|CONDOR|FLUX:|flux:|DW|BB)"
    r"(?=\s|$)|#\$(?= +-)|# ?@(?= *\w+ *=| *queue\b)).*",
    re.M,
)


class JobsFile(list[Job]):
    """Remembers each job's line, for what is found wrong only at submission."""

    def __init__(self, file: TextFile, jobs: list[Job]) -> None:
        super().__init__(jobs)
        self.locating = file.locating


def load_jobs(path: str | os.PathLike[str], **defaults: Any) -> list[Job]:
    """The jobs in a file, with `defaults` for the fields that they leave out. Raises InputError with file and line."""
    defaults = fields.read_fields(defaults, READERS, "memory='4G'")
    file, suffix = TextFile(path), Path(path).suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".xml", ".toml"):
        raise InputError(f"a {suffix} file is not a jobs file; {_FORMATS}", file=file.name)
    with file.locating():
        jobs = []
        for position, value in enumerate(_values(file, suffix)):
            with under(position):
                jobs.append(read_job(value, defaults))
        if not jobs:
            raise InputError(f"there are no jobs in it; {_FORMATS}")
    return JobsFile(file, jobs)


class CheckedFile:
    """The jobs in a file, each checked and named. Raises InputError with file and line."""

    def __init__(
        self, path: str | os.PathLike[str], defaults: dict[str, Any], routing: Routing, others: list[Handler] | None
    ) -> None:
        jobs = load_jobs(path, **defaults)
        assert isinstance(jobs, JobsFile)
        self.locating = jobs.locating
        with self.locating():
            self._jobs = check_jobs(jobs, routing, others)

    def __iter__(self) -> Iterator[tuple[str, Job]]:
        return iter(self._jobs)


def _values(file: TextFile, suffix: str) -> Iterator[Any]:
    if suffix in (".yaml", ".yml", ".json"):
        yield from _from_json_list(file) if suffix == ".json" else _from_yaml(file)
        return
    parse = _from_json if suffix in (".jsonl", ".ndjson") else _from_command
    text = file.read()
    if parse is _from_command and (script := _SCRIPT.search(text)):
        raise file.error(
            "this is a script, and its lines would run as separate jobs at once; "
            f"to run it as one job, write: asyncrunner run -- bash {shlex.quote(file.name)}",
            text.count("\n", 0, script.start()) + 1,
        )
    if directive := _DIRECTIVE.search(text):
        raise file.error(
            f"`{directive[0].strip()[:60]}` is another tool's directive, which would not be obeyed; remove it, or "
            "if it is only a comment, begin it with ##",
            text.count("\n", 0, directive.start()) + 1,
        )
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if not _is_blank(line))
    for position, (number, line) in enumerate(lines):
        file.lines[(position,)] = number
        with under(position):
            value = parse(line)
        yield value


def _is_blank(line: str) -> bool:
    return line.lstrip("\ufeff").lstrip()[:1] in ("", "#")


def _from_yaml(file: TextFile) -> list[Any]:
    from asyncrunner.config.yaml_file import read_yaml

    if fields.is_absent(value := read_yaml(file, free_text=READERS.keys() - fields.RESOURCES.keys())):
        return []
    if not isinstance(value, list):
        raise InputError("expected a list of jobs, each starting with a dash, as in `- command: echo hello`")
    return value


def _from_json_list(file: TextFile) -> Iterator[Any]:
    text = file.read_document()
    if not text.strip():
        return
    if not text.lstrip().startswith("["):
        raise InputError("expected a list of jobs, in [ and ]; for one job a line, end the file's name in .jsonl")
    try:
        count = len(json.loads(text, parse_int=str))
    except json.JSONDecodeError as error:
        raise file.error(
            f"this is not JSON ({error.msg}, column {error.colno}); mend it, or for YAML end the file's name in .yaml",
            error.lineno,
        ) from None
    except RecursionError:
        raise InputError("it is nested too deeply; give a list of jobs") from None
    line, start, end = 1, 0, 0
    for position in range(count):  # again, one by one, to learn their lines
        gap = _BEFORE_ITEM.match(text, end)
        assert gap
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        file.lines[(position,)] = line
        with under(position):
            value, end = _JSON.raw_decode(text, start)
        yield value


def _from_json(line: str) -> Any:
    if len(line) > MAX_PARSED:
        raise InputError(f"the line has over {MAX_PARSED:,} characters; write one job a line, and its data in a file")
    if re.match(r"\s*\[\s*(\{|$)", line):
        raise InputError("this is a list, not one job a line; end the file's name in .json")
    try:
        return _JSON.decode(line.lstrip("\ufeff"))  # a byte order mark in mid-file comes of joining files
    except (json.JSONDecodeError, RecursionError) as error:
        problem = (
            f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "nested too deeply"
        )
        raise InputError(
            f'this is not JSON ({problem}); write one job a line, as in {{"command": "echo hi"}}'
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise InputError(f"{key!r} is set twice; remove one")
        unique[key] = value
    return unique


_JSON = json.JSONDecoder(parse_int=fields.Unquoted, parse_float=fields.Unquoted, object_pairs_hook=_unique)


def _from_command(line: str) -> dict[str, str]:
    line = line.lstrip("\ufeff \t")
    command = line.rstrip(" \t")
    for suffix, pattern in _DATA_NOT_COMMANDS.items():
        if pattern.match(command):
            raise InputError(f"this looks like data, not a command; if it is, end the file's name in {suffix}")
    if (len(command) - len(command.rstrip("\\"))) % 2:
        raise InputError("each line is a job of its own, so it cannot end in a backslash; join the lines")
    return {"command": command}
