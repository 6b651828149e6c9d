"""The folder for scripts and logs, on the host where a scheduler's commands run."""

import re
import secrets
from collections.abc import Mapping
from shlex import quote

from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell.transport import Transport

VARIABLE = re.compile(r"\$([A-Za-z_]\w*|\{[A-Za-z_]\w*\})", re.ASCII)
_MISSING = "missing"


def not_installed(scheduler: str, where: str) -> Misconfigured:
    return Misconfigured(
        f"{scheduler}'s commands are not on PATH on {where}; give the backend `setup` lines such as "
        f"`module load {scheduler.lower()}`, or set its `ssh` to a host that has them, or run asyncrunner there"
    )


async def find_commands(transport: Transport, scheduler: str, tools: str) -> None:
    if (await transport.run(_finding(tools))).text.strip() == _MISSING:
        raise not_installed(scheduler, transport.where)


def _finding(tools: str) -> str:
    return f'for tool in {tools}; do type "$tool" >/dev/null || {{ echo {_MISSING}; exit; }}; done'


async def make(transport: Transport, workdir: str, scheduler: str, tools: str, unfit: str) -> tuple[str, str]:
    """Makes the workdir, and returns its path and the home folder's. The path may have no character of `unfit`."""
    parts = VARIABLE.split(f"$HOME{workdir[1:]}" if workdir.partition("/")[0] == "~" else workdir)
    path = "".join(f'"${{{part.strip("{}")}:?is not set}}"' if n % 2 else quote(part) for n, part in enumerate(parts))
    result = await transport.run(
        f'{_finding(tools)}\nmkdir -p -- {path} && CDPATH= cd -- {path} && [ -w . ] && printf "%s\\0%s" "$PWD" "$HOME"'
    )
    if result.text.strip() == _MISSING:
        raise not_installed(scheduler, transport.where)
    if result.status:
        raise Misconfigured(
            f"cannot write in {workdir} on {transport.where} ({result.complaint}); set another `workdir`"
        )
    folder, _, home = result.text.partition("\0")
    for character in sorted(set(folder) & set(unfit)):
        raise Misconfigured(f"{scheduler} cannot take the {character!r} in {folder!r}; set a plainer `workdir`")
    return folder, home


def writing(folder: str, files: Mapping[str, str], failure: int = 1) -> list[str]:
    """Lines of shell that make a batch's folder, or exit with the status `failure`. Each text ends in a newline."""
    end = secrets.token_hex(16)
    # Private, since env has secrets. By umask, so that a default ACL can still let in the account that runs the jobs.
    lines = [f"(umask 077; mkdir -p {quote(folder)}) || exit {failure}"]
    for name, text in files.items():
        # Renamed into place, in case the tasks of an earlier try are reading them by now.
        path = quote(f"{folder}/{name}")
        lines.append(f"cat >{path}.$$ <<'{end}' && mv -f {path}.$$ {path} || exit {failure}\n{text}{end}")
    return lines


def tidying(folder: str) -> str:
    """Shell that removes the folder of a batch that was refused."""
    return f"rm -f {quote(folder)}/* && rmdir {quote(folder)}"
