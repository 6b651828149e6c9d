"""The backend contract, for HTCondor. A batch is a cluster, and an attempt one of its procs.

`Batch.external_id` is the cluster's id, and `Batch.cluster` the name of its schedd. Earlier releases stored no name.
"""

import re
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from posixpath import dirname
from shlex import quote
from typing import Any

from asyncrunner.backends.base import Busy, Forbidden, Member, Receipt, Rejected, Site, Unreachable
from asyncrunner.backends.htcondor import submission, verdict
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import FORGET_OUTER_JOB, Commands
from asyncrunner.backends.htcondor.foreign import HtcondorForeign
from asyncrunner.backends.htcondor.machines import NO_MACHINE, shortfall
from asyncrunner.backends.htcondor.schedds import Schedds
from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.htcondor.watcher import Watcher, constraint
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.backend import ShellBackend
from asyncrunner.backends.tracker import DUPLICATE_WATCH, Timer
from asyncrunner.diagnosis.usage import Measures
from asyncrunner.model.clock import Clock
from asyncrunner.model.resources import excess
from asyncrunner.model.state import Batch

LARGEST_BATCH = 10_000  # submitting this many blocks the schedd for some seconds
LARGEST_BATCH_SENT = 500  # without a shared file system, each member is sent the whole list of tasks
DEFAULT_SAMPLING_S = 15
JOBS_PER_LOG = 20_000  # bounds what a restart reads again. A log in use must never be rotated


class HtcondorBackend(ShellBackend[Watcher]):
    """Submits, releases and removes clusters, on whichever schedd has them."""

    scheduler, commands_needed = "HTCondor", "condor_submit condor_q condor_release condor_rm condor_history"
    sampling_s = DEFAULT_SAMPLING_S

    def __init__(self, settings: HtcondorSettings, clock: Clock) -> None:
        super().__init__(settings, clock, FORGET_OUTER_JOB)
        self._settings = settings
        if not settings.shared_filesystem:
            self.shared_files = None
        self._commands = Commands(self.transport)
        self.foreign = HtcondorForeign(self._commands, 5 * settings.poll, settings.shared_filesystem)
        self._schedds = Schedds(self._commands)
        self._taken: dict[str, Timer] = {}  # by key: batches that got an id, but whose schedd is not yet known
        self._site: Site | None = None
        self._log_name, self._log_room = "", 0

    async def check(self) -> None:
        await self._commands.queue(self._schedds.last_used, "-constraint false")

    async def prepare(self, params: dict[str, Any]) -> Site:
        if self._site is None:
            folders = await workdir.make(
                self.transport, self._settings.workdir, self.scheduler, self.commands_needed, submission.UNFIT_IN_PATHS
            )
            self.sampling_s = await self._commands.setting("PID_SNAPSHOT_INTERVAL", DEFAULT_SAMPLING_S)
            ignores_cache = await self._commands.is_set("CGROUP_IGNORE_CACHE_MEMORY")
            self.measures = Measures(peak_without_cache=ignores_cache, cpu_of_killed_processes=True)
            theirs = await self._commands.setting("MAX_JOBS_PER_SUBMISSION", LARGEST_BATCH)
            ours = LARGEST_BATCH if self._settings.shared_filesystem else LARGEST_BATCH_SENT
            self._site = Site(*folders, self.transport.is_here, min(ours, theirs))
        return self._site

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        log = self._log_for(batch)
        try:
            # A site's wrapper may make an outage look like a refusal. So only a second refusal counts, before and after
            # which the schedd has answered.
            with suppress(Rejected):
                return await self._offer(batch, members, log)
            return await self._offer(batch, members, log)
        except (Busy, Rejected):
            await self._commands.tidy(batch)
            raise
        except Unreachable:
            self._watcher(self._schedds.last_used).duplicates.start()
            raise

    async def _offer(self, batch: Batch, members: Sequence[Member], log: str) -> Receipt:
        shared = self._settings.shared_filesystem
        files, links = submission.files(batch, members, shared), "" if shared else submission.links(batch, members)
        try:
            cluster = await self._commands.submit(batch, files, links, submission.description(batch, log, shared), log)
        except Rejected as answer:
            search = await self._schedds.search(batch.key)
            if search.ad:
                return await self._receipt(search.ad)
            for schedd, silence in search.silent.items():  # other schedds may never answer us
                if schedd in (None, self._schedds.last_used) or _is_named(schedd, str(answer)):
                    raise Unreachable(f"could not submit: {answer}; {silence}") from None
            raise
        search = await self._schedds.search(batch.key)
        if search.ad:
            return await self._receipt(search.ad)
        if search.doubt:
            self._taken[batch.key] = Timer(self._clock, DUPLICATE_WATCH)
            self._taken[batch.key].start()
            raise search.doubt
        return Receipt(cluster, cursor=f"0:{log}")  # it has been removed already, and the log tells why

    async def test_submit(self, batch: Batch, job: Member) -> None:
        """A dry run does not reach the schedd, so it cannot show what a submit requirement would say."""
        shared = self._settings.shared_filesystem
        description = submission.description(batch, f"{batch.folder}/events.log", shared)
        await self._commands.dry_run(batch, submission.files(batch, [job], shared), description)
        if self._settings.reject_after and (most := shortfall(batch.request, await self._commands.machines())):
            raise Rejected("HTCondor", f"{NO_MACHINE}: {excess(batch.request, most)}")

    async def find(self, batch: Batch) -> Receipt | None:
        """One schedd's answer is enough. If a silent schedd has the batch, that copy stays held and is removed."""
        search = await self._schedds.search(batch.key)
        for schedd in {self._schedds.last_used, *search.silent}:
            self._watcher(schedd).duplicates.start()
        # But wait if the batch is known to have been taken: each further try would leave another duplicate.
        is_taken = batch.key in self._taken and self._taken[batch.key].is_running
        if not search.ad and search.doubt and (is_taken or not search.has_answer):
            raise search.doubt
        self._taken.pop(batch.key, None)
        return await self._receipt(search.ad) if search.ad else None

    async def _receipt(self, ad: Ad) -> Receipt:
        log = ad.text("UserLog") or ""
        return Receipt(ad.cluster, ad.schedd, f"{await self._commands.first_event(log, ad.cluster)}:{log}")

    async def release(self, batch: Batch) -> None:
        """Releases only our own hold, so that a repeat frees no job that has since been held for another reason."""
        held = f"{constraint(batch.key, str(batch.external_id))} && HoldReasonCode =?= {verdict.SUBMITTED_HELD}"
        for _ in range(2):  # twice, since a wrapper may make an outage look like a refusal
            answer = await self._commands.release(batch.cluster, held)
            if not (answer and await self._commands.queue(batch.cluster, f"-constraint {quote(held)} -limit 1")):
                return
        raise Forbidden(
            f"condor_release leaves cluster {batch.external_id} on hold ({answer}); jobs are submitted on hold, "
            "so ask the site to let you release your own"
        )

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        watcher = self._watcher(batch.cluster)
        if batch.released and watcher.is_silent:  # removal is repeated before each poll, and would delay them all
            return
        some = None if len(indices) == batch.size else indices
        try:
            await self._commands.remove(batch.cluster, constraint(batch.key, str(batch.external_id), some))
        except Unreachable:
            watcher.query_soon(polls=0)
            raise
        watcher.note_removal(batch.key, indices)

    async def _ask_for_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool:
        """A requirement that needs the job's own attributes matches no machine here, so then nothing is avoided."""
        theirs = re.sub(r"(?i)\btarget\.", "", str(batch.placement.destination.params.get("requirements", "true")))
        others = f"({theirs}) && !stringListIMember(Machine, {submission.list_of_machines(avoided)})"
        machines = await self._commands.machines(others)
        return bool(machines) and not shortfall(batch.request, machines)

    async def avoid(self, batch: Batch, nodes: tuple[str, ...]) -> bool:
        queued = f"{constraint(batch.key, str(batch.external_id))} && JobStatus == {Status.IDLE:d}"
        await self._commands.edit(batch.cluster, queued, submission.AVOID_ATTRIBUTE, submission.list_of_machines(nodes))
        return True

    async def discard(self, key: str, duplicate: Receipt) -> None:
        await self._commands.remove(duplicate.cluster, constraint(key, duplicate.external_id))

    def id_prefix(self, batch: Batch) -> str | None:
        return f"{batch.external_id}."

    def _new_watcher(self, cluster: str | None) -> Watcher:
        return Watcher(self._commands, self._settings, cluster, self._clock, self._news)

    def _is_used(self, watcher: Watcher) -> bool:
        """A schedd that was only searched may never answer us, so its silence is no outage."""
        return watcher.has_batches or watcher is self._watchers.get(self._schedds.last_used)

    def _log_for(self, batch: Batch) -> str:
        today = time.strftime("%Y%m%d", time.localtime(self._clock.now()))
        if self._log_room <= 0 or not self._log_name.startswith(today):
            self._log_name, self._log_room = f"{today}-{secrets.token_hex(6)}.log", JOBS_PER_LOG
        self._log_room -= batch.size
        return f"{dirname(batch.folder)}/events/{self._log_name}"


def _is_named(schedd: str | None, words: str) -> bool:
    """As in `ap2 is unavailable`, of ap2.example.org."""
    return re.split(r"[.@]", schedd or "")[0] in re.split(r"[^\w-]+", words)
