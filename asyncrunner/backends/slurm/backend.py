"""The backend contract, for Slurm. A batch is a job array, or a plain job if it has one member."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

from asyncrunner.backends import script, sweeping, transport, workdir
from asyncrunner.backends.base import Backend, Busy, Receipt, Report, Site, Unreachable
from asyncrunner.backends.logs import LocalLogs, RemoteLogs
from asyncrunner.backends.slurm.commands import Commands
from asyncrunner.backends.slurm.foreign import SlurmForeign
from asyncrunner.backends.slurm.options import clusters_of, job_name
from asyncrunner.backends.slurm.output import QueueRow, parse_queue_row
from asyncrunner.backends.slurm.watcher import Watcher, task_id
from asyncrunner.model.settings import SlurmSettings
from asyncrunner.model.state import Batch, JobState, Litter


class SlurmBackend(Backend):
    gathering_s = 0.25

    def __init__(self, settings: SlurmSettings) -> None:
        self.max_active = settings.max_active
        self.poll_interval = settings.poll
        self._workdir = settings.workdir
        self._transport = transport.connect(settings.ssh, settings.setup, settings.timeout)
        self.logs = LocalLogs() if self._transport.is_here else RemoteLogs(self._transport)
        self._commands = Commands(self._transport)
        self.foreign = SlurmForeign(self._transport, self._commands, settings.poll)
        self.sampling_s = self._commands.sampling_s
        self._folders: tuple[str, str] | None = None
        self._batch_limits: dict[str | None, int] = {}
        self._watchers: dict[str | None, Watcher] = {}

    async def check(self) -> None:
        await self._commands.queue(None, job_name("none"))

    async def prepare(self, params: dict[str, Any]) -> Site:
        self._folders = self._folders or await workdir.make(
            self._transport, self._workdir, "Slurm", "sbatch squeue scancel scontrol", unfit="\\\n"
        )
        clusters = clusters_of(params)
        if not any(cluster in self._batch_limits for cluster in clusters):
            limits = await asyncio.gather(*map(self._commands.batch_limit, clusters), return_exceptions=True)
            self._batch_limits |= {c: n for c, n in zip(clusters, limits, strict=True) if isinstance(n, int)}
            if isinstance(limits[0], BaseException) and not any(isinstance(n, int) for n in limits):
                raise limits[0]
        self.sampling_s = self._commands.sampling_s
        limit = min(self._batch_limits[cluster] for cluster in clusters if cluster in self._batch_limits)
        return Site(*self._folders, self._transport.is_here, limit)

    async def submit(self, batch: Batch, members: Sequence[JobState]) -> Receipt:
        files = script.batch_files(batch.folder, members)
        try:
            return await self._commands.submit(batch, files)
        except Busy as busy:
            if "array" in str(busy):
                self._batch_limits.clear()  # the site has lowered its MaxArraySize
            raise
        except Unreachable:
            self._expect_twins(batch)
            raise

    async def find(self, batch: Batch) -> Receipt | None:
        """A held job leaves the queue only by being cancelled, so accounting need not be asked."""
        self._expect_twins(batch)
        for cluster in clusters_of(batch.placement.terms.params):
            for row in await self._rows(batch, cluster):
                if not row.is_final:
                    return Receipt(row.job_id, cluster)
        return None

    async def release(self, batch: Batch) -> None:
        assert batch.external_id
        result = await self._commands.release(batch.cluster, batch.external_id)
        if result.status:  # also for a task that has ended since, or that an administrator holds
            rows = await self._rows(batch, batch.cluster)
            if any(r.job_id == batch.external_id and r.reason == "JobHeldUser" and not r.is_final for r in rows):
                raise Unreachable(f"could not release job {batch.external_id}: {result.complaint}")
        self._watcher(batch.cluster).releases.note(batch)

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        watcher = self._watcher(batch.cluster)
        # The name guards against an id that has been given out again, until a poll has shown that it is ours.
        name = None if watcher.has_seen(batch.key) else job_name(batch.key)
        ids = [str(batch.external_id)] if len(indices) == batch.size else _task_ranges(batch, indices)
        await self._commands.cancel(batch.cluster, ids, name)
        watcher.note_removal(batch.key, indices)

    async def discard(self, key: str, twin: Receipt) -> None:
        await self._commands.cancel(twin.cluster, [twin.external_id], job_name(key))

    def external_id(self, batch: Batch, index: int) -> str:
        return task_id(batch, index)

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watcher(batch.cluster).watch(batch, indices)

    @property
    def is_idle(self) -> bool:
        return all(watcher.is_idle for watcher in self._watchers.values())

    async def poll(self) -> Report:
        report = Report()

        async def poll_one(watcher: Watcher) -> None:
            try:
                await watcher.poll(report)
            except Unreachable as error:  # what it and the other clusters have reported so far still counts
                report.problem = error

        await asyncio.gather(*(poll_one(watcher) for watcher in self._watchers.values() if not watcher.is_idle))
        return report

    async def sweep(self, litter: Sequence[Litter]) -> None:
        await sweeping.sweep(self._transport, litter)

    async def close(self) -> None:
        await self._transport.close()

    def _watcher(self, cluster: str | None) -> Watcher:
        if cluster not in self._watchers:
            self._watchers[cluster] = Watcher(self._commands, cluster)
        return self._watchers[cluster]

    def _expect_twins(self, batch: Batch) -> None:
        for cluster in clusters_of(batch.placement.terms.params):
            self._watcher(cluster).twins.start()

    async def _rows(self, batch: Batch, cluster: str | None) -> list[QueueRow]:
        lines = await self._commands.queue(cluster, job_name(batch.key))
        return [row for line in lines if batch.key in line and (row := parse_queue_row(line))]


def _task_ranges(batch: Batch, indices: Collection[int]) -> list[str]:
    """Slurm cancels a range in one step, but single tasks in one step each."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return [task_id(batch, a) if a == b else f"{batch.external_id}_[{a}-{b}]" for a, b in runs]
