"""sbatch's options in Galaxy: the Slurm and DRMAA runners' native specification, or the CLI runner's job_* params."""

import re
import shlex
from collections import deque
from collections.abc import Iterator
from typing import Any

from asyncrunner.backends.slurm import options
from asyncrunner.config import fields
from asyncrunner.config.galaxy.translation import NOT_FOR_THE_SCHEDULER, Translation, seconds_of
from asyncrunner.model.errors import InputError, under

KEYS = ("nativeSpecification", "native_specification", "submit_native_specification")  # the first one wins
_CLI_OPTIONS = {"time": "--time", "ncpus": "--cpus-per-task", "partition": "--partition"}


def translate(params: dict[str, Any]) -> Translation:
    key = next((key for key in KEYS if key in params), None)
    if key is None and params.get("job_plugin") == "Slurm":
        return _of_cli_runner(params)
    result = Translation(
        left_out={
            other: f"{key} comes first" if other in KEYS else NOT_FOR_THE_SCHEDULER for other in params if other != key
        }
    )
    if key is None:
        return result
    with under(key):
        for name, value in _options(fields.text(params[key])):
            if name == "time" and re.fullmatch("[0-9]+:[0-9]+", str(value)):
                doubt = f"--time={value} is hours and minutes to slurm-drmaa and us, but minutes and seconds to sbatch"
                value = f"{value}:00"
                result.doubts[key] = f"{doubt}; write all three parts, as in {value}"
            _add_option(result, name, value)
        _count_tasks_as_cores(result.params)
        options.read_params(result.params)
    return result


def _of_cli_runner(params: dict[str, Any]) -> Translation:
    """Galaxy's CLI runner writes an #SBATCH line for each `job_-x` or `job_--xyz`, and for those in `_CLI_OPTIONS`."""
    result = Translation()
    for key, value in params.items():
        name = key.removeprefix("job_")
        if key.startswith("job_") and (name.startswith("-") or name in _CLI_OPTIONS):
            with under(key):
                line = f"{_CLI_OPTIONS.get(name, name)} {'' if value in (None, '') else fields.text(value)}"
                for option in _options(line):
                    _add_option(result, *option)
        elif key != "job_plugin" and not key.startswith("shell_"):  # those say where the scheduler is
            result.left_out[key] = NOT_FOR_THE_SCHEDULER
    _count_tasks_as_cores(result.params)
    options.read_params(result.params)
    return result


def _add_option(result: Translation, name: str, value: str | bool) -> None:
    if any(reserved.startswith(name) for reserved in options.RESERVED):
        result.left_out[f"--{name}"] = "it is asyncrunner's to set"
    elif name == "signal" and options.signals_the_script(str(value)):
        result.left_out["--signal"] = "with `B:` it would kill Galaxy's job script, which does not handle it"
    else:
        seconds = seconds_of(str(value), bare_unit=60) if name == "time" else None
        result.params[name] = value if seconds is None else f"{seconds}s" if seconds else "0"


def _options(line: str) -> Iterator[tuple[str, str | bool]]:
    """The options in the line, each as its long name and its value."""
    try:
        words = deque(shlex.split(line))
    except ValueError:
        raise InputError("it has an unclosed quote or a final backslash; close or remove it") from None
    while words:
        word = words.popleft()
        if match := re.fullmatch(r"--([a-z][a-z0-9_-]+)(?:=(.*))?", word, re.S):
            name, value = options.LONG_NAME.get(match[1], match[1].replace("_", "-")), match[2]
        elif word.startswith("-") and word[1:2] in options.LONG_NAME:
            name, value = options.LONG_NAME[word[1]], word[2:].removeprefix("=") or None
        else:
            raise InputError(f"{word!r} is no option of sbatch; write them as in `--partition=main --mem=4G`")
        if value is None and words and not words[0].startswith("-"):
            value = words.popleft()
        yield name, True if value is None else value


def _count_tasks_as_cores(params: dict[str, Any]) -> None:
    """Galaxy's sites ask for threads with --ntasks. Tasks that are spread on purpose stay tasks."""
    tasks, each = str(params.get("ntasks")), str(params.get("cpus-per-task", 1))
    is_spread = params.get("nodes", "1") not in ("1", "1-1") or any(re.search("s-per-(?!task)", n) for n in params)
    is_for_each = any(name.endswith("-per-task") for name in params.keys() - {"cpus-per-task"})
    if re.fullmatch(r"[0-9]{1,6} [0-9]{1,6}", f"{tasks} {each}") and not (is_spread or is_for_each):
        del params["ntasks"]
        params["cpus-per-task"] = str(int(tasks) * int(each))
