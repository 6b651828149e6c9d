"""The user's recent Slurm jobs, and what Slurm has kept of how each was submitted."""

import logging
import posixpath
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.backends.base import Ended, Foreign, ForeignJob
from asyncrunner.backends.shell.rescue import ShellRescue
from asyncrunner.backends.slurm import output
from asyncrunner.backends.slurm.commands import Commands, NoAccounting, check_sacct, chunks, on_cluster
from asyncrunner.backends.slurm.options import NAME_PREFIX
from asyncrunner.model.portions import portions
from asyncrunner.model.records import Submission
from asyncrunner.model.script import MAX_SCRIPT

_KEY = r"\d{8}-[0-9a-f]{12}"
_STORED_SCRIPT = re.compile(rb"Batch Script for \S+\n-+\n(#!.*)\n", re.S)
_SCRIPTS_AT_ONCE = 25
_MOST_WORDS = 40  # of a line, among which its script is looked for
# Slurm 22.05 stores a short job's end a few seconds before its line.
_NO_LINE = (
    "accounting does not have its sbatch line, so its options and arguments are unknown; "
    "if it was submitted only just now, try again in a minute"
)


class _Row(Struct):
    """What squeue or sacct shows of a job, or of any one task of an array."""

    folder: str
    name: str
    command: str  # in the queue the script's path, and in accounting the sbatch line


class SlurmRescue(ShellRescue):
    def __init__(self, commands: Commands, foreign: Foreign) -> None:
        super().__init__(commands.transport)
        self._commands = commands
        self._foreign = foreign

    async def recent(self, since: float, now: float) -> list[ForeignJob]:
        queued = await self._queued()
        try:  # relative, since the host may be in another time zone
            accounted = await self._accounted(f'--user="$UID" --starttime=now-{max(0, now - since) + 60:.0f}')
            accounted |= await self._accounted_by_id(queued.keys() - accounted.keys())  # held, or waiting for others
        except NoAccounting:
            accounted = {}
            logging.getLogger("asyncrunner").warning("without accounting, only jobs that are still in squeue are known")
        rows = queued | accounted
        ids = sorted((job_id for job_id, row in rows.items() if not _is_ours(row.name, row.folder)), key=int)
        found = await self._foreign.look_up(ids) if ids else {}
        return [
            replace(job, command=accounted[job_id].command or job.command) if job_id in accounted else job
            for job_id in ids
            for job in found[job_id]
            if not isinstance(job.seen, Ended) or (job.seen.outcome.ended_at or now) >= since
        ]

    async def submissions(self, jobs: Sequence[ForeignJob]) -> list[Submission]:
        arrays = {_array_id(job): job for job in jobs}
        queued, accounted = await self._queued(), dict[str, _Row]()
        with suppress(NoAccounting):
            accounted = await self._accounted_by_id(arrays)
        found = {
            job_id: _submission(job, queued.get(job_id), accounted.get(job_id), self._transport.is_here)
            for job_id, job in arrays.items()
        }
        usable = {job_id: arrays[job_id] for job_id, each in found.items() if not each.problem}
        paths = {job_id: _candidates(job, found[job_id]) for job_id, job in usable.items()}
        files = await self._files((path for each in paths.values() for path in each), MAX_SCRIPT + 1)
        for job_id, answer in (await self._scripts(usable, queued)).items():
            own_files = {path: files[path] for path in paths[job_id] if path in files}
            found[job_id] = _with_script(replace(found[job_id], files=own_files), answer)
        rescuers = await self._rescuers(jobs)
        return [replace(found[_array_id(job)], rescued_by=by) for job, by in zip(jobs, rescuers, strict=True)]

    async def _scripts(self, jobs: dict[str, ForeignJob], queued: dict[str, _Row]) -> dict[str, bytes]:
        """Each job's script, from the controller or else from accounting."""
        on, answers = await self._on_cluster(), list[bytes]()
        commands = [
            (f"scontrol {on} write batch_script {job_id} - || " if job_id in queued else "")
            + f"sacct {on} --batch-script --jobs={job.id}"
            for job_id, job in jobs.items()
        ]
        for some in portions(commands, _SCRIPTS_AT_ONCE):
            answers += await self._transport.run_each(some)
        return dict(zip(jobs, answers, strict=True))

    async def _queued(self) -> dict[str, _Row]:
        gap = f"x{secrets.token_hex(8)}"
        fields = ",".join(f"{field}:{gap}" for field in ("ArrayJobID", "WorkDir", "Name", "Command"))
        result = await self._commands.run_squeue(
            f'squeue {await self._on_cluster()} --noheader --all --states=all --user="$UID" --Format={fields}'
        )
        return _rows(re.sub(r"\ACLUSTER: .*\n", "", result.text), gap)

    async def _accounted_by_id(self, ids: Iterable[str]) -> dict[str, _Row]:
        rows: dict[str, _Row] = {}
        for some in chunks(ids):
            rows |= await self._accounted(f'--user="$UID" --jobs={",".join(some)}')
        return rows

    async def _accounted(self, selection: str) -> dict[str, _Row]:
        """Raises NoAccounting. Before Slurm 21.08 there is no SubmitLine, and an empty field stands in."""
        gap = secrets.token_hex(8)
        command = f"sacct {await self._on_cluster()} --federation --noheader --allocations --parsable --delimiter={gap}"
        for last in ("SubmitLine", "BlockID"):
            result = await self._commands.run(f"{command} {selection} --format=JobID,WorkDir,JobName,{last}")
            if "Invalid field" not in result.stderr:
                break
        check_sacct(result)
        return _rows(result.text, gap)

    async def _on_cluster(self) -> str:
        return on_cluster(await self._commands.default_cluster())


def _rows(text: str, gap: str) -> dict[str, _Row]:
    rows: dict[str, _Row] = {}
    for record in text.split(f"{gap}\n"):
        label, *fields = record.split(gap)
        if len(fields) == 3 and (job_id := output.with_own_ids(label).partition("_")[0]).isdecimal():
            row = _Row(*("" if field == "(null)" else field for field in fields))
            if row.command or job_id not in rows:
                rows[job_id] = row
    return rows


def _array_id(job: ForeignJob) -> str:
    return job.id.partition("_")[0]


def _is_ours(name: str, folder: str) -> bool:
    return bool(re.search(rf"{NAME_PREFIX}{_KEY}(-\w+)?$", name) or re.search(rf"/{_KEY}$", folder))


def _submission(job: ForeignJob, queued: _Row | None, accounted: _Row | None, is_here: bool) -> Submission:
    if _is_ours(job.name or "", job.folder or ""):
        return Submission(problem="asyncrunner submitted it; use `asyncrunner retry` in its state folder")
    if not (queued or accounted):
        return Submission(problem="it is another user's")
    if not (accounted and accounted.command):
        return Submission(problem=_NO_LINE)
    path = _without_arguments(queued.command, accounted.command) if queued else ""
    return Submission(is_here=is_here, line=accounted.command, path=path or None)


def _without_arguments(command: str, line: str) -> str:
    """Older versions of squeue print the script's arguments after its path."""
    words = line.split(" ")
    for place, word in enumerate(words[1:_MOST_WORDS], 2):
        arguments = "".join(f" {each}" for each in words[place:])
        if f"/{command}".endswith(f"/{posixpath.basename(word)}{arguments}"):
            return command.removesuffix(arguments)
    return command


def _with_script(submission: Submission, answer: bytes) -> Submission:
    if answer.startswith(b"#!"):
        return replace(submission, script=answer, script_from="controller")
    if (match := _STORED_SCRIPT.fullmatch(answer)) and b"\nBatch Script for " not in answer:
        return replace(submission, script=match[1], script_from="accounting")
    return submission


def _candidates(job: ForeignJob, submission: Submission) -> list[str]:
    """The paths that may be the script: every word of the sbatch line that is not an option."""
    words = [word for word in submission.line.split(" ")[1:] if word and not word.startswith("-")][:_MOST_WORDS]
    return [posixpath.join(job.folder or "/", word) for word in filter(None, (submission.path, *words))]
