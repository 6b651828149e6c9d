"""Files of jobs: JSON lines, a JSON or YAML list, or one command a line."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from asyncrunner.config import fields
from asyncrunner.config.jobs import READERS, Checker, read_job
from asyncrunner.config.routing import Routing
from asyncrunner.config.sheets import detection
from asyncrunner.config.sheets.table import WORKBOOKS
from asyncrunner.config.text_file import MAX_PARSED, TextFile
from asyncrunner.model.errors import InputError, under, unique_keys
from asyncrunner.model.handler import Handler
from asyncrunner.model.packed import PackedList
from asyncrunner.model.spec import EMPTY, Job

_FORMATS = "use .jsonl, .yaml, or plain text with one command a line"
# Running such lines as commands would be a misreading.
_DATA_NOT_COMMANDS = re.compile(
    r'(?P<jsonl>\[?\s*\{\s*"\w+"\s*:|\[$)|(?P<yaml>---$|- +\{?\s*\w+:(?: |$)|(?:backends|destinations|jobs):)'
)
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")
_SHEBANG = re.compile(r"#! ?/")
_SCRIPT = re.compile(r"#(SBATCH|PBS|BSUB) +-")
# Directives of schedulers and of list runners. Each is named, since `#STAR --runMode` is only a comment.
_DIRECTIVE = re.compile(
    r"[ \t]*(#(?:(?i:DISBATCH)|SBATCH|SLURM|PBS|BSUB|MSUB|QSUB|SWARM|COBALT|OAR|PJM|HQ|CONDOR|FLUX:|flux:|DW|BB)"
    r"(?=\s|$)|#\$(?= +-)|# ?@(?= *\w+ *=| *queue\b))"
)


class JobsFile(list[Job]):
    """Remembers each job's line, for what is found wrong only at submission."""

    def __init__(self, file: TextFile, jobs: Iterable[Job]) -> None:
        super().__init__(jobs)
        self.locating = file.locating


def load_jobs(path: str | os.PathLike[str], **defaults: Any) -> list[Job]:
    """Read a jobs file: .jsonl, .json, .yaml, or text with one command per line.

    `defaults` fill the fields that its jobs leave out, as in `memory="4G"`. Raises InputError with the file and line.
    """
    file = TextFile(path)
    return JobsFile(file, _jobs(file, defaults))


class CheckedFile:
    """The jobs in a file, each checked and named, in little memory. Raises InputError with file and line."""

    def __init__(
        self, path: str | os.PathLike[str], defaults: dict[str, Any], routing: Routing, others: list[Handler] | None
    ) -> None:
        file, check = TextFile(path), Checker(routing, others).check
        self.locating = file.locating
        self._jobs = PackedList(Job)
        self.has_chains = False
        jobs = _jobs(file, defaults)
        for position, job in enumerate(jobs):
            try:
                self._jobs.append(check(job))
                self.has_chains |= bool(job.after)
            except InputError as error:
                for _ in jobs:  # a line that cannot be read comes first, as it does with `load_jobs`
                    pass
                with file.locating():
                    raise InputError(error.problem, position, *error.keys) from None

    def __iter__(self) -> Iterator[tuple[str, Job]]:
        env, scan, labels = EMPTY["env"], EMPTY["scan"], EMPTY["labels"]
        for job in self._jobs:
            yield job.name or "", replace(job, env=job.env or env, scan=job.scan or scan, labels=job.labels or labels)


def _jobs(file: TextFile, defaults: dict[str, Any]) -> Iterator[Job]:
    defaults = fields.read_fields(defaults, READERS, "memory='4G'", "job")
    suffix = Path(file.name).suffix.lower()
    if suffix in (".csv", ".tsv", *WORKBOOKS):
        raise InputError(detection.refusal(file.name), file=file.name)
    if suffix in (".xml", ".toml"):
        raise InputError(f"a {suffix} file is not a jobs file; {_FORMATS}", file=file.name)
    with file.locating():
        items, parse = _items(file, suffix)
        position = None
        for position, item in enumerate(items):
            try:
                job = read_job(parse(item), defaults)
            except InputError as error:  # as `under` does, which costs as much as the rest of a line
                error.keys = (position, *error.keys)
                raise
            yield job
        if position is None:
            raise InputError(f"there are no jobs in it; {_FORMATS}")


def _items(file: TextFile, suffix: str) -> tuple[Iterable[Any], Callable[[Any], Any]]:
    """An item for each job, and the function that turns an item into the job's keys and values."""
    if suffix in (".yaml", ".yml", ".json"):
        return _from_json_list(file) if suffix == ".json" else _from_yaml(file), fields.anything
    is_json = suffix in (".jsonl", ".ndjson")
    return _lines(file, is_json), _from_json if is_json else _from_command


def _lines(file: TextFile, is_json: bool) -> Iterator[str]:
    """The lines that are neither blank nor comments."""
    first = ""
    for number, line in enumerate(file.read_lines(), 1):
        if line.lstrip("\ufeff").lstrip()[:1] not in ("", "#"):
            if len(file.item_lines) == 1 and not is_json and detection.is_sheet(first, line):
                raise file.error(detection.refusal(file.name), file.item_lines[0])
            first = first or line
            file.item_lines.append(number)
            yield line.removesuffix("\n")
        elif not is_json and (_SCRIPT.match(line) or (number == 1 and _SHEBANG.match(line))):
            raise file.error(
                "this is a script, and its lines would run as separate jobs at once; "
                "give it to `asyncrunner run` or `submit` as a file, not a pipe, with #!/bin/bash as its first line",
                number,
            )
        elif _DIRECTIVE.match(line):
            raise file.error(
                f"`{line.strip()[:60]}` is another tool's directive, which would not be obeyed; remove it, or "
                "if it is only a comment, begin it with ##",
                number,
            )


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
        file.item_lines.append(line)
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


_JSON = json.JSONDecoder(parse_int=fields.Unquoted, parse_float=fields.Unquoted, object_pairs_hook=unique_keys)


def _from_command(line: str) -> dict[str, str]:
    line = line.lstrip("\ufeff \t")
    command = line.rstrip(" \t")
    data = _DATA_NOT_COMMANDS.match(command)
    if data:
        raise InputError(f"this looks like data, not a command; if it is, end the file's name in .{data.lastgroup}")
    if command.endswith("\\") and (len(command) - len(command.rstrip("\\"))) % 2:
        raise InputError("each line is a job of its own, so it cannot end in a backslash; join the lines")
    return {"command": command}
