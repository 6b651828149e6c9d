"""Reading a text file however it was saved, and pointing errors back at its lines."""

import io
import json
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from asyncrunner.model.errors import InputError

Keys = tuple[str | int, ...]

MAX_BYTES = 128 * 2**20
MAX_LINES = 1_000_000  # and so, jobs
MAX_PARSED = 4_000_000  # characters given to a parser at once, whose result can be hundreds of times as large
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` keeps one that is not UTF-8
_NOT_UTF_8 = "this is not UTF-8 text; save it as UTF-8"


class TextFile:
    """A user's file: its text, and the line on which each thing in it stands."""

    def __init__(self, path: str | os.PathLike[str], text: str | None = None) -> None:
        """With a `text`, no file is read."""
        self.name = os.fsdecode(path)
        self.lines: dict[Keys, int] = {}  # the line of each key, filled in by the parser
        self.item_lines = array("I")  # the line of each item of a list, which may have a million
        self._text = text

    def read(self) -> str:
        """The whole text, with plain newlines. The file is read only once, since it may be a pipe."""
        if self._text is None:
            self._text = "".join(self.read_lines())
        return self._text

    def read_document(self) -> str:
        """For YAML and XML, which are parsed in one piece."""
        if len(text := self.read()) > MAX_PARSED:
            raise self.error(f"it has over {MAX_PARSED:,} characters; shorten it, or put jobs in a .jsonl file", 1)
        return text

    def read_lines(self) -> Iterator[str]:
        """Yields one line at a time, so that a large file is never in memory. Each but the last ends in a newline."""
        size = number = 0
        try:
            with open(os.path.expanduser(self.name), "rb") as file, _as_text(file) as text:
                for number, line in enumerate(iter(partial(text.readline, MAX_BYTES + 1), ""), 1):
                    size += len(line)
                    if size > MAX_BYTES:
                        problem = f"it is larger than {MAX_BYTES >> 20} MiB; check the path, or split it"
                        raise InputError(problem, file=self.name)
                    if not line.isascii() and _STRAY_BYTE.search(line):
                        raise self.error(_NOT_UTF_8, number)
                    if "\0" in line:
                        raise self.error("this is not UTF-8 text (it has a NUL); save it as UTF-8", number)
                    if number > MAX_LINES:
                        raise self.error(f"it has over {MAX_LINES:,} lines; split it", number)
                    yield (line.lstrip("\ufeff") if number == 1 else line).removesuffix("\x1a")
        except UnicodeDecodeError:  # of UTF-16 or UTF-32
            raise self.error(_NOT_UTF_8, number + 1) from None
        except OSError as error:
            raise InputError(f"cannot read it ({error.strerror}); check the path", file=self.name) from None

    def error(self, problem: str, line: int) -> InputError:
        return InputError(problem, file=self.name, line=line)

    def line_of(self, keys: Keys) -> int:
        if keys and isinstance(keys[0], int) and keys[0] < len(self.item_lines):
            return self.item_lines[keys[0]]
        nearest = (keys[:length] for length in range(len(keys), -1, -1))
        return next((self.lines[each] for each in nearest if each in self.lines), 1)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give input errors raised inside this file's name, and the line of the nearest key."""
        try:
            yield
        except InputError as error:
            if error.file is None:
                error.file, error.line = self.name, self.line_of(error.keys)
                if error.keys and isinstance(error.keys[0], int):
                    error.keys = error.keys[1:]  # the line says which job it is
            raise


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    encoding = json.detect_encoding(file.peek(4))
    # These are guessed from NULs, with no byte-order mark. The output of `find -print0` would be read as Chinese.
    is_guess = encoding.endswith(("-le", "-be"))
    return io.TextIOWrapper(file, "utf-8" if is_guess else encoding, "surrogateescape")
