"""Reading a text file however it was saved, and pointing errors back at its lines."""

import codecs
import io
import json
import os
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from asyncrunner.model.errors import InputError

Keys = tuple[str | int, ...]

MAX_BYTES = 128 * 2**20
MAX_LINES = 1_000_000  # and so, jobs
MAX_PARSED = 4_000_000  # characters given to a parser at once, whose result can be hundreds of times as large
_PIECE_BYTES = 2**20


class TextFile:
    """A user's file: its text, and the line on which each thing in it stands."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(path)
        self.lines: dict[Keys, int] = {}  # filled in by whoever parses the text
        self.item_lines = array("I")  # likewise, by position, for a list that may have a million items
        self._text: str | None = None

    def read(self) -> str:
        """With `\\n` ending every line. It is read only once, since it may be a pipe."""
        if self._text is None:
            self._text = "".join(self.read_pieces())
        return self._text

    def read_document(self) -> str:
        """For YAML and XML, which are parsed in one piece."""
        if len(text := self.read()) > MAX_PARSED:
            raise self.error(f"it has over {MAX_PARSED:,} characters; shorten it, or put jobs in a .jsonl file", 1)
        return text

    def read_pieces(self) -> deque[str]:
        """Each is whole lines, so that a large file can be dropped bit by bit as it is parsed."""
        pieces = self._decoded(self._chunks())
        pieces[0] = pieces[0].lstrip("\ufeff")
        pieces[-1] = pieces[-1].removesuffix("\x1a")
        lines = 0
        for piece in pieces:
            if "\0" in piece:
                line = lines + piece.count("\n", 0, piece.index("\0")) + 1
                raise self.error("this is not UTF-8 text (it has a NUL); save it as UTF-8", line)
            lines += piece.count("\n")
        if lines + bool(pieces[-1]) > MAX_LINES:
            raise self.error(f"it has over {MAX_LINES:,} lines; split it", MAX_LINES + 1)
        return pieces

    def _chunks(self) -> deque[bytes]:
        try:
            with open(os.path.expanduser(self.name), "rb") as file:
                chunks = deque([file.read(_PIECE_BYTES)])
                while len(chunks[-1]) == _PIECE_BYTES:
                    chunks.append(file.read(_PIECE_BYTES))
                    if sum(map(len, chunks)) > MAX_BYTES:
                        problem = f"it is larger than {MAX_BYTES >> 20} MiB; check the path, or split it"
                        raise InputError(problem, file=self.name)
        except OSError as error:
            raise InputError(f"cannot read it ({error.strerror}); check the path", file=self.name) from None
        return chunks

    def _decoded(self, chunks: deque[bytes]) -> deque[str]:
        """The last piece is what follows the last line break."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(chunks[0]))(), True)
        pieces = deque([""])
        while chunks:
            try:
                lines, line_break, rest = decoder.decode(chunks.popleft(), final=not chunks).rpartition("\n")
            except UnicodeDecodeError as error:
                line = sum(piece.count("\n") for piece in pieces) + error.object.count(b"\n", 0, error.start) + 1
                raise self.error("this is not UTF-8 text; save it as UTF-8", line) from None
            if line_break:
                pieces += [pieces.pop() + lines + line_break, ""]
            pieces[-1] += rest
        return pieces

    def error(self, problem: str, line: int) -> InputError:
        return InputError(problem, file=self.name, line=line)

    def line_of(self, keys: tuple[str | int, ...]) -> int:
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


class Text(TextFile):
    """What a file would hold, already at hand."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self._text = text
