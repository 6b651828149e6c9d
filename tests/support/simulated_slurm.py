"""A scripted Slurm behind the real backend, for the faults and sizes that a real one cannot give on demand.

It answers the backend's shell scripts in Slurm's own formats, so the real commands, parsers and watcher are used.
"""

import asyncio
import re
import shlex
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from asyncrunner import Config
from asyncrunner.backends.shell.exit_record import MAX_RECORD
from asyncrunner.backends.shell.transport import Transport

TIMED_OUT = "Socket timed out on send/recv operation"


@dataclass
class Fate:
    state: str = "COMPLETED"
    code: int | None = 0  # None leaves no exit in the record
    after: float = 5
    stderr: str = ""
    step_state: str | None = None
    codes: str = ""
    by: str = ""
    peak_mb: int = 50
    cpu: str = "00:00:00"


SUCCESS = Fate()
OUT_OF_MEMORY = Fate("OUT_OF_MEMORY", 137)
FOREVER = Fate(after=float("inf"))


@dataclass
class Task:
    job_id: int
    index: int | None
    options: dict
    env: dict
    state: str = "PENDING"
    reason: str = "JobHeldUser"
    fate: Fate | None = None
    start: float | None = None
    end: float | None = None
    restarts: int = 0
    in_queue: bool = True
    in_accounting: bool = True
    node: str = "node1"
    frozen: bool = False  # the test sets its state by hand

    name = property(lambda self: self.env["ASYNCRUNNER_JOB"])
    attempt = property(lambda self: int(self.env["ASYNCRUNNER_ATTEMPT"]))
    memory_mb = property(lambda self: int(self.options.get("mem", "100M").rstrip("M")))
    cores = property(lambda self: self.options.get("cpus-per-task", 1))
    label = property(lambda self: str(self.job_id) if self.index is None else f"{self.job_id}_{self.index}")
    files = property(lambda self: f"{self.options['chdir']}/{self.index or 0}")


@dataclass
class SimulatedSlurm:
    fate: object = lambda task: SUCCESS
    refuse: object = lambda options, size: None  # returns sbatch's complaint
    pending_reason: object = lambda task: None
    nodes: dict | None = None  # how many jobs each can run at once. By default node1 runs all
    max_array_size: int = 1001
    partition: str = "MaxNodes=UNLIMITED MinNodes=0 TotalNodes=4"
    gathers: str = "cgroup"
    cluster_name: str = "one"
    min_job_age: float = 300
    has_accounting: bool = True
    tasks: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    calls: Counter = field(default_factory=Counter)
    runs: Counter = field(default_factory=Counter)
    down: dict = field(default_factory=dict)  # tool -> its complaint
    once: dict = field(default_factory=lambda: defaultdict(list))  # tool -> functions that stand in for its next calls
    closed: set = field(default_factory=set)  # folders that give "Permission denied"
    hung: set = field(default_factory=set)  # folders and files on a dead mount
    most_active: int = 0
    last_id: int = 100
    booted_at: float = 0

    def config(self, backend=None, **destinations):
        settings = {"type": "slurm", "ssh": "login", "workdir": "/jobs", "poll": "10s", **(backend or {})}
        return Config(backends={"hpc": settings}, destinations=destinations, default=next(iter(destinations), None))

    def connect(self, ssh, setup, timeout, clock, before_setup):
        return _Transport(self, timeout, clock)

    def of(self, name):
        return [task for task in self.tasks if task.name == name]

    def finish(self, task, fate, when=None):
        task.state, task.fate, task.end, task.reason = fate.state, fate, when or time.time(), "None"
        if task.start:
            self.files[f"{task.files}.err"] = fate.stderr
            self.files[f"{task.files}.codes"] = fate.codes
            if fate.code is not None:
                self.files[f"{task.files}.exit"] += f"exited {int(task.end)} {fate.code}\n"

    async def answer(self, script):
        self._advance()
        commands = re.sub(r"<<'(\w+)'.*?\n\1\n", "", script, flags=re.S)
        tool = next(name for name, sign in _SIGNS.items() if sign in commands)
        self.calls[tool] += 1
        if tool in self.down:
            return 1, "", self.down[tool]
        usual = getattr(self, f"_{tool}")
        answer = self.once[tool].pop(0)(lambda: usual(script)) if self.once[tool] else usual(script)
        answer = await answer if asyncio.iscoroutine(answer) else answer
        return answer if isinstance(answer, tuple) else (0, answer or "", "")

    def _advance(self):
        now = time.time()
        for task in self.tasks:
            if task.state == "RUNNING" and not task.frozen and now >= task.start + task.fate.after:
                self.finish(task, task.fate, task.start + task.fate.after)
            if task.end and now >= task.end + self.min_job_age:
                task.in_queue = False
        self._schedule()

    def _schedule(self):
        if self.nodes is None:
            return
        free = Counter(self.nodes)
        free.subtract(task.node for task in self.tasks if task.state == "RUNNING")
        for task in (task for task in self.tasks if task.state == "PENDING" and task.reason == "Resources"):
            if node := next((node for node in self._nodes_for(task.options) if free[node] > 0), None):
                task.node, free[node] = node, free[node] - 1
                self.start(task)

    def _nodes_for(self, options):
        return [node for node in self.nodes or ["node1"] if node not in options.get("exclude", "").split(",")]

    def _update(self, script):
        job_id, nodes = re.search(r"JobId=(\d+) ExcNodeList=(\S+)", script).groups()
        for task in self.tasks:
            if task.job_id == int(job_id) and task.state == "PENDING":
                task.options = task.options | {"exclude": nodes.strip("'")}

    def _workdir(self, script):
        return "/jobs\0/home/me"

    def _config(self, script):
        return (
            f"Configuration data as of {int(time.time())}\n"
            f"BOOT_TIME               = {int(self.booted_at)}\n"
            f"ClusterName             = {self.cluster_name}\n"
            f"JobAcctGatherType       = jobacct_gather/{self.gathers}\n"
            f"MaxArraySize            = {self.max_array_size}\n"
        )

    def _partition(self, script):
        """The questions about limits, of which only that on partitions has an answer."""
        ends = re.findall(r"; printf (\w+)", script)
        return f"PartitionName=main Default=YES {self.partition}\n" + "".join(ends)

    def _tidy(self, script):
        pass

    _nothing = _sinfo = _tidy

    def _sweep(self, script):
        folders = tuple(re.findall(r"^rm -rf -- (\S+)", script, re.M))
        self.files = {path: text for path, text in self.files.items() if not path.startswith(folders)}

    def _sbatch(self, script):
        words = shlex.split(re.search(r"^timeout \S+ sbatch (.*)", script, re.M)[1])
        options = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        if not self._nodes_for(options):
            return 1, "", "allocation failure: Requested node configuration is not available"
        if "test-only" in options:
            return (1, "", complaint) if (complaint := self.refuse(options, 1)) else None
        lines = re.search(r"<<'(\w+)'[^\n]*\n(.*?)\1", script, re.S)[2].split("\n")[:-1]
        assert "hold" in options
        assert len(lines) <= self.max_array_size
        if complaint := self.refuse(options, len(lines)):
            return 1, "", complaint
        self.last_id += 1
        for index, line in enumerate(lines):
            env = dict(re.findall(r"(\w+)='([^']*)'", line))
            self.tasks.append(Task(self.last_id, index if "array" in options else None, options, env))
        return f"{self.last_id};{options['clusters']}\n" if "clusters" in options else f"{self.last_id}\n"

    def _release(self, script):
        job_id = int(re.search(r"release (\d+)", script)[1])
        for task in self.tasks:
            if task.job_id == job_id and task.state == "PENDING" and task.reason == "JobHeldUser":
                task.reason = self.pending_reason(task) or (self.nodes and "Resources")
                if not task.reason:
                    self.start(task)
        self._schedule()
        self.most_active = max(self.most_active, sum(task.end is None for task in self.tasks))

    def start(self, task):
        task.state, task.reason, task.start, task.fate = "RUNNING", "None", time.time(), self.fate(task)
        self.files[f"{task.files}.exit"] = f"started {int(task.start)} {task.node}\n"
        self.runs[task.name, task.attempt] += 1

    def _scancel(self, script):
        words = shlex.split(re.search(r"^scancel (.*)", script, re.M)[1])
        name = next((word[7:] for word in words if word.startswith("--name=")), None)
        labels = set(words)
        for job_id, first, last in re.findall(r"(\d+)_\[(\d+)-(\d+)\]", " ".join(words)):
            labels |= {f"{job_id}_{index}" for index in range(int(first), int(last) + 1)}
        for task in self._on_cluster(script):
            is_meant = {task.label, str(task.job_id)} & labels and name in (None, task.options["job-name"])
            if is_meant and task.end is None:
                if task.start:  # as the script does on SIGTERM
                    self.files[f"{task.files}.exit"] += "signalled\n"
                self.finish(task, Fate("CANCELLED", 143, by=" by 1001"))
                if task.start is None and task.label in labels and task.index is not None:
                    task.in_queue = task.in_accounting = False

    def _on_cluster(self, script):
        cluster = re.search(r"--clusters=(\S+)", script)
        return [task for task in self.tasks if task.options.get("clusters") == (cluster and cluster[1])]

    def _squeue(self, script):
        name = re.search(r"--name=(\S+)", script)
        rows = []
        for task in self._on_cluster(script):
            if task.in_queue and (not name or name[1] == task.options["job-name"]):
                ended = task.fate if task.end else Fate()
                status = 253 if ended.state == "OUT_OF_MEMORY" else (ended.code or 0) << 8
                derived = 253 if ended.step_state == "OUT_OF_MEMORY" else 0
                rows.append(
                    f"{task.job_id}|{'N/A' if task.index is None else task.index}|{task.state}|{status}|{derived}|"
                    f"{task.restarts}|0|{_time(task.start)}|{_time(task.end)}|{task.options.get('time', 60)}:00|"
                    f"cpu={task.cores},mem={task.memory_mb}M,node=1|{task.options.get('nodes', 1)}|"
                    f"{task.options.get('partition', 'main')}|{task.node if task.start else ''}|N/A|lab|normal|"
                    f"{task.reason}|"
                    f"{task.options['chdir']}|{task.options['job-name']}\n"
                )
        return "".join(rows)

    def _sacct(self, script):
        if not self.has_accounting:
            return 1, "", "Slurm accounting storage is disabled\n"
        ids = set(",".join(re.findall(r"--jobs=(\S+)", script)).split(","))
        assert all(ids), "sacct with no ids lists all of today's jobs"
        rows = []
        for task in self._on_cluster(script):
            if task.in_accounting and {task.label, str(task.job_id)} & ids:
                ended = task.fate if task.end else Fate()
                code = "0:125" if ended.state == "OUT_OF_MEMORY" else f"{(ended.code or 0) % 128}:0"
                times, node = f"{_time(task.start)}|{_time(task.end)}", task.node if task.start else "None assigned"
                rows.append(
                    f"{task.label}|{task.state}{ended.by}|{code}|{times}|{task.options.get('time', 60)}|"
                    f"cpu={task.cores},mem={task.memory_mb}M,node=1||{ended.cpu}|{node}|"
                    f"{task.options['chdir']}|{task.options['job-name']}\n"
                )
                if task.start:
                    usage = f"{ended.peak_mb * 2**20}|{ended.cpu}"
                    rows.append(f"{task.label}.batch|{task.state}|{code}|{times}|||{usage}|node1||batch\n")
                if ended.step_state:
                    rows.append(f"{task.label}.0|{ended.step_state}|0:125|{times}|||0|00:00:00|node1||tool\n")
        return "".join(rows)

    def _read_each(self, script, read):
        """`read` gives a command's path and output. The answer takes its whole time limit if any of them hangs."""
        limit, boundary, *commands = shlex.split(re.search(r"^_ar_read_each (.*)", script, re.M)[1])
        outputs = [None if _is_in(path, self.hung) else text for path, text in map(read, commands)]
        answer = "".join(boundary if text is None else f"+{text}{boundary}" for text in outputs)
        return asyncio.sleep(float(limit), answer) if None in outputs else answer

    def _records(self, script):
        def read(command):
            _, folder, *indices = command.split()
            if _is_in(folder, self.closed):
                return folder, f"bash: cd: {folder}: Permission denied\n"
            names = [f"{index}.{suffix}" for index in indices for suffix in ("exit", "codes")]
            texts = {name: self.files[f"{folder}/{name}"] for name in names if f"{folder}/{name}" in self.files}
            shown = {name: f"+{text}" if len(text) < MAX_RECORD else "-" for name, text in texts.items()}
            return folder, "entered\0" + "".join(f"{name}\0{text}\0" for name, text in shown.items())

        return self._read_each(script, read)

    def _excerpts(self, script):
        """By the real commands, on copies of the logs."""
        with tempfile.TemporaryDirectory() as folder:
            for number, path in enumerate(path for path in self.files if f" {path} " in script):
                Path(folder, str(number)).write_text(self.files[path])
                script = script.replace(f" {path} ", f" {folder}/{number} ")
            output = subprocess.run(["bash"], input=script.encode(), capture_output=True).stdout.partition(b"\n")[2]
        self.calls["bytes of excerpts"] += len(output)
        return output.decode(errors="surrogateescape")

    def _read_ahead(self, script):
        """A process's id is the path that it reads."""
        _, *commands = shlex.split(re.search(r"^_ar_read_ahead (.*)", script, re.M)[1])
        return "\n".join(re.search(r"tail -c \d+ (\S+)", command)[1] for command in commands)

    def _still_reading(self, script):
        return "\n".join(path for path in re.search("for id in (.*?);", script)[1].split() if _is_in(path, self.hung))

    def _size(self, script):
        return str(len(self.files[re.search(r"wc -c <(\S+)", script)[1]]))

    def _tail(self, script):
        if piece := re.search(r"tail -c \+(\d+) (\S+) \| head -c (\d+)", script):
            return self.files[piece[2]][int(piece[1]) - 1 :][: int(piece[3])] if piece[2] in self.files else (1, "", "")

        def read(command):
            size, path = re.search(r"tail -c (\d+) (\S+) \| head", command).groups()
            if path not in self.files or _is_in(path, self.closed):
                return path, ""
            self.calls["bytes fetched"] += len(text := self.files[path][-int(size) :])
            return path, f"+{text}"

        return self._read_each(script, read) if "_ar_read_each" in script else read(script)[1]


def _is_in(path, places):
    return any(path == place or path.startswith(f"{place}/") for place in places)


_SIGNS = {
    "excerpts": "_ar_excerpts",
    "read_ahead": "_ar_read_ahead",
    "still_reading": "for id in",
    "workdir": "for tool in",
    "sbatch": " sbatch ",
    "squeue": " squeue ",
    "sacct": " sacct ",
    "scancel": "\nscancel ",
    "release": " release ",
    "update": " update JobId",
    "config": "show config",
    "partition": "show partition",
    "sinfo": "\nsinfo ",
    "records": "_ar_records",
    "tail": "tail -c",
    "size": "&& wc -c <",
    "tidy": "rmdir",
    "sweep": "rm -rf",
    "nothing": "\n:\n",
}


def _time(moment):
    return "N/A" if moment is None else int(moment)


class _Transport(Transport):
    is_here = False
    where = "login"

    def __init__(self, slurm, timeout, clock):
        super().__init__((), timeout, clock)
        self._slurm = slurm

    async def _execute(self, script):
        await asyncio.sleep(0.01)
        text = script.decode()
        begin = re.search(r"echo (\S+); echo", text)[1]
        status, stdout, stderr = await self._slurm.answer(text)
        return status, f"{begin}\n{stdout}".encode(errors="surrogateescape"), f"{begin}\n{stderr}".encode()

    async def close(self):
        pass
