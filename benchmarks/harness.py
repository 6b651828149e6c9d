"""What the benchmarks share: taking turns, medians and tables."""

import argparse
import inspect
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import uvloop

US = "asyncrunner"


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


def apart(work, *arguments):
    """In a new process, so that no contender meets another's heap or threads. A coroutine gets the command's loop."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, work, *arguments).result()


def _call(work, *arguments):
    return uvloop.run(work(*arguments)) if inspect.iscoroutinefunction(work) else work(*arguments)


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
            "ratio": statistics.median(them / us for them, us in zip(theirs, first, strict=True)),
        }
        for name, theirs in samples.items()
    }
    return {"unit": unit, "rounds": len(first), "rows": rows}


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
