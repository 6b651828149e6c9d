"""Text with `{column}`s in it. It is read once, and then filled from each row."""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches

from asyncrunner.config.sheets import shell
from asyncrunner.config.sheets.shell import Place
from asyncrunner.config.sheets.table import Table, key_of
from asyncrunner.model.errors import InputError

Row = Sequence[str]
Fill = Callable[[Row], str]

PLACEHOLDER = re.compile(r"(?<!\$)\{(?P<doubled>\{)?(?P<name>\w[\w .()/#%+-]*)(?(doubled)\})\}")
_AWK_KEYWORDS = {"print", "printf", "next", "nextfile", "exit", "getline", "break", "continue"}
# As in curl's %{http_code}, git's @{upstream}, a regex's \p{Lu}, and bash's {fd}>file.
_OTHERS_BEFORE, _OTHERS_AFTER = re.compile(r"(?:[%@^]|\\[pPNgkx]?)$"), re.compile("[<>]")
_FILE_NAME, _EXTENSION = re.compile(r"""[\w./:=,+~{}"'<>-]*"""), re.compile(r"[\w-]*\.\w")
_PLAIN, _WHOLE_NUMBER = re.compile(r"[\w./:=,+@%-]+"), re.compile(r"-?[0-9]+")
# Bash runs the command in `a[$(command)]` wherever it takes that for a number or a variable's name, even in quotes.
_EVALUATES = re.compile(
    r"\(\(|\$\[|\[\[|\]\+?=|\$\{!|\$\{\w+(?:\[[^@*]|:[^-=?+])"
    r"|\b(?:let|declare|typeset|local|unset|read|(?:printf|test) -v)\s"
)
_SUBSCRIPT = re.compile(r"\[.*[$`]", re.S)
_QUOTED: dict[str | None, Callable[[str], str]] = {
    None: str,
    "": lambda cell: "'" + cell.replace("'", r"'\''") + "'",  # always, or `2` before a > would be a descriptor
    "'": lambda cell: cell.replace("'", r"'\''"),
    '"': lambda cell: re.sub(r'[\\$`"]', r"\\\g<0>", cell),
}


class Templates:
    """Makes the functions that fill a job's texts from a row of one table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.uses_a_column = False

    def of_value(self, text: str) -> Fill:
        return self._compile(text, Place())

    def of_command(self, command: str | Sequence[str]) -> Callable[[Row], str | list[str]]:
        if isinstance(command, str):
            return self._compile(command, None, is_command=True)
        words = []
        for position, word in enumerate(command):
            before = " ".join([*command[:position], ""])
            script = shell.BEFORE_A_SCRIPT.search(before)
            risk = shell.risk_after(before[: script.start()] + " " if script else before + word.partition("=")[0] + "=")
            words.append(self._compile(word, None if script and not risk else Place(risk=risk), is_command=True))
        return lambda row: [fill(row) for fill in words]

    def _compile(self, text: str, everywhere: Place | None, is_command: bool = False) -> Fill:
        """`everywhere` is the Place of every placeholder. If it is None, the text is parsed as shell to find each."""
        found = [(match, self._table.position(match["name"])) for match in PLACEHOLDER.finditer(text)]
        holes = {match.start(): match.end() for match, column in found if column is not None}
        places = shell.places_in(text, holes) if found and not everywhere else {}
        parts: list[str | Fill] = []
        end = 0
        for match, column in found:
            place = everywhere or places.get(match.start())
            if not place or (column is None and is_command and not self._is_meant_as_a_column(match, place)):
                continue
            parts.append(text[end : match.start()])
            end = match.end()
            if match["doubled"]:
                parts.append(match[0][1:-1])
            elif column is None:
                raise InputError(self._no_such_column(match["name"]))
            else:
                self.uses_a_column = True
                parts.append(_cell_filler(match, column, place))
        parts.append(text[end:])
        return lambda row: "".join([part if isinstance(part, str) else part(row) for part in parts])

    def _is_meant_as_a_column(self, match: re.Match[str], place: Place) -> bool:
        """Braces in a command may also be another language's."""
        name, before, after = match["name"], match.string[: match.start()], match.string[match.end() :]
        if name in _AWK_KEYWORDS or not re.fullmatch(r"[^\W\d][\w -]*", name) or _OTHERS_BEFORE.search(before):
            return False
        if place.quote == "" and _OTHERS_AFTER.match(after):
            return False
        if self._nearest(name):
            return True
        word = re.split(r"\s", before)[-1] + re.split(r"[\s;|&]", after)[0]
        may_be_a_program = "'" in (place.quote, *word) and not _EXTENSION.match(after)  # as sed's '/x/{p}' is
        is_in_a_file_name = not (may_be_a_program or place.risk) and bool(_FILE_NAME.fullmatch(word))
        return " " not in name and (place.quote == "" or is_in_a_file_name)

    def _nearest(self, name: str) -> str | None:
        columns = {key_of(column): column for column in self._table.columns}
        return next((columns[key] for key in get_close_matches(key_of(name), columns, n=1, cutoff=0.75)), None)

    def _no_such_column(self, name: str) -> str:
        nearest = self._nearest(name)
        cure = f"did you mean {{{nearest}}}?" if nearest else f"it has {listed(self._table)}."
        return f"the sheet has no column {name!r}; {cure} For the braces themselves, write {{{{{name}}}}}"


def listed(table: Table) -> str:
    columns = [f"{{{column[:60]}}}" for column in table.columns if column]
    return ", ".join(columns[:20]) + ", ..." * (len(columns) > 20)


def _cell_filler(match: re.Match[str], column: int, place: Place) -> Fill:
    before, after, hole = match.string[: match.start()], match.string[match.end() :], match[0]
    variable = re.search(r"\$(\w+)$", before)
    if variable and place.risk:
        raise InputError(f"{hole} would become part of the name in {variable[0]}; write ${{{variable[1]}}}")
    start = '""' if variable and place.quote == '"' else ""
    quoted = str if place.risk else _QUOTED[place.quote]
    allowed = _WHOLE_NUMBER if place.risk == shell.IN_ARITHMETIC else _PLAIN
    begins_a_path = re.search(r"""(?:^|[\s=<>])["']?$""", before) and re.match("""["']?/""", after)
    is_evaluated = place.quote is not None and _EVALUATES.search(match.string)
    # After a syntax error in `a=(...)`, bash goes on at the next line, even if that is within quotes.
    has_an_array = place.quote is not None and "=(" in match.string
    # A here-document ends at a line that is its last word, even if cells have made that line.
    line = re.split("\n", before)[-1].lstrip("\t") + hole + after.partition("\n")[0]
    may_end_it = place.ends_at and re.fullmatch(".*".join(map(re.escape, re.split(r"\{.*?\}", line))), place.ends_at)

    def fill(row: Row) -> str:
        cell = row[column]
        if not cell and begins_a_path:
            raise InputError(f"{hole} is empty, so the path that it begins would start at /; fill it in")
        if place.risk and (not allowed.fullmatch(cell) or (may_end_it and cell in place.ends_at)):
            cure = "use whole numbers" if allowed is _WHOLE_NUMBER else f"pass it in a variable, as in --env 'X={hole}'"
            raise InputError(f"{hole} stands {place.risk}, where {cell[:60]!r} cannot be kept one word of data; {cure}")
        if (is_evaluated and _SUBSCRIPT.search(cell)) or (has_an_array and "\n" in cell):
            raise InputError(
                f"bash may evaluate {hole} in this command, and would run part of {cell[:60]!r}; change it"
            )
        return start + quoted(cell)

    return fill
