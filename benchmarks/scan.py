"""scan_file against its peers, on 16 MiB logs in the page cache."""

import asyncio
import os
import shutil
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from asyncrunner import scan_file
from asyncrunner.backends.base import LogFile
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.diagnosis.catalogue import Authority, built_in
from asyncrunner.diagnosis.search import KERNELS
from asyncrunner.model.clock import Clock
from benchmarks import texts
from benchmarks.harness import US, compare, count, seconds, show_table, take_turns

SIZE, CHUNK = 16 * 2**20, 256 * 1024
THREE_MARKERS = ("Exceeded job memory limit", "Exceeded step memory limit", "DUE TO TIME LIMIT")


def add_arguments(parser):
    parser.add_argument("--rounds", type=count, default=21)
    parser.add_argument("--text", action="append", choices=texts.TEXTS, help="default: all")


def measure(arguments):
    result = {"kernel": KERNELS[0], "literals": len(built_in().long_words), "texts": {}, "share_over_a_link": {}}
    with TemporaryDirectory() as folder:
        contenders, result["peers"] = _contenders(Path(folder))
        for name in arguments.text or texts.TEXTS:
            (path := Path(folder, "log")).write_bytes(texts.generate(name, SIZE))
            assert (scan_file(path) is None) == (name != "hits"), f"{name}: {scan_file(path)}"
            rounds = arguments.rounds if name == "mixed" else max(3, arguments.rounds // 4)
            result["texts"][name] = _race(contenders, path, rounds)
            result["share_over_a_link"][name] = asyncio.run(_bytes_over_a_link(path)) / SIZE
            if name == "mixed":
                result["two_threads_speedup"] = _two_threads(path, arguments.rounds)
    return result


def show(result):
    print(f"kernel {result['kernel']}, {result['literals']} literals; peers: {result['peers']}")
    for name, table in result["texts"].items():
        show_table(name, table)
        print(
            f"  searched through a transport, {result['share_over_a_link'][name]:.1%} of its size is sent and received"
        )
    if "two_threads_speedup" in result:
        print(f"\ntwo threads scan {result['two_threads_speedup']:.2f}x as fast as one")


async def _bytes_over_a_link(path):
    """By the commands that go over SSH."""

    class Counting(DirectTransport):
        count = 0

        async def _execute(self, script):
            status, stdout, stderr = await super()._execute(script)
            self.count += len(script) + len(stdout) + len(stderr)
            return status, stdout, stderr

    transport = Counting((), 90, Clock())
    [(_, clues)] = [each async for each in RemoteLogs(transport).inspect([LogFile(str(path), Authority.PROGRAM)])]
    assert clues.finding == scan_file(path)
    return transport.count


def _contenders(folder):
    words = built_in().long_words
    contenders, peers = (
        {US: scan_file, "Python loop": _line_loop, "Python unrolled": _unrolled_loop, "pread": _only_read},
        {},
    )
    try:
        contenders["Hyperscan"], peers["hyperscan"] = _hyperscan(words), version("hyperscan")
    except ImportError:
        peers["hyperscan"] = "not installed"
    peers["ripgrep"] = "not installed"
    if shutil.which("rg"):
        contenders["ripgrep"] = _ripgrep(words, folder / "words")
        peers["ripgrep"] = subprocess.check_output(["rg", "--version"], text=True).split()[1]
    return contenders, peers


def _hyperscan(words):
    """Compiled ahead of time. It reads in chunks as we do, and its hits are only counted."""
    import hyperscan

    database, overlap = hyperscan.Database(), max(map(len, words)) - 1
    database.compile(expressions=words, ids=list(range(len(words))), flags=hyperscan.HS_FLAG_CASELESS, literal=True)

    def scan(path):
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, SIZE, CHUNK):
                database.scan(os.pread(file.fileno(), CHUNK + overlap, offset), match_event_handler=lambda *_: None)

    return scan


def _ripgrep(words, file):
    """Each byte is escaped, so that it too ignores only ASCII case."""
    file.write_text("\n".join("".join(f"\\x{byte:02x}" for byte in word) for word in words))
    command = ["rg", "--no-config", "--no-unicode", "--text", "-i", "-c", "-f", file]

    def scan(path):
        assert subprocess.run([*command, path], stdout=subprocess.DEVNULL).returncode in (0, 1)

    return scan


def _line_loop(path):
    with open(path, errors="replace") as file:
        return sum(1 for line in file if any(marker in line for marker in THREE_MARKERS))


def _unrolled_loop(path):
    one, two, three = THREE_MARKERS
    with open(path, errors="replace") as file:
        return sum(1 for line in file if one in line or two in line or three in line)


def _only_read(path):
    buffer = bytearray(CHUNK)
    with open(path, "rb", buffering=0) as file:
        for offset in range(0, SIZE, CHUNK):
            os.preadv(file.fileno(), [buffer], offset)


def _race(contenders, path, rounds):
    turns = {name: partial(seconds, work, path) for name, work in contenders.items()}
    return compare(take_turns(turns, rounds, warm_up=1), "ms", scale=1000)


def _two_threads(path, rounds):
    def scan_all(pool):
        list(pool.map(scan_file, [path] * 20))

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(2) as two:
        return statistics.median(seconds(scan_all, one) / seconds(scan_all, two) for _ in range(rounds))
