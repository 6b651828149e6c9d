"""Hearing of the scheduler commands that a contender runs, whatever it says of itself."""

import os
import select
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.clusters import PATIENCE_S

_STAND_IN = '#!/bin/sh\n{program} "$@"\nstatus=$?\necho {name} "$1" 1<>{report}\nexit $status\n'
_COUNTING = '#!/bin/sh\necho {name} >>{report}\nexec {program} "$@"\n'


@contextmanager
def _standing_in(programs, template):
    """Gives the path to which they report."""
    with TemporaryDirectory() as folder, patch.dict(os.environ):
        report = Path(folder, "report")
        for name in programs:
            Path(folder, name).write_text(template.format(program=shutil.which(name), name=name, report=report))
            Path(folder, name).chmod(0o755)
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        yield report


@contextmanager
def counting(*programs):
    """Gives a function that returns how often each has been started so far."""
    with _standing_in(programs, _COUNTING) as report:
        yield lambda: Counter(report.read_text().split())


@contextmanager
def spying(*programs):
    """Gives a function that sleeps until one of them has ended, and returns its name and first argument."""
    with _standing_in(programs, _STAND_IN) as pipe:
        os.mkfifo(pipe)
        with open(pipe, "r+b", buffering=0) as file:

            def next_command():
                assert select.select([file], [], [], PATIENCE_S)[0], f"none of {programs} was run"
                return file.readline().decode()

            yield next_command
