"""A destination once it is checked and resolved: the form that is stored whole with an attempt."""

from functools import cached_property
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Struct, field

from asyncrunner.model.outcome import Cause
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.spec import Action


class Growth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    multiply: float = 1
    add: int = 0
    max: int | None = None
    per_core: bool = False  # `add` and `max` are for each core


class ResubmitRule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    condition: str
    action: Action = "retry"
    target: str | None = None
    handler: str | None = None
    delay: str | None = None
    jitter: float = 0  # a share of the delay
    times: int | None = None
    growth: dict[str, Growth] = {}  # by field of Resources


Markers = tuple[tuple[str, Cause], ...]


class Hints(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a site knows about how its jobs fail."""

    markers: Markers = ()
    exit_codes: tuple[tuple[int, Cause], ...] = ()
    scan: tuple[str, ...] = ()

    def over(self, other: "Hints") -> "Hints":
        """Both sets of hints merged. Where they disagree, this one wins."""
        return Hints(
            markers=tuple((dict(other.markers) | dict(self.markers)).items()),
            exit_codes=tuple((dict(other.exit_codes) | dict(self.exit_codes)).items()),
            scan=tuple(dict.fromkeys(self.scan + other.scan)),
        )


NO_HINTS = Hints()


class Auto(Struct, frozen=True, kw_only=True):
    """The bounds of `memory: auto`. Its start value is the destination's request."""

    floor_mb: int
    ceiling_mb: int | None


class Scouts(Struct, frozen=True):
    jobs: int
    wait_s: float


class Brake(Struct, frozen=True):
    share: float
    of: int  # the most recent jobs to end


# On Linux.
SIGNAL_NUMBERS = {"HUP": 1, "INT": 2, "QUIT": 3, "USR1": 10, "USR2": 12, "ALRM": 14, "TERM": 15, "URG": 23, "XCPU": 24}


class Checkpoint(Struct, frozen=True):
    signal: str
    lead_s: int  # before the time limit

    def due_s(self, walltime_s: int) -> int:
        """Seconds from the start to the signal.

        At least half the walltime, or a short attempt would get nothing done.
        """
        return max(walltime_s - self.lead_s, walltime_s // 2)


class ResolvedDestination(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a destination offers, and on what conditions."""

    name: str
    backend: str
    rules: tuple[ResubmitRule, ...]
    max_attempts: int
    request: Resources = NOTHING
    memory_per_core_mb: int | None = None
    limits: Resources = NOTHING
    params: dict[str, Any] = {}
    galaxy_params: dict[str, Any] = {}  # as given, for a rule function to look back at
    env: dict[str, str] = {}
    setup: tuple[str, ...] = ()
    tolerate_oom: bool = False
    pipefail: bool = False
    hints: Hints = field(default=NO_HINTS, name="lore")  # the name under which it is stored
    is_answer: bool = False  # a resolver returned it
    learn: bool = True
    auto: Auto | None = None
    scouts: Scouts | None = None
    brake: Brake | None = None
    bundle: Resources | None = None  # the bundles' size, in which some amounts may be unset
    stall_s: int | None = None
    checkpoint: Checkpoint | None = None


def digest(value: object) -> str:
    return blake2b(msgspec.json.encode(value, order="deterministic"), digest_size=12).hexdigest()


class Placement:
    """A resolved destination with an identity, so that attempts share one copy, in memory and in the store."""

    def __init__(self, destination: ResolvedDestination, key: str | None = None) -> None:
        self.destination = destination
        self.key = key or digest(destination)

    @cached_property
    def lane(self) -> str:
        """Equal for placements whose attempts can be submitted in one call, given equal resources."""
        return digest((self.destination.params, self.destination.memory_per_core_mb is None))
