"""Users' orders: submitting, adopting, cancelling and retrying."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from asyncrunner.engine.crew import Crew
from asyncrunner.model.errors import InputError, StateError
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job, is_same_job
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store.store import Request, Store

if TYPE_CHECKING:
    from asyncrunner.engine.ownership import Team

CONTENDED_S, CONTENDED_TRIES = 0.1, 300  # longer than it takes to find a handler dead
SOUGHT_AT_ONCE = 500


class Desk:
    def __init__(self, store: Store, crew: Crew) -> None:
        self._store = store
        self.admission = asyncio.Lock()  # between finding a job at rest and waking it, nobody else may
        # Replaced only under that lock.
        self.crew = crew
        self.team: Team | None = None
        self._is_closed = False
        self._sought: set[str] = set()
        self._unused: set[str] = set()  # names that no job has; only the lock's holder can change that

    async def submit(self, specs: Sequence[tuple[str, Job]], origin: str | None, *, again: bool) -> list[JobRecord]:
        folder = origin or _working_folder()
        records: list[JobRecord] = []
        amended: dict[str, Job] = {}

        def admit(named: tuple[str, Job]) -> None:
            name, spec = named
            if (job := known.get(name)) is None:
                known[name] = job = lifecycle.admitted(name, spec, folder, time.time())
                records.append(record_of(job))  # while it still waits: it may be rejected at once
                self._add(job)
                return
            if name not in elsewhere:
                self._resubmit(job, spec, folder, again)
            elif job.spec != spec:
                amended[name] = job.spec = spec
            records.append(record_of(job))

        def check(position: int) -> None:
            if job := known.get(specs[position][0]):
                _check_is_same(job, specs[position][1], position)
                if job.origin != folder:
                    self._check_may_move(job, folder, position)

        async with self._holding([name for name, _ in specs]) as (known, elsewhere):
            await self.crew.board.pace.each(range(len(specs) if known else 0), check)
            await self.crew.board.pace.each(specs, admit)
        await self._store.flush()
        if amended:
            await self._store.post(Request("amend", list(amended), specs=amended))
        return records

    async def adopt(self, found: Sequence[JobState]) -> list[JobRecord]:
        async with self._holding([job.name for job in found]) as (known, _):
            for job in known.values():
                if not job.adopted:
                    raise InputError(f"a job of your own is already named {job.name!r}; use another state folder")
            for job in found:
                if job.name not in known:
                    self._add(job)
            records = [record_of(known.get(job.name, job)) for job in found]
        await self._store.flush()
        return records

    async def order(self, request: Request) -> None:
        """What concerns another handler's jobs is left for it."""
        if left := await self.serve(request):
            await self._store.post(Request(request.action, list(left)))

    async def serve(self, request: Request) -> set[str]:
        """Returns the names that are for other handlers."""

        def obey(job: JobState) -> None:
            if request.action == "cancel":
                self.crew.board.apply(job, lifecycle.cancelled)
            elif request.action == "amend":
                self.crew.board.apply(job, lifecycle.amended, request.specs[job.name])
            elif job.state in ("paused", "failed", "cancelled"):
                self.crew.dormant.discard(job.name)
                self._retry(job, request.resources)

        async with self._holding(request.names) as (known, elsewhere):
            ours = [known[name] for name in dict.fromkeys(request.names) if name in known and name not in elsewhere]
            if request.action == "cancel":  # those that wait come first, or they would take the slots of the others
                ours.sort(key=lambda job: job.state != "waiting")
            await self.crew.board.pace.each(ours, obey)
        return set() if request.action == "retry" else elsewhere  # a live job is not retried

    async def close(self) -> None:
        """The order that is being served is finished first, so that the store's last commit has it."""
        self._is_closed = True
        async with self.admission:
            pass

    @asynccontextmanager
    async def _holding(self, names: Collection[str]) -> AsyncIterator[tuple[dict[str, JobState], set[str]]]:
        """The jobs that exist, and the names of those that live on other handlers. The rest may be changed."""
        await self._store.check()
        if len(names) == 1 and not self.team and len(self._sought) < SOUGHT_AT_ONCE:
            self._sought.update(names)
        for _ in range(CONTENDED_TRIES):
            async with self.admission:
                if self._is_closed:
                    raise StateError("the runner is stopping; repeat this once it is back")
                board = self.crew.board.jobs
                live = {name: board[name] for name in names if name in board}
                others = set(names).difference(live)
                if found := await self.team.claim(others) if self.team else (await self._look_up(others), set()):
                    try:
                        yield found[0] | live, found[1]
                    finally:
                        self._unused.difference_update(names)
                    return
            await asyncio.sleep(CONTENDED_S)
        raise StateError("another handler has not let go of one of these jobs; try again")

    async def _look_up(self, names: set[str]) -> dict[str, JobState]:
        """One query also serves those who wait for the lock, since nearly all their names are new."""
        if names <= self._unused:
            return {}
        sought, self._sought = self._sought, set()
        found = await self._store.jobs_named(names | sought)
        self._unused = sought.difference(found)
        return {name: job for name, job in found.items() if name in names}

    def _check_may_move(self, job: JobState, origin: str, position: int) -> None:
        """The same command in another folder is another job, though it has the same name."""
        if _runs_in_its_origin(job, self.crew.settings) and not self._store.folder.has_moved_with(job.origin, origin):
            raise InputError(
                f"the job {job.name!r} was submitted from {job.origin}, and runs there; "
                "submit it from there, or give this one a `cwd`, another name or another state folder",
                position,
            )

    def _add(self, job: JobState) -> None:
        if self.team:
            self.team.welcome(job)
        self.crew.board.add(job)

    def _resubmit(self, job: JobState, spec: Job, origin: str, again: bool) -> None:
        if job.origin != origin:
            self.crew.board.apply(job, lifecycle.moved, origin)
        if job.spec != spec:
            self.crew.board.apply(job, lifecycle.amended, spec)
        self.crew.awaken(job)
        if again and job.step is Step.REST:
            self._retry(job, NOTHING)

    def _retry(self, job: JobState, resources: Resources) -> None:
        if self.team:
            self.team.welcome(job)
        self.crew.learner.release_brake(job)
        self.crew.board.apply(job, lifecycle.retried, resources)


def _check_is_same(job: JobState, spec: Job, position: int) -> None:
    if not is_same_job(job.spec, spec):
        raise InputError(
            f"a job with another command, cwd or env is already named {job.name!r}; "
            "give this one another name, or use another state folder",
            position,
            "name",
        )


def _runs_in_its_origin(job: JobState, backends: Mapping[str, BackendSettings]) -> bool:
    if (job.spec.cwd or "").startswith(("/", "~")):
        return False
    if files := [attempt.files for attempt in job.attempts if attempt.files]:
        return any(not each.make_cwd and f"{each.cwd}/".startswith(f"{job.origin.rstrip('/')}/") for each in files)
    placement = job.plan.placement
    return any(
        each.is_here for name, each in backends.items() if not placement or name == placement.destination.backend
    )


def _working_folder() -> str:
    try:
        folder = os.getcwd()
        folder.encode()
    except (OSError, UnicodeEncodeError):
        raise InputError("the current folder is gone, or its name is not UTF-8; submit from another one") from None
    return folder
