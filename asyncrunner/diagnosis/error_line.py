"""Picks the line that says what went wrong, in a log that shows no known cause.

The last line is often a stack frame, a hint, or a wrapper's "Done". So lines are ranked, and the last of the best wins.
"""

import re
from enum import IntEnum

LONGEST = 300  # characters
_LINES = 200
_NEAR = 12  # lines from the end, not counting noise, within which a complaint is taken to be the cause


class _Rank(IntEnum):
    NOISE = 0
    CLOSING = 1
    PLAIN = 2
    CONSEQUENCE = 3  # a wrapper saying that something under it has failed
    COMPLAINT = 4
    EXCEPTION = 5


_NOISE = re.compile(
    r"""\W*$
    |\s+(at\ |File\ "|from\ \S+:\d|\.\.\.\ \d+\ (more|common)|\d+:\ |/\S+:\d+)  # stack frames
    |\s*\#\d+\ |Traceback\ \(most|Stack\ ?(back)?trace|goroutine\ \d|[\w./*()]+\(.*\)$|Calls:\ |Backtrace
    |note:\ run\ with|During\ handling\ of|The\ above\ exception|In\ addition:\ Warning
    |\++\ |(real|user|sys)\s+\d|\s*\d+%\|  # set -x, time, a progress bar
    |(slurmstepd|\[[\dT:.-]+\]\ error:).*(cgroup|memory\ cg)""",
    re.X | re.I,
)
_CLOSING = re.compile(
    r"""^((?!error).)*(\b(warn(ing)?|deprecat\w+)\b|\wWarning:)
    |\b(no|0|without)\ (errors?|failures?|failed)\b|\b(errors?|failures?|failed)\s*[:=]\s*0\b
    |^[\W\d]*(done|finished|completed?|exiting|cleaning\ up|clean-?up|bye|usage|try|see|hint|note)\b[^:]*(:\ [\d\W]*)?$
    |^usage:""",
    re.X | re.I,
)
_CONSEQUENCE = re.compile(
    r"""exit(ed|ing)?\ (with\ )?(non-zero\ )?(exit\ )?(code|status)\W*\d*\W*$
    |non-?zero\ (exit|status)|CalledProcessError
    |^(g?make(\[\d+\])?:\ \*\*\*|srun:\ error:.*:\ (Terminated|Killed)
        |Execution\ halted|Abort(ed|ing)\W*$|compilation\ terminated)
    |(step|job|task|command|pipeline|build|execution|workflow|script|process)\ (has\ )?failed\W*$|Broken\ ?pipe
    |\*\*\*\ (JOB|STEP)\ .*CANCELLED|^\W*(fatal\ )?error\W*(termination.*)?$
    |error\W*exiting\W*$|program\ will\ exit|-{5}$
    |Aborted\s+(\(core\ dumped\)|\S)|^terminate\ called""",
    re.X | re.I,
)
_EXCEPTION = re.compile(
    r"""(\[rank\d+\]:\ )?(Exception\ in\ thread\ ".*?"\ |Caused\ by:\ )?[\w.$]*(Error|Exception|Interrupt)(:|$)
    |Error\ in\ .*\ :\ *$|Error\ in\ .*\)\ :\ |panic:|thread\ '.*'\ panicked|\s*what\(\):""",
    re.X,
)
_ANY_CLASS = re.compile(r"[\w.<>]+(:|$)")
_COMPLAINT = re.compile(
    r"""\b(errors?|err|fatal|fail(s|ed|ure)?|can(no|')t|could\ ?n[o']t|unable|denied|refused|invalid|unexpected|missing
    |no\ such|not\ (found|a|in|exist|set)|unknown|unrecogni[sz]ed|unbound|illegal|corrupt(ed)?|truncated|malformed|bad
    |fault|assert(ion)?|exception|timed\ out|too\ (many|few|long|large))\b|\[E::""",
    re.X | re.I,
)
# The prefix of the shell's own errors. It is removed, except for a line number in the user's script.
_OUR_SCRIPT = re.compile(
    r"^\S*(-[0-9a-f]{12}/run\.sh: line \d+|\bbash: line 1|/slurm_script: line \d+(?=: (cd|exec): )"
    r"|\.script|/slurm_script): "
)
_SAYS_MORE_BELOW = re.compile(r":\s*$")  # as in R's "Error in f(x) :"


def error_line(ending: str) -> str:
    """The error line in the end of a log. Empty if that is blank."""
    written = (line.rstrip() for line in ending.rsplit("\n", _LINES)[-_LINES:])
    lines = [line.rpartition("\r")[2][: 2 * LONGEST] for line in written if line]  # as a terminal would show them
    best, best_rank, said = len(lines) - 1, _Rank.NOISE, 0
    for place in reversed(range(len(lines))):
        rank = _rank(lines[place], _follows_a_python_frame(lines, place))
        # A complaint with much output after it was survived, and an exception before the last complaint was caught.
        if said >= _NEAR or (best_rank >= _Rank.COMPLAINT and (said > 4 or best_rank is _Rank.EXCEPTION)):
            break
        if rank > best_rank:
            best, best_rank = place, rank
        said += rank >= _Rank.PLAIN and not lines[place][0].isspace()
    chosen = lines[best : best + 1]
    if best_rank >= _Rank.CONSEQUENCE and _SAYS_MORE_BELOW.search(chosen[0]):
        chosen = lines[best : best + 2]
    text = _OUR_SCRIPT.sub("", " ".join(line.strip() for line in chosen))
    return text if len(text) <= LONGEST else f"{text[: LONGEST - 3]}..."


def _follows_a_python_frame(lines: list[str], place: int) -> bool:
    """Whether only source code lies between the line and a traceback's `File` line above it."""
    above = (line for line in reversed(lines[:place]) if not line.startswith("    "))
    return next(above, "").startswith('  File "')


def _rank(line: str, follows_a_frame: bool) -> _Rank:
    if follows_a_frame and line[0].isspace():
        return _Rank.NOISE
    is_exception = _EXCEPTION.match(line) or (follows_a_frame and _ANY_CLASS.match(line))
    if not is_exception and _NOISE.match(line):
        return _Rank.NOISE
    if _CONSEQUENCE.search(line):
        return _Rank.CONSEQUENCE
    if is_exception:
        return _Rank.EXCEPTION
    if _CLOSING.search(line):
        return _Rank.CLOSING
    return _Rank.COMPLAINT if _COMPLAINT.search(line) else _Rank.PLAIN
