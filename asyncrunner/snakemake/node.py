"""Runs the node's Snakemake, fitted to the attempt:  python -m asyncrunner.snakemake.node -m snakemake ARGUMENTS"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from snakemake import cli, persistence
from snakemake.logging import logger

from asyncrunner.snakemake.errors import FirstError

PLAN = "ASYNCRUNNER_SNAKEMAKE"  # in JSON: what `main` takes from it


def main() -> None:
    plan = json.loads(os.environ.pop(PLAN))
    for output, backup in plan["backups"].items():
        _restore(output, backup)
    persistence.PersistenceBase.finished = _leave_marked_incomplete
    grown = dict(_grown(plan["resources"], os.environ))
    # A second --set-resources takes the place of the first, so the user's own are repeated.
    theirs = [each for each in plan["set_resources"] if _normalised(each.partition("=")[0]) not in grown]
    settings = ["--set-resources", *theirs, *(f"{key}={value}" for key, value in grown.items())] if grown else []
    sys.argv = ["snakemake", *sys.argv[3:], *settings]
    first_error = FirstError(logger)
    try:
        cli.main()
    except SystemExit as exit:
        sys.exit(exit.code and first_error.tell())


async def _leave_marked_incomplete(_persistence: object, _job: object) -> None:
    """Outputs count only once the main Snakemake has heard our verdict, which may be that a step ran out of memory."""


def _grown(resources: list[dict[str, Any]], environment: Mapping[str, str]) -> Iterator[tuple[str, int | str]]:
    """Each rule's amount changes as the whole job's has."""
    for each in resources:
        given = int(environment[each["variable"]] or each["asked"])
        for rule, amount in each["rules"].items() if given != each["asked"] else ():
            yield f"{rule}:{each['name']}", max(1, amount * given // each["asked"])


def _normalised(key: str) -> str:
    rule, _, name = key.partition(":")
    return f"{rule}:mem_mb" if name in ("mem", "mem_mib") else key


def _restore(output: str, backup: str) -> None:
    """An attempt that was killed has left an update() output half changed. Snakemake would go on from that."""
    if os.path.isdir(backup):
        shutil.rmtree(output, ignore_errors=True)
    if os.path.lexists(backup):
        shutil.move(backup, output)


if __name__ == "__main__":
    main()
