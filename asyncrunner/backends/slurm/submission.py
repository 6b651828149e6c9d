"""Calling sbatch, and finding out what became of the batch when it gives no id."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from asyncrunner.backends.base import Busy, Member, Receipt, Rejected, Unreachable
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.script import SCRIPT_FILE
from asyncrunner.backends.shell.transport import Result
from asyncrunner.backends.slurm import complaints, dependencies
from asyncrunner.backends.slurm.commands import Commands
from asyncrunner.backends.slurm.limits import Request
from asyncrunner.backends.slurm.options import job_name, sbatch_options
from asyncrunner.backends.slurm.output import QueueRow, parse_queue_row
from asyncrunner.backends.tracker import Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.resources import NOTHING, Resources, excess
from asyncrunner.model.state import Batch

Clusters = Sequence[str | None]

_BY_LOAD = ("limit", "policy")  # refusals that may depend on the user's other jobs
_ENVIRONMENT_FILE = "environment"
_CANNOT_WRITE = 123  # our exit status, for the batch's folder
_DID_NOT_END = (124, 125, 126, 127, 129, 137, 143)  # timed out, not started, or killed


class Submitter:
    """Calls sbatch, and tells a permanent refusal from a temporary one, and both from an outage."""

    def __init__(
        self, commands: Commands, clock: Clock, reject_after: float | None, has_jobs_like: Callable[[Batch], bool]
    ) -> None:
        self._commands = commands
        self._reject_after = reject_after
        self._has_jobs_like = has_jobs_like
        self._refused: Tracker[str] = Tracker(clock)  # by lane

    async def submit(
        self, batch: Batch, members: Sequence[Member], files: Mapping[str, str], clusters: Clusters
    ) -> Receipt:
        """Raises Busy, Rejected or Unreachable."""
        words, writing = [f"{batch.folder}/{SCRIPT_FILE}"], workdir.writing(batch.folder, files, failure=_CANNOT_WRITE)
        script, params = members[0].script, batch.placement.destination.params
        # The submitter's environment would not fit another host.
        if script and script.environment and self._commands.transport.is_here and "export" not in params:
            path, variables = f"{batch.folder}/{_ENVIRONMENT_FILE}", shlex.join(map(os.fsdecode, script.environment))
            writing.append(f"printf '%s\\0' {variables} >{shlex.quote(path)} || exit {_CANNOT_WRITE}")
            words[:0] = ["--export=ALL", f"--export-file={path}"]  # without --export=ALL, 26.05 passes on nothing
        try:
            return await self._submit(batch, clusters, words, writing)
        except Rejected as refusal:
            dependency = str(params.get("dependency", ""))
            if not dependency or "dependency problem" not in str(refusal):
                raise
            have_started = all(member.earlier for member in members)
            left = "" if have_started else await dependencies.still_open(self._commands, clusters[0], dependency)
            if left == dependency:
                raise
        return await self._submit(batch, clusters, [f"--dependency={left}", *words], writing)

    async def _submit(self, batch: Batch, clusters: Clusters, words: list[str], writing: list[str]) -> Receipt:
        # A wrapper's unknown message gets a second try, since it may stand for an outage that has just ended.
        for _ in range(2):
            result = await self._commands.run(self._sbatch(batch, clusters, *words), *writing)
            kind, receipt = _kind_of(result), _receipt(result, clusters)
            if receipt is None and kind == "unknown":
                receipt = await self.find(batch, clusters)
            if receipt:
                self._refused.forget(batch.placement.lane)
                return receipt
            if kind != "unknown":
                break
        said = complaints.without_prefixes(result.all_words)
        if kind == "silence":
            raise Unreachable(f"could not submit: {result.all_words}")
        await self._commands.run(workdir.tidying(batch.folder))
        if kind == "passing" or (kind in _BY_LOAD and await self._may_be_for_other_jobs(batch, clusters, kind)):
            raise Busy(said)
        raise Rejected("sbatch", said, await self._most(batch, clusters))

    async def test(self, batch: Batch, clusters: Clusters) -> None:
        """Raises Rejected. Limits are checked too, since `--test-only` passes a job that is left pending for ever."""
        result = await self._try_one(batch, clusters)
        kind = _kind_of(result) if result.status else None
        if kind == "silence":
            raise Unreachable(f"sbatch: {result.all_words}")
        if kind in ("final", "unknown") or (kind in _BY_LOAD and not await self._live_rows(clusters)):
            raise Rejected("sbatch", complaints.without_prefixes(result.all_words))
        # Where no partition is named, a site's filter may choose one.
        if len(clusters) == 1 and (request := _request_of(batch)).partition:
            limits = await self._commands.limits(clusters[0])
            if why := excess(batch.request, limits.most(request)) or limits.why_forbidden(request):
                raise Rejected("Slurm", f"in partition {request.partition}: {why}")

    async def has_a_node(self, batch: Batch, clusters: Clusters) -> bool:
        """Whether the batch has a node besides those that it avoids. Nodes that are down or drained do not count."""
        result = await self._try_one(batch, clusters)
        if not result.status:
            return True
        if _kind_of(result) == "silence":
            raise Unreachable(f"sbatch: {result.all_words}")
        # If it is refused either way, and not for its nodes, that is no reason to give up avoiding them.
        is_about_nodes = re.search("node configuration|node name|node count", result.all_words, re.I)
        return not is_about_nodes and bool((await self._try_one(replace(batch, avoided=()), clusters)).status)

    async def find(self, batch: Batch, clusters: Clusters) -> Receipt | None:
        """A held job leaves the queue only by being cancelled, so accounting need not be asked."""
        for cluster in clusters:
            for row in await self.rows_of(batch, cluster):
                if not row.is_final:
                    return Receipt(row.job_id, cluster)
        return None

    async def rows_of(self, batch: Batch, cluster: str | None) -> list[QueueRow]:
        lines = await self._commands.queue(cluster, job_name(batch))
        return [row for line in lines if batch.key in line and (row := parse_queue_row(line))]

    def _sbatch(self, batch: Batch, clusters: Clusters, *more: str) -> str:
        # On a full queue sbatch retries for minutes; ending it first lets us hear why.
        limit = f"{self._commands.transport.timeout * 0.6:.1f}"
        return shlex.join(["timeout", limit, "sbatch", *sbatch_options(batch, clusters), *more]) + " </dev/null"

    async def _try_one(self, batch: Batch, clusters: Clusters) -> Result:
        return await self._commands.run(self._sbatch(replace(batch, size=1), clusters, "--test-only", "--wrap=true"))

    async def _may_be_for_other_jobs(self, batch: Batch, clusters: Clusters, kind: complaints.Kind) -> bool:
        """Whether the user's other jobs may explain the refusal. A filter's refusal is final after `reject_after`."""
        waited = self._refused.waited(batch.placement.lane)
        if self._has_jobs_like(batch):
            return True
        is_overdue = kind == "policy" and self._reject_after is not None and waited >= self._reject_after
        if not is_overdue and await self._live_rows(clusters):
            return True
        # The batch may be too large, or other jobs may have ended since it was refused. Or others may have come.
        result = await self._try_one(batch, clusters)
        if not result.status or _kind_of(result) != kind or self._has_jobs_like(batch):
            return True
        return not is_overdue and bool(await self._live_rows(clusters))

    async def _live_rows(self, clusters: Clusters) -> list[QueueRow]:
        lines = [line for cluster in clusters for line in await self._commands.queue(cluster)]
        return [row for line in lines if (row := parse_queue_row(line)) and not row.is_final]

    async def _most(self, batch: Batch, clusters: Clusters) -> Resources:
        if batch.request == NOTHING or len(clusters) > 1:
            return NOTHING
        return (await self._commands.limits(clusters[0])).most(_request_of(batch))


def _kind_of(result: Result) -> complaints.Kind:
    text = f"{result.stderr}\n{result.text}"
    kind = complaints.classify(text)
    if result.status == _CANNOT_WRITE or result.status in _DID_NOT_END:
        return "passing" if kind == "passing" else "silence"  # sbatch itself sleeps and retries, until we end it
    is_from_wrapper = kind in ("silence", "passing") and not complaints.is_from_sbatch(text)
    return "unknown" if is_from_wrapper or not result.status else kind


def _receipt(result: Result, clusters: Clusters) -> Receipt | None:
    if result.status or not (ids := re.findall(r"^(\d+)(?:;(\S+))?$", result.text, re.M)):
        return None
    job_id, cluster = ids[-1]
    return Receipt(job_id, cluster or clusters[0])  # a wrapper may have chosen another


def _request_of(batch: Batch) -> Request:
    return Request(*(str(batch.placement.destination.params.get(name, "")) for name in Request.__struct_fields__))
