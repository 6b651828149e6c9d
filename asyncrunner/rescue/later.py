"""Whether the work of a failed job has been submitted again since."""

import posixpath
from collections.abc import Hashable, Sequence

from asyncrunner import InputError, JobRecord
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.rescue import line
from asyncrunner.rescue.records import grouped, id_of, name_of
from asyncrunner.rescue.reruns import Rerun
from asyncrunner.sbatch.options import from_words

_TASK = "SLURM_ARRAY_TASK_ID"


class Later:
    """Only what was submitted after the failure counts. A loop that differs only in a variable makes equal lines."""

    def __init__(self, theirs: Sequence[JobRecord], ours: Sequence[JobRecord]) -> None:
        standing = [job for job in theirs if job.state != "cancelled"]
        self._theirs = grouped(standing, lambda job: _work(job, str(job.job.command)))
        self._by_script = grouped(theirs, lambda job: _work(job, str(job.job.command))[0])
        self._by_command = grouped(
            (job for job in theirs if job.state in LIVE_STATES), lambda job: posixpath.normpath(str(job.job.command))
        )
        scripts = [job for job in ours if job.job.script and not job.job.rescues and job.state != "cancelled"]
        self._ours = grouped(scripts, lambda job: _call(job.job.command, job.job.env.get(_TASK)))

    def why_needless(self, failed: JobRecord, command: str, rerun: Rerun | None) -> str | None:
        """`command` is its sbatch line, if it has one."""
        ended, call = failed.attempts[0].ended_at or float("inf"), rerun and rerun.call
        work = _work(failed, command)
        goes_by_name = not work[0] or bool(call and b"JOB_NAME" in call.text)
        # Until accounting hears of a job, the queue gives only its script, and on some versions its arguments.
        script, arguments = str(work[0]), call.arguments if call else []
        as_queued = {script, " ".join([script, *arguments])} if line.is_sbatch_s(command) else ()
        unheard = [job for each in as_queued for job in self._by_command.get(each, ())]
        fates = [
            (job.state, f"job {id_of(job).array}")
            for job in (*self._theirs.get(work, ()), *(job for job in unheard if _may_be(job, failed)))
            if (job.attempts[0].queued_at or 0) >= ended
            and int(id_of(job).array) > int(id_of(failed).array)
            and (not goes_by_name or name_of(job) == name_of(failed) != "sbatch")
        ]
        if rerun:
            alike = self._ours.get(_call(rerun.job.command, rerun.job.env.get(_TASK)), ())
            fates += [(job.state, job.job.array or job.name) for job in alike if job.submitted_at >= ended]
        for states, words in ((("succeeded",), "has since succeeded"), (LIVE_STATES, "is queued again")):
            for _, name in filter(lambda fate: fate[0] in states, fates):
                return f"it {words}, as {name}"
        return f"it was submitted again as {fates[-1][1]}, which is now the one to rerun" if fates else None

    def shares_its_file(self, failed: JobRecord, command: str) -> bool:
        """With a job of the same second, as in a loop that writes each job's script to one file."""
        own, submitted = id_of(failed).array, failed.attempts[0].queued_at
        others = self._by_script.get(_work(failed, command)[0], ())
        return any(int(id_of(job).array) > int(own) and job.attempts[0].queued_at == submitted for job in others)


def _work(job: JobRecord, command: str) -> tuple[Hashable, ...]:
    """What runs, and then all else that decides what it does. Sizes and the list of tasks are left out."""
    folder = job.job.cwd or ""
    if not line.is_sbatch_s(command):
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


def _call(command: str | list[str], task: str | None) -> Hashable:
    return posixpath.basename(command[0]), task, *command[1:]
