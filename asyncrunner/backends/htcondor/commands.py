"""HTCondor's tools, as calls. Each raises Unreachable unless it gets a real answer."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from posixpath import dirname
from shlex import quote

from asyncrunner.backends import workdir
from asyncrunner.backends.base import Busy, Refusal, Unreachable
from asyncrunner.backends.exit_record import ExitRecord
from asyncrunner.backends.htcondor import ads
from asyncrunner.backends.htcondor.ads import Ad
from asyncrunner.backends.transport import Result, Transport
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch

MOST_READ = 8 * 2**20  # bytes of an event log in one poll
HISTORY_DEPTH = 200_000  # jobs: a search for one that is not there reads them all, at some 20,000 a second

_PASSING = re.compile(r"MAX_JOBS_|too many jobs|Failed to create (cluster|proc)", re.I)
_SILENCE = re.compile(
    r"Can't find address|Failed to connect|SECMAN|AUTHENTICATE|CEDAR|timed? ?out|communication|"
    r"Failed to (set|commit)[^\n]*\s*$",  # with no reason after it, the connection broke
    re.I,
)
_NOTHING_MATCHED = re.compile(r"Couldn't find/|There are no jobs|not found|already marked|already completed")


class Commands:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def setting(self, name: str, default: int) -> int:
        text = (await self._transport.run(f"condor_config_val {name}")).text.strip()
        return max(1, int(text)) if text.isdecimal() else default

    async def submit(
        self, batch: Batch, files: Mapping[str, str], links: str, description: str, log: str
    ) -> tuple[str, int]:
        """The cluster's id, and the offset in `log` before which it has no event."""
        end = secrets.token_hex(16)
        lines = [
            workdir.writing(batch.folder, files),
            links,
            # Some versions run a job with no log if its folder is missing.
            f'mkdir -p {quote(dirname(log))} && : >>{quote(log)} && echo "offset $(wc -c <{quote(log)})" || exit',
            # It waits for ever on a frozen schedd. Once it is dead, its transaction is whole or void.
            f"timeout -s KILL {self._transport.timeout * 0.8:.1f} condor_submit -terse - <<'{end}'\n{description}{end}",
        ]
        result = await self._transport.run("\n".join(lines))
        offset, cluster = re.search(r"^offset +(\d+)", result.text), re.search(r"^(\d+)\.0 - ", result.text, re.M)
        if result.status == 0 and offset and cluster:
            return cluster[1], int(offset[1])
        is_passing = _PASSING.search(result.stderr)
        if result.status != 1 or "ERROR" not in result.stderr or (_SILENCE.search(result.stderr) and not is_passing):
            raise Unreachable(f"could not submit: {_gist(result)}")
        await self._transport.run(workdir.tidying(batch.folder))
        message = re.sub(r"ERROR: (Failed to commit job submission into the queue\.; )?", "", result.complaint)
        raise Busy(message) if is_passing else Refusal("condor_submit", message)

    async def queue(self, selection: str, attributes: Sequence[str] = ads.ATTRIBUTES) -> list[Ad]:
        command = f"condor_q {selection} -json -attributes {','.join(attributes)}"
        return self._ads("condor_q", await self._transport.run(command))

    async def history(self, constraint: str, most: int | None, attributes: Sequence[str] = ads.ATTRIBUTES) -> list[Ad]:
        """Newest first."""
        bounds = f"-scanlimit {HISTORY_DEPTH} {f'-match {most}' if most else ''}"
        command = f"condor_history -constraint {quote(constraint)} {bounds} -json -attributes {','.join(attributes)}"
        result = await self._transport.run(command)
        if result.status and re.search("history file|HISTORY", result.stderr):  # the site keeps none
            return []
        return self._ads("condor_history", result)

    async def act(self, tool: str, constraint: str) -> None:
        """Release or remove. It is no fault if no job matches."""
        result = await self._transport.run(f"{tool} -constraint {quote(constraint)}")
        if result.status and (_SILENCE.search(result.stderr) or not _NOTHING_MATCHED.search(result.stderr)):
            raise Unreachable(f"{tool}: {_gist(result)}")

    async def read_logs(self, offsets: Mapping[str, int]) -> tuple[dict[str, bytes], int]:
        """What each event log has from its offset on, and the host's seconds east of UTC."""
        tails = [f"tail -c +{offset + 1} {quote(path)} | head -c {MOST_READ}" for path, offset in offsets.items()]
        *texts, zone = await self._transport.run_each([*tails, "date +%z"])
        match = re.match(rb"([-+])(\d\d)(\d\d)", zone)
        east = (int(match[2]) * 3600 + int(match[3]) * 60) * (-1 if match[1] == b"-" else 1) if match else 0
        return dict(zip(offsets, texts, strict=True)), east

    async def records(self, batch: Batch, indices: Collection[int]) -> dict[int, ExitRecord]:
        return await workdir.exit_records(self._transport, batch.folder, indices)

    async def machines(self) -> list[Resources]:
        """The sizes of the pool's slots. None is known if the collector does not answer."""
        result = await self._transport.run(
            "condor_status -af TotalSlotCpus TotalSlotMemory TotalSlotDisk TotalSlotGPUs | sort -u"
        )
        rows = [[_whole(word) for word in line.split()] for line in result.text.splitlines()]
        return [Resources(cores=r[0], memory_mb=r[1], disk_mb=r[2] // 1024, gpus=r[3]) for r in rows if len(r) == 4]

    def _ads(self, tool: str, result: Result) -> list[Ad]:
        if result.status == 127:
            raise workdir.not_installed("HTCondor", self._transport.where)
        if result.status:
            raise Unreachable(f"{tool}: {_gist(result)}")
        try:
            return ads.parse(result.text)
        except (ValueError, TypeError):
            raise Unreachable(f"{tool} gave an answer that is not JSON: {result.text[:200]!r}") from None


def _whole(word: str) -> int:
    return int(float(word)) if re.fullmatch(r"\d+(\.\d+)?([eE]\+?\d\d?)?", word) else 0


def _gist(result: Result) -> str:
    if result.status == 128 + 9:
        return "the schedd did not answer in time"
    return result.complaint.partition("; Extra Info")[0]
