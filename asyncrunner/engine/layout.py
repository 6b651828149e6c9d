"""Where an attempt runs and writes."""

import os
import posixpath
import re
import secrets
import time
from functools import lru_cache

from msgspec.structs import replace

from asyncrunner.backends.base import Site
from asyncrunner.model.log_files import batch_file
from asyncrunner.model.placement import digest
from asyncrunner.model.resources import Resources
from asyncrunner.model.script import PLACEHOLDER, appends_to_logs
from asyncrunner.model.spec import Job
from asyncrunner.model.state import STDOUT, Batch, Files, JobState


def new_batch_key(now: float) -> str:
    """Random, because runners with different states share a queue. The date is for whoever cleans the workdir."""
    return f"{time.strftime('%Y%m%d', time.localtime(now))}-{secrets.token_hex(6)}"


def new_batch(first: JobState, request: Resources, workdir: str, now: float) -> Batch:
    """An empty batch for jobs like `first`."""
    key, placement = new_batch_key(now), first.plan.placement
    assert placement
    backend = placement.destination.backend
    return Batch(
        key=key,
        backend=backend,
        size=0,
        folder=f"{workdir}/{key}",
        placement=placement,
        request=request,
        title=title_of(first.spec),
        script=first.spec.script,
    )


def title_of(spec: Job) -> str | None:
    return spec.env.get("SLURM_JOB_NAME", spec.tool) if spec.script else spec.tool


def files_for(job: JobState, site: Site, batch: Batch) -> Files:
    """The paths that the job gets as the batch's next member."""
    spec, folder = job.spec, batch.folder
    if site.in_containers:
        return Files(folder=folder, cwd="", merged=True)

    def within(base: str, path: str) -> str:
        return site.home + path[1:] if path.partition("/")[0] == "~" else posixpath.join(base, path)

    is_own_folder = spec.cwd is None and not site.is_here
    if spec.script:
        start = job.origin if site.is_here else within("/", _with_tilde(job.origin))
        cwd = within(start, spec.cwd) if spec.cwd else start
    elif is_own_folder:
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", job.name)[:40].strip("-.") or "job"
        cwd = f"{site.workdir}/work/{readable}-{digest((job.name, job.submitted_at))[:10]}"
    else:
        cwd = within(job.origin if site.is_here else site.home, spec.cwd) if spec.cwd else job.origin
    further = job.further_logs
    files = _files(
        folder,
        cwd,
        is_own_folder,
        spec.stdout and within(cwd, spec.stdout),
        spec.stderr and within(cwd, spec.stderr),
        tuple(within(cwd, path) for path in further if path != STDOUT) if further else (),
        STDOUT in further,
        site.host,
    )
    if not spec.script:
        return files
    out, err = (path and within(cwd.replace("%", "%%"), path) for path in (spec.stdout, spec.stderr))
    return _with_script_logs(replace(files, submitted_from=start), out or "", err or "", batch, spec)


def _with_tilde(folder: str) -> str:
    """So that `~/project` here stands for `~/project` on another host."""
    home = os.path.expanduser("~").rstrip("/")
    return f"~{folder.removeprefix(home)}" if home and f"{folder}/".startswith(f"{home}/") else folder


def _with_script_logs(files: Files, out: str, err: str, batch: Batch, spec: Job) -> Files:
    """If a log's name is known only on the node, or attempts share a log, it is found by a link in the batch folder."""
    if not appends_to_logs(spec) and not any(match[2] for match in PLACEHOLDER.finditer(f"{out}/{err}")):
        return replace(files, stdout=out.replace("%%", "%") or None, stderr=err.replace("%%", "%") or None)
    stdout, stderr = (batch_file(batch.folder, batch.size, name) for name in ("stdout", "stderr"))
    stderr = stdout if err == out else stderr
    return replace(files, stdout=stdout if out else None, stderr=stderr if err else None, patterns=(out, err))


@lru_cache(maxsize=16)  # most members of a batch can share one object
def _files(
    folder: str,
    cwd: str,
    make_cwd: bool,
    stdout: str | None,
    stderr: str | None,
    scan: tuple[str, ...],
    scans_stdout: bool,
    host: str | None,
) -> Files:
    return Files(
        folder=folder,
        cwd=cwd,
        make_cwd=make_cwd,
        stdout=stdout,
        stderr=stderr,
        scan=scan,
        scans_stdout=scans_stdout,
        host=host,
    )
