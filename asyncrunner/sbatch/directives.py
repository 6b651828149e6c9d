"""The #SBATCH lines of a script, and what its commands ask of Slurm."""

import re
from collections.abc import Iterator

from asyncrunner.model.errors import InputError
from asyncrunner.sbatch.options import Options, add, from_words

DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM(?=\s+-))(.*)")
_IGNORED_BY_SBATCH = re.compile(r"\s*#SBATCH\s+-")
_TRANSLATED_BY_SBATCH = re.compile(r"#(PBS|BSUB)\s+-")
# A word ends at a space or a #, unless that is quoted or escaped.
_WORD = re.compile(r"""\s*((?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^\s"'\\#])+)""", re.ASCII)
_QUOTING = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|(\\.)""")
_REQUEUES = re.compile(r"\bscontrol\W+requeue")
_REQUEUES_ITS_TASK = re.compile(r"""(?<!/)\bscontrol\W.*SLURM_ARRAY_JOB_ID[}"]+_[$"{]+SLURM_ARRAY_TASK_ID""")
_NAMES_ITS_ARRAY = re.compile(r"(?:\b(?:scancel|scontrol|squeue|sacct)\s|\bafter[a-z]*:).*\$\{?SLURM_ARRAY_JOB_ID")
_LOOKALIKES = re.compile("[\u00a0\u2010-\u2015\u2018\u2019\u201c\u201d\u2212]")


def read(text: str, file: str, ignore_pbs: bool) -> tuple[Options, list[str]]:
    """The options, and a warning for each line that looks like a directive and that sbatch does not read."""
    options: Options = {}
    warnings: list[str] = []
    foreign, is_header = None, True
    for number, line in enumerate(text.split("\n"), 1):
        is_header &= line.strip()[:1] in "#"
        if is_header and (directive := DIRECTIVE.match(line)):
            try:
                add(options, _options_in(directive[1]))
            except InputError as error:
                raise InputError(error.problem, file=file, line=number) from None
        elif _IGNORED_BY_SBATCH.match(line) and len(warnings) < 3:
            why = "it is indented" if is_header else "it comes after the first command"
            warnings.append(f"{file}:{number}: sbatch ignores this directive, since {why}; so it has no effect here")
        elif is_header and (other := _TRANSLATED_BY_SBATCH.match(line)):
            foreign = foreign or (other[1], number)
    if foreign and not (ignore_pbs or "ignore-pbs" in options):
        problem = f"#{foreign[0]} lines are not translated; write them as #SBATCH lines, or add `#SBATCH --ignore-pbs`"
        raise InputError(problem, file=file, line=foreign[1])
    return options, warnings


def requeues_itself(text: str) -> bool:
    return any(_REQUEUES.search(line) for _, line in _commands(text))


def check_commands(text: str, file: str, may_requeue: bool) -> list[str]:
    """Returns warnings, or raises InputError, for commands that would fail silently outside plain sbatch."""
    warnings, is_bash = [], "bash" in text.lstrip().partition("\n")[0]
    for number, line in _commands(text):
        names_its_array = "SLURM_ARRAY_JOB_ID" in line and _NAMES_ITS_ARRAY.search(line)
        if not _REQUEUES.search(line):
            if names_its_array:
                warnings.append(
                    f"{file}:{number}: Slurm will not know $SLURM_ARRAY_JOB_ID, which is asyncrunner's number"
                )
        elif not may_requeue or (names_its_array and not (is_bash and _REQUEUES_ITS_TASK.search(line))):
            cure = "give it $SLURM_JOB_ID" if may_requeue else "take out --no-requeue"
            problem = f"`scontrol requeue` would be denied, so unfinished work could pass for a success; {cure}"
            raise InputError(problem, file=file, line=number)
    return warnings[:3]


def _commands(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if not line.lstrip().startswith("#"))


def _options_in(line: str) -> Options:
    words, end = [], 0
    while word := _WORD.match(line, end):
        words.append(_QUOTING.sub(lambda match: re.sub(r"\\(.)", r"\1", match[match.lastindex or 0]), word[1]))
        end = word.end()
    if line[end:].strip()[:1] not in "#":
        raise InputError("a quote is not closed, or the line ends in a backslash; write each directive on one line")
    if words[:1] in (["hetjob"], ["packjob"]):
        raise InputError("`hetjob` is not supported, since its parts have no one size to grow; use plain sbatch")
    if lookalike := next((found for word in words if (found := _LOOKALIKES.search(word.partition("=")[0]))), None):
        raise InputError(f"it has a {lookalike[0]!r}, as in text copied from a web page; type the line again")
    options, rest = from_words(words)
    if rest:
        raise InputError(f"{rest[0]!r} is no option; write each as --name=value, and begin a comment with #")
    return options
