"""One seeded run of the real engine: users, an unreliable scheduler and crashes, all on one thread."""

import asyncio
import itertools
import logging
import random
import time
from contextlib import ExitStack, aclosing
from functools import cache
from pathlib import Path
from shutil import rmtree
from unittest import mock

import sqlalchemy as sa
from msgspec.structs import replace

from asyncrunner import Config, Destination, Job, Rule, Runner
from asyncrunner.store.database import Database
from asyncrunner.store.sqlite import engine_for
from tests.simulation.scheduler import TROUBLED, UnreliableSlurm
from tests.support import virtual_time
from tests.support.helpers import AWKWARD_TEXT

IN_TIME_S = 900  # once Slurm is calm. A job may have to be waited out as forgotten in each of its attempts


@cache
def _engine_for(*arguments):
    engine = engine_for(*arguments)
    sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=OFF"))
    return engine


class OneThreadLoop(virtual_time.VirtualLoop):
    """So that a seed always gives the same run."""

    def run_in_executor(self, executor, work, *arguments):
        def run():
            try:
                result = work(*arguments)
            except Exception as error:
                future.done() or future.set_exception(error)
            else:
                future.done() or future.set_result(result)

        future = self.create_future()
        self.call_soon(run)
        return future


def route(previous, tool):
    if tool == "unroutable":
        raise RuntimeError("a fault in a site's code")
    again = Rule(condition="memory_limit_reached and attempt <= 3", destination="routed")
    return Destination(memory=f"{2 * previous.memory_mb}M", resubmit=[again, Rule(condition="attempt <= 2")])


class World:
    scheduler = UnreliableSlurm

    def __init__(self, seed, folder, crash_at=None):
        """Without `crash_at`, the number of a point at which to crash, the seed chooses any number of them."""
        self.random = random.Random(seed)
        self.slurm = self.scheduler(random.Random(seed + 0.5), self.crash_point)
        self.state = Path(folder, "state")
        self.max_active = self.random.choice([2, 4, 50])
        self.jobs = [
            Job(name=f"j{n}", command=["echo", AWKWARD_TEXT], tool=self.random.choice([None, "bwa", "unroutable"]))
            for n in range(self.random.randint(2, 6))
        ]
        if seed % 3 == 0:
            self.jobs[1:] = [replace(job, after=["j0"], array="later", at_once=2) for job in self.jobs[1:]]
        if self.slurm.confined_fault:  # its size keeps it in batches of its own
            self.jobs.insert(self.random.randint(0, 2), Job(name=TROUBLED, command="false", memory="666M"))
        self.accepted, self.cancelled, self.errors = set(), set(), []
        self.attempts_at_cancel = {}  # of the jobs whose cancellation was answered
        self.points = self.crashes = 0
        self._crash_at, self._crash_share = crash_at, 0 if crash_at is not None else self.random.choice([0, 0.02, 0.06])

    def run(self):
        _engine_for(self.state / "state.sqlite").dispose()
        rmtree(self.state, ignore_errors=True)
        handler = logging.Handler(logging.ERROR)
        handler.emit, log = self.errors.append, logging.getLogger("asyncrunner")
        keys = (f"key{n}" for n in itertools.count())
        with ExitStack() as stack:
            for name, value in {"handlers": [handler], "propagate": False}.items():
                stack.enter_context(mock.patch.object(log, name, value))
            for name, value in {
                "tests.support.virtual_time.LONGEST_TEST_S": 3000,
                # So that a few jobs meet the pauses that thousands would.
                "asyncrunner.engine.pace.JOBS_PER_TURN": self.random.choice([1, 1000]),
                "asyncrunner.engine.stages.batch.LARGEST_BATCH": self.random.choice([2, 1000]),
                "asyncrunner.engine.backlog.PAGE": self.random.choice([1, 500]),
                "asyncrunner.engine.requests.JOBS_AT_ONCE": self.random.choice([2, 2500]),
                "asyncrunner.store.writer._ENCODED_AT_ONCE": self.random.choice([1, 1000]),
                "asyncrunner.backends.slurm.watcher.LARGE": self.random.choice([0, 100]),
                "asyncrunner.backends.shell.transport.connect": self.slurm.connect,
                "asyncrunner.engine.layout.new_batch_key": lambda now: f"{next(keys)}x",
                "asyncrunner.store.database.Database.write": self._around_commits(Database.write),
                "asyncrunner.store.folder.Folder.claim": lambda folder, **_: folder.path.mkdir(
                    exist_ok=True
                ),  # no lock
                # These only save time: SQL is compiled once, and a crash here loses nothing that the kernel has.
                "asyncrunner.store.sqlite.engine_for": _engine_for,
                "asyncrunner.store.folder.Folder.is_on_network": lambda _: False,
                **self.slurm.stand_ins,
            }.items():
                stack.enter_context(mock.patch(name, value))
            virtual_time.run(self._live(), OneThreadLoop)
        return self

    async def crash_point(self):
        self.points += 1
        is_due = self.points == self._crash_at or (not self.slurm.calm and self.random.random() < self._crash_share)
        if is_due and not self._death.done():
            self._death.set_result(None)
        if self._death.done():
            raise asyncio.CancelledError

    def _around_commits(self, usual):
        async def write(database, work):
            await self.crash_point()
            await asyncio.sleep(self.random.choice([0, 0, 0.02]))  # a slow disk
            if self._death.done():
                raise asyncio.CancelledError
            result = await usual(database, work)
            await self.crash_point()
            return result

        return write

    def _config(self):
        first = [Rule(condition="memory_limit_reached", destination="routed"), Rule(condition="attempt <= 2", delay=1)]
        return Config(
            backends={"hpc": {"type": "slurm", "ssh": "login", "poll": "2s", "max_active": self.max_active}},
            destinations={
                "first": Destination(memory="100M", params={"partition": "small"}, resubmit=first),
                "routed": {"resolver": route},
            },
            default="first",
        )

    async def _live(self):
        self._calm_at = time.time() + 60
        while True:
            self._death = asyncio.get_running_loop().create_future()
            life = asyncio.create_task(self._use(Runner(self._config(), self.state)))
            await asyncio.wait([life, self._death], return_when=asyncio.FIRST_COMPLETED)
            if not self._death.done():
                return life.result()
            self.crashes += 1
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.sleep(0)
            await asyncio.sleep(self.random.choice([0, 3, 40]))

    async def _use(self, runner):
        """The runner is not closed in a crash. What was not answered is asked again, as a user would."""
        self.slurm.calm = time.time() > self._calm_at
        await runner.__aenter__()
        while waiting := [job for job in self.jobs if job.name not in self.accepted]:
            some = waiting[: self.random.randint(1, 4)]
            self.accepted |= {record.name for record in await runner.submit_many(some)}
            await asyncio.sleep(self.random.choice([0, 0.015, 3]))
            if self.random.random() < 0.2:
                self.cancelled.add(name := self.random.choice(some).name)
                [record] = await runner.cancel(name, timeout=0)
                self.attempts_at_cancel[name] = len(record.attempts)
        calming = asyncio.get_running_loop().call_later(
            max(0, self._calm_at - time.time()), setattr, self.slurm, "calm", True
        )
        began = max(time.time(), self._calm_at)
        for job in self.jobs:
            if job.name != TROUBLED:
                await runner.wait(job.name)
        self.waited_s = time.time() - began
        if self.slurm.confined_fault:
            self.cancelled.add(TROUBLED)
            await runner.cancel(TROUBLED, timeout=IN_TIME_S)
        calming.cancel()
        self.slurm.calm, self._crash_at = True, None
        if self.slurm.late or self.crashes or self.slurm.trouble:
            # Duplicates are looked for while there is anything to watch, so one more job outlasts them all.
            await asyncio.sleep(
                max([0, *(timer.when() - asyncio.get_running_loop().time() for timer in self.slurm.late)])
            )
            await runner.wait((await runner.submit(Job(name="last", command="true"))).name)
            await asyncio.sleep(1)
        self.records, self.counts = await runner.jobs(), await runner.counts()
        last, self.events = await runner.last_event_id(), []
        async with aclosing(runner.events()) as events:
            while len(self.events) < last:
                event = await anext(events)
                self.events.append((event.id, event.name, event.state, event.attempt, event.cause))
        await runner.__aexit__(None)
