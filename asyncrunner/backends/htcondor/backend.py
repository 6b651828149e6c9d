"""The backend contract, for HTCondor. A batch is a cluster, and an attempt one of its procs."""

import secrets
import time
from collections.abc import Collection, Sequence
from posixpath import dirname
from shlex import quote
from typing import Any

from asyncrunner.backends import sweeping, transport, workdir
from asyncrunner.backends.base import Backend, Receipt, Report, Site, Unreachable
from asyncrunner.backends.htcondor import submission, verdict
from asyncrunner.backends.htcondor.ads import Status
from asyncrunner.backends.htcondor.commands import Commands
from asyncrunner.backends.htcondor.foreign import HtcondorForeign
from asyncrunner.backends.htcondor.watcher import Watcher, constraint
from asyncrunner.backends.logs import LocalLogs, RemoteLogs
from asyncrunner.model.settings import HtcondorSettings
from asyncrunner.model.state import Batch, JobState, Litter

LARGEST_BATCH = 10_000  # takes the schedd some seconds, in which it answers nobody
LARGEST_BATCH_SENT = 500  # without a shared file system, each member is sent the whole list of tasks
DEFAULT_SAMPLING_S = 15
JOBS_PER_LOG = 20_000  # bounds what a restart reads again. A log in use must never be rotated


class HtcondorBackend(Backend):
    gathering_s = 0.25
    sampling_s = DEFAULT_SAMPLING_S

    def __init__(self, settings: HtcondorSettings) -> None:
        self.max_active = settings.max_active
        self.poll_interval = settings.poll
        self._settings = settings
        self._transport = transport.connect(settings.ssh, settings.setup, settings.timeout)
        self.logs = LocalLogs() if self._transport.is_here else RemoteLogs(self._transport)
        self._commands = Commands(self._transport)
        self.foreign = HtcondorForeign(self._commands, 5 * settings.poll)
        self._watcher = Watcher(self._commands, settings)
        self._site: Site | None = None
        self._log_name, self._log_room = "", 0

    async def check(self) -> None:
        await self._commands.queue("-constraint false")

    async def prepare(self, params: dict[str, Any]) -> Site:
        if self._site is None:
            tools = "condor_submit condor_q condor_release condor_rm condor_history"
            folders = await workdir.make(
                self._transport, self._settings.workdir, "HTCondor", tools, submission.UNFIT_IN_PATHS
            )
            self.sampling_s = await self._commands.setting("PID_SNAPSHOT_INTERVAL", DEFAULT_SAMPLING_S)
            theirs = await self._commands.setting("MAX_JOBS_PER_SUBMISSION", LARGEST_BATCH)
            ours = LARGEST_BATCH if self._settings.shared_filesystem else LARGEST_BATCH_SENT
            self._site = Site(*folders, self._transport.is_here, min(ours, theirs))
        return self._site

    async def submit(self, batch: Batch, members: Sequence[JobState]) -> Receipt:
        shared, log = self._settings.shared_filesystem, self._log_for(batch)
        files, links = submission.files(batch, members, shared), "" if shared else submission.links(batch, members)
        try:
            cluster, offset = await self._commands.submit(
                batch, files, links, submission.description(batch, log, shared), log
            )
        except Unreachable:
            self._watcher.twins.start()
            raise
        return Receipt(cluster, cursor=f"{offset}:{log}")

    async def find(self, batch: Batch) -> Receipt | None:
        """A held job leaves the queue only by being removed, so the history need not be asked."""
        self._watcher.twins.start()
        ours = f'{submission.KEY_ATTRIBUTE} =?= "{batch.key}" && JobStatus != {Status.REMOVED:d}'
        for ad in await self._commands.queue(f"-constraint {quote(ours)} -limit 1", ("ClusterId", "UserLog")):
            return Receipt(ad.cluster, cursor=f"0:{ad.text('UserLog')}")
        return None

    async def release(self, batch: Batch) -> None:
        """Only from our own hold, so that doing it again frees no job that has since been held for a reason."""
        ours = constraint(batch.key, str(batch.external_id))
        await self._commands.act("condor_release", f"{ours} && HoldReasonCode =?= {verdict.SUBMITTED_HELD}")

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        some = None if len(indices) == batch.size else indices
        await self._commands.act("condor_rm", constraint(batch.key, str(batch.external_id), some))
        self._watcher.note_removal(batch.key, indices)

    async def discard(self, key: str, twin: Receipt) -> None:
        await self._commands.act("condor_rm", constraint(key, twin.external_id))

    def external_id(self, batch: Batch, index: int) -> str:
        return f"{batch.external_id}.{index}"

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watcher.watch(batch, indices)

    @property
    def is_idle(self) -> bool:
        return self._watcher.is_idle

    async def poll(self) -> Report:
        return await self._watcher.poll()

    async def sweep(self, litter: Sequence[Litter]) -> None:
        await sweeping.sweep(self._transport, litter)

    def shared_file(self, cursor: str) -> str | None:
        return cursor.partition(":")[2]

    async def close(self) -> None:
        await self._transport.close()

    def _log_for(self, batch: Batch) -> str:
        today = time.strftime("%Y%m%d")
        if self._log_room <= 0 or not self._log_name.startswith(today):
            self._log_name, self._log_room = f"{today}-{secrets.token_hex(6)}.log", JOBS_PER_LOG
        self._log_room -= batch.size
        return f"{dirname(batch.folder)}/events/{self._log_name}"
