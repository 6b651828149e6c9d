"""The four forms in which `run` and `submit` take work: a command, a sheet, a jobs file and a script."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

import asyncrunner
from asyncrunner import InputError, Job, JobRecord
from asyncrunner.cli import job_options
from asyncrunner.cli.job_options import AS_SBATCH_READS, as_sbatch_reads, states_of, warn
from asyncrunner.cli.text import plural
from asyncrunner.model.errors import located, of_one_job, under
from asyncrunner.model.state import State
from asyncrunner.sbatch import submitting
from asyncrunner.sbatch.call import Call, is_script, read_script
from asyncrunner.sbatch.jobs import array_of

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

SMALL_FILE = 256 * 1024  # bytes
_FITS_IN_MEMORY = 16 * 2**20
_JOBS_FILES = (".yaml", ".yml", ".json", ".jsonl", ".ndjson")  # in which #SBATCH is a comment


class Work:
    """Jobs that have not been submitted yet. Making one stores nothing."""

    path: str | None = None
    is_dry_run = False  # a script may ask for one, with --test-only
    can_be_compared = False  # with an earlier run: its jobs may be unnamed, and can be read again

    def jobs(self) -> list[Job]:
        raise NotImplementedError

    def stand_in(self) -> Job | None:
        """A job with only the command line's options, if reading all jobs just to say where they go costs too much."""
        return None

    def counted(self, count: int) -> str:
        return plural(count, "job")

    def explaining(self) -> AbstractContextManager[None]:
        """Rewords an InputError about one of the jobs in terms of what the user typed."""
        return nullcontext()

    def fit_to(self, types_for: Callable[[Job], set[str | None]]) -> None:
        """Drops options that the jobs' backend lacks.

        `types_for` gives a job's backend types, with None for unknown.
        """

    async def submit(self, runner: "Runner | Client", again: bool) -> list[JobRecord]:
        with self.explaining():
            return await runner.submit_many(self.jobs(), again=again, replace=True)

    async def submit_for_states(self, runner: "Runner | Client", again: bool) -> dict[str, State]:
        return states_of(await self.submit(runner, again))


class Command(Work):
    def __init__(self, command: str | list[str], fields: dict[str, Any]) -> None:
        self._job = Job(command=command, **as_sbatch_reads(fields))

    def jobs(self) -> list[Job]:
        return [self._job]

    def explaining(self) -> AbstractContextManager[None]:
        return of_one_job()


class Sheet(Work):
    can_be_compared = True

    def __init__(self, path: str, command: str | list[str], fields: dict[str, Any]) -> None:
        self.path = path
        # A --mem or --time with a {column} is parsed after it is filled, and until then kept in the job's field.
        later = {option: key for option, (key, _) in AS_SBATCH_READS.items() if "{" in fields.get(option, "")}
        fields = as_sbatch_reads({later.get(key, key): value for key, value in _with_a_tool(fields, path).items()})
        self._jobs = asyncrunner.load_sheet(path, Job(command=command, **fields))
        with located(self._jobs):
            for position, job in enumerate(self._jobs if later else ()):
                with under(position):
                    cells = {option: cell for option, key in later.items() if (cell := getattr(job, key))}
                    self._jobs[position] = replace(job, **as_sbatch_reads(cells | {"params": job.params}))

    def jobs(self) -> list[Job]:
        return self._jobs


class JobsFile(Work):
    path: str

    def __init__(self, path: str, fields: dict[str, Any]) -> None:
        if "name" in fields:
            raise click.UsageError("--name is for one command; name the jobs of a file in the file")
        self.path, self._defaults = path, as_sbatch_reads(_with_a_tool(fields, path))
        file = os.path.expanduser(path)
        self.can_be_compared = os.path.isfile(file) and os.path.getsize(file) <= _FITS_IN_MEMORY

    def jobs(self) -> list[Job]:
        return asyncrunner.load_jobs(self.path, **self._defaults)

    def stand_in(self) -> Job | None:
        """A pipe cannot be read twice, and a large file would take too long."""
        path = os.path.expanduser(self.path)
        is_cheap = os.path.getsize(path) <= SMALL_FILE if os.path.isfile(path) else not os.path.exists(path)
        return None if is_cheap else Job(command="true", **self._defaults)

    async def submit_for_states(self, runner: "Runner | Client", again: bool) -> dict[str, State]:
        return await runner.submit_file(self.path, again=again, replace=True, **self._defaults)


class Script(Work):
    path: str

    def __init__(self, path: str, arguments: list[str], fields: dict[str, Any]) -> None:
        given = {option: fields[option] for option in AS_SBATCH_READS if option in fields}
        self.path, self._fields = path, {key: value for key, value in fields.items() if key not in given}
        if "memory" in fields:  # so that it takes the place of a --mem-per-cpu too
            given["mem"] = fields["memory"]
        self._call = Call.read(path, read_script(path), arguments, given, os.environ, is_for_slurm=False)
        self.is_dry_run = "test-only" in self._call.options
        for warning in self._call.warnings:
            warn(warning)

    def jobs(self) -> list[Job]:
        return submitting.preview(self._call, self._fields)

    def counted(self, count: int) -> str:
        array = array_of(self._call)
        if array is None:
            return super().counted(count)
        indices = (self._call.value("array") or "").partition("%")[0].strip("[]")
        return f"{plural(count, 'task')} ({indices}{f', {array.at_once} at once' if array.at_once else ''})"

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise submitting.as_sbatch_error(error, self._call) from None

    def fit_to(self, types_for: Callable[[Job], set[str | None]]) -> None:
        """Drops Slurm's own options if the script goes to another backend. --dependency is never dropped."""
        job, options = self.jobs()[0], self._call.options
        slurm_only = [option for option in job.params or () if option in options and option != "dependency"]
        if slurm_only and not types_for(replace(job, params=None)) & {"slurm", None}:
            self._call = replace(self._call, options={key: options[key] for key in options if key not in slurm_only})
            warn(f"{self.path}: it does not go to Slurm, so these have no effect: --{', --'.join(slurm_only)}")

    async def submit(self, runner: "Runner | Client", again: bool) -> list[JobRecord]:
        if count := await submitting.left_with_an_earlier_text(self._call, runner, self._fields, again):
            warn(
                f"{self.path} has changed since {plural(count, 'task')} started or succeeded; --again reruns ended ones"
            )
        return await submitting.resume(self._call, runner, self._fields, again)


def work_given(subcommand: str, files: tuple[str, ...], command: list[str], options: dict[str, Any]) -> Work:
    """`options` are those of `job_options`."""
    sheet, fields = options.pop("each"), job_options.fields_of(options)
    start = f"asyncrunner {subcommand}"
    if sheet is not None:
        if files or not command:
            example = f"{start} --each samples.csv -- 'bash align.sh {{sample}}'"
            raise click.UsageError(f"--each takes a command after `--`, and no other file, as in: {example}")
        return Sheet(sheet, job_options.command_of(command), fields)
    if files and not files[0].lower().endswith(_JOBS_FILES) and is_script(files[0]):
        return Script(files[0], [*files[1:], *command], fields)
    if len(files) + bool(command) != 1:
        example = f"{start} -- echo hello"
        raise click.UsageError(f"give one jobs file, a script with a #!, or a command after `--`, as in: {example}")
    return Command(job_options.command_of(command), fields) if command else JobsFile(files[0], fields)


def _with_a_tool(fields: dict[str, Any], path: str) -> dict[str, Any]:
    """Scouts and the brake count a tool's jobs, so the file's name becomes the default tool."""
    if "scouts" in fields or "brake" in fields:
        return {"tool": os.path.splitext(os.path.basename(path))[0]} | fields
    return fields
