"""Shell that the scripts on nodes and on submit hosts share."""

import re
from collections.abc import Iterator

NEWLINE = "_ar_newline='\n'"

# Prints what a login would set up, as shell. It has a shell of its own, since a profile may exit, exec another shell,
# read its input or leave processes behind. Functions that would stand in for the commands that we run are left out.
# Where the profile ends in `exec tcsh` or the like, that shell finds on its input a line that leads back to bash.
PRINT_PROFILE = r"""_ar_print_profile() {
    _ar_file=$(mktemp) || return 0
    printf '\n%s\n' "exec bash --norc -c 'eval \"\$_ar_print\"'" | _ar_file=$_ar_file _ar_print='
        set +eu; unset -f cd cat grep head mkdir mv rm sed tail sacct sacctmgr scancel scontrol sinfo squeue
        unset -f condor_history condor_q condor_release condor_rm condor_status
        unset PWD OLDPWD SHLVL KRB5CCNAME _ar_print ${!SSH_@} ${!XDG_@} ${!DBUS_@}
        export -f module; export -n _ar_file
        { (set -o posix; export -p); declare -f; } >|"$_ar_file"' "$@" bash --login -c 'eval "$_ar_print"' \
        >/dev/null 2>&1
    [ ! -s "$_ar_file" ] || echo 'shopt -s extglob'; cat "$_ar_file"; rm -f "$_ar_file"
}"""

# `module` and its like are functions that only a login defines. Variables that are set already keep their values.
NEED = f"""{PRINT_PROFILE}
_ar_need() {{
    if [ -n "$BASH" ] && ! type "$1" >/dev/null 2>&1; then
        _ar_path=$PATH
        eval "$(_ar_print_profile || :; set -o posix; export -n PATH; export -p)" 2>/dev/null || :
        PATH=$_ar_path:$PATH
    fi
}}"""

_MODULE = re.compile(r"(?:^|[;&|({\n]|\b(?:then|else|do|if)\s)\s*(?:module|ml)\s")
_FIRST_WORD = re.compile(r"\s*([A-Za-z_][\w-]*)(?:\s|$)", re.A)


def word(text: str) -> str:
    """One shell word, on one line. It needs NEWLINE."""
    if "'" in text or "\n" in text:
        text = text.replace("'", "'\\''").replace("\n", "'\"$_ar_newline\"'")
    return f"'{text}'"


def need_module(text: str) -> Iterator[str]:
    """Shell that reads the login profile if `text` calls `module` or `ml` and that is not defined. It needs NEED."""
    if ("module" in text or "ml" in text) and _MODULE.search(text):
        yield "_ar_need module"


def need_first_word(line: str) -> Iterator[str]:
    """Shell that reads the login profile if the line's first command is not defined. It needs NEED."""
    if first := _FIRST_WORD.match(line):
        yield f"_ar_need {first[1]}"
