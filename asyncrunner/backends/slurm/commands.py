"""Slurm's tools, as calls. Each raises Unreachable unless it gets a real answer."""

import asyncio
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from shlex import quote

from asyncrunner.backends import script, workdir
from asyncrunner.backends.base import Busy, Receipt, Refusal, Unreachable
from asyncrunner.backends.script import ExitRecord
from asyncrunner.backends.slurm import options, output
from asyncrunner.backends.slurm.output import Account
from asyncrunner.backends.transport import Result, Transport
from asyncrunner.model.state import Batch

# These variables silently override options and hide jobs, and SLURM_* leak in when we run inside a job ourselves.
PRELUDE = """
for name in ${!SBATCH_@} ${!SQUEUE_@} ${!SACCT_@} ${!SCANCEL_@} ${!SCONTROL_@} ${!SLURM_@}; do
    case $name in SLURM_CONF* | SLURM_JWT | SLURM_SACK*) ;; *) unset "$name" ;; esac
done
"""
PLAIN = "SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0"  # epoch seconds, and ranges of tasks in full
_IDS_PER_CALL = 2000  # far below the 128 KiB that one argument may have


class NoAccounting(Exception):
    pass


class Commands:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.sampling_s = output.sampling_interval("")

    async def batch_limit(self, cluster: str | None) -> int:
        result = await self.run(f"scontrol {_on(cluster)} show config")
        # Where the cluster is unknown, sbatch is left to refuse the jobs.
        if result.status and output.classify_failure(result.stderr) != "final":
            raise Unreachable(f"scontrol: {result.complaint}")
        self.sampling_s = output.sampling_interval(result.text)
        return output.batch_limit(result.text)

    async def uptime(self, cluster: str | None) -> float:
        """The controller's, in seconds."""
        result = await self.run(f"{PLAIN} scontrol {_on(cluster)} show config")
        if result.status:
            raise Unreachable(f"scontrol: {result.complaint}")
        return output.uptime(result.text)

    async def submit(self, batch: Batch, files: Mapping[str, str]) -> Receipt:
        # On a full queue sbatch retries for minutes; ending it first lets us hear why.
        sbatch = shlex.join(
            ["timeout", f"{self._transport.timeout * 0.6:.1f}", "sbatch", *options.sbatch_options(batch)]
        )
        path = quote(f"{batch.folder}/{script.SCRIPT_FILE}")
        result = await self.run(f"{workdir.writing(batch.folder, files)}\n{sbatch} {path}")
        if result.status == 0 and (ids := re.findall(r"^(\d+)(?:;(\S+))?$", result.text, re.M)):
            job_id, cluster = ids[-1]
            return Receipt(job_id, cluster if cluster and "clusters" in batch.placement.terms.params else None)
        kind = output.classify_failure(result.stderr) if result.status else "silence"
        if kind == "silence":
            raise Unreachable(f"could not submit: {result.complaint}")
        await self.run(workdir.tidying(batch.folder))
        message = re.sub(r"sbatch: (error: )?(Batch job submission failed: )?", "", result.complaint)
        raise Busy(message) if kind == "passing" else Refusal("sbatch", message)

    async def queue(self, cluster: str | None, name: str) -> list[str]:
        return (await self.whole_queue(cluster, name)).decode(errors="replace").split("\n")

    async def whole_queue(self, cluster: str | None, name: str | None = None) -> bytes:
        """The user's jobs, ended ones included: all that `scontrol show job` would tell, in one query."""
        only = f"--name={name}" if name else ""
        command = f'squeue {_on(cluster)} {only} --noheader --all --user="$UID" --states=all'
        result = await self.run(f"{PLAIN} {command} --Format={quote(output.QUEUE_FORMAT)}")
        # With -M, squeue can complain of a cluster and still exit 0.
        if result.status or (not result.stdout and re.search("error: ", result.stderr)):
            raise Unreachable(f"squeue: {result.complaint}")
        return result.stdout

    async def accounts(
        self, cluster: str | None, ids: Collection[str], keys: dict[str, str], arrays: Collection[str]
    ) -> dict[tuple[str, int], Account]:
        """Asked by id, which sets no window of time: without one, sacct starts at midnight. Raises NoAccounting."""
        command = f"{PLAIN} sacct {_on(cluster)} --noheader --parsable2 --noconvert --format={output.ACCOUNT_FORMAT}"
        result = await self.run(" && ".join(f"{command} --jobs={','.join(some)}" for some in chunks(ids)))
        if result.status == 127 or "accounting storage is disabled" in result.stderr:
            raise NoAccounting
        if result.status or (not result.stdout and "error: " in result.stderr):
            raise Unreachable(f"accounting: {result.complaint}")
        return await asyncio.to_thread(output.parse_accounts, result.text, keys, arrays)

    async def records(self, batch: Batch, indices: Collection[int]) -> dict[int, ExitRecord]:
        return await workdir.exit_records(self._transport, batch.folder, indices)

    async def release(self, cluster: str | None, job_id: str) -> Result:
        return await self.run(f"scontrol {_on(cluster)} release {job_id}")

    async def cancel(self, cluster: str | None, ids: Collection[str], name: str | None) -> None:
        """With `name`, only jobs so named."""
        command = f"scancel {_on(cluster)} {f'--name={name}' if name else ''}"
        result = await self.run(" && ".join(f"{command} {shlex.join(some)}" for some in chunks(ids)))
        if result.status and not re.search("already completing|Invalid job id", result.stderr):
            raise Unreachable(f"scancel: {result.complaint}")

    async def node_range(self, cluster: str | None, partition: str) -> range | None:
        """How many nodes a job in the partition may have, counting those that are down."""
        result = await self.run(f"scontrol {_on(cluster)} --oneliner show partition {quote(partition)}")
        limits = {key: int(n) for key, n in re.findall(r"\b(MinNodes|MaxNodes|TotalNodes)=(\d+)", result.text)}
        if result.status or "TotalNodes" not in limits:
            return None
        return range(limits.get("MinNodes", 0), min(limits["TotalNodes"], limits.get("MaxNodes", 2**31)) + 1)

    async def run(self, commands: str) -> Result:
        return await self._transport.run(PRELUDE + commands)


def _on(cluster: str | None) -> str:
    return f"--clusters={quote(cluster)}" if cluster else ""


def chunks(ids: Iterable[str]) -> list[list[str]]:
    listed = list(ids)
    return [listed[start : start + _IDS_PER_CALL] for start in range(0, len(listed), _IDS_PER_CALL)]
