"""The backend contract, for Kubernetes. Each Job takes a request of its own, so a batch has one member."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrunner.backends.base import (
    Backend,
    Forbidden,
    Member,
    Misconfigured,
    PollResult,
    Receipt,
    Rejected,
    Site,
    Unreachable,
    cancel_all,
)
from asyncrunner.backends.hanging import Turns
from asyncrunner.backends.kubernetes import suspension
from asyncrunner.backends.kubernetes.admission import Admission
from asyncrunner.backends.kubernetes.api import Api, Denied, decode, pods_of
from asyncrunner.backends.kubernetes.foreign import KubernetesForeign
from asyncrunner.backends.kubernetes.logs import PodLogs
from asyncrunner.backends.kubernetes.manifest import QUEUE_LABEL, job_name, manifest
from asyncrunner.backends.kubernetes.objects import Job, Pod
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.backends.kubernetes.watcher import Watcher
from asyncrunner.backends.shell import sweeping
from asyncrunner.diagnosis.usage import Measures
from asyncrunner.model.clock import Clock
from asyncrunner.model.log_files import batch_file
from asyncrunner.model.state import Batch, Cleanup

REMOVALS_AT_ONCE = 8
REMOVE_AGAIN = 10  # seconds


class KubernetesBackend(Backend):
    """Creates, resumes and deletes Jobs, and keeps their logs."""

    batches_at_once = 64  # of the library's 100 connections
    measures = Measures(cpu_of_killed_processes=True)
    holds = False  # until it is known that we may resume a Job

    def __init__(self, settings: KubernetesSettings, state: Path, clock: Clock) -> None:
        self._clock = clock
        self.max_active = settings.max_active
        self.poll_interval = settings.poll
        self._settings = settings
        self._workdir = Path(settings.workdir) if settings.workdir else state / "jobs"
        self._api = Api(settings, clock)
        self.logs = self._logs = PodLogs(self._api, self._workdir)
        self.foreign = KubernetesForeign(self._api, 20 * settings.poll)
        self._admission = Admission(self._api, clock)
        self._watcher = Watcher(self._api, settings, clock)
        self._created: dict[str, Job] = {}  # by key, so that a release need not read the Job
        self._knows_rights = False
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._removal_turns = Turns(REMOVALS_AT_ONCE, seconds=10)  # so that logs that hang hold up no others
        self._removal_problems: dict[str, Unreachable] = {}

    async def check(self) -> None:
        """By a dry run, since only a creation shows that the namespace is missing. The Job itself is not valid."""
        try:
            await self._api.call("POST", "jobs", {"metadata": {"name": job_name("none")}}, dryRun="All")
        except Denied as denied:
            if isinstance(meaning := denied.of_job_creation(), Unreachable):
                raise meaning from None

    async def prepare(self, params: dict[str, Any]) -> Site:
        await self._learn_rights()
        self._watcher.start()
        return Site(str(self._workdir), "~", is_here=False, batch_limit=1, in_containers=True)

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        body = await self._manifest(batch, members[0])
        await self._admission.fit(batch, body["spec"]["template"])
        try:
            self._created[batch.key] = await self._create(body)
        except Unreachable:
            self._watcher.duplicates.start()
            raise
        except Denied as denied:
            # The name has a random key in it, so a Job that has it is from an earlier try of ours.
            if denied.reason != "AlreadyExists" or "being deleted" in str(denied):
                raise denied.of_job_creation() from None
        return Receipt(job_name(batch.key))

    async def test_submit(self, batch: Batch, job: Member) -> None:
        body = await self._manifest(batch, job)
        await self._dry_run(body)
        await self._admission.test(batch, body["spec"]["template"])

    async def find(self, batch: Batch) -> Receipt | None:
        self._watcher.duplicates.start()
        return Receipt(job_name(batch.key)) if await self._api.get(Job, f"jobs/{job_name(batch.key)}") else None

    async def release(self, batch: Batch) -> None:
        await self._learn_rights()
        name, created = job_name(batch.key), self._created.pop(batch.key, None)
        if self.holds:
            job = created or await self._api.get(Job, f"jobs/{name}")
            if job and suspension.is_held(job):
                await self._patch(name, suspension.release(job, batch))

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        if not batch.released:
            await self._api.delete(f"jobs/{job_name(batch.key)}")
        elif batch.key not in self._removals:  # in the background, so that a long log delays no poll
            self._removals[batch.key] = task = asyncio.create_task(self._keep_log_and_delete(batch))
            task.add_done_callback(lambda _: self._removals.pop(batch.key))

    async def leaves_a_node(self, batch: Batch, avoided: tuple[str, ...]) -> bool:
        """We have no right to list nodes, so this is true until a Pod turns out to be unschedulable."""
        return not (batch.avoided and self._watcher.has_no_node(batch.key))

    async def discard(self, key: str, duplicate: Receipt) -> None:
        await self._api.delete(f"jobs/{duplicate.external_id}")

    def id_prefix(self, batch: Batch) -> str | None:
        return None

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watcher.watch(batch)

    @property
    def is_idle(self) -> bool:
        return self._watcher.is_idle

    async def poll(self) -> PollResult:
        report = await self._watcher.poll()
        report.problem = report.problem or next(iter(self._removal_problems.values()), None)
        return report

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await sweeping.sweep_here(self._workdir, cleanups, self._clock)

    async def close(self) -> None:
        await cancel_all(self._removals.values())
        await self._watcher.close()
        await self._api.close()

    async def _learn_rights(self) -> None:
        """Without the right to patch, Jobs start at once, and only their unique names keep them from running twice."""
        if not self._knows_rights:
            try:
                await self._patch(job_name("none"), {})
                self.holds = True
            except Misconfigured:
                await self.check()  # raises too, unless only the right to patch is missing
            self._knows_rights = True

    async def _manifest(self, batch: Batch, job: Member) -> dict[str, Any]:
        await self._learn_rights()
        body = manifest(batch, job, self._settings.image)
        if not body["spec"]["template"]["spec"]["containers"][0]["image"]:
            raise Rejected(
                "asyncrunner", "it has no image; set `image` on the backend, or in the destination's `params`"
            )
        if self.holds:
            if QUEUE_LABEL in body["metadata"]["labels"]:
                await self._dry_run(body)  # with its own queue, which the Job that we create does not name yet
            suspension.hold(body)
        return body

    async def _dry_run(self, body: dict[str, Any]) -> None:
        try:
            await self._create(body, dryRun="All")
        except Denied as denied:
            if denied.reason != "AlreadyExists":
                raise denied.of_job_creation() from None

    async def _create(self, body: dict[str, Any], **query: str) -> Job:
        """Unless the validation is strict, a misspelt field is dropped."""
        return decode(Job, await self._api.call("POST", "jobs", body, fieldValidation="Strict", **query))

    async def _patch(self, name: str, patch: dict[str, Any]) -> None:
        try:
            await self._api.call("PATCH", f"jobs/{name}", patch)
        except Denied as denied:
            if patch and isinstance(denied.of_job_creation(), Rejected):
                raise Forbidden(f"{denied}; Jobs are created suspended, so ask the site to allow this change") from None
            if denied.status != 404:
                raise denied.as_outage() from None

    async def _keep_log_and_delete(self, batch: Batch) -> None:
        try:
            async with self._removal_turns.take():
                pods = await self._pods(batch.key)
                for pod in pods[:1]:
                    await self._logs.keep(pod, batch_file(batch.folder, 0, "err"))
                if not await self._api.delete(f"jobs/{job_name(batch.key)}"):
                    for pod in pods:  # someone has deleted the Job alone
                        with suppress(Misconfigured):
                            await self._api.delete(f"pods/{pod.metadata.name}")
                    self._watcher.note_sweep(batch.key)
            await asyncio.sleep(REMOVE_AGAIN)
        except Unreachable as error:
            self._removal_problems[batch.key] = error
            await asyncio.sleep(1)
        finally:
            self._removal_problems.pop(batch.key, None)

    async def _pods(self, key: str) -> list[Pod]:
        if (trace := self._watcher.traces.get(key)) and trace.pods:
            return list(trace.pods.values())
        return await pods_of(self._api, key)
