"""What the sidecar and its clients say to each other."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from asyncrunner.model.errors import AsyncrunnerError, InputError, StateError, UnknownJob
from asyncrunner.model.log_files import Stream
from asyncrunner.model.open_ended import Open
from asyncrunner.model.records import BackendHealth, FailureCount, FailureGroup, JobRecord, ToolReport
from asyncrunner.model.state import State

MAX_BODY = 64 * 2**20
MAX_BATCH = 100_000  # jobs, names or ids in one request
MAX_VALUES = 8_000_000
HEARTBEAT_S = 10
HIDDEN = "(hidden)"

EventId = Annotated[int, Meta(ge=0, le=2**53)]


class Asked(Struct, kw_only=True, forbid_unknown_fields=True):
    """A query or a body. A misspelt key would otherwise be a filter that silently does not apply."""


class OfTool(Asked):
    tool: str | None = None


class Listing(OfTool):
    state: list[str] | None = None
    search: str | None = None
    cursor: str | None = None
    limit: int = 100
    oldest_first: bool = False


class OfArray(Asked):
    array: str | None = None


class Submitting(Asked):
    again: bool = False
    origin: str | None = None
    replace: bool = False


class Names(Asked):
    names: list[str]


class Cancellation(Asked):
    names: list[str]
    timeout: Annotated[float, Meta(ge=0, le=10**9)] = 60


class Retrial(Asked):
    names: list[str]
    resources: dict[str, Any] = {}


class Adoption(Asked):
    backend: str
    ids: list[str | int]


class LogChoice(Asked):
    stream: Stream = "stderr"
    attempt: int | None = None
    follow: bool = False
    raw: bool = False
    tail: int | None = None


class EventsAfter(Asked):
    after: EventId = 0


class Periods(Asked):
    since: Annotated[float, Meta(ge=0, le=10**11)] = 0
    step: float = 3600


class Jobs(Struct):
    jobs: list[JobRecord]


class Tasks(Struct):
    tasks: dict[str, Open[State]]


class StoredScript(Struct):
    key: str


class Status(Struct):
    counts: dict[Open[State], int]
    backends: list[BackendHealth]
    last_event_id: int


class Report(Struct):
    tools: list[ToolReport]


class Failures(Struct):
    failures: list[FailureCount]


class Groups(Struct):
    groups: list[FailureGroup]


class DisplayNames(Struct):
    display_names: dict[str, str]


class Forgotten(Struct):
    names: list[str]


class Health(Struct):
    status: Literal["ok"] = "ok"


STATUS_OF = {
    "invalid_input": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_job": 404,
    "no_such_route": 404,
    "wrong_method": 405,
    "not_possible": 409,
    "events_gone": 410,
    "too_large": 413,
    "not_json": 415,
    "internal_error": 500,
    "state_unusable": 503,
}


class Trouble(Struct, kw_only=True):
    """`keys` lead to the wrong value, and `problem` is the message without them. `name` is an unknown job's."""

    code: str
    message: str
    problem: str
    keys: list[str | int] = []
    name: str | None = None

    @classmethod
    def of(cls, error: AsyncrunnerError) -> "Trouble":
        message = _encodable(str(error))
        match error:
            case InputError():
                keys = [_encodable(key) if isinstance(key, str) else key for key in error.keys]
                code = error.code if isinstance(error, Refusal) else "invalid_input"
                return cls(code=code, message=message, problem=_encodable(error.problem), keys=keys)
            case UnknownJob():
                return cls(code="unknown_job", message=message, problem=message, name=_encodable(error.name))
        code = "state_unusable" if isinstance(error, StateError) else "not_possible"
        return cls(code=code, message=message, problem=message)

    def as_error(self) -> AsyncrunnerError:
        match self.code:
            case "unknown_job":
                return UnknownJob(self.name or "", self.message)
            case "state_unusable":
                return StateError(self.message)
            case "not_possible" | "internal_error":
                return AsyncrunnerError(self.message)
        return Refusal(self.code, self.problem, *self.keys)


class Error(Struct):
    error: Trouble


class Refusal(InputError):
    """An InputError with one of the codes in STATUS_OF."""

    def __init__(self, code: str, problem: str, *keys: str | int) -> None:
        super().__init__(problem, *keys)
        self.code = code


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise Refusal("too_large", f"a request may have {MAX_BODY >> 20} MiB; send the jobs in several")


def check_values(body: bytes) -> None:
    """Limits the number of values before parsing, since a parsed empty object takes twenty times its text's size."""
    if len(body) > MAX_VALUES and sum(map(body.count, b"{[,")) > MAX_VALUES:
        raise Refusal("too_large", f"a request may have {MAX_VALUES:,} commas and opening brackets; split it")


def check_batch(items: list[Any]) -> None:
    if len(items) > MAX_BATCH:
        raise Refusal("too_large", f"a request may be for {MAX_BATCH:,} jobs, and this is for {len(items):,}; split it")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
