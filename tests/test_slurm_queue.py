"""Finding what has changed in squeue's answer, and reading exit records in a real shell."""

import os
import tracemalloc

import pytest

from asyncrunner.backends.shell.exit_record import MAX_RECORD
from asyncrunner.backends.shell.record_reader import TASKS_PER_COMMAND, RecordReader
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.backends.slurm import queue
from asyncrunner.model.clock import Clock
from tests.support.helpers import PATIENCE_S, write
from tests.test_backend_polls import batch_of, watching


def line(tasks, state, node="", key="key"):
    return f"7|{tasks}|{state}|0|0|0|0|N/A|N/A|1:00|mem=1G|1|main|{node}|N/A|lab|normal|None|/w|x-{key}\n"


def changes(listing, *lines):
    answer = "".join(lines).encode()
    changed, _ = queue.compare(answer, {("key", "7"): listing})
    return {index: row and row.state for each in changed.values() for index, row in listing.update(each, answer)}


def test_only_the_task_that_leaves_a_range_has_changed():
    listing = queue.Listing(4)
    assert changes(listing, line("0-2", "PENDING")) == {0: "PENDING", 1: "PENDING", 2: "PENDING", 3: None}
    assert changes(listing, line("1-2", "PENDING"), line(0, "RUNNING", "n1")) == {0: "RUNNING"}
    assert changes(listing, line(0, "RUNNING", "n1"), line(2, "PENDING")) == {1: None}


@pytest.mark.parametrize("order", [1, -1])
def test_a_revoked_line_gives_way_in_either_order(order):
    listing, both = queue.Listing(1), [line(0, "REVOKED"), line(0, "RUNNING", "n1")][::order]
    answers = [[line(0, "REVOKED")], both, both, [line(0, "REVOKED")]]
    assert [changes(listing, *lines) for lines in answers] == [{0: "REVOKED"}, {0: "RUNNING"}, {}, {0: "REVOKED"}]


def test_lines_that_are_not_of_the_batch_are_passed_over():
    others = ["CLUSTER: one\n", line(0, "RUNNING", "n1", key="old"), line(5, "PENDING"), line("3-9", "PENDING")]
    assert changes(queue.Listing(1), *others) == {0: None}


async def test_a_running_task_takes_few_bytes(slurm):
    async with watching(slurm, size := 2000) as backend:
        tracemalloc.start()
        try:
            backend.watch(batch_of(size), range(size))
            assert len((await backend.poll()).changes) == size
            # Not squeue's answer, of which a thread may not have let go yet.
            kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/backends/slurm/*")])
            assert 8 * size < sum(trace.size for trace in kept.traces) < 150 * size
        finally:
            tracemalloc.stop()


async def test_whatever_stands_in_the_place_of_a_record(tmp_path):
    folder, last = tmp_path / "it's a batch", TASKS_PER_COMMAND + 1
    for index in (0, 3, 4, last):
        write(folder / f"{index}.exit", "started 1 node\nexited 2 0\n")
    write(folder / "0.codes", " pipeline=1:0\n")
    os.mkfifo(folder / "1.exit")
    os.symlink("/dev/zero", folder / "2.exit")
    write(folder / "3.codes", "1" * MAX_RECORD)
    write(folder / "4.codes", "")
    reader = RecordReader(DirectTransport((), PATIENCE_S, Clock()), Clock())
    found = await reader.read({str(folder): range(last + 1), f"{tmp_path}/deleted": [0]})
    records = found[str(folder)]
    assert [index for index, record in records.items() if record.unreadable] == [1, 2, 3]
    assert [index for index, record in records.items() if record.is_whole] == [0, 4, last]
    assert (records[0].pipeline_codes, found[f"{tmp_path}/deleted"][0].unreadable, reader.problem) == (
        (1, 0),
        True,
        None,
    )
