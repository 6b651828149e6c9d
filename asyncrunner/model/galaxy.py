"""What Galaxy's rule functions return and raise."""

from dataclasses import dataclass, field
from typing import Any

from asyncrunner.model.errors import NotReady, Refused


@dataclass(kw_only=True)
class JobDestination:
    """A destination in Galaxy's terms. It is read once it is returned, so until then it may be changed."""

    id: str | None = None
    runner: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    env: list[dict[str, Any]] = field(default_factory=list)
    resubmit: list[dict[str, Any]] = field(default_factory=list)
    # Accepted, and of no effect.
    tags: list[str] | None = None
    shell: str | None = None
    url: str | None = None
    legacy: bool = False
    converted: bool = False

    # In older versions of Galaxy it was also a dictionary.
    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)


class JobMappingException(Refused):
    def __init__(self, failure_message: str) -> None:
        super().__init__(failure_message)
        self.failure_message = failure_message


class JobNotReadyException(NotReady):
    def __init__(self, job_state: str | None = None, message: str | None = None) -> None:
        super().__init__(message or "")
        self.job_state = job_state
        self.message = message
