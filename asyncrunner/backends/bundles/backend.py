"""The backend contract, for the attempts that go in a scheduler's bundles.

Their batches go to a queue in the workdir, and never to the scheduler. The engine's bundle stage submits the bundles.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from asyncrunner.backends.base import Backend, Ended, Member, NeedsOwnJob, PollResult, Receipt, Site
from asyncrunner.backends.bundles import job
from asyncrunner.backends.shell.backend import ShellBackend
from asyncrunner.backends.supervised import script
from asyncrunner.backends.supervised.backend import LARGEST_BATCH, QUEUES, QueueBackend
from asyncrunner.backends.supervised.queue import Claim, Queue
from asyncrunner.backends.supervised.queue_files import LocalQueueFiles, RemoteQueueFiles
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.state import Batch, Cleanup
from asyncrunner.policy import bundling

MOST_IN_FLIGHT = 50_000  # attempts, which bounds the runner's memory. The backend's `max_active` is for the bundles

# These variables describe the whole bundle, and an attempt would take them for its own size.
_OWN_SIZE = """_ar_resize() {{
    _ar_amount=$1; shift
    for _ar_name; do [ -z "${{!_ar_name}}" ] || export "$_ar_name=$_ar_amount"; done
}}
_ar_resize {cores} SLURM_CPUS_PER_TASK SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE
_ar_resize cpu={cores} SLURM_TRES_PER_TASK
[ {memory_mb} = 0 ] || _ar_resize {memory_mb} SLURM_MEM_PER_NODE
[ {memory_mb} = 0 ] || _ar_resize $(({memory_mb} / {cores})) SLURM_MEM_PER_CPU
[ -z "$_CONDOR_SCRATCH_DIR" ] || _ar_resize {cores} $(compgen -e | grep '_THREADS$') GOMAXPROCS PYTHON_CPU_COUNT
_ar_job_id=$SLURM_JOB_ID"""
# Scripts name files by $SLURM_JOB_ID, so each attempt gets its own. The value is too long to be a real job's id.
_OWN_ID = '[ -z "$_ar_job_id" ] || export SLURM_JOB_ID=$_ar_job_id$_ar_serial SLURM_JOBID=$_ar_job_id$_ar_serial'

_FATES = {
    "walltime": "ran out of time",
    "memory": "ran out of memory",
    "preempted": "was preempted",
    "cancelled": "was cancelled",
    "node_failure": "lost its node",
    "lost": "vanished",
}


class BundleBackend(QueueBackend):
    max_active = MOST_IN_FLIGHT

    def __init__(self, scheduler: Backend, clock: Clock) -> None:
        assert isinstance(scheduler, ShellBackend)
        transport = scheduler.transport
        queue_files = LocalQueueFiles(clock, locks=False) if transport.is_here else RemoteQueueFiles(transport)
        super().__init__(scheduler.workdir_files, queue_files, clock)
        self._scheduler = scheduler
        self._is_here = transport.is_here
        self.logs, self.poll_interval, self.patience_s = scheduler.logs, scheduler.poll_interval, transport.timeout
        self.has_changed = asyncio.Event()  # wakes the bundle stage, since more or fewer bundles may be wanted

    @property
    def gathering_s(self) -> float:
        return self._scheduler.gathering_s

    async def check(self) -> None:
        await self._scheduler.check()

    async def prepare(self, params: dict[str, Any]) -> Site:
        return replace(await self._scheduler.prepare(params), batch_limit=LARGEST_BATCH)

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        if (stored := members[0].script) and (why := bundling.why_not_text(stored.text.decode(errors="replace"))):
            raise NeedsOwnJob(why)
        return await super().submit(batch, members)

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        super().watch(batch, indices)
        self.has_changed.set()

    async def poll(self) -> PollResult:
        result = await super().poll()
        self.has_changed.set()
        return result

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await self._scheduler.sweep(cleanups)

    def _files(self, batch: Batch, members: Sequence[Member]) -> dict[str, str]:
        cores, memory_mb = self._needs(batch)
        return script.files(batch, members, _OWN_SIZE.format(cores=cores, memory_mb=memory_mb), _OWN_ID)

    def _files_of_new_queue(self, queue: Queue) -> dict[str, bytes]:
        return {f"{QUEUES}/{queue.key}/{job.PROGRAM}": job.program_text()}

    def _environment(self, batch: Batch, members: Sequence[Member], queue: Queue) -> Sequence[bytes] | None:
        """The submitter's environment, but only on this host, as for a plain job."""
        stored = members[0].script
        is_wanted = self._is_here and "export" not in batch.placement.destination.params
        return stored.environment if stored and is_wanted else None

    def _needs(self, batch: Batch) -> tuple[int, int]:
        assert batch.bundle
        return bundling.needs(batch.request, batch.bundle)

    def _why_waiting(self, queue: Queue) -> str:
        is_served = any(each.is_open and each.opened.node for each in queue.supervisors.values())
        return "waiting for room in a bundle" if is_served else queue.obstacle or "waiting for a bundle"

    async def _look_at(self, queue: Queue) -> bool:
        is_unsettled = await queue.look()
        for followed, index, claim in queue.left_behind:
            followed.end(index, Ended(self._interruption(followed.batch, claim)))
        return is_unsettled

    def _interruption(self, batch: Batch, claim: Claim) -> Outcome:
        """The outcome of an attempt whose bundle ended. Never `memory` or `walltime`: it was within its own limits."""
        end, opened = claim.supervisor.end, claim.supervisor.opened
        assert end and batch.bundle and batch.bundle.walltime_s
        ended_at = max(end.ended_at or self._clock.now(), claim.since or 0)
        took_most = ended_at - (claim.since or ended_at) > batch.bundle.walltime_s / 2
        is_suspect = end.cause == "memory" or (end.cause is None and end.exit_code == 128 + 9)
        told = Evidence("asyncrunner", f"its bundle {_FATES.get(end.cause or '', 'ended')} before it had finished")
        return Outcome(
            cause="node_failure" if end.cause in ("node_failure", "lost") else "preempted",
            evidence=(told, *end.evidence),
            started_at=claim.since,
            ended_at=ended_at,
            node=opened.node or end.node,
            bundle=opened.scheduler_id,
            rerun="apart" if is_suspect or (end.cause == "walltime" and took_most) else "bundled",
        )
