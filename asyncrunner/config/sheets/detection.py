"""Telling a sheet from a list of commands, whatever the file is called."""

import os
import re
import shlex
import shutil

from asyncrunner.config.sheets.table import WORKBOOKS

_CELL = re.compile(r' ?"?(?:\w[\w.-]*(?: [\w(][\w.()-]*){0,2})?"?')
_NOT_ON_PATH = ("cd", "export", "source", "set", "exit", "module", "conda", "time")


def is_sheet(first: str, second: str) -> bool:
    """Judges by the first two lines: a header of plain words, then as many cells, of which the first is no program."""
    starts = [re.split(r"[\s;]", line.strip())[0] for line in (first, second)]
    if starts[0] == starts[1] or starts[1] in _NOT_ON_PATH:
        return False
    for delimiter in ",\t;":
        header = first.strip("\n ").split(delimiter)
        is_header = len(list(filter(None, header))) > 1 and all(map(_CELL.fullmatch, header))
        if is_header and len(header) == re.sub(r'"[^"]*"', "", second).count(delimiter) + 1:
            return not (delimiter == ";" and " " in header[0]) and not shutil.which(starts[1])
    return False


def refusal(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    first, path = ("save it as CSV, and ", f"{stem}.csv") if suffix.lower() in WORKBOOKS else ("", path)
    line = f"asyncrunner run --each {shlex.quote(path)} --name '{{sample}}' -- 'bwa mem ref.fa {{fastq}}'"
    return f"this is a sample sheet, not a list of commands; {first}give a command with its columns, as in: {line}"
