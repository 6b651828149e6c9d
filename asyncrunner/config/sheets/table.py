"""CSV and TSV, as spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import chain, islice

from asyncrunner.config.text_file import TextFile
from asyncrunner.model.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 200  # for the header. A sequencer's sheet has dozens of settings above it


def key_of(column: str) -> str:
    """The same for `Sample ID`, `sample_id` and `#SampleID`."""
    return re.sub(r"[\s_#\ufeff-]+", "", unicodedata.normalize("NFKC", column)).casefold()


class Table:
    """Its header is the line that has most of the `wanted` columns, which also settles the delimiter."""

    def __init__(self, file: TextFile, wanted: Collection[str]) -> None:
        suffix = os.path.splitext(file.name)[1].lower()
        if suffix in WORKBOOKS:
            raise InputError(f"a {suffix} file cannot be read; save the sheet as CSV (UTF-8)", file=file.name)
        self._file, lines = file, file.read_lines()
        top, keys = list(islice(lines, _LINES_SEARCHED)), set(map(key_of, wanted))
        delimiters = "\t" + _DELIMITERS if suffix in (".tsv", ".tab") else _DELIMITERS

        def likelihood(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
            names = set(map(key_of, _first_row(top[choice[0] :], choice[1]))) - {""}
            return (
                len(names & keys) if any(map(str.isalnum, "".join(names))) else -1,
                len(names) > 1,
                -choice[0],
                len(names),
            )

        choices = ((start, delimiter) for start in range(len(top)) for delimiter in delimiters)
        self._above, delimiter = max(choices, key=likelihood, default=(0, ","))
        self._reader = csv.reader(
            chain(top[self._above :], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        self._rows = self._filled_rows()
        self.header_line, self.columns = next(self._rows, (1, []))
        if not self.columns:
            raise file.error("it is empty; write a header such as `sample,fastq`, and a row for each job", 1)
        self._keys = list(map(key_of, self.columns))

    def position(self, name: str) -> int | None:
        """The index of the column that `{name}` refers to."""
        key = key_of(name)
        alike = [position for position, other in enumerate(self._keys) if key and other == key]
        found = [position for position in alike if self.columns[position] == name] or alike
        if len(found) > 1:
            problem = f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}; rename one"
            raise self._file.error(problem, self.header_line)
        return found[0] if found else None

    def rows(self) -> Iterator[list[str]]:
        """Each row has a cell for every named column. Its line number is noted in the file, for errors."""
        width = max(position for position, column in enumerate(self.columns, 1) if column)
        for line, cells in self._rows:
            is_comment = cells[0].startswith("#") and len(cells) < width
            if is_comment or (width > 1 and cells == self.columns):  # a second header comes of joining sheets
                continue
            if "" in cells[:width] and (what := _what_else(cells)):
                raise self._file.error(f"this looks like a row of {what}, and not a job; remove it", line)
            if len(cells) < width:
                cure = "add the missing ones, even if they are empty, or remove the row"
            elif any(cells[width:]):
                cure = f"put a cell that has a {self._reader.dialect.delimiter!r} in double quotes, or name each column"
            else:
                self._file.item_lines.append(line)
                yield cells
                continue
            header = f"the header in line {self.header_line} has {width}"
            raise self._file.error(
                f"this row has {len(cells)} cell{'s' * (len(cells) > 1)}, and {header}; {cure}", line
            )

    def _filled_rows(self) -> Iterator[tuple[int, list[str]]]:
        line = self._above + 1
        try:
            for row in self._reader:
                if any(cells := [cell.lstrip("\ufeff").strip() for cell in row]):
                    yield line, cells
                line = self._above + self._reader.line_num + 1
        except csv.Error as error:
            cure = 'end a cell that begins with " with another, and write each " within it twice'
            raise self._file.error(f"this row cannot be read ({error}); {cure}", line) from None


def _what_else(cells: list[str]) -> str | None:
    """What a row with gaps is, if it is plainly not data."""
    filled = list(filter(None, cells))
    if re.fullmatch(r"(grand |sub)?totals?:?|sum:?", filled[0], re.I):
        return "totals"
    return "units" if all(re.fullmatch(r"\(.*\)|\[.*\]", cell) for cell in filled) else None


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
