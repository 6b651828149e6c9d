"""Shell that searches a large log where it lies, so that only the few places worth judging cross the link."""

import shlex
from collections.abc import Iterable
from functools import cache

from asyncrunner.backends.base import LogFile
from asyncrunner.diagnosis.catalogue import Authority, built_in
from asyncrunner.diagnosis.scanner import CONTEXT, FAR, MOST_JUDGED, TAIL

# This awk program reads the log, and grep's hits on descriptor 3. Like `_scan/lines.c`, it keeps the last hit of each
# kind of line.
_LAST_OF_EACH = rf"""
function next_hit() {{ at = (getline hit < "/dev/fd/3") > 0 ? hit + 1 - start : -1 }}
BEGIN {{ next_hit() }}
at > 0 {{
    size = length($0)
    for (; at > 0 && at <= size; next_hit()) {{
        kind = at <= {CONTEXT} && size - at < {CONTEXT} ? $0 : substr($0, at > 32 ? at - 32 : 1, 64)
        gsub(/ 0/, " Z", kind); gsub(/[0-9a-f]+/, "1", kind)
        word = substr(hit, index(hit, ":"))
        last[kind word] = (start + at - 1) word
    }}
    start += size + 1; at -= size + 1
}}
END {{ for (kind in last) print last[kind] }}"""

# It prints a line with how many bytes come before each hit, and then the text around each, last first.
_PRINT_EXCERPTS = rf"""_ar_excerpts() {{
    local path=$1 words=$2 weighty=$3 size low found offsets offset before
    export LC_ALL=C
    size=$(wc -c <"$path") || return
    low=$((size > {TAIL} ? size - {TAIL} : 0))
    _ar_text() {{ tail -c +$((low + 1)) "$path" | head -c $((size - low - {FAR - CONTEXT})) | tr '\r\0' '\n\n'; }}
    found=$(_ar_text | awk {shlex.quote(_LAST_OF_EACH)} 3< <(_ar_text | grep -aboiF -e "$words")) || return
    found=$(sort -rn <<<"$found")
    found=$(head -n {MOST_JUDGED} <<<"$found"; grep -aiF -e "$weighty" <<<"$found" | head -n {MOST_JUDGED // 2})
    offsets=$(cut -d: -f1 <<<"$found" | sort -rnu)
    for offset in $offsets; do printf '%d ' $((low + offset < {CONTEXT} ? low + offset : {CONTEXT})); done; echo
    for offset in $offsets; do
        before=$((low + offset < {CONTEXT} ? low + offset : {CONTEXT}))
        tail -c +$((low + offset - before + 1)) "$path" | head -c $((before + {2 * CONTEXT}))
    done
}}"""


@cache
def definitions() -> str:
    """The shell definitions that `any_weighty` and `printing` need."""
    words, weighty = _lines(built_in().long_words), _lines(built_in().scheduler_words)
    return f"export _ar_words={words} _ar_weighty={weighty}\n{_PRINT_EXCERPTS}"


def any_weighty(file: LogFile) -> str:
    """A command that prints something if the log has a scheduler's message or one of the site's markers."""
    words = _with_markers("_ar_weighty", file)
    return f"tail -c {TAIL} {shlex.quote(file.path)} | LC_ALL=C grep -aqiF -e {words} && echo 1"


def reading(file: LogFile) -> str:
    """A command that reads all that `printing` does."""
    return f"tail -c {TAIL} {shlex.quote(file.path)} | head -c {TAIL}"


def printing(file: LogFile) -> str:
    words = _with_markers("_ar_words" if file.at_least is Authority.PROGRAM else "_ar_weighty", file)
    return f"_ar_excerpts {shlex.quote(file.path)} {words} {_with_markers('_ar_weighty', file)}"


def parse(output: bytes) -> list[bytes]:
    """The output of `printing`, as the excerpts that `scanner.inspect_excerpts` takes."""
    head, _, rest = output.partition(b"\n")
    excerpts, start = [], 0
    for before in map(int, head.split()):
        end = start + before + 2 * CONTEXT
        excerpts.append((b"\n" * (CONTEXT - before) + rest[start:end]).ljust(3 * CONTEXT, b"\n"))
        start = end
    return excerpts


def _with_markers(variable: str, file: LogFile) -> str:
    return f'"${variable}"' + "".join(shlex.quote(f"\n{text}") for text, _ in file.markers)


def _lines(words: Iterable[bytes]) -> str:
    return shlex.quote(b"\n".join(words).decode())
