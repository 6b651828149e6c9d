"""Runs a queue's attempts side by side, holds each to its limits, and notes how it ended. It needs no runner.

It is copied to clusters, so it is one file that needs only the standard library of Python 3.6:

    supervisor.py WORKDIR QUEUE NAME local JOURNAL_FD
    supervisor.py WORKDIR QUEUE NAME bundle CORES MEMORY_MB WALLTIME_S

docs/internals/architecture.md describes the files of a queue.
"""

import errno
import fcntl
import json
import os
import re
import resource
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

NEVER = float("inf")
MIB = 2**20

# All in seconds.
SAMPLE = 0.025  # between looks at memory, unless those would take too much of a core
YOUNG = 1  # for so long after its start, or after its memory has risen, an attempt is looked at more often
GRACE = 5  # between SIGTERM and SIGKILL
LINGER = 1  # with nothing to do, in case more is on its way
LONGEST_OVERTAKING = 60  # for which smaller attempts may overtake one that does not fit
SYNC = 0.25  # in a bundle, between looks at the orders, and between syncs of the journal
PAUSE = 2  # a turn of our loop that takes longer shows that we have been suspended
FULL_DISK_PATIENCE = 600

MAX_RECORD = 16384  # bytes
KILLED, TERMINATED = 128 + 9, 128 + 15

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_HAS_PROC = os.path.exists("/proc/self/status")
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_ANONYMOUS = re.compile(rb"\n(?:RssAnon|RssShmem):\s*(\d+)")
_PROPORTIONAL = re.compile(rb"\n(?:Pss_Anon|Pss_Shmem):\s*(\d+)")
_FROM_THE_SCHEDULER = (b"SLURM", b"_CONDOR_", b"TMPDIR")


def read(path: str) -> bytes:
    """Empty if it cannot be read. Not by `open`, whose buffers would be wasted on each sample."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 65536), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def quietly(call: "Callable[..., object]", *arguments: object) -> None:
    with suppress(OSError):
        call(*arguments)


# Processes


class Processes:
    """One look at the processes of this machine. Where /proc cannot tell, as on macOS, `ps` is asked once."""

    def __init__(self) -> None:
        self._table: dict[int, tuple[int, int]] | None = None

    def children(self, parent: int) -> "list[int]":
        if not _LISTS_CHILDREN:
            return [pid for pid, (its_parent, _) in self._from_ps().items() if its_parent == parent]
        try:
            threads = os.listdir(f"/proc/{parent}/task")
        except OSError:
            return []
        return [int(pid) for thread in threads for pid in read(f"/proc/{parent}/task/{thread}/children").split()]

    def with_descendants(self, pids: "list[int]") -> "list[int]":
        found = list(pids)
        for pid in found:
            found += self.children(pid)
        return found

    def memory(self, pids: "list[int]", ceiling: int) -> int:
        """Bytes that only swap could free, so without the page cache. Exact only if above `ceiling`."""
        if not _HAS_PROC:
            return sum(self._from_ps().get(pid, (0, 0))[1] for pid in pids)
        rough = {pid: _bytes_in(read(f"/proc/{pid}/status"), _ANONYMOUS) for pid in pids}
        if sum(rough.values()) <= ceiling or sum(size > MIB for size in rough.values()) < 2:
            return sum(rough.values())
        # Forked workers share pages, which the quick count takes once for each of them.
        return sum(_proportional(pid, size) for pid, size in rough.items())

    def _from_ps(self) -> "dict[int, tuple[int, int]]":
        """Each one's parent and resident bytes."""
        if self._table is None:
            with subprocess.Popen(["ps", "-Ao", "pid=,ppid=,rss="], stdout=subprocess.PIPE) as ps:
                rows = (map(int, line.split()) for line in ps.communicate()[0].splitlines())
            self._table = {pid: (parent, 1024 * size) for pid, parent, size in rows if pid != ps.pid}
        return self._table


def _bytes_in(text: bytes, fields: "re.Pattern[bytes]") -> int:
    return 1024 * sum(map(int, fields.findall(text)))


def _proportional(pid: int, rough: int) -> int:
    maps = read(f"/proc/{pid}/smaps_rollup") or read(f"/proc/{pid}/smaps")
    return _bytes_in(maps, _PROPORTIONAL) or min(rough, _bytes_in(maps, re.compile(rb"\nPss:\s*(\d+)")))


def cpu_seconds(pids: "list[int]") -> float:
    """Includes the CPU time of their children that have ended."""
    ticks = (read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15] for pid in pids)
    return sum(int(each) for four in ticks for each in four) / os.sysconf("SC_CLK_TCK")


def send(pids: "list[int]", number: int) -> None:
    for pid in pids:
        quietly(os.kill, pid, number)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def find_kill_counter() -> "str | None":
    """The file in which the kernel counts the processes that it kills for memory: our cgroup's, or else the node's."""
    paths = []
    for line in os.fsdecode(read("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            paths.append(f"/sys/fs/cgroup/memory{group}/memory.oom_control")
        while not controllers and group.strip("/"):
            paths.append(f"/sys/fs/cgroup{group}/memory.events")
            group = os.path.dirname(group)
    return next((path for path in [*paths, "/proc/vmstat"] if b"\noom_kill " in read(path)), None)


def parse_environment(text: bytes) -> "dict[bytes, bytes]":
    return dict(each.partition(b"=")[::2] for each in text.split(b"\0") if each)


# The files of a queue


class Orders:
    """What the runner has appended: batches to run, and attempts not to."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._offset = 0
        self.batches: dict[str, Batch] = {}  # in order
        self.withdrawn: dict[str, dict[int, bool]] = {}  # and whether each is to be stopped if it runs
        self.finished: set[str] = set()
        self.room = [0, 0]  # cores and MiB, for a local supervisor
        self.is_dismissed = False

    def refresh(self) -> bool:
        """False if they cannot be read. Opened anew each time, since only that makes NFS ask its server."""
        try:
            fd = os.open("orders", os.O_RDONLY | os.O_NONBLOCK)
            try:
                new = os.pread(fd, max(0, os.fstat(fd).st_size - self._offset), self._offset)
            finally:
                os.close(fd)
        except OSError:
            return False
        written = new.partition(b"\0")[0]  # NFS shows NULs for what is still on its way
        self._offset += written.rfind(b"\n") + 1
        for line in filter(None, written.split(b"\n")[:-1]):
            try:
                order = json.loads(line.decode())
            except ValueError:  # cut short by a full disk, and written again since
                continue
            key = order["key"]
            if order["type"] == "run" and key not in self.batches and key not in self.finished:
                self.batches[key] = Batch(key, order["size"], order["needs"], order["memory_mb"], order["walltime_s"])
                self.room = order["room"]
            elif order["type"] == "withdraw":
                self.withdrawn.setdefault(key, {}).update(dict.fromkeys(order["indices"], order["stops"]))
            elif order["type"] == "finished":
                self.finished.add(key)
                self.batches.pop(key, None)
                self.withdrawn.pop(key, None)
            elif order["type"] == "dismiss" and key == self._name:
                self.is_dismissed = True
        return written == new


class Journal:
    """What we tell the runner, a line at a time. What a full disk refuses is kept for another try."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._unwritten = b""
        self._is_synced = True

    def note(self, *fields: object) -> bool:
        self._unwritten += json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        return self.flush()

    def flush(self, sync: bool = False) -> bool:
        """Whether all is written."""
        try:
            while self._unwritten:
                self._unwritten, self._is_synced = self._unwritten[os.write(self._fd, self._unwritten) :], False
            if sync and not self._is_synced:
                os.fsync(self._fd)
                self._is_synced = True
        except OSError:
            return False
        return True


class Batch:
    """Attempts that are alike. All supervisors claim them in order, so those that are taken come first."""

    def __init__(self, key: str, size: int, needs: "list[int]", memory_mb: int, walltime_s: int) -> None:
        self.key = key
        self.size = size
        self.needs = needs  # cores and MiB
        self.memory_limit = memory_mb * MIB or NEVER
        self.walltime_s = walltime_s
        self.next = 0
        self.tasks: list[bytes] = []
        self.longest_s = 0.0  # of its attempts here
        self.overtaken_since = NEVER
        self._has_signed = False

    def claim(self, name: str) -> "int | None":
        """The next attempt that is free, which is then ours alone. Raises OSError.

        A claim is a hard link to a file that has our name. That is atomic on NFS too, and takes no inode.
        """
        signature = f"{self.key}/by-{name}"
        if not self._has_signed:
            _sign(signature, name, "w")
            self._has_signed = True
        while self.next < self.size:
            try:
                _link(signature, f"{self.key}/{self.next}", name)
            except FileExistsError:  # it may be our own, whose answer NFS has lost
                if read(f"{self.key}/{self.next}") != f"{name}\n".encode():
                    self._skip_claimed()
                    continue
            self.next += 1
            return self.next - 1
        return None

    def _skip_claimed(self) -> None:
        """In growing steps, since others may have claimed thousands."""
        step = 1
        while os.path.lexists(f"{self.key}/{self.next + step}"):
            self.next, step = self.next + step, 2 * step
        self.next += 1


def _sign(path: str, name: str, mode: str) -> None:
    with open(path, mode) as file:
        file.write(f"{name}\n")


def _link(signature: str, claim: str, name: str) -> None:
    try:
        os.link(signature, claim)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        _sign(claim, name, "x")  # this file system has no hard links


def read_record(path: str) -> "str | None":
    """Empty if it does not exist, and None if the command has left something unreadable in its place."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            text = os.pread(fd, MAX_RECORD, 0)
        finally:
            os.close(fd)
    except OSError as error:
        return "" if error.errno == errno.ENOENT else None
    return text.decode(errors="replace") if len(text) < MAX_RECORD else None


# Attempts


class Shell:
    """A batch's script, which runs one attempt after another, and adopts whatever detaches from them."""

    def __init__(self, batch: Batch, script: str, environment: "dict[bytes, bytes]", dies_with_us: bool) -> None:
        def prepare() -> None:
            signal.signal(signal.SIGQUIT, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
            prctl(_PR_SET_CHILD_SUBREAPER, 1)
            if dies_with_us:
                prctl(_PR_SET_PDEATHSIG, signal.SIGUSR2)

        self.batch = batch
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.cpu_s = 0.0  # of all its attempts
        self.largest = 0  # peak bytes of its largest process, known once it is closed
        self.is_open = True
        self.had_no_script = False
        self.heard = b""
        self.line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [shutil.which("bash") or "/bin/sh", script],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                cwd="/",
                env=environment,
                preexec_fn=prepare,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def close(self) -> None:
        """Kills the shell. If it merely found its input closed, it would take us for dead and write an exit record."""
        send([self.pid], signal.SIGKILL)
        _, status, usage = os.wait4(self.pid, 0)
        self.largest = usage.ru_maxrss * 1024
        self.had_no_script = os.WIFEXITED(status) and os.WEXITSTATUS(status) in (126, 127)
        self._process.returncode, self.is_open = 0, False
        self.line.close()


class Attempt:
    def __init__(self, shell: Shell, index: int, files: str) -> None:
        self.shell = shell
        self.batch = shell.batch
        self.index = index
        self.files = files
        self.own_folder: str | None = None
        self.began = time.monotonic()
        self.young_until = self.began + YOUNG
        self.peak = resource.getpagesize()  # all that is known of one that ends before the first look
        self.verdict: str | None = None  # why we have stopped it
        self.kill_at = NEVER
        # Sent one sample apart to stop it. SIGUSR1 tells its shell, which must know in case we are killed.
        self.signals = [signal.SIGUSR1, signal.SIGTERM]
        self.incidents: list[Incident] = []  # while it ran
        # Once its command has exited:
        self.status: int | None = None
        self.report = b""
        self.seconds = self.cpu_s = self.ended_at = 0.0
        self.is_final_at = NEVER

    def stop(self, verdict: str) -> None:
        if not self.verdict and self.status is None:
            self.verdict, self.kill_at = verdict, time.monotonic() + GRACE

    def verdict_after_kills(self) -> "str | None":
        """The kernel kills the largest process, which need not be of the attempt that took more than its share."""
        if self.status == KILLED or self.shell.attempts == 1:  # else an earlier attempt may have been the largest
            self.peak = max(self.peak, self.shell.largest if self.shell.largest > self.batch.memory_limit else 0)
        if self.status and self.peak > self.batch.memory_limit:
            return "memory"
        return "suspect" if self.status == KILLED or any(each.unexplained > 0 for each in self.incidents) else None


class Incident:
    """The kernel has killed processes for memory. It does not say which."""

    def __init__(self, kills: int) -> None:
        self.unexplained = kills  # kills not yet matched to the death of a command
        self.noticed_at = time.monotonic()


class Supervisor:
    """Runs on the user's own machine, with no overall limit on memory or time."""

    is_bundle = False

    def __init__(self, workdir: str, name: str, journal: Journal) -> None:
        self.workdir = workdir
        self.name = name
        self.journal = journal
        self.orders = Orders(name)
        self.attempts: list[Attempt] = []
        self.shells: list[Shell] = []
        self.started = 0
        self.is_stopping = False
        self.selector = selectors.DefaultSelector()
        # The original environment: Python may have set a locale in `os.environ`.
        self.environment = parse_environment(read("/proc/self/environ")) or dict(os.environb)
        self.sample_at = {True: 0.0, False: 0.0}  # for the young attempts, and for the others
        self.sync_at = 0.0

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "is_stopping", True))
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        scheduler_id = os.environ.get("ASYNCRUNNER_SCHEDULER_ID") if self.is_bundle else None
        node = os.environ.get("SLURMD_NODENAME") if self.is_bundle else None
        self.journal.note("opened", node or socket.gethostname(), scheduler_id)
        self.journal.flush(sync=True)
        busy_at = turned_at = time.monotonic()
        while True:
            self._read_orders()
            self._start_what_fits()
            if self.attempts:
                busy_at = time.monotonic()
            elif (self.is_stopping or time.monotonic() > busy_at + LINGER) and self._close(busy_at):
                return
            running = [each for each in self.attempts if each.status is None]
            for key, _ in self.selector.select(SAMPLE):
                self._hear(key.data)
            self._note_kills([each for each in running if each.status is not None])
            turned_at, turn_s = time.monotonic(), time.monotonic() - turned_at
            if turn_s > PAUSE:
                self._note_pause(turn_s)
            self._sample()
            self._finish()

    def _read_orders(self) -> None:
        if time.monotonic() >= self.sync_at:
            self.sync_at = time.monotonic() + (SYNC if self.is_bundle else SAMPLE)
            self.journal.flush(sync=self.is_bundle)
            self.orders.refresh()
            self.is_stopping |= self.orders.is_dismissed
            for attempt in self.attempts:
                if self.orders.withdrawn.get(attempt.batch.key, {}).get(attempt.index):
                    attempt.stop("cancelled")
            for shell in [each for each in self.shells if not each.attempt and not self._has_more(each.batch)]:
                self._close_shell(shell)
        for attempt in self.attempts if self.is_stopping else ():
            attempt.stop("interrupted")
            if self.orders.is_dismissed:  # its successor is about to start
                attempt.kill_at = 0

    def _close(self, busy_at: float) -> bool:
        if not self.journal.flush() and time.monotonic() < busy_at + FULL_DISK_PATIENCE:
            return False
        # The runner appends under this lock, and then reads the journal. So one of us sees what the other wrote.
        with ExitStack() as lock:
            if not self.is_bundle and os.path.isfile("orders"):
                fcntl.flock(lock.enter_context(open("orders", "r+b")), fcntl.LOCK_EX)
            self.orders.refresh()
            self._start_what_fits()
            if self.attempts:
                return False
            self.journal.note("closed")
        self.journal.flush(sync=self.is_bundle)
        while self.shells:
            self._close_shell(self.shells[0])
        return True

    # Starting

    def _start_what_fits(self) -> None:
        for batch in list(self.orders.batches.values()):
            while self._has_more(batch) and self._has_time_for(batch) and not self.is_stopping:
                if not self._has_room_for(batch):
                    batch.overtaken_since = min(batch.overtaken_since, time.monotonic())
                    if time.monotonic() > batch.overtaken_since + LONGEST_OVERTAKING or self._is_full():
                        return
                    break
                batch.overtaken_since = NEVER
                if not (self.journal.flush() and self._start_one(batch)):
                    break

    def _has_more(self, batch: Batch) -> bool:
        withdrawn = self.orders.withdrawn.get(batch.key, ())
        return batch.key in self.orders.batches and any(i not in withdrawn for i in range(batch.next, batch.size))

    def _room(self) -> "list[int]":
        return self.orders.room

    def _is_full(self) -> bool:
        return sum(attempt.batch.needs[0] for attempt in self.attempts) >= self._room()[0]

    def _has_room_for(self, batch: Batch) -> bool:
        """An attempt that is larger than the whole room runs alone."""
        needs = zip(batch.needs, *(attempt.batch.needs for attempt in self.attempts))
        return not self.attempts or all(sum(each) <= room for each, room in zip(needs, self._room()) if room)

    def _has_time_for(self, batch: Batch) -> bool:
        return True

    def _start_one(self, batch: Batch) -> bool:
        """False if no attempt of the batch can be started for now."""
        folder = f"{self.workdir}/{batch.key}"
        try:
            shell = next((each for each in self.shells if each.batch is batch and not each.attempt), None)
            shell = shell or self._open_shell(batch, folder)
            index = batch.claim(self.name)
        except OSError as error:
            _complain(f"cannot start an attempt: {error}")
            return False
        # The runner writes its order first and then looks for a claim, so one of us sees the other.
        if index is not None and not self.orders.refresh():
            batch.next = index  # it stays ours
            return False
        if index is None or batch.key in self.orders.finished or self.orders.is_dismissed:
            return False
        batch.tasks = batch.tasks or read(f"{folder}/tasks").split(b"\n")[:-1]
        if index in self.orders.withdrawn.get(batch.key, ()):
            self.journal.note("unstarted", batch.key, index, None)
        elif len(batch.tasks) != batch.size:
            self.journal.note("unstarted", batch.key, index, "its folder cannot be read")
        else:
            self._hand_over(Attempt(shell, index, f"{folder}/{index}"), batch.tasks[index])
        if batch.next == batch.size:
            batch.tasks = []
        return True

    def _hand_over(self, attempt: Attempt, line: bytes) -> None:
        key, (own_folder, _, task) = attempt.batch.key, line.partition(b" ")
        if not self.journal.note("started", key, attempt.index, round(time.time(), 3), attempt.shell.pid):
            # If we were killed now, the runner would take it for one that has not started.
            self.journal.note("unstarted", key, attempt.index, "its start cannot be noted")
            return
        if own_folder:
            attempt.own_folder = f"{self.workdir}/work/{own_folder.decode()}"
            quietly(os.mkdir, attempt.own_folder)  # the task would, but by starting a program
        self.started += 1
        self.attempts.append(attempt)
        attempt.shell.attempt = attempt
        attempt.shell.attempts += 1
        length = 0 if re.search(rb"[^ -~]", task) else len(task) + 1  # bash counts characters, as its locale has them
        quietly(attempt.shell.line.sendall, b"%d %010d %d\n%s\n" % (attempt.index, self.started, length, task))

    def _open_shell(self, batch: Batch, folder: str) -> Shell:
        environment = parse_environment(read(f"{batch.key}/environment")) or self.environment
        if self.is_bundle:
            environment.update({k: v for k, v in self.environment.items() if k.startswith(_FROM_THE_SCHEDULER)})
        shell = Shell(batch, f"{folder}/run.sh", environment, dies_with_us=self.is_bundle)
        self.shells.append(shell)
        self.selector.register(shell.line, selectors.EVENT_READ, shell)
        return shell

    def _close_shell(self, shell: Shell) -> None:
        if shell.is_open:
            self.selector.unregister(shell.line)
            self.shells.remove(shell)
            shell.close()

    # Watching

    def _hear(self, shell: Shell) -> None:
        try:
            words = shell.line.recv(4096)
        except OSError:
            words = b""
        shell.heard += words
        report, attempt = re.search(rb"^exited (-?\d+) .*\n", shell.heard, re.M), shell.attempt
        if not words:
            self._close_shell(shell)
        if attempt and attempt.status is None and (report or not words):
            attempt.report, shell.heard = shell.heard, b""
            status = int(report.group(1)) if report else KILLED
            attempt.status = TERMINATED if status < 0 else status  # bash loses it if a signal comes with the exit
            attempt.seconds, attempt.ended_at = time.monotonic() - attempt.began, time.time()
            attempt.is_final_at = time.monotonic() + self._doubt_s(attempt)
            of_children = re.findall(rb"(\d+)m(\d+)\D(\d+)s", attempt.report)[2:]  # as `times` prints them
            total = sum(60 * int(minutes) + float(b"%s.%s" % (whole, part)) for minutes, whole, part in of_children)
            attempt.cpu_s, shell.cpu_s = max(attempt.cpu_s, total - shell.cpu_s), total

    def _doubt_s(self, attempt: Attempt) -> float:
        return 0

    def _note_kills(self, just_exited: "list[Attempt]") -> None:
        pass

    def _note_pause(self, seconds: float) -> None:
        """Keeps a suspension out of the attempts' walltime, as the scheduler does."""
        for attempt in self.attempts:
            attempt.began += min(seconds, time.monotonic() - attempt.began)

    def _processes_of(self, attempt: Attempt, processes: Processes) -> "list[int]":
        if attempt.shell.is_open:
            return processes.with_descendants(processes.children(attempt.shell.pid))
        shells = {shell.pid for shell in self.shells}  # what a dead shell had is ours now
        return processes.with_descendants([pid for pid in processes.children(os.getpid()) if pid not in shells])

    def _sample(self) -> None:
        """Young attempts may take 5% of a core, and the others 1%."""
        now = time.monotonic()
        for are_young, share in ((True, 0.05), (False, 0.01)):
            if now >= self.sample_at[are_young]:
                work, processes = time.process_time(), Processes()
                for attempt in self.attempts:
                    if attempt.status is None and (now < attempt.young_until or bool(attempt.verdict)) == are_young:
                        self._enforce(attempt, processes, now)
                self.sample_at[are_young] = now + min(1, max(SAMPLE, (time.process_time() - work) / share))

    def _enforce(self, attempt: Attempt, processes: Processes, now: float) -> None:
        pids = self._processes_of(attempt, processes)
        used = processes.memory(pids, attempt.peak)
        if used > attempt.peak + MIB:
            attempt.young_until = now + YOUNG
        attempt.peak = max(attempt.peak, used)
        if used > attempt.batch.memory_limit:
            attempt.verdict, attempt.kill_at = attempt.verdict or "memory", now
        elif 0 < attempt.batch.walltime_s < now - attempt.began:
            attempt.stop("walltime")
        if attempt.verdict:
            attempt.cpu_s = max(attempt.cpu_s, cpu_seconds(pids))  # `times` may miss the processes that we kill
        if now >= attempt.kill_at:
            send(pids, signal.SIGKILL)
        elif attempt.verdict and pids and attempt.signals:
            number = attempt.signals.pop(0)
            send(pids if number == signal.SIGTERM else [attempt.shell.pid], number)

    # Finishing

    def _finish(self) -> None:
        for attempt in [each for each in self.attempts if each.status is not None]:
            left = self._processes_of(attempt, Processes())
            send(left, signal.SIGKILL)  # as on a cluster, what the command leaves behind ends with it
            for pid in () if attempt.shell.is_open else left:
                quietly(os.waitpid, pid, os.WNOHANG)
            if not left and time.monotonic() >= attempt.is_final_at:
                self._report(attempt)
                self.attempts.remove(attempt)
                attempt.shell.attempt = None
                attempt.batch.longest_s = max(attempt.batch.longest_s, attempt.seconds)

    def _report(self, attempt: Attempt) -> None:
        key, files, verdict = attempt.batch.key, attempt.files, attempt.verdict
        if b"unstarted\n" in attempt.report or attempt.shell.had_no_script:
            self.journal.note("unstarted", key, attempt.index, "its folder cannot be used")
            return
        if not verdict and (self.is_stopping or b" signalled\n" in attempt.report):
            verdict = "interrupted" if self.is_stopping else "cancelled"
        elif not verdict and attempt.incidents:
            verdict = attempt.verdict_after_kills()
        notes, codes = read_record(f"{files}.exit"), read_record(f"{files}.codes")
        if notes and not codes and not os.access(os.path.dirname(files), os.W_OK):
            codes = None  # none could have been written
        for suffix in ("exit", "codes") if self.is_bundle and (notes or codes) else ():
            quietly(os.unlink, f"{files}.{suffix}")
        ending = (round(attempt.ended_at, 3), attempt.status, verdict, -(-attempt.peak // MIB), round(attempt.cpu_s, 3))
        self.journal.note("ended", key, attempt.index, *ending, notes, codes, self._tidy(attempt))

    def _tidy(self, attempt: Attempt) -> bool:
        """Whether its standard error has been removed."""
        return False


class BundleSupervisor(Supervisor):
    """Within a scheduler job, which may be ended at any moment, and in which the kernel may kill for memory."""

    is_bundle = True

    def __init__(self, workdir: str, name: str, journal: Journal, cores: int, memory_mb: int, walltime_s: int) -> None:
        super().__init__(workdir, name, journal)
        self.room = [cores, memory_mb]
        self.walltime_s = walltime_s
        self.ends_at = time.monotonic() + walltime_s
        self.is_late = False
        self.kill_counter = find_kill_counter()
        self.kills = self._count_kills()

    def _room(self) -> "list[int]":
        return self.room

    def _has_time_for(self, batch: Batch) -> bool:
        """Also false for a batch that was meant for larger bundles than the scheduler gave."""
        if any(0 < room < need for need, room in zip(batch.needs, self.room)) or batch.walltime_s > self.walltime_s:
            return False
        needed = batch.walltime_s or max(batch.longest_s, self.walltime_s / 10)
        has_time = not self.started or time.monotonic() + needed < self.ends_at
        if not (has_time or self.is_late):
            self.is_late = True
            self.journal.note("late")
        return has_time

    def _doubt_s(self, attempt: Attempt) -> float:
        """How long to hold back an exit: the scheduler signals processes one by one, so ours may come later."""
        if attempt.verdict:
            return 0
        if attempt.status in (KILLED, TERMINATED) or b" signalled\n" in attempt.report:
            return 1
        return 0 if attempt.seconds < 1 else min(attempt.seconds / 100, 0.25)

    def _count_kills(self) -> int:
        count = re.search(rb"\noom_kill (\d+)", read(self.kill_counter)) if self.kill_counter else None
        return int(count.group(1)) if count else 0

    def _note_kills(self, just_exited: "list[Attempt]") -> None:
        """The kernel counts an OOM kill before it makes it, so the counter has risen by the time we see the death."""
        victims = [each for each in just_exited if each.status == KILLED and not each.verdict]
        before, self.kills = self.kills, self._count_kills()
        kills = self.kills - before if self.kill_counter else len(victims)  # on an old kernel, only a status tells
        if kills > 0:
            incident = Incident(kills)
            for attempt in [each for each in self.attempts if each.status is None] + just_exited:
                attempt.incidents.append(incident)
                attempt.young_until = time.monotonic() + YOUNG
        for attempt in (each for each in just_exited if each.incidents):
            if attempt in victims and time.monotonic() < attempt.incidents[-1].noticed_at + GRACE:
                attempt.incidents[-1].unexplained -= 1
            self._close_shell(attempt.shell)  # which tells how large its processes were
            attempt.is_final_at = time.monotonic() + 1  # by when another may have turned out to be the victim

    def _note_pause(self, seconds: float) -> None:
        super()._note_pause(seconds)
        self.ends_at += seconds

    def _tidy(self, attempt: Attempt) -> bool:
        """Removes empty logs and folders, since clusters ration inodes. Returns whether stderr was removed."""
        if attempt.own_folder:
            quietly(os.rmdir, attempt.own_folder)
        files = attempt.files
        empty = [path for path in (f"{files}.out", f"{files}.err") if _is_empty(path)]
        for path in empty:
            quietly(os.unlink, path)
        return f"{files}.err" in empty


def _is_empty(path: str) -> bool:
    try:
        return not os.lstat(path).st_size
    except OSError:
        return False


_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
_complaints: "set[str]" = set()


def _complain(text: str) -> None:
    if text not in _complaints:
        _complaints.add(text)
        quietly(os.write, 2, os.fsencode(f"asyncrunner: {text}\n"))


def main(workdir: str, queue: str, name: str, kind: str, *numbers: str) -> None:
    os.chdir(queue)
    soft, hard = _OPEN_FILES
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10240)), hard))  # each shell takes one
    if kind == "local":
        os.set_inheritable(int(numbers[0]), False)
        Supervisor(workdir, name, Journal(int(numbers[0]))).run()
    else:  # a bundle that the scheduler starts again finds its journal there, and fails
        fd = os.open(f"{name}.journal", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        BundleSupervisor(workdir, name, Journal(fd), *map(int, numbers)).run()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"asyncrunner: the supervisor cannot use its queue: {error}")
