"""Reading a text file however it was saved, and pointing errors back at its lines."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager

from asyncrunner.model.errors import InputError

Keys = tuple[str | int, ...]

MAX_BYTES = 128 * 2**20
MAX_LINES = 1_000_000  # and so, jobs
MAX_PARSED = 4_000_000  # characters given to a parser at once, whose result can be hundreds of times as large

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(path)
        self.lines: dict[Keys, int] = {}  # filled in by whoever parses the text
        self._text: str | None = None

    def read(self) -> str:
        """With `\\n` ending every line. It is read only once, since it may be a pipe."""
        if self._text is None:
            self._text = self._decoded()
        return self._text

    def read_document(self) -> str:
        """For YAML and XML, which are parsed in one piece."""
        if len(text := self.read()) > MAX_PARSED:
            raise self.error(f"it has over {MAX_PARSED:,} characters; shorten it, or put jobs in a .jsonl file", 1)
        return text

    def _decoded(self) -> str:
        try:
            with open(os.path.expanduser(self.name), "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read it ({error.strerror}); check the path", file=self.name) from None
        if len(data) > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB; check the path, or split it", file=self.name)
        encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
        try:
            text = data.decode(encoding).lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise self.error(
                "this is not UTF-8 text; save it as UTF-8", data.count(b"\n", 0, error.start) + 1
            ) from None
        text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
        if (nul := text.find("\0")) >= 0:
            raise self.error("this is not UTF-8 text (it has a NUL); save it as UTF-8", text.count("\n", 0, nul) + 1)
        if text.count("\n", 0, -1) >= MAX_LINES:
            raise self.error(f"it has over {MAX_LINES:,} lines; split it", MAX_LINES + 1)
        return text

    def error(self, problem: str, line: int) -> InputError:
        return InputError(problem, file=self.name, line=line)

    def line_of(self, keys: tuple[str | int, ...]) -> int:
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


class Text(TextFile):
    """What a file would hold, already at hand."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self._text = text
