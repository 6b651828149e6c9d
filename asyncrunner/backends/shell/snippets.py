"""Shell that the scripts on nodes and on submit hosts share."""

import re
import shlex
from collections.abc import Iterator

NEWLINE = "_ar_newline='\n'"

# Writes the shell's variables and functions to the file $0, without those that would stand in for our commands.
_SAVE = """
    set +eTu; unset -f _ar_save cd cat grep head mkdir mv rm sed tail sacct sacctmgr scancel scontrol sinfo squeue
    unset -f condor_history condor_q condor_release condor_rm condor_status
    unset PWD OLDPWD SHLVL KRB5CCNAME ${!SSH_@} ${!XDG_@} ${!DBUS_@}
    export -f module
    { (set -o posix; export -p); declare -f; } >|"$0"
"""
# For a profile that ends in `exec tcsh` or the like. It reads the files as a login does, and stops at that command.
_UP_TO_EXEC = """
    trap 'case $BASH_SUBSHELL$BASH_COMMAND in "0exec "[-a-zA-Z/~$\\"]*) _ar_save; exec /bin/sh -c : ;; esac' DEBUG
    set -T; . /etc/profile || :
    for _ar_each in ~/.bash_profile ~/.bash_login ~/.profile; do [ -r "$_ar_each" ] && break; done
    . "$_ar_each" || :
"""
_KILLED = 128 + 9

# Prints what a login would set up, as shell. It has a shell of its own, since a profile may exit, read its input or
# leave processes behind. Its arguments are a command that limits the time.
PRINT_PROFILE = f"""_ar_print_profile() {{
    _ar_file=$(mktemp) || return 0
    _ar_saving={shlex.quote(_SAVE)} _ar_up_to_exec={shlex.quote(_UP_TO_EXEC)}
    {{
        "$@" bash --login -c "$_ar_saving" "$_ar_file"
        [ $? = {_KILLED} ] || [ -s "$_ar_file" ] ||
            "$@" bash --login --noprofile -c "_ar_save() {{ $_ar_saving }}; $_ar_up_to_exec" "$_ar_file"
    }} </dev/null >/dev/null 2>&1
    [ ! -s "$_ar_file" ] || echo 'shopt -s extglob'; cat "$_ar_file"; rm -f "$_ar_file"
}}"""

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
