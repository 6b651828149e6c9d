"""The same world with bundles: a model of the supervisor, on a shared disk that is slow to show what it is given."""

import asyncio
import json
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from asyncrunner import Config, Destination, Rule
from asyncrunner.backends.base import Unreachable
from tests.simulation import promises
from tests.simulation.scheduler import UnreliableSlurm
from tests.simulation.world import IN_TIME_S, World
from tests.support.simulated_slurm import FOREVER, Fate

CORES, TICK_S = 2, 0.25
DISASTERS = (Fate("NODE_FAIL", None), Fate("TIMEOUT", 143), Fate("CANCELLED", 143), Fate("OUT_OF_MEMORY", 137))
ENDINGS = {None: (0, None), "memory": (137, "memory"), "walltime": (143, "walltime"), "error": (3, None)}


@dataclass
class Run:
    name: str
    attempt: int
    key: str
    index: int
    start: float
    due: float
    cause: str | None
    end: float | None = None


class Supervisor:
    def __init__(self, slurm, task):
        self.slurm, self.task, self.name = slurm, task, task.name
        self.queue = f"/jobs/queues/{task.options['chdir'].split('/')[-1].rpartition('-')[0]}"
        self.running, self.unsynced, self.idle_ticks = [], b"", 0
        self.outlives_its_node = slurm.random.random() < 0.5
        self.note("opened", "node1", task.label)
        self.tick()

    def note(self, *fields):
        self.unsynced += json.dumps(fields).encode() + b"\n"

    def sync(self, most=None):
        self.slurm.disk[f"{self.queue}/{self.name}.journal"] += self.unsynced[:most]
        self.unsynced = self.unsynced[most:] if most else b""

    def tick(self):
        slurm, task = self.slurm, self.task
        orders = [json.loads(line) for line in slurm.disk[f"{self.queue}/orders"].splitlines() if line]
        if task.end is None and slurm._chance(1 if self.unsynced else 0.2):
            slurm.finish(task, slurm.random.choice(DISASTERS))
        is_node_lost = task.state == "NODE_FAIL"
        is_dismissed = {"type": "dismiss", "key": self.name} in orders
        if is_dismissed or (task.end and not (is_node_lost and self.outlives_its_node)):
            for run in self.running:
                run.end, run.cause = task.end if not is_node_lost else time.time(), "interrupted"
            return None if is_node_lost else self.sync()
        # A tick late, as on NFS, so that a node that is lost takes its last lines with it.
        self.sync(slurm.random.choice([1, 40]) if slurm._chance(3) else None)
        withdrawn = {(each["key"], i) for each in orders if each["type"] == "withdraw" for i in each["indices"]}
        for run in list(self.running):
            is_cancelled = (run.key, run.index) in withdrawn
            if is_cancelled or time.time() >= run.due:
                self.running.remove(run)
                run.end, run.cause = time.time(), "cancelled" if is_cancelled else run.cause
                status, verdict = ENDINGS.get(run.cause, (143, "cancelled"))
                self.note("ended", run.key, run.index, run.end, status, verdict, 1, 0.0, "", "", True)
        finished = {each["key"] for each in orders if each["type"] == "finished"}
        for order in (each for each in orders if each["type"] == "run" and each["key"] not in finished):
            for index in range(order["size"]):
                claim = f"{self.queue}/{order['key']}/{index}"
                if len(self.running) < CORES and slurm.claims.setdefault(claim, self) is self:
                    self.start(order["key"], index, withdrawn, claim)
        self.idle_ticks = 0 if self.running else self.idle_ticks + 1
        if self.idle_ticks > 4:
            self.note("closed")
            self.sync()
            return None if task.end else slurm.finish(task, Fate())
        asyncio.get_running_loop().call_later(TICK_S, self.tick)
        return None

    def start(self, key, index, withdrawn, claim):
        slurm = self.slurm
        if claim in slurm.taken:
            return
        slurm.taken.add(claim)
        if (key, index) in withdrawn:
            self.note("unstarted", key, index, None)
            return
        line = slurm.disk[f"/jobs/{key}/tasks"].decode().split("\n")[index]
        name, number = re.search(r"JOB='(\w+)' ASYNCRUNNER_ATTEMPT='(\d+)'", line).groups()
        [cause], took = slurm.random.choices(list(ENDINGS), [6, 3, 1, 1]), slurm.random.choice([0.01, 1, 8])
        self.running.append(run := Run(name, int(number), key, index, time.time(), time.time() + took, cause))
        slurm.bundled.append(run)
        slurm.runs[name, run.attempt] += 1
        self.note("started", key, index, run.start, 1)


class BundlingSlurm(UnreliableSlurm):
    """It is the shared disk too."""

    def __init__(self, random, crash_point):
        super().__init__(random, crash_point)
        self.confined_fault, self.fate = None, lambda task: self._draw_fate(task) if is_plain(task) else FOREVER
        self.disk, self.claims, self.taken, self.bundled = defaultdict(bytes), {}, set(), []
        self.stand_ins = {
            "asyncrunner.backends.bundles.backend.RemoteQueueFiles": lambda transport: self,
            "asyncrunner.backends.shell.backend.RemoteFiles": lambda transport: self,
            "asyncrunner.backends.bundles.job.program_text": bytes,
        }

    def start(self, task):
        super().start(task)
        if not is_plain(task):
            Supervisor(self, task)

    async def _unreliably(self, work):
        await self.crash_point()
        await asyncio.sleep(self.random.choice([0.01, 0.3]))
        if self._chance(0.5):
            raise Unreachable("the disk does not answer")
        result = work()
        await asyncio.sleep(self.random.choice([0.01, 0.3]))
        await self.crash_point()
        if self._chance(0.5):
            raise Unreachable("the answer was lost")
        return result

    async def write(self, root, files):
        await self._unreliably(lambda: self.disk.update({f"{root}/{path}": text for path, text in files.items()}))

    async def append(self, folder, orders, then_remove=()):
        def append():
            self.disk[f"{folder}/orders"] += orders
            for key in then_remove:
                self.disk.pop(f"{folder}/{key}/environment", None)

        await self._unreliably(append)

    async def read(self, folder, offsets, is_last):
        return await self._unreliably(lambda: {name: self.disk[f"{folder}/{name}"][n:] for name, n in offsets.items()})

    async def owners(self, folder, wanted):
        def of_batch(key):
            owners = [self.claims.get(f"{folder}/{key}/{index}") for index in wanted[key]]
            return [each.name for each in owners if each] if f"{folder}/{key}/environment" in self.disk else None

        return await self._unreliably(lambda: {key: of_batch(key) for key in wanted})


def is_plain(task):
    return not task.options["job-name"].startswith("bundle.")


class BundleWorld(World):
    scheduler = BundlingSlurm

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.jobs += [replace(self.jobs[0], name=f"more{n}") for n in range(self.random.choice([0, 12]))]

    def _config(self):
        rules = [Rule(condition="memory_limit_reached", memory={"multiply": 2}), Rule(condition="attempt <= 2")]
        bundle = {"cores": CORES, "memory": "300M"}  # so that a job that grows twice goes as a plain one
        return Config(
            backends={"hpc": {"type": "slurm", "ssh": "login", "poll": "2s", "max_active": self.max_active}},
            destinations={"d": Destination(memory="100M", bundle=bundle, resubmit=rules, learn=False)},
        )


def check(world):
    slurm, records = world.slurm, {record.name: record for record in world.records}
    promises.no_job_is_lost(world)
    promises.a_cancelled_job_gets_no_further_attempt(world)
    promises.every_decision_is_explained(world)
    assert not world.errors
    assert world.waited_s < IN_TIME_S, "the jobs were held up"
    assert max(slurm.runs.values(), default=0) <= 1, "an attempt was started twice"
    plain = [task for task in slurm.tasks if task.start and is_plain(task)]
    for name, record in records.items():
        runs = sorted((run for run in (*slurm.bundled, *plain) if run.name == name), key=lambda run: run.attempt)
        assert all(earlier.end <= later.start for earlier, later in pairwise(runs)), "two attempts overlapped"
        never_started = {each.number for each in record.attempts} - {run.attempt for run in runs}
        assert name in world.cancelled or not never_started, "an attempt was spent without a start"
        for before, attempt in pairwise(record.attempts):
            assert (attempt.memory_mb, attempt.walltime_s) == (
                before.memory_mb * (1 + (before.cause == "memory")),
                None,
            )
    lost_nodes = {task.name for task in slurm.tasks if task.state == "NODE_FAIL"}
    for run in slurm.bundled:
        attempt = records[run.name].attempts[run.attempt - 1]
        [owner] = (each.name for claim, each in slurm.claims.items() if claim.endswith(f"/{run.key}/{run.index}"))
        is_interrupted = attempt.cause in ("preempted", "node_failure") or attempt.cause == "cancelled"
        # A lost node takes the end of its journal with it.
        assert attempt.cause == run.cause or (is_interrupted and (run.cause == "interrupted" or owner in lost_nodes))
        assert attempt.cause != "cancelled" or run.name in world.cancelled
    started = [task for task in slurm.tasks if task.start]
    for task in started:
        at_once = Counter(other.start <= task.start < (other.end or time.time()) for other in started)[True]
        assert at_once <= world.max_active
    assert not [task.label for task in slurm.tasks if task.state == "PENDING"], "a bundle is left in the queue"
