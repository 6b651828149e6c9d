"""What the benchmarks share: taking turns, medians and tables."""

import argparse
import math
import pickle
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from benchmarks import child

US = "asyncrunner"


@dataclass
class Version:
    """An asyncrunner that contends: the working tree's, or one installed in an environment of its own."""

    name: str
    python: Path
    source: str

    def command(self, *words):
        """The words that run its `asyncrunner` command."""
        return [self.python, "-I", child.__file__, self.source, *words]

    def call(self, work, *arguments):
        """In a new process, so that no contender meets another's heap or threads. A coroutine gets uvloop."""
        with NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps((work, arguments)))
            subprocess.run(self.command("call", file.name), check=True)
            return pickle.loads(Path(file.name).read_bytes())


TREE = Version(US, Path(sys.executable), "tree")
RELEASE = Version("release 0.1.0", child.ROOT / "build/release/bin/python", "installed")
apart = TREE.call


def add_release_option(parser):
    parser.add_argument("--without-release", action="store_true", help=f"leave out {RELEASE.name}")


def contending_versions(arguments):
    if arguments.without_release:
        return [TREE]
    if not RELEASE.python.exists():
        raise OSError(f"{RELEASE.name} is not installed; use `make bench`, or give --without-release")
    return [TREE, RELEASE]


def count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def on_disk():
    return TemporaryDirectory(dir="/var/tmp")  # /tmp may be in memory, where a commit costs nothing


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def take_turns(contenders, rounds, warm_up=0):
    """What each contender returned in each round."""
    results = [{name: turn() for name, turn in contenders.items()} for _ in range(warm_up + rounds)]
    return {name: [each[name] for each in results[warm_up:]] for name in contenders}


def column(samples, key):
    """For turns that return several figures. Contenders without this one are left out."""
    return {name: [each[key] for each in theirs] for name, theirs in samples.items() if key in theirs[0]}


def compare(samples, unit, scale=1):
    """A table. A ratio is to the first contender, and the median of the rounds' own, so a busy moment favours none."""
    first = next(iter(samples.values()))
    rows = {
        name: {
            "median": scale * statistics.median(theirs),
            "least": scale * min(theirs),
            "most": scale * max(theirs),
            "ratio": statistics.median(_ratio(them, us) for them, us in zip(theirs, first, strict=True)),
        }
        for name, theirs in samples.items()
    }
    return {"unit": unit, "rounds": len(first), "rows": rows}


def _ratio(them, us):
    if us == 0:
        return math.inf if them else 1
    return them / us


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def show_table(title, table):
    print(f"\n{title} ({table['unit']}, {table['rounds']} rounds)")
    print(f"{'median':>42}{'range':>22}{'over the first':>17}")
    for name, row in table["rows"].items():
        spread = f"{figure(row['least'])} to {figure(row['most'])}"
        print(f"  {name:30}{figure(row['median']):>10}{spread:>22}{row['ratio']:16.2f}x")


def show_tables(result):
    """For a result with `versions`, and `tables` that each have a `title`."""
    print(", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    for table in result["tables"].values():
        show_table(table["title"], table)
