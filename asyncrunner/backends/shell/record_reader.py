"""Fetching exit records, whatever has become of their folders.

A job can delete its batch's folder, close it to us, or put anything in the place of a record. Its records are then
unreadable, and it is judged without them. A file server's outage looks much the same, but must be no verdict. The
workdir tells the two apart: while that cannot be entered either, we wait.
"""

import asyncio
import logging
import re
from collections.abc import Collection, Mapping
from posixpath import dirname
from shlex import quote

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.exit_record import MAX_RECORD, UNREADABLE, ExitRecord, parse_record
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.backends.tracker import Timer, Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.portions import portions

log = logging.getLogger("asyncrunner")

TIME_LIMIT = 10  # seconds
PAUSE = 60  # seconds between tries of a folder that hangs, since each holds up a poll
PATIENCE = 600  # seconds for which a folder may fail while the workdir is sound
TASKS_PER_COMMAND = 100  # so that a large batch on a slow disk is no hang

# For each file, its name and then `+` and its text, or `-` if it is no regular file, is too long, or gives an error.
# So too for codes that are missing from a folder in which they could not have been written.
_PRINT_RECORDS = rf"""_ar_records() {{
    local LC_ALL=C index name text
    cd -- "$1" 2>&1 || return
    printf 'entered\0'; shift
    for index; do for name in $index.exit $index.codes; do
        [[ -e $name || -L $name || ($name = *.codes && ! -w .) ]] || continue
        text=
        if [[ -f $name && -r $name ]] && ! IFS= read -r -d '' -n {MAX_RECORD} text <$name && [[ $text || ! -s $name ]]
        then printf '%s\0+%s\0' $name "$text"
        else printf '%s\0-\0' $name
        fi
    done; done
}}
export -f _ar_records"""
_ENTERED = b"entered\0"
_CLOSED_OR_GONE = re.compile(rb"Permission denied|Not a directory|No such file")

Records = dict[int, ExitRecord]


class RecordReader:
    """Reads the records of many batches in one round trip, and remembers which folders are failing."""

    def __init__(self, transport: Transport, clock: Clock) -> None:
        self._transport = transport
        self._clock = clock
        self._failing: Tracker[str] = Tracker(clock)  # by folder, like the next two
        self._pauses: dict[str, Timer] = {}
        self._outages: dict[str, Unreachable] = {}

    @property
    def problem(self) -> Unreachable | None:
        return next(iter(self._outages.values()), None)

    async def read(self, wanted: Mapping[str, Collection[int]]) -> dict[str, Records]:
        """By folder and task. A folder is left out if it has to be asked for again later."""
        due = {
            folder: _commands(folder, indices)
            for folder, indices in wanted.items()
            if indices and not (folder in self._pauses and self._pauses[folder].is_running)
        }
        workdirs = {dirname(folder): f"_ar_records {quote(dirname(folder))}" for folder in due}
        commands = [*workdirs.values(), *(command for some in due.values() for command in some)]
        answers = dict(
            zip(commands, await self._transport.read_each(commands, TIME_LIMIT, _PRINT_RECORDS), strict=True)
        )
        found: dict[str, Records] = {}
        for folder, indices in wanted.items():
            if folder in due:
                own = [answers[command] for command in due[folder]]
                if all(answer and answer.startswith(_ENTERED) for answer in own):
                    self.forget(folder)
                    found[folder] = _parse(own, indices)
                    if len(own) > 1:  # the event loop has other work
                        await asyncio.sleep(0)
                    continue
                if self._is_closed_or_gone(folder, own, answers[workdirs[dirname(folder)]]):
                    found[folder] = dict.fromkeys(indices, UNREADABLE)
            if indices and folder not in self._outages and self._failing.waited(folder) >= PATIENCE:
                found[folder] = dict.fromkeys(indices, UNREADABLE)
        return found

    def forget(self, folder: str) -> None:
        self._failing.forget(folder)
        self._pauses.pop(folder, None)
        self._outages.pop(folder, None)

    def _is_closed_or_gone(self, folder: str, answers: list[bytes | None], of_workdir: bytes | None) -> bool:
        """Whether a folder that could not be read is deleted or forbidden. Also records a hang or an outage."""
        self._outages.pop(folder, None)
        if None in answers:
            if folder not in self._pauses:
                log.warning("%s on %s could not be read in time", folder, self._transport.where)
            self._pauses[folder] = Timer(self._clock, PAUSE)
            self._pauses[folder].start()
        if of_workdir == _ENTERED:
            return all(answer and _CLOSED_OR_GONE.search(answer) for answer in answers)
        if of_workdir is None or b"No such file" not in of_workdir:  # a deleted workdir is no outage
            why = "it does not answer" if of_workdir is None else of_workdir.decode(errors="replace").split(": ")[-1]
            self._outages[folder] = Unreachable(f"cannot read the exit records in {dirname(folder)}: {why.strip()}")
            self._failing.forget(folder)
        return False


def _commands(folder: str, indices: Collection[int]) -> list[str]:
    return [f"_ar_records {quote(folder)} {' '.join(map(str, part))}" for part in portions(indices, TASKS_PER_COMMAND)]


def _parse(answers: list[bytes | None], indices: Collection[int]) -> Records:
    texts: dict[str, str | None] = {}
    for answer in filter(None, answers):
        fields = answer.decode(errors="replace").split("\0")[1:]
        texts |= {
            name: None if text == "-" else text[1:] for name, text in zip(fields[::2], fields[1::2], strict=False)
        }
    return {i: parse_record(texts.get(f"{i}.exit", ""), texts.get(f"{i}.codes", "")) for i in indices}
