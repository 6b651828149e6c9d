"""Whether the work of a failed job has been submitted again since."""

import posixpath
import re
from collections.abc import Hashable, Sequence

from msgspec import Struct

from asyncrunner import InputError, Job, JobRecord, Submission
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.rescue import line, variables
from asyncrunner.rescue.records import grouped, id_of, name_of
from asyncrunner.rescue.reruns import Rerun
from asyncrunner.sbatch.call import Call
from asyncrunner.sbatch.options import from_words

_TASK = "SLURM_ARRAY_TASK_ID"


class Successor(Struct, frozen=True):
    """A later job that may do the work of a failed one."""

    state: str
    name: str
    doubt: str | None  # why it may be other work

    def in_words(self) -> str:
        if self.doubt:
            return f"{self.name} may be the same work, but {self.doubt}; if it is not, give this job's id and --force"
        if self.state == "succeeded":
            return f"it has since succeeded, as {self.name}"
        if self.state in LIVE_STATES:
            return f"it is queued again, as {self.name}"
        return f"it was submitted again as {self.name}, which is now the one to rerun"


class Later:
    """Finds a later job that did a failed job's work.

    Only jobs submitted after the failure count, since a loop that varies only a variable makes equal sbatch lines.
    """

    def __init__(self, theirs: Sequence[JobRecord], ours: Sequence[JobRecord], folder: str) -> None:
        """`folder` is where our jobs are assumed to have been submitted, since their records do not say."""
        standing = [job for job in theirs if job.state != "cancelled"]
        self._theirs = grouped(standing, lambda job: _work(job, str(job.job.command)))
        self._by_script = grouped(theirs, lambda job: _work(job, str(job.job.command))[0])
        self._by_command = grouped(
            (job for job in theirs if job.state in LIVE_STATES), lambda job: posixpath.normpath(str(job.job.command))
        )
        scripts = [job for job in ours if job.job.script and not job.job.rescues and job.state != "cancelled"]
        self._ours = grouped(scripts, lambda job: _call(job.job))
        self._folder = folder

    def successor(self, failed: JobRecord, submission: Submission, rerun: Rerun | None) -> Successor | None:
        """The best match: a certain one first, then one that has succeeded, then one that is live."""
        ended, call = failed.attempts[0].ended_at or float("inf"), rerun.call if rerun else None
        command = submission.line or str(failed.job.command)
        work = _work(failed, command)
        texts = [call.text] if call else [submission.script or b"", *(file.text for file in submission.files.values())]
        goes_by_name = not work[0] or any(b"JOB_NAME" in text for text in texts)
        # Until accounting hears of a job, the queue gives only its script, and on some versions its arguments.
        script, arguments = str(work[0]), call.arguments if call else []
        as_queued = {script, " ".join([script, *arguments])} if line.is_sbatch_line(command) else ()
        unheard = [job for each in as_queued for job in self._by_command.get(each, ())]
        theirs = [
            job
            for job in (*self._theirs.get(work, ()), *(job for job in unheard if _may_be(job, failed)))
            if (job.attempts[0].queued_at or 0) >= ended
            and int(id_of(job).array) > int(id_of(failed).array)
            and (not goes_by_name or name_of(job) == name_of(failed) != "sbatch")
        ]
        ours = [job for job in self._ours.get(_call(rerun.job), ()) if job.submitted_at >= ended] if rerun else []
        doubt = _doubt_of_variables(texts, command, call) if theirs or ours else None
        found = [
            Successor(job.state, f"job {id_of(job).array}", doubt or _doubt_of_name(job, failed)) for job in theirs
        ]
        if rerun:
            found += [
                Successor(job.state, job.job.array or job.name, doubt or self._doubt_of_script(job.job, rerun))
                for job in ours
            ]
        return max(
            reversed(found),
            key=lambda each: (not each.doubt, each.state == "succeeded", each.state in LIVE_STATES),
            default=None,
        )

    def _doubt_of_script(self, ours: Job, rerun: Rerun) -> str | None:
        folder = posixpath.normpath(posixpath.join(self._folder, ours.cwd or ""))
        if folder != rerun.job.cwd:
            return "it may run in another folder"
        paths = {posixpath.normpath(posixpath.join(folder, job.command[0])) for job in (ours, rerun.job)}
        is_a_file = ours.command[0] not in ("wrap", "sbatch")
        return None if ours.script == rerun.job.script or (is_a_file and len(paths) == 1) else "its script may differ"

    def shares_its_file(self, failed: JobRecord, command: str) -> bool:
        """Whether a later job of the same second had the same script file, as in a loop that rewrites one file."""
        own, submitted = id_of(failed).array, failed.attempts[0].queued_at
        others = self._by_script.get(_work(failed, command)[0], ())
        return any(int(id_of(job).array) > int(own) and job.attempts[0].queued_at == submitted for job in others)


def _work(job: JobRecord, command: str) -> tuple[Hashable, ...]:
    """What runs, and then all else that decides what it does. Sizes and the list of tasks are left out."""
    folder = job.job.cwd or ""
    if not line.is_sbatch_line(command):
        return command, folder, job.attempts[0].stdout
    before, *wrapped = line.WRAP.split(command, 1)
    try:
        options, rest = from_words(line.words_of(before, name_of(job)))
    except InputError:
        options, rest = {}, [command]
    script = posixpath.normpath(posixpath.join(folder, rest[0])) if rest else "".join(wrapped)
    return script, folder, id_of(job).task, options.get("export"), *rest[1:], *wrapped


def _may_be(other: JobRecord, failed: JobRecord) -> bool:
    return (other.job.cwd, id_of(other).task) == (failed.job.cwd, id_of(failed).task)


def _call(job: Job) -> Hashable:
    return posixpath.basename(job.command[0]), job.env.get(_TASK), job.env.get("SLURM_EXPORT_ENV"), *job.command[1:]


def _doubt_of_name(other: JobRecord, failed: JobRecord) -> str | None:
    """A loop may write each sample's script to the same file."""
    return None if name_of(other) == name_of(failed) else f"it is named {name_of(other)}"


def _doubt_of_variables(texts: Sequence[bytes], command: str, call: Call | None) -> str | None:
    """As after `SAMPLE=s1 sbatch a.sh` and `SAMPLE=s2 sbatch a.sh`. What --export sets is the same in both."""
    exported = re.findall(r"(\w+)=", call.value("export") or "" if call else command)
    names = [name for text in texts for name in variables.missing(text, exported)]
    return f"it may have had another ${names[0]}" if names else None
