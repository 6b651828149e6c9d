"""The backend contract, for Slurm. A batch is a job array, or a plain job if it has one member."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from asyncrunner.backends.base import Busy, Forbidden, Member, Receipt, Rejected, Site, Unreachable
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.backend import ShellBackend
from asyncrunner.backends.slurm import complaints, configuration, script
from asyncrunner.backends.slurm.commands import BEFORE_SETUP, Commands
from asyncrunner.backends.slurm.configuration import Configuration
from asyncrunner.backends.slurm.foreign import SlurmForeign
from asyncrunner.backends.slurm.options import NAME_PREFIX, SELF_REQUEUE, excluded, job_name
from asyncrunner.backends.slurm.settings import SlurmSettings
from asyncrunner.backends.slurm.submission import Submitter
from asyncrunner.backends.slurm.watcher import Watcher, task_id
from asyncrunner.diagnosis.usage import Measures
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Batch


class SlurmBackend(ShellBackend[Watcher]):
    """Submits, releases and cancels arrays, on one cluster or several."""

    sampling_s = configuration.parse("").sampling_s

    scheduler, commands_needed = "Slurm", "sbatch squeue scancel scontrol"

    def __init__(self, settings: SlurmSettings, clock: Clock) -> None:
        super().__init__(settings, clock, BEFORE_SETUP)
        self._settings = settings
        self._commands = Commands(self.transport, clock, has_setup=bool(settings.setup))
        self._submitter = Submitter(self._commands, clock, settings.reject_after, self._has_jobs_like)
        self.foreign = SlurmForeign(self._commands, settings.poll)
        self._folders: tuple[str, str] | None = None
        self._configurations: dict[str | None, Configuration] = {}

    async def check(self) -> None:
        await self._commands.queue(await self._commands.default_cluster(), f"{NAME_PREFIX}none")

    async def prepare(self, params: dict[str, Any]) -> Site:
        self._folders = self._folders or await workdir.make(
            self.transport, self._settings.workdir, self.scheduler, self.commands_needed, unfit="\\\n"
        )
        limit = min(each.batch_limit for each in (await self._configured(params)).values())
        # No arrays with `self-requeue`: one task's $SLURM_JOB_ID is the array's id, so it would requeue all tasks.
        return Site(*self._folders, self.transport.is_here, 1 if params.get(SELF_REQUEUE) else limit)

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        params = batch.placement.destination.params
        clusters, configured = await self._clusters(params), await self._configured(params)
        files = script.files(batch, members, configured.values())
        try:
            return self._with_name(await self._submitter.submit(batch, members, files, clusters))
        except Busy as busy:
            if "array" in str(busy):
                self._configurations.clear()  # the site has lowered its MaxArraySize
            raise
        except (Unreachable, Rejected):  # a wrapper may report a refusal for a job that Slurm then takes
            self._expect_duplicates(clusters)
            raise

    async def test_submit(self, batch: Batch, job: Member) -> None:
        await self._submitter.test(batch, await self._clusters(batch.placement.destination.params))

    async def find(self, batch: Batch) -> Receipt | None:
        self._expect_duplicates(clusters := await self._clusters(batch.placement.destination.params))
        receipt = await self._submitter.find(batch, clusters)
        return receipt and self._with_name(receipt)

    async def release(self, batch: Batch) -> None:
        assert batch.external_id
        result = await self._commands.release(batch.cluster, batch.external_id)
        if result.status:  # also for a task that has ended since, or that an administrator holds
            rows = await self._submitter.rows_of(batch, batch.cluster)
            if any(r.job_id == batch.external_id and r.reason == "JobHeldUser" and not r.is_final for r in rows):
                problem = f"could not release job {batch.external_id}: {result.all_words}"
                if complaints.classify(result.stderr) in ("silence", "passing"):
                    raise Unreachable(problem)
                raise Forbidden(f"{problem}; jobs are submitted held, so ask the site to allow `scontrol release`")
        self._watcher(batch.cluster).releases.note(batch)

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        watcher = self._watcher(batch.cluster)
        # The name guards against an id that has been given out again, until a poll has shown that it is ours.
        name = None if watcher.has_seen(batch.key) else job_name(batch)
        ids = [str(batch.external_id)] if len(indices) == batch.size else _task_ranges(batch, indices)
        await self._commands.cancel(batch.cluster, ids, name)
        watcher.note_removal(batch.key, indices)

    async def _ask_for_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool:
        clusters = await self._clusters(batch.placement.destination.params)
        return await self._submitter.has_a_node(replace(batch, avoided=avoided), clusters)

    async def avoid(self, batch: Batch, nodes: tuple[str, ...]) -> bool:
        if not any(row.job_id == batch.external_id for row in await self._submitter.rows_of(batch, batch.cluster)):
            return True  # its id may have been given out again
        await self._commands.exclude(batch.cluster, str(batch.external_id), excluded(batch, nodes))
        return True

    async def discard(self, key: str, duplicate: Receipt) -> None:
        await self._commands.cancel(duplicate.cluster, [duplicate.external_id], None)

    def id_prefix(self, batch: Batch) -> str | None:
        return f"{batch.external_id}_" if batch.size > 1 else None

    def _new_watcher(self, cluster: str | None) -> Watcher:
        return Watcher(self._commands, cluster, self._settings.reject_after, self._clock, self._news)

    def _expect_duplicates(self, clusters: Sequence[str | None]) -> None:
        for cluster in clusters:
            self._watcher(cluster).duplicates.start()

    def _has_jobs_like(self, batch: Batch) -> bool:
        return any(watcher.has_lane(batch.placement.lane) for watcher in self._watchers.values())

    def _with_name(self, receipt: Receipt) -> Receipt:
        """Stores the cluster's name as the cursor, to notice if the backend later reaches another cluster."""
        home = self._configurations.get(None)
        if home and receipt.cluster == home.name and receipt.cluster not in self._configurations:
            receipt = Receipt(receipt.external_id)  # `--clusters` needs slurmdbd, so it is given only where needed
        known = self._configurations.get(receipt.cluster)
        return replace(receipt, cursor=known.name if known else None)

    async def _clusters(self, params: dict[str, Any]) -> list[str | None]:
        default = await self._commands.default_clusters()
        return list(params["clusters"].split(",")) if "clusters" in params else default

    async def _configured(self, params: dict[str, Any]) -> dict[str | None, Configuration]:
        """The configuration of each cluster in `params` that has answered."""
        clusters, known = await self._clusters(params), self._configurations
        if known.keys().isdisjoint(clusters):
            answers = await asyncio.gather(*map(self._commands.configuration, clusters), return_exceptions=True)
            known |= {c: each for c, each in zip(clusters, answers, strict=True) if isinstance(each, Configuration)}
            if isinstance(answers[0], BaseException) and known.keys().isdisjoint(clusters):
                raise answers[0]
        configured = {cluster: known[cluster] for cluster in clusters if cluster in known}
        self.sampling_s = max(each.sampling_s for each in configured.values())
        measures = {each.measures for each in known.values()}
        self.measures = measures.pop() if len(measures) == 1 else Measures()
        return configured


def _task_ranges(batch: Batch, indices: Collection[int]) -> list[str]:
    """Slurm cancels a range in one step, but single tasks in one step each."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return [task_id(batch, a) if a == b else f"{batch.external_id}_[{a}-{b}]" for a, b in runs]
