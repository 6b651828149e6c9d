"""Hearing of the scheduler commands that a contender runs, whatever it says of itself."""

import os
import select
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.clusters import PATIENCE_S

_STAND_IN = '#!/bin/sh\n{program} "$@"\nstatus=$?\necho {name} "$1" 1<>{pipe}\nexit $status\n'


@contextmanager
def spying(*programs):
    """Gives a function that sleeps until one of them has ended, and returns its name and first argument."""
    with TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder, "pipe"))
        for name in programs:
            Path(folder, name).write_text(_STAND_IN.format(program=shutil.which(name), name=name, pipe=pipe))
            Path(folder, name).chmod(0o755)
        with open(pipe, "r+b", buffering=0) as file, patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):

            def next_command():
                assert select.select([file], [], [], PATIENCE_S)[0], f"none of {programs} was run"
                return file.readline().decode()

            yield next_command
