"""The few fields that we read of Kubernetes' objects. A client's full models would block the event loop."""

import math
import re
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from asyncrunner.model.resources import Resources

T = TypeVar("T")

CONTAINER = "main"  # runs our command. A service mesh may put its own before or after it
GPU = "nvidia.com/gpu"
_QUANTITY = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:([KMGTPE])i|([mkMGTPE]?)|[eE]([-+]?\d\d?))")


class Object(Struct, rename="camel", kw_only=True, gc=False):
    """Part of a response, whose fields are in camelCase there."""


class Owner(Object):
    """A reference to another object."""

    name: str = ""
    uid: str = ""


class Metadata(Object):
    """The `metadata` of an object, or of a page of a list."""

    name: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0  # 1, until its spec is changed
    labels: dict[str, str] = {}
    finalizers: list[str] = []
    owner_references: list[Owner] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    continuation: str = field(default="", name="continue")


class Condition(Object):
    """One of `status.conditions`."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class Stage(Object):
    """Waiting, running or terminated."""

    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Object):
    """One of the three is set, or none yet."""

    waiting: Stage | None = None
    running: Stage | None = None
    terminated: Stage | None = None


class ContainerStatus(Object):
    """One of a Pod's `status.containerStatuses`."""

    name: str = ""
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)
    restart_count: int = 0


class Status(Object):
    """The `status` of a Job or a Pod."""

    phase: str = ""
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    conditions: list[Condition] | None = None
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []

    def condition(self, kind: str, status: str = "True") -> Condition | None:
        return next((each for each in self.conditions or () if each.type == kind and each.status == status), None)


class Amounts(Object):
    """A container's `resources`."""

    limits: dict[str, str] = {}
    requests: dict[str, str] = {}


class Container(Object):
    """One of a Pod's `spec.containers`."""

    name: str = ""
    resources: Amounts = field(default_factory=Amounts)


class PodSpec(Object):
    """A Pod's `spec`."""

    node_name: str = ""
    active_deadline_seconds: int | None = None
    containers: list[Container] | None = None

    def container(self, name: str) -> Container:
        return next((each for each in self.containers or () if each.name == name), Container(name=name))


class Pod(Object):
    """Where an attempt runs. Its status tells how that ended."""

    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)
    status: Status = field(default_factory=Status)

    def status_of(self, name: str) -> ContainerStatus:
        return next((each for each in self.status.container_statuses if each.name == name), ContainerStatus(name=name))


class JobSpec(Object):
    """A Job's `spec`."""

    suspend: bool = False


class Job(Object):
    """What we create for an attempt. It outlives its Pod."""

    metadata: Metadata = field(default_factory=Metadata)
    spec: JobSpec = field(default_factory=JobSpec)
    status: Status = field(default_factory=Status)


class Event(Object):
    """The cluster's note on an object, kept for an hour."""

    involved_object: Owner = field(default_factory=Owner)
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None


class Page(Object, Generic[T]):
    """One response to a list."""

    metadata: Metadata = field(default_factory=Metadata)
    items: list[T] | None = None


def quantity(value: Any) -> Decimal | None:
    """Here `4G` is decimal, and `4Gi` binary."""
    if not (match := _QUANTITY.fullmatch(str(value))):
        return None
    number, binary, decimal, exponent = match.groups()
    if binary:
        return Decimal(number) * Decimal(1024) ** ("KMGTPE".index(binary) + 1)
    return Decimal(number).scaleb(int(exponent) if exponent else 3 * ("m kMGTPE".index(decimal or " ") - 1))


def mebibytes(value: Any) -> int | None:
    amount = quantity(value)
    return math.ceil(amount / 2**20) if amount else None


def resources_of(container: Container, walltime_s: int | None) -> Resources:
    given = container.resources
    amounts = given.requests | given.limits
    cores, gpus = quantity(given.requests.get("cpu")), quantity(amounts.get(GPU))
    return Resources(
        cores=math.ceil(cores) if cores else None,
        memory_mb=mebibytes(amounts.get("memory")),
        walltime_s=walltime_s,
        disk_mb=mebibytes(amounts.get("ephemeral-storage")),
        gpus=int(gpus) if gpus else None,
    )
