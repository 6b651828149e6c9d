"""Shell that notes a failure within a string's pipelines, for the exit record."""

import re

# A pipeline's status is its last member's. This function notes the first failure so hidden that would have ended the
# string under pipefail: at the exit, in a chain such as `&&`, or under `set -e`. If our EXIT trap has been replaced,
# any may be the last. 141 is SIGPIPE. The last argument becomes $_ again.
# On a full disk a new file stays empty, but the exit record can still grow. If that cannot either, it shows no exit.
_NOTE_PIPELINES = """_ar_pipeline() {
    [ "$1" = exit ] || [ "${#FUNCNAME[@]}" = 1 ] || return 0
    _ar_when=$1 _ar_codes= _ar_failed= _ar_last=; shift
    while [ $# -gt 1 ]; do
        case $1 in 0 | 141) ;; *) _ar_failed=1 ;; esac
        _ar_codes=$_ar_codes:$1 _ar_last=$1; shift
    done
    [ "$_ar_failed$_ar_last${_ar_noted-}" = 10 ] || return 0
    case $_ar_when in exit | chain* | *e*) ;; *) case $(trap -p EXIT) in *_ar_pipeline*) return 0 ;; esac ;; esac
    _ar_noted=1
    for _ar_file in "$ASYNCRUNNER_EXIT_CODES_FILE" "${ASYNCRUNNER_EXIT_CODES_FILE%.codes}.exit"; do
        if [ -p "$_ar_file" ] || echo " pipeline=${_ar_codes#:}" >>"$_ar_file"; then break; fi
    done
}
[ -z "$BASH" ] || trap '{ _ar_pipeline exit "${PIPESTATUS[@]}" "$_"; } 2>/dev/null' EXIT"""
# Also checks before each command, which slows a loop. -T is for `a | b && (c)`; functions such as `module` are skipped.
_NOTE_EARLIER_PIPELINES = """[ -z "$BASH" ] || { set -T; trap '{
    case ${PIPESTATUS[1]-} in ?*) _ar_pipeline "$_ar_chain$-" "${PIPESTATUS[@]}" "$_" ;; esac
} 2>/dev/null' DEBUG; }"""
_ACTS_ON_STATUS = re.compile(r"&&|\|\|\s*(?:exit|return|\{)|\$\?")
_LOOP = re.compile(r"\b(?:while|until)\s")  # whose last command is its test
_TOLERATED = re.compile(r"\|[^;&\n]*\|\|\s*(?:true|:)(?=\s*(?:[;&\n]|$))")
_MAY_SET_OR_TRAP = re.compile(r"(?:^|[;&|({\s])(?:set|trap|source|\.)\s")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.S)
_PIPE = re.compile(r"(?<![|>])\|(?!\|)")


def has_pipeline(command: str | list[str]) -> bool:
    """Whether the command has a pipeline. One that is followed by `|| true` does not count."""
    return isinstance(command, str) and "|" in command and bool(_PIPE.search(_TOLERATED.sub("", _unquoted(command))))


def traps(command: str) -> list[str]:
    """Shell to run before the command, in the command's own shell."""
    if not has_pipeline(command):
        return []
    is_chain = bool(_ACTS_ON_STATUS.search(command, command.index("|")) or _LOOP.search(command))
    if is_chain or _MAY_SET_OR_TRAP.search(command):
        return [_NOTE_PIPELINES, f"_ar_chain={'chain' if is_chain else ''}", _NOTE_EARLIER_PIPELINES]
    return [_NOTE_PIPELINES]


def _unquoted(command: str) -> str:
    """Masks quoted text, but only in a one-line command: a comment or here-document may have an unpaired quote."""
    return command if "\n" in command.strip() else _QUOTED.sub("x", command)
