"""Slurm jobs that were submitted by other means: the queue while it has them, accounting after that."""

import posixpath
import re
import secrets
import shlex
from collections.abc import Collection
from shlex import quote
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.backends.base import Ended, ForeignJob, Queued, Running, Unreachable
from asyncrunner.backends.shell.exit_record import NO_RECORD
from asyncrunner.backends.slurm import output, pending, verdict
from asyncrunner.backends.slurm.commands import PLAIN, Commands, NoAccounting, chunks, on_cluster
from asyncrunner.backends.slurm.output import Account, QueueRow
from asyncrunner.backends.slurm.rescue import SlurmRescue
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import refusal

# As sacct takes them: a job, its task or its heterogeneous component, and perhaps a step, which stands for the job.
_ID = re.compile(
    r"(\d{1,10})(?:_(\d{1,10}|\[\d{1,6}(?:[-,:%]\d{1,6})*\])|\+(\d{1,3}))?(?:\.(?:[\d+]+|batch|extern|interactive))?"
)
_QUEUE_DETAILS = ("JobID", "SubmitTime", "UserName", "WorkDir", "Name", "Command", "STDOUT", "STDERR")
_ACCOUNT_DETAILS = "JobID,JobIDRaw,Submit,User,WorkDir,JobName"
_BY_AGE = (",SubmitLine,StdOut,StdErr", ",SubmitLine", "")  # fields of Slurm 24.05, and of 21.08
_PLACEHOLDER = re.compile(r"%(\d*)([%AajJNnstux])")

Key = tuple[str, int]  # the job's or array's id, and the task
Id = tuple[str, int | None]  # the same, where a task of None means all tasks


class _Details(Struct):
    """What is needed to find a job's logs."""

    is_task: bool
    raw_id: str
    submitted: str
    user: str
    folder: str
    name: str
    command: str = ""
    stdout: str = ""
    stderr: str = ""
    or_else: "_Details | None" = None


class SlurmForeign:
    """Looks up and cancels jobs by the ids that users give."""

    def __init__(self, commands: Commands, poll_interval: float) -> None:
        self.poll_interval = poll_interval
        self._commands = commands
        self._optional_fields = list(_BY_AGE)
        self.rescue = SlurmRescue(commands, self)

    async def look_up(self, ids: Collection[str]) -> dict[str, list[ForeignJob]]:
        asked = {each: _parse_ids(each) for each in ids}
        found = await self._look_up({part for parts in asked.values() for part in parts})
        # Each task of an array also has an id of its own, which is its $SLURM_JOB_ID.
        unknown = [job_id for (job_id, task), members in found.items() if task is None and not members]
        components = {each: asked[each][0][0] for each in ids if re.match(r"\d+\+0*[1-9]", each)}
        labels = await self._labels([*unknown, *components.values()])
        if tasks := {own: _parse_ids(labels[own])[0] for own in unknown if "_" in labels.get(own, "")}:
            of_tasks = await self._look_up(set(tasks.values()))
            found |= {(own, None): of_tasks[task] for own, task in tasks.items()}
        for each, own in components.items():
            if labels.get(own) != each.partition(".")[0]:  # that id belongs to some other job
                asked[each] = []
        return {each: [member for part in parts for member in found[part]] for each, parts in asked.items()}

    async def cancel(self, ids: Collection[str]) -> None:
        await self._commands.cancel(await self._commands.default_cluster(), ids, None)

    async def _labels(self, ids: list[str]) -> dict[str, str]:
        """Labels such as `12_3` and `12+1`, for those ids that are array tasks or heterogeneous components."""
        on, lines = on_cluster(await self._commands.default_cluster()), []
        for some in chunks(ids):
            jobs = f"--jobs={','.join([*some, some[0]])}"
            lines.append(f"squeue {on} --noheader --all --states=all --format='%A|%i' {jobs}")
            lines.append(f"sacct {on} --noheader --allocations --parsable2 --format=JobIDRaw,JobID {jobs}")
        text = (await self._commands.run("\n".join(lines))).text if ids else ""
        return dict(re.findall(r"^(\d+)\|(\d+[_+]\d+)$", text, re.M))

    async def _look_up(self, asked: set[Id]) -> dict[Id, list[ForeignJob]]:
        arrays = {job_id for job_id, _ in asked}
        rows, details = await self._queue(arrays)
        in_queue = {job_id for job_id, _ in rows}
        accounts: dict[Key, Account] = {}
        try:
            with_tasks = {job_id for (job_id, _), each in details.items() if each.is_task}
            accounts = await self._commands.accounts(
                await self._commands.default_cluster(), arrays, dict.fromkeys(arrays, ""), with_tasks
            )
            if forgotten := {job_id for job_id, _ in accounts.keys() - rows.keys()}:
                details = await self._accounted(forgotten, details.keys()) | details
        except NoAccounting:
            pass
        except Unreachable:
            if not all(job_id in in_queue if task is None else (job_id, task) in rows for job_id, task in asked):
                raise
        by_array: dict[str, dict[int, ForeignJob]] = {job_id: {} for job_id in arrays}
        doubtful: dict[Key, tuple[ForeignJob, ForeignJob]] = {}
        for key in sorted(details):
            row, account = rows.get(key), accounts.get(key)
            if key[0] in by_array and (row or account):
                foreign_job = by_array[key[0]][key[1]] = _foreign_job(key, row, account, details[key])
                if other := details[key].or_else:
                    doubtful[key] = foreign_job, _foreign_job(key, row, account, other)
        for key, foreign_job in zip(doubtful, await self._choose_logs(list(doubtful.values())), strict=True):
            by_array[key[0]][key[1]] = foreign_job
        return {
            (job_id, task): list(members.values()) if task is None else [members[task]] if task in members else []
            for job_id, task in asked
            for members in [by_array[job_id]]
        }

    async def _queue(self, arrays: Collection[str]) -> tuple[dict[Key, QueueRow], dict[Key, _Details]]:
        gap = f"x{secrets.token_hex(8)}"  # names and paths are printed as they are. A digit first would be a width
        fields = output.QUEUE_FORMAT + gap + "".join(f",{field}:{gap}" for field in _QUEUE_DETAILS)
        on = on_cluster(await self._commands.default_cluster())
        command = f"{PLAIN} squeue {on} --sibling --noheader --all --states=all"
        command += f" --Format={quote(fields)}"
        # squeue fails on a single unknown id, but skips it in a list. So the first id is given twice.
        result = await self._commands.run_squeue(
            " && ".join(f"{command} --jobs={','.join([*s, s[0]])}" for s in chunks(arrays))
        )
        rows: dict[Key, QueueRow] = {}
        details: dict[Key, _Details] = {}
        for line, *rest in _records(result.text, gap, 1 + len(_QUEUE_DETAILS)):
            # With a cluster named, squeue begins with a line that names it.
            if row := output.parse_queue_row(line.split("\n", 1)[-1] if line.startswith("CLUSTER") else line):
                described = _details(row.tasks != "N/A", rest)
                for task in output.task_indices(row.tasks):
                    if row.state != "REVOKED" or (row.job_id, task) not in rows:
                        rows[row.job_id, task], details[row.job_id, task] = row, described
        return rows, details

    async def _accounted(self, arrays: Collection[str], known: Collection[Key]) -> dict[Key, _Details]:
        gap, on = secrets.token_hex(8), on_cluster(await self._commands.default_cluster())
        while True:
            fields = _ACCOUNT_DETAILS + self._optional_fields[0]
            command = f"{PLAIN} sacct {on} --federation --noheader --allocations"
            command += f" --parsable --delimiter={gap} --format={fields}"
            result = await self._commands.run(
                " && ".join(f"{command} --jobs={','.join(some)}" for some in chunks(arrays))
            )
            if "Invalid field" not in result.stderr or len(self._optional_fields) == 1:
                break
            del self._optional_fields[0]
        if result.status:
            raise Unreachable(f"accounting: {result.complaint}")
        details: dict[Key, _Details] = {}
        for label, *rest in _records(result.text, gap, fields.count(",") + 1):
            job_id, _, tasks = output.with_own_ids(label).partition("_")
            described = _details(bool(tasks), rest)
            details |= {(job_id, task): described for task in output.task_indices(tasks.strip("[]"))}
        await self._find_logs([each for key, each in details.items() if key not in known and not each.stdout])
        return details

    async def _find_logs(self, jobs: list[_Details]) -> None:
        """Before 24.05 accounting keeps no paths. So read the line that submitted each job, and the script."""
        lines = {(job.folder, job.command): _words(job.command)[1:] for job in jobs}
        scripts = await self._commands.transport.run_each(
            [_directives(folder, words) for (folder, _), words in lines.items()]
        )
        options = {
            key: [*(word for line in text.decode(errors="replace").split("\n") for word in _words(line)[1:]), *words]
            for (key, words), text in zip(lines.items(), scripts, strict=True)
        }
        for job in jobs:
            words = options[job.folder, job.command]
            wrap = next((place for place, word in enumerate(words) if word.startswith("--wrap")), len(words))
            job.stdout, job.stderr = _option(words[:wrap], "o", "output"), _option(words[:wrap], "e", "error")
            if (late := (_option(words, "o", "output"), _option(words, "e", "error"))) != (job.stdout, job.stderr):
                job.or_else = replace(job, stdout=late[0], stderr=late[1])

    async def _choose_logs(self, doubtful: list[tuple[ForeignJob, ForeignJob]]) -> list[ForeignJob]:
        """Picks the logs that exist. SubmitLine has no quotes, so an option after `--wrap` may be the command's."""
        tests = []
        for early, late in doubtful:
            unless_early = "" if late.stdout == early.stdout else f"[ ! -e {quote(str(early.stdout))} ] && "
            tests.append(f"[ -e {quote(str(late.stderr))} ] && {unless_early}echo late")
        return [
            pair[bool(answer)]
            for pair, answer in zip(doubtful, await self._commands.transport.run_each(tests), strict=True)
        ]


def _details(is_task: bool, fields: list[str]) -> _Details:
    texts: list[Any] = ["" if text == "(null)" else text for text in fields]
    return _Details(is_task, *texts)


def _parse_ids(text: str) -> list[Id]:
    if not (match := _ID.fullmatch(text)) or not 0 < int(match[1]) < 2**31:
        raise InputError(f"{text!r} is not the id of a Slurm job; write it as in 12345, or 12345_7 for a task")
    job_id = str(int(match[1]) + int(match[3] or 0))
    return [(job_id, task) for task in output.task_indices(match[2])] if match[2] else [(job_id, None)]


def _records(text: str, gap: str, width: int) -> list[list[str]]:
    """Each field, the last too, ends in `gap`."""
    records = (record.split(gap) for record in text.split(f"{gap}\n"))
    return [fields for fields in records if len(fields) == width]


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return line.split()


def _directives(folder: str, words: list[str]) -> str:
    """Shell that prints the #SBATCH lines of the first of the words that names a script."""
    paths = shlex.join(posixpath.join(folder, word) for word in words if not word.startswith("-"))
    return (
        f'for path in {paths}; do [ -f "$path" ] && [ "$(head -c 2 "$path")" = "#!" ] && '
        '{ head -c 65536 "$path" | grep -a "^#SBATCH" | cut -c 2-; break; }; done 2>/dev/null'
    )


def _option(words: list[str], short: str, long: str) -> str:
    """The last value given."""
    value = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in (f"-{short}", f"--{long}"):
            value = following
        elif match := re.fullmatch(rf"(?:-{short}|--{long}=)(.+)", word):
            value = match[1]
    return value


def _foreign_job(key: Key, row: QueueRow | None, account: Account | None, details: _Details) -> ForeignJob:
    witness = row or account
    assert witness
    label = f"{key[0]}_{key[1]}" if details.is_task else key[0]
    seen: Queued | Running | Ended
    if witness.is_final:
        seen = Ended(verdict.from_scheduler(label, row, account, NO_RECORD))
        if seen.outcome.cause == "error" and verdict.could_not_open_logs(row, account):
            seen = Ended(refusal("slurm", "the node cannot write the job's logs; is their folder on a shared disk?"))
    elif row and pending.is_hopeless(row):
        seen = Queued(pending.why_hopeless(row))
    else:
        seen = verdict.progress(row) if row else Running(witness.start, witness.node) if witness.node else Queued()
    values = {"%": "%", "A": key[0], "a": str(key[1]), "j": details.raw_id, "J": details.raw_id, "n": "0", "t": "0"}
    values |= {"s": "batch", "u": details.user, "x": details.name, "N": _first_node(witness.node or "")}

    def path(pattern: str) -> str:
        name = _PLACEHOLDER.sub(lambda match: _padded(values[match[2]], match[1]), pattern)
        return posixpath.join(details.folder, name)

    stdout = details.stdout
    if stdout in ("", f"{details.folder}/slurm-{details.raw_id}.out"):  # squeue gives this for a task too
        stdout = "slurm-%A_%a.out" if details.is_task else "slurm-%j.out"
    is_default = details.stderr in ("", details.stdout, f"{details.folder}/slurm-{details.raw_id}.out")
    return ForeignJob(
        id=label,
        name=details.name,
        command=details.command,
        folder=details.folder or None,
        request=replace(witness.granted, cores=None),  # a rerun would ask for all tasks' cores for each task
        submitted_at=int(details.submitted) if details.submitted.isdecimal() else None,
        stdout=path(stdout),
        stderr=path(stdout if is_default else details.stderr),
        seen=seen,
    )


def _padded(value: str, width: str) -> str:
    return value.zfill(min(int(width[:3] or 0), 10)) if value.isdecimal() else value


def _first_node(nodes: str) -> str:
    """From `cn[08-11,14],gpu2`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
