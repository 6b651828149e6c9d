"""What users ask for: submitting, adopting, cancelling, retrying and forgetting, here or through the store."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from itertools import islice

from asyncrunner.engine import backlog
from asyncrunner.engine.chains import Chains, Named
from asyncrunner.engine.changes import Resubmission
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.ownership import Ownership
from asyncrunner.engine.worker import Worker
from asyncrunner.model.after import keys_in
from asyncrunner.model.errors import InputError, StateError
from asyncrunner.model.portions import portions
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job, is_same_job, length_of
from asyncrunner.model.state import IN_FLIGHT, RETRIABLE_STATES, WAITING, JobState, Step
from asyncrunner.policy import lifecycle
from asyncrunner.store import chains as queries
from asyncrunner.store.pruning import ROWS_AT_ONCE
from asyncrunner.store.store import Request, Store

Note = Callable[[JobState], object]

POLL_S = 1
CONTENDED_S, CONTENDED_TRIES = 0.1, 300  # together, longer than it takes to declare a handler dead
JOBS_AT_ONCE = 2500  # of a large request, after which other requests get a turn
CHARACTERS_AT_ONCE = 4_000_000  # of their commands


class Requests(Worker):
    """Carries out requests. Its turns serve those that other processes have left in the store."""

    def __init__(
        self, live: LiveJobs, store: Store, ownership: Ownership, backends: Mapping[str, BackendSettings]
    ) -> None:
        super().__init__(live)
        self._store = store
        self._ownership = ownership
        self._backends = backends
        self._is_closed = False
        self._freed: list[str] = []  # jobs that were paused for a predecessor, and now have another `after`

    async def turn(self) -> float:
        if await self._store.requests():
            await self._store.flush()  # so that requests that were served have left the table
            for key, request in (await self._store.requests()).items():
                served = set(request.names) - await self._serve(request)
                if served or not request.names:
                    self._store.mark_served(key, served)
        return POLL_S

    async def close(self) -> None:
        """Waits for the request under way, so that the store's last commit includes it."""
        self._is_closed = True
        async with self._live.loading:
            pass

    # Submitting

    async def submit(
        self, jobs: Iterable[Named], has_chains: bool, origin: str | None, how: Resubmission, note: Note
    ) -> None:
        """Calls `note` with each job as submitted. `jobs` is iterated several times, and need not fit in memory."""
        folder = origin or _working_folder()
        if not (has_chains or ((how.again or how.replace) and self._store.may_have_chains)):
            await self._submit(jobs, folder, how, note)
            await self._unblock_after_freed()
            return
        async with self._live.judging_chains:
            chains, rerun = await asyncio.to_thread(Chains, jobs), []
            for start, part in _in_parts(jobs):
                await self._check_all(known := await self._store.jobs_named(_names(part)), part, start, folder, how)
                chains.note(part, known)
                rerun += [name for name, spec in part if name in known and how.why_rerun(known[name], spec)]
            await chains.check(self._store)
            outdated = await chains.outdated(self._store)
            dependants = await self._store.ask(queries.dependants, chains.known if how.again else outdated + rerun)
            async with self._dependants_first(Request("outdate", outdated + dependants)):
                await self._submit(chains, folder, how, note)
            await self._awaken_predecessors(chains.keys)
        await self._unblock_after_freed()

    async def _unblock_after_freed(self) -> None:
        if self._freed:
            async with self._live.judging_chains:
                freed, self._freed = self._freed, []
                await self.order(Request("unblock", await self._store.ask(queries.dependants, freed)))

    async def _submit(self, jobs: Iterable[Named], folder: str, how: Resubmission, note: Note) -> None:
        first_parts = list(islice(_in_parts(jobs), 2))
        is_large = len(first_parts) > 1
        # Check all parts first, so that an error in the last keeps the first from being submitted.
        for start, part in _in_parts(jobs) if is_large and await self._store.has_jobs() else ():
            await self._check_all(await self._store.jobs_named(_names(part)), part, start, folder, how)
        amended: dict[str, Job] = {}
        with self._live.pace.burst() if is_large else nullcontext():
            for start, part in _in_parts(jobs) if is_large else first_parts:
                if start:
                    await self._store.flush(all_but_noted=True)  # or unwritten changes would pile up
                amended |= await self._submit_part(part, start, folder, how, note)
        await self._store.flush()
        if amended:
            await self._store.post(Request("amend", list(amended), specs=amended))

    async def _submit_part(
        self, part: Sequence[Named], start: int, origin: str, how: Resubmission, note: Note
    ) -> dict[str, Job]:
        """Returns the new specs of jobs that other handlers have."""
        amended = {}
        async with self._holding(_names(part)) as (known, elsewhere):
            await self._check_all(known, part, start, origin, how)
            for position, (name, spec) in enumerate(part if elsewhere else (), start):
                if name in elsewhere and name in known and not is_same_job(known[name].spec, spec):
                    # The old command could run before that handler hears of the change.
                    problem = f"the job {name!r} has changed, but another handler is about to start it as it was"
                    raise InputError(f"{problem}; cancel it, and then repeat this", position, "name")
            async for some in self._live.pace.slices(part):
                now = self._clock.now()
                for name, spec in some:
                    job = known.get(name)
                    if job is None:
                        known[name] = job = lifecycle.admitted(name, spec, origin, now)
                        self._add(job)
                    elif name not in elsewhere:
                        self._resubmit(job, spec, origin, how)
                    elif job.spec != spec:
                        amended[name] = spec
                        job.set_spec(spec)
                    note(job)
        return amended

    async def _check_all(
        self, known: Mapping[str, JobState], part: Sequence[Named], start: int, origin: str, how: Resubmission
    ) -> None:
        if known:
            await how.read_scripts(self._store, known, dict(part))
        for position, (name, spec) in enumerate(part if known else (), start):
            if job := known.get(name):
                how.check(job, spec, position)
                if job.origin != origin and job.spec.cwd == spec.cwd:
                    await self._live.pace.take(1)
                    self._check_may_move(job, origin, position)

    def _check_may_move(self, job: JobState, origin: str, position: int) -> None:
        """The same command in another folder is another job, though it has the same name."""
        if _runs_in_its_origin(job, self._backends) and not self._store.folder.has_moved_with(job.origin, origin):
            raise InputError(
                f"the job {job.name!r} was submitted from {job.origin}, and runs there; "
                "submit it from there, or give this one a `cwd`, another name or another state folder",
                position,
            )

    def _add(self, job: JobState) -> None:
        self._ownership.welcome(job)
        self._live.add(job)

    def _resubmit(self, job: JobState, spec: Job, origin: str, how: Resubmission) -> None:
        if why := how.why_rerun(job, spec):
            self._wake(job)
            self._live.news.retried.append(job)
        if why or job.spec != spec or job.origin != origin:
            self._amend(job, spec, origin, why, how.must_be_called_back(job, spec))
        if job.step is Step.REST:
            if how.again:
                self._retry(job, NOTHING)
        elif self._live.is_dormant(job.id):
            self._live.awaken(job)

    def _amend(
        self, job: JobState, spec: Job, origin: str, why_rerun: str | None = None, calls_back: bool = False
    ) -> None:
        if (spec.tool, spec.array) != (job.tool, job.array):
            self._live.news.withdrawn.append(job)
        earlier_after = job.spec.after
        if job.is_blocked:
            self._wake(job)
            self._freed += [job.name] if spec.after != earlier_after else []
        if why_rerun or calls_back or not is_same_job(job.spec, spec):
            if job.step is Step.REST:
                self._wake(job)
            was_waiting = job.step in WAITING
            self._live.apply(job, lifecycle.replaced, spec, origin, why_rerun)
            if was_waiting:  # its state is the same, but followers must learn that the old command is dropped
                self._store.add_event(job, self._clock.now(), len(job.attempts), None)
        else:
            self._live.apply(job, lifecycle.amended, spec, origin)
        self._store.save_spec(job, earlier_after)

    async def _awaken_predecessors(self, keys: Collection[str]) -> None:
        """Wakes dormant predecessors, or their dependants would wait for ever."""
        live = self._live
        while keys and live.may_have_dormant:
            ids, keys = filter(live.is_dormant, await self._store.ask(queries.live_members, keys)), set()
            for some in portions(ids, backlog.PAGE):
                async with live.loading:
                    for job in await backlog.load(live, self._store, some):
                        live.awaken(job)
                        keys.update(keys_in(job.spec.after))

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

    # Cancelling, retrying and amending

    async def order(self, request: Request) -> None:
        """Carries out the request. The part for other handlers' jobs is posted in the store."""
        if left := await self._serve(request):
            await self._store.post(Request(request.action, list(left)))

    async def _serve(self, request: Request) -> set[str]:
        """Returns the names that are for other handlers."""
        if request.action == "forget":
            await self._forget(request.names)
            return set()
        if request.action not in ("retry", "cancel") or not self._store.may_have_chains:
            return await self._carry_out(request)
        async with self._live.judging_chains:
            named, dependants = set(request.names), await self._store.ask(queries.dependants, request.names)
            async with self._dependants_first(Request("unblock", [name for name in dependants if name not in named])):
                return await self._carry_out(request)

    async def _forget(self, names: list[str]) -> None:
        """A job cannot be forgotten before its dependants, so a chain takes several rounds, from its end."""
        is_worth_a_round = True
        while is_worth_a_round:
            forgotten: set[str] = set()
            for some in portions(reversed(names), ROWS_AT_ONCE):
                await self._store.flush()
                for _ in range(CONTENDED_TRIES):
                    if not await self._store.pruning.is_any_claimed(some):
                        break
                    await asyncio.sleep(CONTENDED_S)
                async with self._live.judging_chains, self._live.loading:  # so that no retry is under way
                    await self._store.flush()
                    forgotten.update(await self._store.pruning.forget_jobs(some, math.inf))
            names = [name for name in names if name not in forgotten]
            is_worth_a_round = bool(names and forgotten)

    @asynccontextmanager
    async def _dependants_first(self, request: Request) -> AsyncIterator[None]:
        """Changes dependants before the block changes their predecessors. A crash in between costs at most a rerun."""
        left = await self._carry_out(request)
        yield
        if left:  # only now, or their handlers would act before the predecessors have changed
            await self._store.flush()
            await self._store.post(Request(request.action, list(left)))

    async def _carry_out(self, request: Request) -> set[str]:
        waiting: list[str] = []
        in_flight: list[str] = []
        async for some in self._live.pace.slices(list(dict.fromkeys(request.names))):
            for name in some:
                job = self._live.jobs.get(name)
                (in_flight if job and job.step in IN_FLIGHT else waiting).append(name)
        left: set[str] = set()
        # Waiting jobs first, or they would take the slots that cancelling the others frees.
        for names in portions(waiting + in_flight, JOBS_AT_ONCE):
            async with self._holding(names) as (known, elsewhere):
                async for some in self._live.pace.slices(names):
                    for name in some:
                        if name in known and name not in elsewhere:
                            self._obey(request, known[name])
                left |= elsewhere
        return set() if request.action == "retry" else left  # a live job is not retried

    def _obey(self, request: Request, job: JobState) -> None:
        if request.action == "cancel":
            self._live.apply(job, lifecycle.cancelled)
        elif request.action == "amend":
            self._amend(job, request.specs[job.name], job.origin)
        elif request.action == "outdate" or (request.action == "unblock" and job.is_blocked):
            self._wake(job)
            self._live.apply(job, lifecycle.outdated)
        elif request.action == "retry" and job.state in RETRIABLE_STATES:
            self._retry(job, request.resources)

    def _wake(self, job: JobState) -> None:
        self._ownership.welcome(job)
        self._live.mark_awake(job)

    def _retry(self, job: JobState, resources: Resources) -> None:
        self._wake(job)
        self._live.news.retried.append(job)
        self._live.apply(job, lifecycle.retried, resources)

    # Finding the jobs

    @asynccontextmanager
    async def _holding(self, names: Collection[str]) -> AsyncIterator[tuple[dict[str, JobState], set[str]]]:
        """Locks and claims the jobs. Yields those that exist, and the names that other handlers have."""
        await self._store.check()
        for _ in range(CONTENDED_TRIES):
            async with self._live.loading:
                if self._is_closed:
                    raise StateError("the runner is stopping; repeat this once it is back")
                in_memory = self._live.jobs
                known = {name: in_memory[name] for name in names if name in in_memory}
                others = set(names).difference(known)
                elsewhere = await self._ownership.claim(others)
                if elsewhere is not None:
                    yield await self._store.jobs_named(others) | known, elsewhere
                    return
            await asyncio.sleep(CONTENDED_S)
        raise StateError("another handler has not let go of one of these jobs; try again")


def _names(jobs: Iterable[Named]) -> list[str]:
    return [name for name, _ in jobs]


def _in_parts(jobs: Iterable[Named]) -> Iterator[tuple[int, list[Named]]]:
    """Each part comes with the position of its first job."""
    start, characters = 0, 0
    part: list[Named] = []
    for each in jobs:
        part.append(each)
        characters += length_of(each[1].command)
        if len(part) == JOBS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
            yield start, part
            start, characters, part = start + len(part), 0, []
    if part:
        yield start, part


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
