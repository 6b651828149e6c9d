"""What is stored about a tool. Changing a field here changes the format of the state folder."""

from collections.abc import Callable

from msgspec import Struct

from asyncrunner.model.outcome import Certainty
from asyncrunner.model.state import JobState


class Level(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The least memory that the tool's jobs start with, and how the jobs failed that raised it."""

    memory_mb: int
    why: str
    certainty: Certainty
    exit_codes: tuple[int, ...]
    seconds_running: float = 0
    granted_mb: int | None = None  # set if they had requested nothing, and failed at this default...
    backend: str | None = None  # ...of this backend


class History(Struct, kw_only=True, omit_defaults=True):
    successes: int = 0
    peaks: list[int] = []  # MiB, of the latest jobs that succeeded and peaked below their limit
    sufficed: list[int] = []  # for each of the latest measured successes: its limit if it peaked at that, else 0
    level: Level | None = None
    is_level_new: bool = False  # no job has succeeded since it rose
    since_level: list[int] = []  # the most that the latest peaks since it changed may really have been
    strikes: dict[int, list[str]] = {}  # the jobs that ran out of memory, by size
    failed: list[bool] = []  # of the latest jobs to end


Lesson = Callable[[History, JobState], None]  # changes the history by what became of the job
