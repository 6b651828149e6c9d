"""The user's recent HTCondor jobs, and for each held one a job of ours that does the same."""

import json
import posixpath
import re
from collections.abc import Callable, Sequence
from shlex import quote
from typing import Any

from msgspec.structs import replace

from asyncrunner.backends.base import ForeignJob
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import Commands
from asyncrunner.backends.htcondor.submission import KEY_ATTRIBUTE
from asyncrunner.backends.shell.rescue import ShellRescue
from asyncrunner.model.errors import InputError
from asyncrunner.model.records import Submission
from asyncrunner.model.spec import Job

_VANILLA = 5
_OBSTACLES = {
    KEY_ATTRIBUTE: "asyncrunner submitted it; use `asyncrunner retry` in its state folder",
    "DAGManJobId": "it is a node of a DAG, which would take its removal for a failure",
    "PeriodicRelease": "its own periodic_release may start it again",
    "SUBMIT_Iwd": "its files were spooled, and would be removed with it",
    "SuccessCheckpointExitCode": "its checkpoint would be removed with it",
    "OutputDestination": "its output_destination would not be carried over",
    **dict.fromkeys(("ContainerImage", "DockerImage", "SingularityImage"), "its container would not be carried over"),
    **dict.fromkeys(("x509userproxy", "OAuthServicesNeeded"), "its credentials would not be carried over"),
}
_TRANSFERS = {
    "TransferInput": "transfer_input_files",
    "TransferOutput": "transfer_output_files",
    "TransferOutputRemaps": "transfer_output_remaps",
}
_TEXTS = {
    "AcctGroup": "accounting_group",
    "AcctGroupUser": "accounting_group_user",
    "ConcurrencyLimits": "concurrency_limits",
}
_EXPRESSIONS = {"Requirements": "requirements", "Rank": "rank", "JobPrio": "priority", "RequireGPUs": "require_gpus"}
_CARRIED_OVER = ("ProjectName", "JobFlavour", "MaxRuntime", "WantFlocking", "WantGlideIn", "PreserveRelativePaths")
_ATTRIBUTES = (
    *("Owner", "JobUniverse", "In", "Env", "Environment", "ShouldTransferFiles", "TransferExecutable"),
    *(*_OBSTACLES, *_TRANSFERS, *_TEXTS, *_EXPRESSIONS, *_CARRIED_OVER),
)
# In the newer syntax only single quotes group words, and within them one is written twice.
_WORD = re.compile(r"(?:'(?:''|[^'])*'|[^ \t\r\n'])+")
_QUOTED = re.compile(r"'((?:''|[^'])*)'")
_NOT_FOR_JOBS = ("_CONDOR_", "ASYNCRUNNER_")


class HtcondorRescue(ShellRescue):
    def __init__(
        self,
        commands: Commands,
        shared_filesystem: bool,
        attributes: Sequence[str],
        describe: Callable[[Ad, str | None, bool], ForeignJob],
    ) -> None:
        """`describe` takes an ad with those `attributes`, its schedd, and whether it is in the queue."""
        super().__init__(commands.transport)
        self._commands = commands
        self._is_shared = shared_filesystem
        self._attributes = attributes
        self._describe = describe

    async def recent(self, since: float, now: float) -> list[ForeignJob]:
        theirs = f"{await self._of_the_user()} && {KEY_ATTRIBUTE} is undefined"
        is_recent = f"EnteredCurrentStatus >= {since:.0f}"
        has_ended = f"member(JobStatus, {{{Status.REMOVED}, {Status.COMPLETED}, {Status.HELD}}})"
        selection = f"-constraint {quote(f'{theirs} && ({is_recent} || !{has_ended})')}"
        queued = await self._commands.queue(None, selection, self._attributes)
        past = await self._commands.history(None, f"{theirs} && {is_recent}", None, self._attributes)
        found = {(int(ad.cluster), ad.proc): self._describe(ad, None, False) for ad in reversed(past)}
        found |= {(int(ad.cluster), ad.proc): self._describe(ad, None, True) for ad in queued}
        return [found[key] for key in sorted(found)]

    async def submissions(self, jobs: Sequence[ForeignJob]) -> list[Submission]:
        held = f"-constraint {quote(f'{await self._of_the_user()} && JobStatus == {Status.HELD}')}"
        ads: dict[str, Ad] = {}
        for schedd in {job.id.partition("@")[2] or None for job in jobs}:
            found = await self._commands.queue(schedd, held, list(dict.fromkeys((*self._attributes, *_ATTRIBUTES))))
            ads |= {self._describe(ad, schedd, True).id: ad for ad in found}
        described = [self._submission(job, ads.get(job.id)) for job in jobs]
        files = await self._files((each.path for each in described if each.path), most=0)
        return [
            replace(each, rescued_by=by, files={path: files[path] for path in files.keys() & {each.path}})
            for each, by in zip(described, await self._rescuers(jobs), strict=True)
        ]

    def _submission(self, job: ForeignJob, ad: Ad | None) -> Submission:
        if ad is None:
            why = "it is another user's" if job.is_held else "only held jobs can be taken, and it has left the queue"
            return Submission(problem=why)
        try:
            ours = _job_of(job, ad, self._is_shared)
        except InputError as error:
            return Submission(problem=error.problem)
        is_on_the_node = not self._is_shared and ad.number("TransferExecutable") == 0
        return Submission(is_here=self._transport.is_here, job=ours, path=None if is_on_the_node else _program(ad))

    async def _of_the_user(self) -> str:
        return f"Owner =?= {json.dumps((await self._transport.run('id -un')).text.strip())}"


def _job_of(job: ForeignJob, ad: Ad, is_shared: bool) -> Job:
    """Raises InputError if our job would not do the same as the original."""
    for name in filter(ad.may_be_true, _OBSTACLES):
        raise InputError(_OBSTACLES[name])
    if ad.number("JobUniverse") != _VANILLA:
        raise InputError("it is not of the vanilla universe")
    if ad.text("In") not in (None, "/dev/null"):
        raise InputError("its standard input would not be carried over")
    for name in ("Cmd", "Args", "Arguments", "Env", "Environment", "Iwd", "Out", "Err", *_TRANSFERS):
        if ad.is_expression(name) or "$$(" in (ad.text(name) or ""):
            raise InputError(f"its {name} is known only once it is matched to a machine")
        if "\ufffd" in (ad.text(name) or ""):
            raise InputError(f"its {name} is not UTF-8")
    arguments = _words(text) if (text := ad.text("Arguments")) else re.findall(r"[^ \t\r\n]+", ad.text("Args") or "")
    settings = _words(text) if (text := ad.text("Environment")) else (ad.text("Env") or "").split(";")
    program, params = _with_transfers(ad, is_shared)
    params |= {key: text for name, key in _TEXTS.items() if (text := ad.text(name))}
    expressions = _EXPRESSIONS | {name: f"+{name}" for name in _CARRIED_OVER}
    params |= {key: text for name, key in expressions.items() if (text := ad.expression(name))}
    request = job.request
    return Job(
        command=[program, *arguments],
        cwd=job.folder,
        env={
            name: value
            for name, has_value, value in (each.partition("=") for each in settings)
            if has_value and re.fullmatch(r"[A-Za-z_]\w*", name, re.A) and not name.startswith(_NOT_FOR_JOBS)
        },
        stdout=job.stdout,
        stderr=job.stderr,
        cores=request.cores,
        memory=f"{request.memory_mb}M" if request.memory_mb else None,
        walltime=f"{request.walltime_s}s" if request.walltime_s else None,
        disk=f"{request.disk_mb}M" if request.disk_mb else None,
        gpus=request.gpus or None,
        params=params,
    )


def _with_transfers(ad: Ad, is_shared: bool) -> tuple[str, dict[str, Any]]:
    """The program as the job finds it, and the params that send its files."""
    program, wanted = _program(ad), ad.text("ShouldTransferFiles")
    params = {key: text for name, key in _TRANSFERS.items() if (text := ad.text(name))}
    if is_shared:
        if wanted == "YES" or params:
            raise InputError("it transfers files; name a backend that has `shared_filesystem: false`")
        return program, {}
    if wanted == "NO":
        raise InputError("it needs a shared file system; name a backend that has `shared_filesystem: true`")
    if ad.expression("TransferOutput") == '""':
        params["transfer_output_files"] = '""'
    if remaps := params.get("transfer_output_remaps"):
        params["transfer_output_remaps"] = f'"{remaps}"'
    if ad.number("TransferExecutable") == 0:
        return program, params
    inputs = ", ".join(filter(None, (program, params.get("transfer_input_files"))))
    return f"./{posixpath.basename(program)}", params | {"transfer_input_files": inputs}


def _program(ad: Ad) -> str:
    return posixpath.join(ad.text("Iwd") or "", ad.text("Cmd") or "")


def _words(text: str) -> list[str]:
    return [_QUOTED.sub(lambda match: match[1].replace("''", "'"), word) for word in _WORD.findall(text)]
