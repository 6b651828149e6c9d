"""Any bytes, and any file."""

import os
import tracemalloc

import pytest

from asyncrunner import InputError, scan_file
from asyncrunner.backends.base import LogFile
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.diagnosis.catalogue import Authority, Catalogue
from asyncrunner.diagnosis.scanner import ENDING, MOST_JUDGED, TAIL, inspect_bytes, inspect_file
from asyncrunner.model.clock import Clock
from benchmarks import texts
from tests.support.helpers import write


def test_only_the_last_16_mib_are_read_and_in_little_memory():
    with open("log", "wb") as file:
        file.truncate(100 * 2**30)
        file.seek(-TAIL - 100, os.SEEK_END)
        file.write(b"\nNo space left on device\n")
    assert scan_file("log") is None
    with open("log", "r+b") as file:
        file.seek(-TAIL + 100, os.SEEK_END)
        file.write(b"\nMemoryError\n")
    scan_file("log")  # compiles the patterns that it needs
    tracemalloc.start()
    finding = scan_file("log")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (finding.cause, peak < 2**20) == ("memory", True)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (b"", None),
        (b"\0" * 100_000, None),
        (b"\x1b[1;31mMemoryError\x1b[0m\n", "MemoryError"),
        (b"\x1b[31mOut\x1b[0m of memory\n", "Out of memory"),
        (b"\0\0\0MemoryError\0\0", "MemoryError"),
        (b" 10%|#\r 20%|##\rMemoryError\r\n", "MemoryError"),
        (b"caf\xe9\xff: Cannot allocate memory", "caf\ufffd\ufffd: Cannot allocate memory"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_any_bytes(text, line):
    finding = scan_file(write("log", text))
    assert (finding and finding.line, finding) == (line, inspect_bytes(text).finding)


def test_one_line_of_16_mib():
    finding = scan_file(write("log", "x" * (TAIL // 2) + " std::bad_alloc " + "x" * (TAIL // 2)))
    assert (finding.cause, "std::bad_alloc" in finding.line, len(finding.line) <= 802) == ("memory", True, True)


@pytest.mark.parametrize("change", [lambda file: file.truncate(0), lambda file: file.write(b"MemoryError\n" * 100)])
def test_a_file_that_shrinks_or_grows_while_it_is_read(change, monkeypatch):
    path, pread = write("log", "If it runs out of memory, stop\n" * 1000), os.pread

    def change_and_read(*arguments):
        with open(path, "ab") as file:
            change(file)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", change_and_read)
    assert scan_file(path) is None


def work_and_memory(text, monkeypatch):
    """Bytes that Python reads, lines that it judges, and its peak of memory."""
    path, counts, pread, fitting = write("log", text), [0, 0], os.pread, Catalogue.fitting

    def count(place, amount, result):
        counts[place] += amount
        return result

    scan_file(write("warm", text[:5000]))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", lambda fd, size, offset: count(0, size, pread(fd, size, offset)))
        patch.setattr(Catalogue, "fitting", lambda *arguments: count(1, 1, fitting(*arguments)))
        tracemalloc.start()
        scan_file(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return *counts, peak


@pytest.mark.parametrize(
    "line",
    ["{}: if it runs out of memory, stop\n", "{} out of memor std::bad_allo\n", "{} to avoid out of memory "],
    ids=["advice", "near misses", "on one line"],
)
def test_a_log_of_near_misses_takes_linear_work_and_constant_memory(line, monkeypatch):
    small, large = (work_and_memory("".join(map(line.format, range(n))), monkeypatch) for n in (8000, 16000))
    assert [large[0] < 2.2 * small[0], large[1] <= 2.2 * small[1], large[2] < 2 * 2**20] == [True] * 3


def test_a_log_of_lines_that_all_differ_has_a_budget(monkeypatch):
    text = noise("all different", 300_000)
    near = text[-ENDING:].count(b"\n")
    assert MOST_JUDGED <= work_and_memory(text, monkeypatch)[1] <= MOST_JUDGED + near + 1


def test_a_log_of_hits_is_not_judged_to_its_start(monkeypatch):
    _, judged, peak = work_and_memory("Cannot allocate memory\n" * 500_000, monkeypatch)
    assert (judged, peak < 2 * 2**20) == (1, True)


VERDICT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***"


def noise(name, size):
    text = texts.generate(name, size)
    return text[: text.rindex(b"}," if name == "one line" else b"\r" if name == "bars" else b"\n")]


@pytest.mark.parametrize("name", texts.TEXTS)
@pytest.mark.parametrize(
    ("early", "cause"), [("", None), (VERDICT, "walltime"), ("the table is full", "disk"), ("std::bad_alloc", "memory")]
)
async def test_what_is_behind_noise_is_found_alike_here_and_over_a_transport(name, early, cause):
    file = LogFile(
        write("log", f"{early}\n".encode() + noise(name, 300_000)), Authority.PROGRAM, (("table is full", "disk"),)
    )
    [(_, there)] = [each async for each in RemoteLogs(DirectTransport((), 60, Clock())).inspect([file])]
    here = inspect_file(file.path, file.at_least, file.markers)
    if name == "hits" and not cause:
        cause = "memory"
    elif name == "all different" and cause == "memory":  # beyond the budget
        cause = None
    assert (there, here.finding and here.finding.cause) == (here, cause)


def test_a_message_is_found_in_one_line_that_is_full_of_its_like():
    line = noise("one line", 300_000)
    assert inspect_bytes(line[:100_000] + b'{"OOMKilled":true},' + line[100_000:]).finding.cause == "memory"


def test_a_counter_at_zero_does_not_stand_for_one_that_is_not():
    log = "oom_kill event count: 1\n" + "oom_kill event count: 0\n" * 10
    assert inspect_bytes(log.encode()).finding.cause == "memory"


def test_a_failure_behind_any_number_of_near_misses_is_found():
    advice = "".join(f"12:00:{n % 60:02} if it runs out of memory, stop\n" for n in range(20_000))
    assert scan_file(write("log", f"No space left on device\n{advice}")).cause == "disk"


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_what_is_no_file_is_refused(make):
    make("log")
    with pytest.raises(InputError, match="log: cannot read it"):
        scan_file("log")
