"""update() outputs, which a rule changes in place. Each attempt must begin from what was there before the first.

The first attempt makes the backup, in Snakemake's own place for it. The main Snakemake then drops or restores it.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from snakemake.io import is_flagged

from asyncrunner.snakemake.groups import members


def updates(job: Any) -> list[Any]:
    return [path for member in members(job) for path in member.output if is_flagged(path, "update")]


def absent_updates(job: Any) -> list[str]:
    return [str(path) for path in updates(job) if not os.path.lexists(path)]


def backups(job: Any, persistence: Any) -> dict[str, str | None]:
    """The backup's path for each update() output, both absolute. None for an output that does not exist."""
    return {
        os.path.abspath(path): os.path.abspath(persistence._get_backup_path(Path(path)))
        if os.path.lexists(path)
        else None
        for path in updates(job)
    }


def begin_attempt(output: str, backup: str | None) -> None:
    if backup and not os.path.lexists(backup):
        _copy(output, draft := f"{backup}.new")
        os.rename(draft, backup)
    elif backup:
        _copy(backup, output)
    else:
        _remove(output)


def undo(output: str, persistence: Any, was_absent: bool) -> None:
    if was_absent:
        _remove(output)
    elif persistence._get_backup_path(Path(output)).exists():
        persistence.restore_output(Path(output))


def keep_if_untouched(output: str, persistence: Any) -> None:
    """If its job fails before any attempt has made a backup, Snakemake would delete it for want of one."""
    if os.path.exists(output) and not persistence._get_backup_path(Path(output)).exists():
        persistence.backup_output(Path(output))


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    Path(path).unlink(missing_ok=True)


def _copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(source):
        _remove(target)
        shutil.copytree(source, target)
    else:
        shutil.copy(source, target)
