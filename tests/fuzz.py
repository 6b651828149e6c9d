"""Fuzzes one parser: `python -m tests.fuzz NAME FOLDER [libFuzzer's options]`. What it finds is left in the folder."""

import logging
import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["asyncrunner"]):
    from tests.support import parsers

name, folder, *options = sys.argv[1:]
target, corpus = getattr(parsers, name), Path(folder, "corpus").absolute()
corpus.mkdir(parents=True, exist_ok=True)
for number, sample in enumerate(parsers.SAMPLES[target]):
    (corpus / f"sample-{number}").write_bytes(sample)
os.chdir(folder)
logging.disable(logging.WARNING)  # of each unknown state
atheris.Setup([sys.argv[0], str(corpus), "-timeout=10", *options], target)
atheris.Fuzz()
