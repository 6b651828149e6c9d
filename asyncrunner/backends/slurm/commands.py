"""Slurm's tools, as calls. Each raises Unreachable unless it gets a real answer."""

import asyncio
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from shlex import quote

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.transport import Result, Transport
from asyncrunner.backends.slurm import complaints, configuration, limits, output
from asyncrunner.backends.slurm.configuration import Configuration
from asyncrunner.backends.slurm.limits import Limits
from asyncrunner.backends.slurm.output import Account
from asyncrunner.model.clock import Clock
from asyncrunner.model.portions import portions

# Inherited variables would silently override options. When we run inside a job ourselves, they describe that job.
BEFORE_SETUP = """
[ -z "$SLURM_JOB_ID" ] || unset TMPDIR {CUDA,ROCR,HIP}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
for name in ${!SBATCH_@} ${!SRUN_@} ${!SLURM_@} ${!SLURMD_@} ${!PMI_@} ${!PMIX_@}; do
    case $name in SLURM_CONF* | SLURM_JWT | SLURM_SACK* | PMIX_MCA_*) ;; *) unset "$name" ;; esac
done"""
# Variables that `setup` exports are obeyed, except these: they would hide jobs, and each call names its cluster.
_AFTER_SETUP = """_ar_clusters=${SBATCH_CLUSTERS:-$SLURM_CLUSTERS}
unset SBATCH_CLUSTERS SLURM_CLUSTERS ${!SQUEUE_@} ${!SACCT_@} ${!SCANCEL_@} ${!SCONTROL_@} ${!SINFO_@}
"""
_OURS_TO_SET = {"SBATCH_WAIT": "remove it", "SBATCH_ARRAY_INX": "list each task as a job"}
LIMITS_LAST = 60  # seconds
PLAIN = "SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0"  # epoch seconds, and ranges of tasks in full
_IDS_PER_CALL = 2000  # far below the 128 KiB that one argument may have


class NoAccounting(Exception):
    """The site has no accounting. This is not an outage."""


class Commands:
    """`cluster` is a name, or None for the one to which the host belongs."""

    def __init__(self, transport: Transport, clock: Clock, has_setup: bool) -> None:
        self._clock = clock
        self.transport = transport
        self._default_clusters: list[str | None] | None = None if has_setup else [None]
        self._limits: dict[str | None, tuple[float, Limits]] = {}

    async def default_clusters(self) -> list[str | None]:
        """The clusters that `setup` chooses. None is the cluster to which the host belongs."""
        if self._default_clusters is None:
            result = await self.run('echo "clusters=$_ar_clusters"; compgen -e SBATCH_')
            for name in sorted(_OURS_TO_SET.keys() & result.text.split()):
                raise Misconfigured(
                    f"the backend's `setup` exports {name}, which cannot be obeyed; {_OURS_TO_SET[name]}"
                )
            names = result.text.partition("\n")[0].removeprefix("clusters=")
            if names == "all":
                raise Misconfigured("the backend's `setup` chooses all clusters; name them in the param `clusters`")
            self._default_clusters = list(names.split(",")) if names else [None]
        return self._default_clusters

    async def default_cluster(self) -> str | None:
        return (await self.default_clusters())[0]

    async def configuration(self, cluster: str | None) -> Configuration:
        result = await self.run(f"{PLAIN} scontrol {on_cluster(cluster)} show config")
        # Where the cluster is unknown, sbatch is left to refuse the jobs.
        if result.status and complaints.classify(result.stderr) != "final":
            raise Unreachable(f"scontrol: {result.complaint}")
        return configuration.parse(result.text)

    async def limits(self, cluster: str | None) -> Limits:
        asked_at, known = self._limits.get(cluster, (0, None))
        if known is None or self._clock.monotonic() - asked_at > LIMITS_LAST:
            config = await self.configuration(cluster)
            questions = limits.questions(on_cluster(cluster), quote(config.name or ""))
            answers = await self.transport.run_each(questions, _AFTER_SETUP)
            known = Limits([answer.decode(errors="replace") for answer in answers], config.max_memory_mb)
            self._limits[cluster] = self._clock.monotonic(), known
        return known

    async def queue(self, cluster: str | None, name: str | None = None) -> list[str]:
        return (await self.whole_queue(cluster, name)).decode(errors="replace").split("\n")

    async def whole_queue(self, cluster: str | None, name: str | None = None) -> bytes:
        """The user's jobs, ended ones included: all that `scontrol show job` would tell, in one query.

        In a federation, the cluster that runs a job has one row for it, and each other cluster a REVOKED one.
        """
        command = f'squeue {on_cluster(cluster)} {_only(name)} --sibling --noheader --all --user="$UID" --states=all'
        result = await self.run(f"{PLAIN} {command} --Format={quote(output.QUEUE_FORMAT)}")
        # With -M, squeue can complain of a cluster and still exit 0.
        if result.status or (not result.stdout and re.search("error: ", result.stderr)):
            raise Unreachable(f"squeue: {result.complaint}")
        # Naming a cluster leaves its siblings out.
        return result.stdout + (
            await self.whole_queue(None, name) if cluster and b"|REVOKED|" in result.stdout else b""
        )

    async def accounts(
        self, cluster: str | None, ids: Collection[str], keys: dict[str, str], arrays: Collection[str]
    ) -> dict[tuple[str, int], Account]:
        """Asked by id, which sets no window of time: without one, sacct starts at midnight. Raises NoAccounting."""
        command = f"{PLAIN} sacct {on_cluster(cluster)} --federation --noheader --parsable2 --noconvert"
        command += f" --format={output.ACCOUNT_FORMAT}"
        result = await self.run(" && ".join(f"{command} --jobs={','.join(some)}" for some in chunks(ids)))
        check_sacct(result)
        return await asyncio.to_thread(output.parse_accounts, result.text, keys, arrays)

    async def release(self, cluster: str | None, job_id: str) -> Result:
        return await self.run(f"scontrol {on_cluster(cluster)} release {job_id}")

    async def exclude(self, cluster: str | None, job_id: str, nodes: str) -> None:
        """Slurm complains of an array's tasks that have started, and changes the others."""
        result = await self.run(f"scontrol {on_cluster(cluster)} update JobId={job_id} ExcNodeList={quote(nodes)}")
        if result.status and complaints.classify(result.stderr) in ("silence", "passing"):
            raise Unreachable(f"scontrol: {result.complaint}")

    async def cancel(self, cluster: str | None, ids: Collection[str], name: str | None) -> None:
        """With `name`, only jobs so named."""
        command = f"scancel {on_cluster(cluster)} {_only(name)}"
        result = await self.run(" && ".join(f"{command} {shlex.join(some)}" for some in chunks(ids)))
        if result.status and not re.search("already completing|Invalid job id", result.stderr):
            raise Unreachable(f"scancel: {result.complaint}")

    async def prolog_trouble(self, cluster: str | None, nodes: str) -> str | None:
        """The reason for which one of the nodes is drained, if that is a failed prolog."""
        result = await self.run(f"sinfo {on_cluster(cluster)} --all --noheader --nodes={quote(nodes)} --format=%E")
        return next((line.strip() for line in result.text.splitlines() if "prolog" in line.lower()), None)

    async def run_squeue(self, command: str) -> Result:
        """Raises Misconfigured if squeue is not installed, since `prepare` may not have checked that."""
        result = await self.run(command)
        if result.status == 127:
            raise workdir.not_installed("Slurm", self.transport.where)
        if result.status:
            raise Unreachable(f"squeue: {result.complaint}")
        return result

    async def run(self, command: str, *before: str) -> Result:
        return await self.transport.run(command, _AFTER_SETUP, *before)


def check_sacct(result: Result) -> None:
    """Raises NoAccounting or Unreachable, unless sacct has answered."""
    if result.status == 127 or "accounting storage is disabled" in result.stderr:
        raise NoAccounting
    if result.status or (not result.stdout and "error: " in result.stderr):
        raise Unreachable(f"accounting: {result.complaint}")


def _only(name: str | None) -> str:
    return f"--name={quote(name)}" if name and "," not in name else ""  # with a comma, it would be two names


def on_cluster(cluster: str | None) -> str:
    return f"--clusters={quote(cluster)}" if cluster else ""


def chunks(ids: Iterable[str]) -> Iterator[tuple[str, ...]]:
    return portions(ids, _IDS_PER_CALL)
