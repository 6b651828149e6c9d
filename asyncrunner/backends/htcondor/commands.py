"""HTCondor's tools, as calls. Each raises Unreachable unless it gets a real answer."""

import re
from collections.abc import Mapping, Sequence
from posixpath import dirname
from shlex import quote

from asyncrunner.backends.base import Busy, Rejected, Unreachable
from asyncrunner.backends.htcondor import ads
from asyncrunner.backends.htcondor.ads import Ad
from asyncrunner.backends.shell import workdir
from asyncrunner.backends.shell.transport import Result, Transport
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch

MOST_READ = 8 * 2**20  # bytes of an event log in one poll
HISTORY_DEPTH = 200_000  # jobs: a search for one that is not there reads them all, at some 20,000 a second

# Such variables override HTCondor's config. Inside a job they are that job's, and may name its node's pool or schedd.
FORGET_OUTER_JOB = '[ -z "$_CONDOR_JOB_AD" ] || unset ${!_CONDOR_@} ${!_condor_@} CONDOR_INHERIT CONDOR_PRIVATE_INHERIT'

_FILES_WRITTEN = "asyncrunner-files-written\n"
_KILLED = 128 + 9
_PASSING = re.compile(r"MAX_JOBS_|too many jobs|Failed to create (cluster|proc)", re.I)
# HTCondor's exact words, since a site's reason for a refusal may well speak of timeouts or authentication.
_SILENCE = re.compile(
    r"Can't find address|cannot get address|unknown host|Failed to connect to|Failed to fetch ads|"
    r"(SECMAN|AUTHENTICATE|CEDAR):\d|Failed to (set|commit)[^\n]*\s*$"  # with no reason after it, the connection broke
)
_NOTHING_MATCHED = re.compile(r"Couldn't find/|There are no jobs|Job \S+ not found|already marked|already completed")


class Commands:
    """`schedd` is a name, or None for the default one."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    async def setting(self, name: str, default: int) -> int:
        text = (await self.transport.run(f"condor_config_val {name}")).text.strip()
        return max(1, int(text)) if text.isdecimal() else default

    async def is_set(self, name: str) -> bool:
        return (await self.transport.run(f"condor_config_val {name}")).text.strip().lower() == "true"

    async def submit(self, batch: Batch, files: Mapping[str, str], links: str, description: str, log: str) -> str:
        """The cluster's id. Raises Busy, or Rejected for any other answer, though a wrapper may have submitted it."""
        preparation = [
            *workdir.writing(batch.folder, files),
            links,
            # Some versions run a job with no log if its folder is missing.
            f"mkdir -p {quote(dirname(log))} && : >>{quote(log)} || exit",
        ]
        result = await self._condor_submit(preparation, "-terse", description)
        if result.status == 0 and (cluster := re.search(r"^(\d+)\.0 - ", result.text, re.M)):
            return cluster[1]
        raise _failure_to_submit(result)

    async def dry_run(self, batch: Batch, files: Mapping[str, str], description: str) -> None:
        """Raises Busy or Rejected."""
        first_cwd = quote(f"{batch.folder}/0.cwd")
        preparation = [*workdir.writing(batch.folder, files), f"ln -s . {first_cwd}"]
        try:
            result = await self._condor_submit(preparation, "-dry-run /dev/null", description)
        finally:
            await self.tidy(batch)
        if result.status:
            raise _failure_to_submit(result)

    async def tidy(self, batch: Batch) -> None:
        await self.transport.run(workdir.tidying(batch.folder))

    async def _condor_submit(self, preparation: list[str], options: str, description: str) -> Result:
        # condor_submit hangs on a frozen schedd. Killing it is safe: its transaction is all or nothing.
        command = f"timeout -s KILL {self.transport.timeout * 0.8:.1f} condor_submit {options} -"
        result = await self.transport.run(command, *preparation, f"printf {quote(_FILES_WRITTEN)}", stdin=description)
        _, was_run, output = result.stdout.partition(_FILES_WRITTEN.encode())
        if not was_run:
            raise Unreachable(f"could not submit: {result.complaint}")
        if result.status == 127 and result.stderr.startswith("timeout:"):
            raise workdir.not_installed("HTCondor", self.transport.where)
        return Result(result.status, output, result.stderr)

    async def first_event(self, log: str, cluster: str) -> int:
        """The offset before which `log` has no event with this cluster id, from any schedd."""
        result = await self.transport.run(f"LC_ALL=C grep -ab -m 1 '^000 (0*{cluster}\\.' {quote(log)}")
        offset = result.text.partition(":")[0]
        return int(offset) if offset.isdecimal() else 0

    async def schedds(self) -> list[str]:
        """The names of the pool's schedds."""
        result = await self.transport.run("condor_status -schedd -af Name")
        if result.status:
            raise Unreachable(f"condor_status: {_gist(result)}")
        return result.text.split()

    async def queue(self, schedd: str | None, selection: str, attributes: Sequence[str] = ads.ATTRIBUTES) -> list[Ad]:
        tool = _at(schedd, "condor_q")
        return self._ads(tool, await self.transport.run(f"{tool} {selection} -json -attributes {','.join(attributes)}"))

    async def history(
        self, schedd: str | None, constraint: str, most: int | None, attributes: Sequence[str] = ads.ATTRIBUTES
    ) -> list[Ad]:
        """Newest first."""
        tool, bounds = _at(schedd, "condor_history"), f"-scanlimit {HISTORY_DEPTH} {f'-match {most}' if most else ''}"
        command = f"{tool} -constraint {quote(constraint)} {bounds} -json -attributes {','.join(attributes)}"
        result = await self.transport.run(command)
        if schedd and "history has been disabled" in result.stderr:  # for remote callers, and -name makes us one
            return [ad for ad in await self.history(None, constraint, most, attributes) if ad.schedd == schedd]
        if result.status and re.search("history file|HISTORY", result.stderr):  # the site keeps none
            return []
        return self._ads(tool, result)

    async def release(self, schedd: str | None, constraint: str) -> str | None:
        """None on success, or else the tool's message, which is much the same for no match and no permission."""
        tool = _at(schedd, "condor_release")
        result = await self.transport.run(f"{tool} -constraint {quote(constraint)}")
        if result.status and _SILENCE.search(result.stderr) and '"DENIED"' not in result.stderr:
            raise Unreachable(f"{tool}: {_gist(result)}")
        return None if result.status == 0 and "have been released" in result.text else result.all_words

    async def remove(self, schedd: str | None, constraint: str) -> None:
        """It is no error if no job matches."""
        tool = _at(schedd, "condor_rm")
        result = await self.transport.run(f"{tool} -constraint {quote(constraint)}")
        if result.status and (_SILENCE.search(result.stderr) or not _NOTHING_MATCHED.search(result.stderr)):
            raise Unreachable(f"{tool}: {result.all_words}")

    async def edit(self, schedd: str | None, constraint: str, name: str, value: str) -> None:
        """It is no error if no job matches."""
        tool = _at(schedd, "condor_qedit")
        result = await self.transport.run(f"{tool} -constraint {quote(constraint)} {name} {quote(value)}")
        if result.status and _SILENCE.search(result.stderr):
            raise Unreachable(f"{tool}: {result.all_words}")

    async def read_logs(self, offsets: Mapping[str, int]) -> tuple[dict[str, bytes], int]:
        """What each event log has from its offset on, and the host's seconds east of UTC."""
        tails = [f"tail -c +{offset + 1} {quote(path)} | head -c {MOST_READ}" for path, offset in offsets.items()]
        *texts, zone = await self.transport.run_each([*tails, "date +%z"])
        match = re.match(rb"([-+])(\d\d)(\d\d)", zone)
        east = (int(match[2]) * 3600 + int(match[3]) * 60) * (-1 if match[1] == b"-" else 1) if match else 0
        return dict(zip(offsets, texts, strict=True)), east

    async def machines(self, constraint: str = "true") -> list[Resources]:
        """The sizes of the pool's slots. Empty if the collector does not answer."""
        sizes = "TotalSlotCpus TotalSlotMemory TotalSlotDisk TotalSlotGPUs"
        result = await self.transport.run(f"condor_status -constraint {quote(constraint)} -af {sizes} | sort -u")
        rows = [[_whole(word) for word in line.split()] for line in result.text.splitlines()]
        return [Resources(cores=r[0], memory_mb=r[1], disk_mb=r[2] // 1024, gpus=r[3]) for r in rows if len(r) == 4]

    def _ads(self, tool: str, result: Result) -> list[Ad]:
        if result.status == 127:
            raise workdir.not_installed("HTCondor", self.transport.where)
        if result.status or "Failed to fetch ads" in result.stderr:
            raise Unreachable(f"{tool}: {_gist(result)}")
        try:
            return ads.parse(result.text)
        except (ValueError, TypeError):
            raise Unreachable(f"{tool} gave an answer that is not JSON: {result.text[:200]!r}") from None


def _whole(word: str) -> int:
    return int(float(word)) if re.fullmatch(r"\d+(\.\d+)?([eE]\+?\d\d?)?", word) else 0


def _at(schedd: str | None, tool: str) -> str:
    return f"{tool} -name {quote(schedd)}" if schedd else tool


def _failure_to_submit(result: Result) -> Busy | Rejected | Unreachable:
    said = result.all_words
    message = re.sub(r"ERROR: (Failed to commit job submission into the queue\.; )?|; Dry-Run job\(s\)\.*", "", said)
    if _PASSING.search(said):
        return Busy(message)
    if result.status == _KILLED or _SILENCE.search(result.stderr) or _SILENCE.search(result.text):
        return Unreachable(f"could not submit: {_gist(result) if result.status == _KILLED else said}")
    return Rejected("condor_submit", message)


def _gist(result: Result) -> str:
    if result.status == _KILLED:
        return "the schedd did not answer in time"
    return result.complaint.partition("; Extra Info")[0]
