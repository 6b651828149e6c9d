"""From a Snakemake job to one of ours: its name, its tool, and what the node runs."""

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage
from snakemake_interface_executor_plugins.utils import encode_target_jobs_cli_args, format_cli_arg, maybe_base64

from asyncrunner import Config, Job
from asyncrunner.model.errors import of_one_job
from asyncrunner.snakemake import node, resources, updates
from asyncrunner.snakemake.claims import FOLDER, identity
from asyncrunner.snakemake.groups import members

if TYPE_CHECKING:
    from asyncrunner.snakemake.plugin import Executor

IDENTITY, TOKEN = "snakemake-job", "snakemake-submission"  # labels
_LONGEST_NAME = 200
_LISTED_FILES = 20  # more go in a file


def tool_of(job: Any) -> str:
    """Rules that only a pipe joins have a group with a random name."""
    is_named = job.is_group() and any(member.rule.group for member in job)
    return str(job.groupid) if is_named else "+".join(sorted({member.rule.name for member in members(job)}))


def names_for(job: Any) -> tuple[str, str]:
    """As in `align.sample=s1`, and another for when a job with other outputs has that name."""
    pairs = [pair for member in members(job) for pair in member.wildcards.items()]
    # A group's members come in no order, so each wildcard is given its least value.
    wildcards = {key: min(str(value) for each, value in pairs if each == key) for key in sorted(dict(pairs))}
    name = ".".join([tool_of(job), *(f"{key}={value}" for key, value in wildcards.items())])[:_LONGEST_NAME]
    return name, f"{name}.{identity(job)[:8]}"


def job_for(job: Any, executor: "Executor", config: Config, backend: str | None, token: str) -> Job:
    """The asyncrunner job, still without a name. Raises InputError."""
    fields: dict[str, Any] = {"command": ["snakemake"], "tool": tool_of(job), "backend": backend}
    with of_one_job():
        [(_, routes)] = config.preview([Job(**fields)])
        fields |= resources.fields_of(job, routes[0])
        fields["command"] += _arguments(job, executor)
        env = executor.envvars() | {node.PLAN: _plan(job, executor.workflow, fields, token)}
        logs = [os.path.abspath(path) for path in job.log if not path.is_storage]
        labels = {IDENTITY: identity(job), TOKEN: token}
        start = executor.workflow.workdir_init  # from where the node follows a `workdir:` again
        [(checked, _)] = config.preview([Job(**fields, cwd=start, env=env, scan=logs, labels=labels)])
    return checked


def script_for(job: Any, executor: "Executor") -> str:
    """The script that starts Snakemake on the node. It is the same for every job of a run."""
    workflow = executor.workflow
    folder = f" --directory {shlex.quote(workflow.workdir_init)}" if workflow.overwrite_workdir else ""
    return f"#!/bin/bash\n{executor.format_job_exec(job)}{folder}\n"


def _arguments(job: Any, executor: "Executor") -> list[str]:
    line, words = executor.own_args(job), []
    # Snakemake quotes the user's text as Python would, which a shell would misread.
    for option, values in (
        ("--target-jobs", encode_target_jobs_cli_args(job.get_target_spec())),
        ("--unneeded-temp-files", list(executor.dag.get_unneeded_temp_files(job))),
    ):
        line = line.replace(format_cli_arg(option, values), "", 1)
        words += [option, *map(str, values)] if values else []
    is_shared = SharedFSUsage.INPUT_OUTPUT in executor.workflow.storage_settings.shared_fs_usage
    return words + shlex.split(line) + (_waiting_for(job) if is_shared else [])


def _waiting_for(job: Any) -> list[str]:
    """A network file system may show the inputs late."""
    files = [f"./{path}" if path.startswith("-") else path for path in map(str, job.get_wait_for_files())]
    if len(files) <= _LISTED_FILES:
        return ["--wait-for-files", *files] if files else []
    (listing := inputs_file(job)).write_text("".join(f"{path}\n" for path in files))
    return ["--wait-for-files-file", str(listing)]


def inputs_file(job: Any) -> Path:
    return FOLDER.absolute() / f"{identity(job)}.inputs"


def _plan(job: Any, workflow: Any, fields: dict[str, Any], token: str) -> str:
    theirs = workflow.spawned_job_args_factory.get_set_resources_args()[0].split()[1:]
    return json.dumps(
        {
            "token": token,
            "resources": resources.growing(job, fields),
            "set_resources": maybe_base64(None)(theirs),
            "backups": updates.backups(job, workflow.persistence),
        }
    )
