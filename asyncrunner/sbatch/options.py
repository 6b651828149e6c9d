"""sbatch's options, and how it reads them from words and from variables."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from asyncrunner.model.errors import InputError

Options = dict[str, str | Literal[True]]  # by long name

# Those of Slurm 22.05 to 26.05, each with its letter if it has one.
_WITH_A_VALUE = """
    account:A acctg-freq array:a batch bb bbf begin:b chdir:D cluster-constraint clusters:M comment constraint:C
    container container-id context core-spec:S cores-per-socket cpu-freq cpus-per-gpu cpus-per-task:c deadline
    delay-boot dependency:d distribution:m error:e exclude:x export export-file extra extra-node-info:B gid gpu-bind
    gpu-freq gpus:G gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input:i job-name:J
    kill-on-invalid-dep licenses:L mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network
    nodefile:F nodelist:w nodes:N ntasks:n ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode
    output:o partition:p power prefer priority profile qos:q reservation segment signal sockets-per-node switches
    thread-spec threads-per-core time:t time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
# These take no value, or only one that is attached, as in --nice=5.
_WITHOUT = """
    contiguous exclusive get-user-env help:h hold:H ignore-pbs nice no-kill:k no-requeue oom-kill-step overcommit:O
    oversubscribe:s parsable propagate quiet:Q reboot requeue resv-ports spread-job stepmgr test-only usage
    use-min-nodes verbose:v version:V wait:W
"""
_TAKES_A_VALUE = {
    each.partition(":")[0]: table is _WITH_A_VALUE for table in (_WITH_A_VALUE, _WITHOUT) for each in table.split()
}
_BY_LETTER = {letter: name for name, letter in re.findall(r"(\S+):(\w)", _WITH_A_VALUE + _WITHOUT)}
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}

# SBATCH_JOB_NAME sets --job-name, and so on.
_BY_VARIABLE = """
    account acctg-freq batch clusters constraint container container-id core-spec cpus-per-gpu delay-boot distribution
    error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags hint
    ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu network no-kill no-requeue open-mode output overcommit
    partition power profile qos requeue reservation signal spread-job thread-spec threads-per-core tres-bind
    tres-per-task use-min-nodes wait wait-all-nodes wckey
"""
_VARIABLES = {
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SBATCH_TIMELIMIT": "time",
} | {f"SBATCH_{name.upper().replace('-', '_')}": name for name in _BY_VARIABLE.split()}

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


def from_words(words: Sequence[str], ours: Collection[str] = ()) -> tuple[Options, list[str]]:
    """Returns the leading options, and the words after them. `ours` names extra options that take a value."""
    options: Options = {}
    left = list(words)
    while left and left[0].startswith("-") and left[0] != "-":
        word = left.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            typed, has_value, value = word[2:].partition("=")
            name = typed if typed in ours else _long_name(typed)
        elif name := _BY_LETTER.get(word[1], ""):
            has_value = value = word[2:]
            if value and not _TAKES_A_VALUE[name] and name != "no-kill":  # as in -Qv, but not -koff
                left.insert(0, f"-{value}")
                has_value = ""
        else:
            raise InputError(f"sbatch has no option {word[:2]}; see `man sbatch`")
        needs_one = name in ours or _TAKES_A_VALUE.get(name)
        if needs_one and not has_value and not left:
            raise InputError(f"--{name} needs a value; write --{name}=VALUE")
        add(options, {name: value if has_value else left.pop(0) if needs_one else True})
    return options, left


def from_variables(environment: Mapping[str, str]) -> Options:
    options: Options = {}
    for variable, name in _VARIABLES.items():
        if value := environment.get(variable):
            has_value = _TAKES_A_VALUE[name] or (name == "exclusive" and value in ("user", "mcs", "topo"))
            if has_value or value.lower() not in ("0", "no"):
                options[name] = value if has_value else True
    return options


def merged(*levels: Options) -> Options:
    """The later level wins, also where it asks for memory in another way."""
    options: Options = {}
    for level in levels:
        if len(ways := [name for name in _MEMORY if name in level]) > 1:
            raise InputError(f"Slurm takes either --{ways[0]} or --{ways[1]}; remove one")
        options = {name: value for name, value in options.items() if not (ways and name in _MEMORY)}
        add(options, level)
    return options


def add(options: Options, later: Options) -> None:
    """An option that is given again takes the earlier one's place, but the values of --mail-type add up."""
    mail = [str(each["mail-type"]) for each in (options, later) if "mail-type" in each]
    options |= later
    if mail and "NONE" not in map(str.upper, mail):
        options["mail-type"] = ",".join(mail)


def _long_name(typed: str) -> str:
    """Expands a unique prefix. An unknown name is kept, since it may belong to one of sbatch's plug-ins."""
    if typed in _TAKES_A_VALUE or typed in _ALIASES:
        return _ALIASES.get(typed, typed)
    if not re.fullmatch(r"[a-z][a-z0-9-]*", typed):
        raise InputError(f"sbatch has no option --{typed}; see `man sbatch`")
    if len(names := sorted(name for name in _TAKES_A_VALUE if name.startswith(typed))) > 1:
        raise InputError(f"--{typed} may mean --{' or --'.join(names)}; write it in full")
    return names[0] if names else typed
