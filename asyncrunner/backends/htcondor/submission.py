"""What is written for a batch: a submit description, which has nothing of any job in it, and the script that it runs.

HTCondor expands macros even in quotes, and cannot take a newline at all. So commands, variables and paths go into the
batch's list of tasks. Where HTCondor itself needs a job's path, it gets a link to it in the batch's folder.
"""

import re
from collections.abc import Iterator, Sequence
from posixpath import dirname

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import job_files, launch, script
from asyncrunner.backends.shell.snippets import word
from asyncrunner.model.log_files import batch_file
from asyncrunner.model.state import Batch

KEY_ATTRIBUTE = "AsyncrunnerKey"
AVOID_ATTRIBUTE = "AsyncrunnerAvoid"
UNFIT_IN_PATHS = "\n\r\\$\"',;="
_ARGUMENTS = "$(Process) $(Cluster).$(Process)"
_NOT_AVOIDED = f"stringListIMember(TARGET.Machine, MY.{AVOID_ATTRIBUTE}) =!= true"
_CODES = "_asyncrunner.codes"
# Params with which HTCondor starts a job's script more than once.
_SEVERAL_STARTS = {"checkpoint_exit_code", "+successcheckpointexitcode", "machine_count", "node_count"}
_FIT = "true fit"  # a test in each task, which `links` turns to `false` if the task's paths are unusable

# Jobs are started with SIGPIPE ignored, so `zcat | head` would fail. A shell cannot undo that; a newer env can.
_AS_ON_A_LOGIN = """_ar_launcher="/usr/bin/env --default-signal=PIPE"
$_ar_launcher /bin/true 2>/dev/null || _ar_launcher=
PATH=${PATH%:.}
[ -n "$HOME" ] || HOME=~
export PATH HOME ASYNCRUNNER_SCHEDULER_ID=$2"""
_SIGNALS = "TERM INT HUP QUIT USR1 USR2"  # any may be the job's kill_sig, which goes to its first process alone

# Without a shared file system there is no exit record, and the list of tasks comes on standard input.
_SCRIPT_IN_SCRATCH = f"""{_AS_ON_A_LOGIN}
export ASYNCRUNNER_EXIT_CODES_FILE="$PWD/{_CODES}"
set -e
_ar_task=$(sed -n "$(($1 + 1)){{p;q;}}")
exec </dev/null
eval "$_ar_task"; exit 126
"""


def files(batch: Batch, members: Sequence[Member], shared: bool) -> dict[str, str]:
    if not shared:
        tasks = "".join("; ".join(_task_in_scratch(job)) + "\n" for job in members)
        helpers = f"#!/bin/bash\n{script.HELPERS}{launch.batch_helpers(members[0])}\n"
        return {script.TASKS_FILE: tasks, script.SCRIPT_FILE: helpers + _SCRIPT_IN_SCRATCH}
    may_repeat = not _SEVERAL_STARTS.isdisjoint(map(str.lower, batch.placement.destination.params))
    only_once = "" if may_repeat else script.ONLY_ONCE
    before = "\n".join((_AS_ON_A_LOGIN, only_once, 'exec </dev/null >>"$_ar_files.out"', script.OWN_PROCESS_GROUP))
    return script.batch_files(batch.folder, members, before, pass_on=_SIGNALS, after=script.FAIL_IF_SIGNALLED)


def _task_in_scratch(job: Member) -> Iterator[str]:
    own = job.files
    paths = ", ".join(filter(None, (own.cwd, own.stdout, own.stderr)))
    yield ': >"$ASYNCRUNNER_EXIT_CODES_FILE"'
    complaint = word(f"asyncrunner: on the access point, one of these cannot be used: {paths}")
    yield f"if {_FIT}; then :; else printf '%s\\n' {complaint} >&2; exit 1; fi"
    if job.spec.stdout and job.spec.stdout == job.spec.stderr:
        yield "exec 1>&2"
    yield from job_files.setting_outputs_aside(job)
    yield launch.start(job)


def links(batch: Batch, members: Sequence[Member]) -> str:
    """Shell for the submit host, in a pool without a shared file system."""
    lines = [script.HELPERS]
    for index, job in enumerate(members):
        own = job.files
        steps = [f"mkdir -p {word(own.cwd)}"] if own.make_cwd else []
        steps += [f"[ -d {word(own.cwd)} ]", *job_files.keeping_earlier_logs(job)]
        # What has come back from an earlier attempt would pass for this one's, or be mixed with it.
        steps += [f"(cd {word(own.cwd)} && {step})" for step in job_files.setting_outputs_aside(job)]
        logs = {"out": own.stdout if own.stdout != own.stderr else None, "err": own.stderr}
        for target in filter(None, logs.values()):  # HTCondor does not write through a link that leads nowhere
            steps += [f"mkdir -p {word(dirname(target))}", f"true >>{word(target)}"]
        for suffix, path in (logs | {"cwd": own.cwd}).items():
            steps += [f"ln -sfn {word(path)} {word(batch_file(batch.folder, index, suffix))}"] if path else []
        # HTCondor would refuse the whole batch. This way the one job fails, and says why.
        stand_in, tasks = word(batch_file(batch.folder, index, "cwd")), word(f"{batch.folder}/{script.TASKS_FILE}")
        unfit = f"mkdir -p {stand_in}; sed -i '{index + 1}s/{_FIT}/false/' {tasks}"
        lines.append(f"{{ {' && '.join(steps)}; }} 2>/dev/null || {{ {unfit}; }}")
        if own.scan:
            lines.append(f": >{word(batch_file(batch.folder, index, 'start'))}")
    return "\n".join(lines)


def list_of_machines(names: Sequence[str]) -> str:
    return '"' + ",".join(name for name in names if re.fullmatch(r"[A-Za-z0-9_.-]+", name)) + '"'


def description(batch: Batch, log: str, shared: bool) -> str:
    params, request, each = dict(batch.placement.destination.params), batch.request, f"{batch.folder}/$(Process)"
    program = f"{batch.folder}/{script.SCRIPT_FILE}"

    def joined(name: str, ours: str, by: str, form: str = "{}") -> str:
        return f"{form.format(params[name])}{by}{ours}" if name in params else ours

    commands: dict[str, object] = {"batch_name": f"asyncrunner-{batch.key}", "notification": "never"}
    if shared:
        commands["skip_filechecks"] = "true"  # the checks would make and remove two files for each job
        # Through bash, because a shared disk may forbid running what is on it.
        ours = {"executable": "/bin/bash", "arguments": f"\"'{program}' {_ARGUMENTS}\"", "transfer_executable": "false"}
        ours |= {"should_transfer_files": "NO", "initialdir": batch.folder}
    else:
        commands["stream_error"] = "true"  # or it is lost with a job that is held or removed
        ours = {"executable": program, "arguments": _ARGUMENTS, "input": f"{batch.folder}/{script.TASKS_FILE}"}
        ours |= {"should_transfer_files": "YES", "initialdir": f"{each}.cwd"}
        remaps = filter(None, (params.get("transfer_output_remaps", "").strip('"; '), f"{_CODES} = {each}.codes"))
        ours["transfer_output_remaps"] = f'"{"; ".join(remaps)}"'
        if params.get("transfer_output_files", "").strip('"'):
            ours["transfer_output_files"] = joined("transfer_output_files", _CODES, ", ")
    amounts = {
        "request_cpus": request.cores,
        "request_memory": request.memory_mb,
        "request_disk": request.disk_mb and request.disk_mb * 1024,
        "request_gpus": request.gpus,
        "allowed_job_duration": request.walltime_s,  # allowed_execute_duration is not enforced by every version
    }
    commands |= params | ours | {name: amount for name, amount in amounts.items() if amount}
    commands |= {
        # HTCondor would start an evicted job again by itself, over its own logs.
        "requirements": joined("requirements", f"NumJobStarts =?= 0 && {_NOT_AVOIDED}", " && ", "({})"),
        "output": "/dev/null" if shared else f"{each}.out",  # a repeated start would empty it, so the script opens it
        "error": f"{each}.err",
        "log": log,
        "hold": "true",
        "submit_event_notes": f"{batch.key}.$(Process)",
        f"+{KEY_ATTRIBUTE}": f'"{batch.key}"',
        f"+{AVOID_ATTRIBUTE}": list_of_machines(batch.avoided),
        "+UserLogUseXML": 0,  # text, whatever the pool prefers
    }
    return "".join(f"{name} = {value}\n" for name, value in commands.items()) + f"queue {batch.size}\n"
