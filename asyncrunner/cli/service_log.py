"""The sidecar's log: a line for each record, as text or as JSON."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from asyncrunner.model.printable import printable


class _Lines(logging.Formatter):
    """Adds the time and level to a record, and escapes control characters in it."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"time": time, "level": level, "message": message} | getattr(record, "fields", {})
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        # A line break in a job's name would let it write a line of its own.
        return "\n".join([f"{time} {level} {printable(message)}", *map(printable, (trace or "").splitlines())])


@contextmanager
def logging_to_stderr(as_json: bool) -> Iterator[None]:
    """Also captures other libraries' warnings, so that every line has the same form."""
    ours, handler = logging.getLogger("asyncrunner"), logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    usual, ours.handlers = ours.handlers, []
    ours.setLevel(ours.level or logging.INFO)  # unless --verbose has set it
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        ours.handlers = usual
