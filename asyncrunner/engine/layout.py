"""Where an attempt runs and writes."""

import posixpath
import re
import secrets
import time
from functools import lru_cache

from asyncrunner.backends.base import Site
from asyncrunner.model.placement import digest
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import STDOUT, Batch, Files, JobState


def new_batch_key(now: float) -> str:
    """Random, because runners with different states share a queue. The date is for whoever cleans the workdir."""
    return f"{time.strftime('%Y%m%d', time.localtime(now))}-{secrets.token_hex(6)}"


def new_batch(first: JobState, request: Resources, workdir: str, now: float) -> Batch:
    """For jobs like this one. It has no member yet."""
    key, placement = new_batch_key(now), first.plan.placement
    assert placement
    backend = placement.destination.backend
    return Batch(key=key, backend=backend, size=0, folder=f"{workdir}/{key}", placement=placement, request=request)


def files_for(job: JobState, site: Site, folder: str) -> Files:
    spec = job.spec
    if site.in_containers:
        return Files(folder=folder, cwd="", merged=True)

    def within(base: str, path: str) -> str:
        return site.home + path[1:] if path.partition("/")[0] == "~" else posixpath.join(base, path)

    is_own_folder = spec.cwd is None and not site.is_here
    if is_own_folder:
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", job.name)[:40].strip("-.") or "job"
        cwd = f"{site.workdir}/work/{readable}-{digest((job.name, job.submitted_at))[:10]}"
    else:
        cwd = within(job.origin if site.is_here else site.home, spec.cwd) if spec.cwd else job.origin
    further = job.further_logs
    return _files(
        folder,
        cwd,
        is_own_folder,
        spec.stdout and within(cwd, spec.stdout),
        spec.stderr and within(cwd, spec.stderr),
        tuple(within(cwd, path) for path in further if path != STDOUT) if further else (),
        STDOUT in further,
        site.host,
    )


@lru_cache(maxsize=16)  # most members of a batch can share one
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
