"""Replays a trace of real jobs through the sizing policy, beside plain doubling."""

import csv
import heapq
import math
import statistics
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asyncrunner import Config, Job
from asyncrunner.config.config import routing_of
from asyncrunner.engine.layout import new_batch
from asyncrunner.model.history import History
from asyncrunner.model.outcome import Diagnosis, Outcome
from asyncrunner.model.state import Step
from asyncrunner.policy import learning, lifecycle

MIB = 2**20
DOUBLING = {"resubmit": [{"condition": "memory_limit_reached", "memory": {"multiply": 2}}], "max_attempts": 100}
NUMBERS = ("peak_rss_bytes", "runtime_s", "submit_s", "finish_s")
ENDS, STARTS = 0, 1  # at one moment, in this order


class Row(NamedTuple):
    tool: str
    peak: float  # MiB
    runtime: float
    start_mb: int
    submit: float
    finish: float


def add_arguments(parser):
    parser.add_argument(
        "trace", type=Path, help="CSV: task_type, peak_rss_bytes, runtime_s, requested_bytes, submit_s, finish_s"
    )
    parser.add_argument("--scouts", type=int, default=0, metavar="N")
    parser.add_argument("--scouts-wait", metavar="TIME", help="default: the product's")


def measure(arguments):
    rows = read(arguments.trace)
    scouts = {"jobs": arguments.scouts, "wait": arguments.scouts_wait}
    auto = replay(rows, lambda start: {"memory": "auto", "auto": {"start": start}, "scouts": scouts})
    return auto | {
        "scouts": arguments.scouts,
        "baseline": replay(rows, lambda start: {"memory": start, "learn": False}),
    }


def show(result):
    print(f"{result['jobs']} jobs")
    print(f"{'':24}{'efficiency':>11}{'failed attempts':>17}{'mean added wait':>17}{'of it for scouts':>18}")
    for name, each in ((f"auto, {result['scouts']} scouts", result), ("plain doubling", result["baseline"])):
        waits = f"{each['added_wait_s']:16.0f}s{each['scouts_wait_s']:17.0f}s"
        print(f"{name:24}{each['efficiency']:11.1%}{each['failed_attempts']:17}{waits}")


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=max(",;\t", key=file.readline().count), skipinitialspace=True)
        file.seek(0)
        header = [name.strip().lower() for name in next(reader, ())]
        if missing := [name for name in ("task_type", *NUMBERS) if name not in header]:
            raise ValueError(f"{path}: its first line must name the columns, and lacks {', '.join(missing)}")
        rows = [
            _row(dict(zip(header, map(str.strip, cells), strict=False)), f"{path}:{reader.line_num}")
            for cells in reader
            if "".join(cells).strip()
        ]
    if not any(row.runtime for row in rows):
        raise ValueError(f"{path} has no job that ran")
    return rows


def _row(cells, place):
    def number(name):
        with suppress(ValueError):
            if 0 <= (value := float(cells.get(name, ""))) < 2**60:
                return value
        raise ValueError(f"{place}: {name} is {cells.get(name, '')!r}; write a plain number, 0 or more")

    peak, runtime, submit, finish = map(number, NUMBERS)
    requested = number("requested_bytes") if cells.get("requested_bytes") else 0
    return Row(cells.get("task_type", ""), peak / MIB, runtime, math.ceil(requested / MIB) or 1024, submit, finish)


def replay(rows, destination_for):
    """A job starts when it was submitted, or when its scouts let it. Each attempt takes the job's whole runtime.

    The first also takes the time that the job really spent in the queue, so nothing is known before the trace knew it.
    """
    destinations = {f"{mb}M": destination_for(f"{mb}M") | DOUBLING for mb in {row.start_mb for row in rows}}
    routing = routing_of(Config(destinations=destinations))
    jobs = [lifecycle.admitted(str(n), Job(command="", tool=row.tool), "", row.submit) for n, row in enumerate(rows)]
    histories, under_way, held = defaultdict(History), Counter(), defaultdict(set)
    events = [(row.submit, STARTS, n) for n, row in enumerate(rows)]
    heapq.heapify(events)
    reserved, added_waits, scouts_waits = 0, [], []
    while events:
        now, kind, n = heapq.heappop(events)
        job, row, history = jobs[n], rows[n], histories[rows[n].tool]
        if kind == ENDS:
            reserved += job.attempt.request.memory_mb * row.runtime
            _end(job, row, now)
            learning.note_attempt(history, job)
            if job.step is Step.REST:
                added_waits.append(now - max(row.finish, row.submit + row.runtime))
                under_way[row.tool] -= 1
                for other in held.pop(row.tool, ()):
                    heapq.heappush(events, (now, STARTS, other))
                continue
        elif job.attempts:
            continue  # let go before its deadline
        lifecycle.placed(job, now, routing.destinations[f"{row.start_mb}M"].placement(), False, ())
        if (deadline := learning.scouts_deadline(job, history, under_way[row.tool])) and deadline > now:
            held[row.tool].add(n)
            heapq.heappush(events, (deadline, STARTS, n))
            continue
        is_first = not job.attempts
        under_way[row.tool] += is_first
        scouts_waits += [now - row.submit] * is_first
        size = learning.size(job, history)
        lifecycle.batched(job, now, size, new_batch(job, size.request, "", 0), None)
        lifecycle.accepted(job, now)
        heapq.heappush(events, (now + max(row.runtime, (row.finish - row.submit) * is_first), ENDS, n))
    assert all(job.state == "succeeded" for job in jobs)
    return {
        "jobs": len(rows),
        "efficiency": sum(row.peak * row.runtime for row in rows) / reserved,
        "failed_attempts": sum(len(job.attempts) - 1 for job in jobs),
        "added_wait_s": statistics.fmean(added_waits),
        "scouts_wait_s": statistics.fmean(scouts_waits),
    }


def _end(job, row, now):
    if row.peak > job.attempt.request.memory_mb:
        outcome, diagnosis = Outcome(cause="memory", exit_code=137), Diagnosis("memory", "certain")
    else:
        outcome, diagnosis = Outcome(exit_code=0, peak_memory_mb=math.ceil(row.peak)), Diagnosis()
    lifecycle.ended(job, now, outcome)
    lifecycle.diagnosed(job, now, diagnosis)
