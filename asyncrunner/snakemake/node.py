"""Runs the node's Snakemake, fitted to the attempt:  python -m asyncrunner.snakemake.node -m snakemake ARGUMENTS"""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from snakemake import cli, dag, jobs, persistence
from snakemake.executors import local
from snakemake.logging import logger

from asyncrunner.snakemake import updates
from asyncrunner.snakemake.errors import FirstError

PLAN = "ASYNCRUNNER_SNAKEMAKE"  # in JSON: what `main` takes from it
MODULE = "asyncrunner.snakemake.node"


def main() -> None:
    plan, arguments = json.loads(os.environ[PLAN]), sys.argv[3:]
    _disable_finalisation(plan["token"])
    if arguments[arguments.index("--mode") + 1] == "remote":  # and not a Snakemake that this one has started
        for output, backup in plan["backups"].items():
            updates.begin_attempt(output, backup)
        arguments += _set_resources(plan)
    sys.argv = ["snakemake", *arguments]
    first_error = FirstError(logger)
    try:
        cli.main()
    except SystemExit as exit:
        sys.exit(exit.code and first_error.tell())


def _disable_finalisation(token: str) -> None:
    """An attempt that this Snakemake counts as a success may still be retried, as when a step ran out of memory.

    So what cannot be undone is left to the main Snakemake: unmarking outputs, protecting them, and dropping backups.
    """

    async def nothing(*_: object) -> None:
        pass

    records, mark = persistence.PersistenceBase, persistence.PersistenceBase.started
    records.started = lambda self, job, external_jobid=None: mark(self, job, token)
    records.finished = nothing
    records.cleanup = records.backup_output = records.cleanup_backup = dag.DAG.handle_protected = lambda *_: None
    records.restore_output = lambda *_: True
    jobs.Job.restart_times = 0  # a rule's `retries` would run here too, with no more memory
    local.Executor.get_python_executable = lambda _: f"{shlex.quote(sys.executable)} -m {MODULE}"


def _set_resources(plan: dict[str, Any]) -> list[str]:
    ours = dict(_amounts(plan["resources"], os.environ))
    # A second --set-resources takes the place of the first, so the user's own are repeated.
    theirs = [each for each in plan["set_resources"] if _normalised(each.partition("=")[0]) not in ours]
    return ["--set-resources", *theirs, *(f"{key}={value}" for key, value in ours.items())] if ours else []


def _amounts(resources: list[dict[str, Any]], environment: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """Scales each rule's amount by the factor by which the whole job's request has changed."""
    for each in resources:
        given = int(environment[each["variable"]] or each["asked"])
        for rule, amounts in each["rules"].items():
            # A group's members may have different ones, and only one can be set for their rule.
            if given != each["asked"] or len(set(amounts)) == 1:
                yield f"{rule}:{each['name']}", max(1, max(amounts) * given // each["asked"])


def _normalised(key: str) -> str:
    rule, _, name = key.partition(":")
    return f"{rule}:mem_mb" if name in ("mem", "mem_mib") else key


if __name__ == "__main__":
    main()
