"""Runs one attempt, holds it to its limits, and records how it ended, whether or not a runner is alive.

A program of its own that imports nothing of asyncrunner, so that it starts quickly and stays small:

    supervisor.py LOCK_FD FILES MEMORY_MB WALLTIME_S COMMAND...

FILES is the attempt's path without a suffix, and a limit of 0 is none. LOCK_FD is the locked FILES.lock: the lock shows
that the attempt is alive, and anything written in it that the attempt has been started. FILES.cancel asks for its end.
"""

import json
import os
import signal
import sys
import time

SAMPLE_S = 0.025
GRACE_S = 5  # between SIGTERM and SIGKILL
MIB = 2**20
_PR_SET_CHILD_SUBREAPER = 36
_HAS_PROC = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def descendants() -> list[int]:
    if not _HAS_PROC:
        import psutil

        return [child.pid for child in psutil.Process().children(recursive=True)]
    found = [os.getpid()]
    for pid in found:
        try:
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children") as children:
                    found += map(int, children.read().split())
        except OSError:
            continue
    return found[1:]


def memory_of(pids: list[int], ceiling: int) -> int:
    """Bytes that only swap could free, as a cgroup counts them. Exact only if above `ceiling`."""
    if not _HAS_PROC:
        return sum(map(_resident, pids))
    rough = {pid: _sum_fields(f"/proc/{pid}/status", ("RssAnon:", "RssShmem:")) for pid in pids}
    if sum(rough.values()) <= ceiling or sum(size > MIB for size in rough.values()) < 2:
        return sum(rough.values())
    # Forked workers share pages, which the quick count takes once for each of them.
    return sum(_proportional(pid, size) for pid, size in rough.items())


def _proportional(pid: int, rough: int) -> int:
    rollup = f"/proc/{pid}/smaps_rollup"
    return _sum_fields(rollup, ("Pss_Anon:", "Pss_Shmem:")) or min(rough, _sum_fields(rollup, ("Pss:",)))


def _sum_fields(path: str, names: tuple[str, ...]) -> int:
    try:
        with open(path, errors="replace") as file:
            return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(names))
    except OSError:
        return 0


def _resident(pid: int) -> int:
    import psutil

    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.kill(pid, number)
        except OSError:
            pass


class Supervisor:
    """Samples the attempt's processes until none is left."""

    def __init__(self, files: str, memory_mb: int, walltime_s: int) -> None:
        self.files = files
        self.memory_limit = memory_mb * MIB
        self.walltime_s = walltime_s
        self.cause: str | None = None
        self.peak = 0
        self.cpu_s = 0.0
        self.status: int | None = None
        self.kill_at = float("inf")
        self.signalled = False

    def run(self, lock: int, command: list[str]) -> dict[str, object]:
        if os.path.exists(f"{self.files}.cancel"):
            return {"cause": "cancelled"}
        os.write(lock, b"started\n")
        os.fsync(lock)  # so that it is not started again even after a power cut
        started_at = time.time()
        child = self._spawn(command)
        os.write(lock, b"%d %d\n" % (child, os.getsid(0)))  # its process group and session, in case we are killed
        self._follow(child)
        return {
            "cause": self.cause,
            "status": self.status,
            "peak_mb": -(-self.peak // MIB) or None,
            "cpu_s": round(self.cpu_s, 3) or None,
            "started_at": started_at,
            "ended_at": time.time(),
        }

    def _environment(self) -> dict[bytes, bytes]:
        """A script's own, if its batch has one."""
        try:
            with open(os.path.join(os.path.dirname(self.files), "environment"), "rb") as file:
                return dict(each.partition(b"=")[::2] for each in file.read().split(b"\0"))
        except FileNotFoundError:
            return dict(os.environb)

    def _spawn(self, command: list[str]) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # processes that detach stay in our tree
        append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        return os.posix_spawn(
            command[0],
            command,
            self._environment(),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 1, f"{self.files}.out", append, 0o666),
                (os.POSIX_SPAWN_OPEN, 2, f"{self.files}.err", append, 0o666),
            ],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT),
        )

    def _follow(self, child: int) -> None:
        began = time.monotonic()
        while self._reap(child):
            now, work = time.monotonic(), time.process_time()
            pids = descendants()
            used = memory_of(pids, self.peak)
            self.peak = max(self.peak, used)
            if self.status is not None:
                self.kill_at = now  # as on a cluster, what the command leaves behind ends with it
            elif self.memory_limit and used > self.memory_limit:
                self.cause, self.kill_at = self.cause or "memory", now
            elif not self.cause and (cause := self._reason_to_stop(now - began)):
                self.cause, self.kill_at = cause, now + GRACE_S
                send(pids, signal.SIGTERM)
            if now >= self.kill_at:
                send(pids, signal.SIGKILL)
            time.sleep(min(1, max(SAMPLE_S, 20 * (time.process_time() - work))))  # at most 5% of a core

    def _reason_to_stop(self, elapsed: float) -> str | None:
        if self.signalled or os.path.exists(f"{self.files}.cancel"):
            return "cancelled"
        return "walltime" if self.walltime_s and elapsed > self.walltime_s else None

    def _reap(self, child: int) -> bool:
        """Whether any process is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self.cpu_s += usage.ru_utime + usage.ru_stime  # with that of all that it has waited for
            if pid == child:
                code = os.waitstatus_to_exitcode(status)
                self.status = code if code >= 0 else 128 - code
                # The kernel's own high-water mark catches a spike between two samples.
                self.peak = max(self.peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def main(lock: str, files: str, memory_mb: str, walltime_s: str, *command: str) -> None:
    os.set_inheritable(int(lock), False)
    result = Supervisor(files, int(memory_mb), int(walltime_s)).run(int(lock), list(command))
    with open(f"{files}.draft", "w") as draft:
        json.dump(result, draft)
    os.replace(f"{files}.draft", f"{files}.result")


if __name__ == "__main__":
    main(*sys.argv[1:])
