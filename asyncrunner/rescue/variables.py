"""Variables that a script may have had from whoever submitted it, as in `SAMPLE=s1 sbatch align.sh`."""

import os
import posixpath
import re
from collections.abc import Collection

from asyncrunner.model.script import Script

# Set by Slurm, a login, the shell or a module.
_PROVIDED = re.compile(
    r"(SLURM|SBATCH_|SRUN_|BASH|CUDA_|OMP_|CONDA_|EBROOT|LMOD_|MODULE|XDG_|LC_|ASYNCRUNNER_)\w*|\w*PATH|_|"
    r"HOME|USER|LOGNAME|SHELL|LANG|TMPDIR|PWD|OLDPWD|HOSTNAME|RANDOM|SECONDS|LINENO|E?UID|PPID|IFS|OPTARG|OPTIND|"
    r"REPLY|PIPESTATUS|FUNCNAME|OSTYPE|EPOCH\w+"
)
_NOT_EXPANDED = re.compile(r"""\\.|(?:^|(?<=\s))#.*|'[^']*'|("(?:\\.|[^"\\])*")""", re.M)
_IN_SHELL = re.compile(r"(?<!\\)\$(?:\{[#!]?)?([A-Za-z_]\w*)", re.A)
_IN_OTHERS = re.compile(r"""(?:environ\[|environ\.get\(|getenv\(|ENV[\[{])["']?([A-Za-z_]\w*)""", re.A)


def missing(text: bytes, known: Collection[str]) -> list[str]:
    """The variables that the script reads, does not seem to set, and would not have in a rerun."""
    code, words = os.fsdecode(text), Script(text=text).interpreter
    read, own = _IN_OTHERS.findall(code), set[str]()
    if any(re.match(r"(ba|da|k|z|t?c)?sh\b", posixpath.basename(word)) for word in words):
        code = _NOT_EXPANDED.sub(lambda match: match[1] or "", code)
        read += _IN_SHELL.findall(code)
        own = set(re.findall(r"([A-Za-z_]\w*)(?:\[[^\]]*\])?\+?=(?!\"?\$\{?\1\b)", code))
        for names in re.findall(r"\b(?:for|read|mapfile|readarray|getopts|declare|local|printf -v)\b([^;<\n]*)", code):
            own.update(re.findall(r"\w+", _IN_SHELL.sub("", names)))
    return [name for name in dict.fromkeys(read) if not (name in own or name in known or _PROVIDED.fullmatch(name))]
