"""From what the scheduler has kept of a failed job to a job of ours that does the same, or to the reason for none."""

import os
import posixpath
import shlex
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner import InputError, Job, JobRecord, Submission
from asyncrunner.model.script import Script
from asyncrunner.rescue import line, variables
from asyncrunner.rescue.records import id_of, name_of, rescuer_of, tool_of
from asyncrunner.sbatch import jobs, submitting, values
from asyncrunner.sbatch.call import Call

_SATISFIED = ("dependency", "kill-on-invalid-dep", "begin", "hold")  # already met, since the job has run
# With these, what a node had is no amount to ask for: it may depend on how the tasks were spread.
_NO_PLAIN_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu", "ntasks"}
_SOURCES = {"controller": "as the controller has it", "accounting": "as accounting has it"}


class Rerun(Struct, frozen=True):
    job: Job
    notes: list[str]  # what will run
    doubts: list[str] = []  # why that may not be what ran
    call: Call | None = None
    file_is_as_new: str | None = None  # the script's path, if it was written in the second of the submission


def of_held_job(failed: JobRecord, submission: Submission, destination: str | None) -> Rerun:
    """Raises InputError."""
    assert submission.job
    doubts = []
    if path := submission.path:
        if path not in submission.files:
            raise InputError(f"its executable {path} is gone; put it back")
        if submission.files[path].changed_at > (failed.attempts[0].queued_at or 0):
            doubts.append(_changed(path))
    notes = [
        f"program      {path or submission.job.command[0]}, as it is now",
        f"folder       {submission.job.cwd}",
        "environment  the original",
        "The held job is removed first, so that it cannot run as well.",
    ]
    return Rerun(replace(submission.job, **identity(failed, destination), tool=tool_of(failed)), notes, doubts)


def of_script(
    tasks: Sequence[JobRecord], submission: Submission, destination: str | None, unquoted: bool
) -> list[Rerun]:
    """For one job, or for tasks of one array. Raises InputError."""
    first, folder = tasks[0], tasks[0].job.cwd or ""
    typed = line.read(submission.line, name_of(first), submission.script, unquoted)
    path = _path_of(typed, submission, folder)
    file = submission.files.get(path or "")
    if not (text := submission.script or typed.wrapped or (file and file.text)):
        gone = f"{path} is gone, or is no script" if path else "its script came on standard input"
        raise InputError(f"{gone}, and Slurm has kept no copy; submit it again yourself")
    name = "wrap" if typed.wrapped else typed.script or "sbatch"
    call = Call.read(name, text, typed.arguments, typed.options, os.environ)
    if call.job_name != name_of(first):
        raise InputError(
            f"its sbatch line and script would name it {call.job_name!r}, so they are not what was submitted; "
            "a word may have had a space, or the script or the name has changed. Submit it again yourself"
        )
    if "chdir" in call.options and b"SLURM_SUBMIT_DIR" in text:
        raise InputError("it reads SLURM_SUBMIT_DIR, which Slurm does not keep for a job with --chdir")
    call = replace(call, options={key: value for key, value in call.options.items() if key not in _SATISFIED})
    submitted = first.attempts[0].queued_at or 0
    doubts = _doubts_of_variables(call, submission.is_here)
    if submission.script and file and file.text != submission.script:
        doubts.append(_changed(path, "Slurm's copy of the original"))
    elif file and not submission.script and file.changed_at > submitted:
        doubts.append(_changed(path))
    elif file and not (submission.script or name.startswith("/")) and "chdir" in call.options:
        doubts.append(f"with --chdir, its script may have been another {name} than {path}; --force runs that file")
    source = _SOURCES.get(submission.script_from or "", "the file as it is now" if path else "from the sbatch line")
    notes = [
        f"script       {path or ('--wrap' if typed.wrapped else 'standard input')}, {source}",
        *([f"arguments    {shlex.join(call.arguments)}"] if call.arguments else ()),
        f"folder       {folder}",
        f"environment  {_environment_in_words(call, submission.is_here)}",
    ]
    is_as_new = file and not submission.script and file.changed_at == submitted
    return [Rerun(job, notes, doubts, call, path if is_as_new else None) for job in _jobs(call, tasks, destination)]


def identity(failed: JobRecord, destination: str | None) -> dict[str, Any]:
    return {
        "name": rescuer_of(failed),
        "rescues": id_of(failed).text,
        "backend": failed.backend,
        "destination": destination,
    }


def sizes(failed: JobRecord) -> dict[str, Any]:
    """The memory and time that the job really had, which a variable, a default or `scontrol update` may have set."""
    attempt = failed.attempts[0]
    return {
        "memory": f"{attempt.memory_mb}M" if attempt.memory_mb else None,
        "walltime": f"{attempt.walltime_s}s" if attempt.walltime_s else None,
    }


def _path_of(typed: line.Line, submission: Submission, folder: str) -> str | None:
    if typed.script is None:
        return None
    path = submission.path or typed.script
    if posixpath.basename(path) == posixpath.basename(typed.script):
        path = posixpath.join(folder, path)
        if submission.path or path in submission.files or not (submission.script and typed.arguments):
            return path
    raise InputError(f"{typed.script!r} on its sbatch line may not be the script, since quotes are not kept")


def _jobs(call: Call, tasks: Sequence[JobRecord], destination: str | None) -> list[Job]:
    array_id, folder = id_of(tasks[0]).array, tasks[0].job.cwd or ""
    fields = {"cwd": folder, "env": {"SLURM_SUBMIT_DIR": folder}, "destination": destination}
    try:
        (script := Script.of(call.text, **jobs.script_settings(call))).check()
        every = jobs.jobs_of(call, script.key, f"{tool_of(tasks[0])}-{array_id}", array_id, fields)
    except InputError as error:
        raise submitting.as_sbatch_error(error, call) from None
    by_name, chosen = {job.name: job for job in every}, []
    for task in tasks:
        if not (job := by_name.get(rescuer_of(task))):
            raise InputError("its sbatch line and script do not make this task, so they are not what was submitted")
        had = {key: amount for key, amount in sizes(task).items() if amount}
        if job.params and _NO_PLAIN_MEMORY & job.params.keys() and not job.memory:
            had.pop("memory", None)
        if "time" in (job.params or ()):
            had.pop("walltime", None)
        chosen.append(replace(job, **had, **identity(task, destination)))
    return chosen


def _inherits(call: Call) -> bool:
    return jobs.script_settings(call)["environment"] is not None


def _doubts_of_variables(call: Call, is_here: bool) -> list[str]:
    parts = values.export_parts(call.value("export") or "ALL")
    doubts = [
        f"--export passed on {part}, whose value then is unknown; --force takes it from this shell"
        for part in parts
        if "=" not in part and part.upper() not in ("ALL", "NONE", "NIL")
    ]
    known = {*(part.partition("=")[0] for part in parts), *(os.environ if is_here else ())}
    if _inherits(call) and (names := variables.missing(call.text, known)):
        doubts.append(
            f"the script reads ${', $'.join(names)}, which may have come with the original environment; "
            f"{'export it here, or ' if is_here else ''}add --force if it needs no value from you"
        )
    return doubts


def _environment_in_words(call: Call, is_here: bool) -> str:
    if not _inherits(call):
        return f"as --export={call.value('export')} makes it"
    return f"{'this shell' if is_here else 'a login over SSH'}'s, in place of the original"


def _changed(path: str | None, forced: str = "it as it is now") -> str:
    return f"{path} has changed since it was submitted; --force runs {forced}"
