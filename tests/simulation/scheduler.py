"""The scripted Slurm, made unreliable by a seed."""

import asyncio
import time

from tests.support.simulated_slurm import TIMED_OUT, Fate, SimulatedSlurm

FATES = {
    None: Fate(),
    "memory": Fate("OUT_OF_MEMORY", 137),
    "walltime": Fate("TIMEOUT", None),
    "node_failure": Fate("NODE_FAIL", None),
    "error": Fate("FAILED", 3, stderr="no such sample\n"),
}
STALE_S = 6
TROUBLED = "troubled"  # the job that has a lasting fault of its own
CONFINED_FAULTS = ("no answer", "busy", "no release", "closed folder", "hung folder", "hung log")
_BUSY = "sbatch: error: Batch job submission failed: Rate limit exceeded, please retry momentarily\n"


class UnreliableSlurm(SimulatedSlurm):
    """It loses replies, acts late, repeats and reorders reports, forgets jobs and goes away, until it is `calm`."""

    stand_ins = {}  # further names to patch

    def __init__(self, random, crash_point):
        super().__init__(min_job_age=random.choice([2, 30, 300]), max_array_size=random.choice([1, 3, 100]))
        self.random, self.crash_point = random, crash_point
        self.trouble = random.choice([0, 0.05, 0.2])
        self.has_accounting = random.random() < 0.8
        self.fate = self._draw_fate
        self.confined_fault = random.choice([*CONFINED_FAULTS, *[None] * 6])
        self.calm = False
        self.forgotten = set()  # names and attempts
        self.late = []  # timers
        self._away_until = 0
        self._reports = []

    def _draw_fate(self, task):
        cause = self.random.choices(list(FATES), [6, 3, 1, 1, 1])[0]
        return Fate(**vars(FATES[cause]) | {"after": self.random.choice([0.01, 1, 8])})

    def _chance(self, share):
        return not self.calm and self.random.random() < self.trouble * share

    async def answer(self, script):
        await self.crash_point()
        if self._chance(0.1):
            self._away_until = time.time() + self.random.choice([3, 20, 100])
        if time.time() < self._away_until:
            return 1, "", TIMED_OUT
        if self._chance(0.2):
            self._forget_one()
        if " sbatch --" in script and self._chance(1):  # it gets there long after we have given up
            self.late.append(
                asyncio.get_running_loop().call_later(self.random.choice([0.5, 5, 30]), self._sbatch, script)
            )
            return 1, "", TIMED_OUT
        answer = await super().answer(script)
        await self.crash_point()
        return (1, "", TIMED_OUT) if self._chance(1) else answer

    def _sbatch(self, script):
        if f"='{TROUBLED}'" in script and self.confined_fault in ("no answer", "busy"):
            return 1, "", _BUSY if self.confined_fault == "busy" else TIMED_OUT
        return super()._sbatch(script)

    def _release(self, script):
        if self.confined_fault == "no release" and any(f"release {t.job_id}\n" in script for t in self.of(TROUBLED)):
            return 1, "", TIMED_OUT
        return super()._release(script)

    def start(self, task):
        super().start(task)
        if task.name == TROUBLED:
            task.fate, folder = FATES["error"], task.options["chdir"]
            if self.confined_fault == "closed folder":
                self.closed.add(folder)
            else:
                self.hung.add(folder if self.confined_fault == "hung folder" else f"{task.files}.err")

    def _squeue(self, script):
        report = super()._squeue(script)
        if "--name=" not in script:
            self._reports = [each for each in self._reports if each[0] > time.time() - STALE_S] + [
                (time.time(), report)
            ]
            report = self.random.choice(self._reports)[1] if self._chance(1) else report
        lines = report.splitlines(keepends=True) * (1 + self._chance(1))
        return "".join(self.random.sample(lines, len(lines)) if self._chance(1) else lines)

    def _forget_one(self):
        if ran := [task for task in self.tasks if task.start]:
            task = self.random.choice(ran)
            if task.end is None:
                self.finish(task, Fate("NODE_FAIL", None))
            task.in_queue = task.in_accounting = False
            if self.random.random() < 0.5:
                self.files.pop(f"{task.files}.exit", None)
            self.forgotten.add((task.name, task.attempt))
