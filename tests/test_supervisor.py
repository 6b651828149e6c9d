"""The supervisor as a bundle runs it, with real processes and no scheduler."""

import ast
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from asyncrunner import Job
from asyncrunner.backends.base import Member
from asyncrunner.backends.supervised import messages, script, supervisor
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch, Files
from tests.support.helpers import PATIENCE_S, hold_memory, lines_of, wait_for, write

DESTINATION = ResolvedDestination(name="d", backend="b", rules=(), max_attempts=1)
UNTIL_GO = "echo $$ >> pids; until [ -e go ]; do sleep 0.05; done"


def order(*orders):
    with open("queue/orders", "ab") as file:
        file.write(messages.encode(list(orders)))


def add_batch(key, commands, memory_mb=0, walltime_s=0, cores=1):
    request, files = Resources(), Files(folder=os.path.abspath(key), cwd=os.getcwd())
    batch = Batch(key=key, backend="b", size=0, folder=files.folder, placement=Placement(DESTINATION), request=request)
    members = [Member(f"j{n}", Job(command=each), 1, request, DESTINATION, files) for n, each in enumerate(commands)]
    for name, text in script.files(batch, members).items():
        write(f"{key}/{name}", text)
    os.makedirs(f"queue/{key}")
    order(messages.Run(key, len(commands), (cores, memory_mb), memory_mb, walltime_s, (0, 0)))


@pytest.fixture
def bundle():
    with ExitStack() as stack:

        def start(name="a", cores=2, memory_mb=0, walltime_s=3600, python=sys.executable):
            words = [os.getcwd(), "queue", name, "bundle", *map(str, (cores, memory_mb, walltime_s))]
            process = stack.enter_context(subprocess.Popen([python, "-IS", supervisor.__file__, *words]))
            stack.callback(process.kill)
            return process

        yield start


def entries(kind, name="*"):
    texts = (path.read_bytes() for path in Path("queue").glob(f"{name}.journal"))
    return [each for text in texts for each in messages.decode(messages.ENTRIES, text) if isinstance(each, kind)]


def endings(name="*"):
    return {(each.key, each.index): (each.status, each.verdict) for each in entries(messages.Ended, name)}


def test_supervisors_that_race_start_each_attempt_once_and_leave_no_empty_log(bundle):
    add_batch("k", [f"echo {n} >> tally" for n in range(600)] + ["echo words"])
    assert [each.wait(PATIENCE_S) for each in [bundle(name) for name in "abcd"]] == [0] * 4
    assert Counter(lines_of("tally")) == Counter(map(str, range(600)))
    assert endings() == {("k", n): (0, None) for n in range(601)}
    assert sorted(os.listdir("k")) == ["600.out", "run.sh", "tasks"]
    assert len({path.stat().st_ino for path in Path("queue/k").iterdir()}) <= 4


def test_a_claim_whose_answer_was_lost_is_still_ours(monkeypatch):
    """NFS sends the request again, and reports that the link exists."""

    def link_twice(*paths, usual=os.link):
        usual(*paths)
        usual(*paths)

    os.mkdir("k")
    monkeypatch.setattr(os, "link", link_twice)
    ours, theirs = (supervisor.Batch("k", 2, [1, 0], 0, 0) for _ in range(2))
    assert [ours.claim("a"), theirs.claim("b"), ours.claim("a")] == [0, 1, None]


def test_without_hard_links_claims_are_files(monkeypatch):
    def refuse(*paths):
        raise PermissionError(1, "Operation not permitted")

    os.mkdir("k")
    monkeypatch.setattr(os, "link", refuse)
    ours, theirs = (supervisor.Batch("k", 2, [1, 0], 0, 0) for _ in range(2))
    assert [ours.claim("a"), theirs.claim("b"), ours.claim("a")] == [0, 1, None]


def test_nothing_starts_once_its_claims_may_be_gone(bundle):
    add_batch("k", ["touch ran"])
    order(messages.Finished("k"))
    assert (bundle().wait(PATIENCE_S), os.path.exists("ran")) == (0, False)


def test_a_bundle_that_is_started_again_runs_nothing(bundle):
    add_batch("k", ["touch ran"])
    write("queue/a.journal", "")
    assert (bundle().wait(PATIENCE_S), os.path.exists("ran")) == (1, False)


def test_it_starts_only_what_it_has_room_and_time_for(bundle):
    add_batch("first", ["true"])
    for key, size in {"wide": {"cores": 3}, "large": {"memory_mb": 101}, "long": {"walltime_s": 600}}.items():
        add_batch(key, ["true"], **size)
    add_batch("short", ["true"], walltime_s=300)
    bundle(memory_mb=100, walltime_s=600).wait(PATIENCE_S)
    assert set(endings()) == {("first", 0), ("short", 0)}


def test_a_bundle_that_is_short_of_time_says_so(bundle):
    add_batch("k", ["true", "touch ran"], walltime_s=600)
    bundle(walltime_s=600).wait(PATIENCE_S)
    assert (len(entries(messages.Late)), os.path.exists("ran")) == (1, False)


def test_an_attempt_that_is_only_taken_back_is_left_to_finish(bundle):
    add_batch("k", [UNTIL_GO, UNTIL_GO, "touch ran"])
    process = bundle()
    wait_for(lambda: len(lines_of("pids")) == 2)
    order(messages.Withdraw("k", [0, 1, 2], stops=False), messages.Withdraw("k", [1], stops=True))
    wait_for(endings)
    write("go", "")
    process.wait(PATIENCE_S)
    assert (endings(), os.path.exists("ran")) == ({("k", 0): (0, None), ("k", 1): (143, "cancelled")}, False)


def test_time_for_which_it_is_suspended_does_not_count(bundle):
    add_batch("k", [UNTIL_GO], walltime_s=6)
    process = bundle()
    wait_for(lambda: lines_of("pids"))
    process.send_signal(signal.SIGSTOP)
    time.sleep(6.5)
    process.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    write("go", "")
    process.wait(PATIENCE_S)
    assert endings() == {("k", 0): (0, None)}


def test_nothing_starts_whose_start_cannot_be_noted(bundle):
    add_batch("first", [UNTIL_GO])
    process = bundle()
    wait_for(lambda: lines_of("pids"))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (os.path.getsize("queue/a.journal"), resource.RLIM_INFINITY))
    add_batch("k", ["touch ran"])
    wait_for(lambda: os.path.exists("queue/k/0"))
    time.sleep(0.2)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    write("go", "")
    process.wait(PATIENCE_S)
    assert (len(entries(messages.Unstarted)), os.path.exists("ran")) == (1, False)


@pytest.mark.parametrize(("kills", "verdict"), [(1, None), (2, "suspect")])
def test_one_death_explains_one_kill_by_the_kernel(kills, verdict):
    """The jobs count the kills here. The second is hidden by a job that exits 0."""
    count = "printf '\\noom_kill %s\\n' {} > draft; mv draft counter".format
    write("counter", "\noom_kill 0\n")
    later = f"until grep -q 1 counter; do sleep 0.05; done; sleep 0.3; {count(kills)}"
    add_batch("k", [f"sleep 0.3; {count(1)}; kill -9 $$", later])
    program = "import runpy, sys; names = runpy.run_path(sys.argv[1]); main = names['main']; "
    program += f"main.__globals__['find_kill_counter'] = lambda: {os.path.abspath('counter')!r}; main(*sys.argv[2:])"
    words = [supervisor.__file__, os.getcwd(), "queue", "a", "bundle", "2", "0", "3600"]
    subprocess.run([sys.executable, "-c", program, *words], check=True, timeout=PATIENCE_S)
    assert endings() == {("k", 0): (137, "suspect"), ("k", 1): (0, verdict)}


def test_sigterm_makes_no_success_of_an_exit_0_and_starts_no_more(bundle):
    add_batch("k", [f"trap 'exit 0' TERM; {UNTIL_GO}", UNTIL_GO, "touch ran"])
    process = bundle()
    wait_for(lambda: len(lines_of("pids")) == 2)
    process.terminate()
    process.wait(PATIENCE_S)
    assert endings() == {("k", 0): (0, "interrupted"), ("k", 1): (143, "interrupted")}
    assert not os.path.exists("queue/k/2")


@pytest.mark.parametrize("end", ["killed", "dismissed"])
def test_its_attempts_do_not_outlive_it(bundle, end):
    add_batch("k", [f"trap '' TERM; {UNTIL_GO}"])
    process = bundle()
    wait_for(lambda: lines_of("pids"))
    command = psutil.Process(int(lines_of("pids")[0]))
    process.send_signal(signal.SIGKILL) if end == "killed" else order(messages.Dismiss("a"))
    wait_for(lambda: not command.is_running() or command.status() == psutil.STATUS_ZOMBIE)
    assert all(verdict for _, verdict in endings().values())


def test_what_detaches_counts_for_its_own_attempt_alone(bundle):
    add_batch("k", [f"(setsid env -i {hold_memory(80, 600)} &); sleep 600", "sleep 1"], memory_mb=50)
    bundle().wait(PATIENCE_S)
    assert endings() == {("k", 0): (137, "memory"), ("k", 1): (0, None)}


def test_it_needs_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(supervisor.__file__).read_text(), feature_version=(3, 6))))
    modules = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names


@pytest.mark.cluster
def test_it_runs_on_python_3_6(bundle):
    home = Path("/var/tmp/asyncrunner-python-3.6")
    if not (home / "bin/python").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", "python=3.6"], check=True)
    add_batch("k", ["echo café", "exit 3", hold_memory(80, 600), "sleep 600"], memory_mb=50, walltime_s=3)
    assert bundle(python=home / "bin/python").wait(PATIENCE_S) == 0
    assert [each for _, each in sorted(endings().items())] == [(0, None), (3, None), (137, "memory"), (143, "walltime")]
