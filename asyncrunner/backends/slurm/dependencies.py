"""Slurm refuses `afterok` for a job that has left its queue. A retry, or a late task of an array, comes after that."""

import re

from asyncrunner.backends.slurm.commands import Commands, NoAccounting

_ID = re.compile(r"(\d+)(?:_(\d+|\*))?")


async def still_open(commands: Commands, cluster: str | None, dependency: str) -> str:
    """The value of --dependency, without the parts that accounting shows to be met."""
    ids = {match[1] for name in re.split("[:,?]", dependency) if (match := _ID.fullmatch(name))}
    try:
        accounts = await commands.accounts(cluster, ids, dict.fromkeys(ids, ""), ()) if ids else {}
    except NoAccounting:
        return dependency

    def is_met(kind: str, name: str) -> bool:
        if not (match := _ID.fullmatch(name)):
            return False
        job_id, task = match.groups("*")
        tasks = [each for key, each in accounts.items() if key[0] == job_id and task in ("*", str(key[1]))]
        if not tasks or not all(each.is_final for each in tasks):
            return False
        return kind == ("afterok" if all(each.state == "COMPLETED" for each in tasks) else "afternotok")

    left = []
    for kind, *names in (part.split(":") for part in re.split("[,?]", dependency)):
        if (unmet := [name for name in names if not is_met(kind, name)]) or not names:
            left.append(":".join([kind, *unmet]))
        elif "?" in dependency:  # any one part will do
            return ""
    return ("?" if "?" in dependency else ",").join(left)
