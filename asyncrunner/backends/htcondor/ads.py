"""Jobs as condor_q and condor_history describe them."""

import json
from enum import IntEnum
from typing import Any

from asyncrunner.backends.htcondor.submission import KEY_ATTRIBUTE
from asyncrunner.model.resources import Resources

ATTRIBUTES = (
    *("ClusterId", "ProcId", "JobStatus", "LastJobStatus", "EnteredCurrentStatus", KEY_ATTRIBUTE, "NumJobStarts"),
    *("GlobalJobId", "ExitCode", "ExitBySignal", "ExitSignal", "RemoveReason", "LastRejMatchReason"),
    *(f"{last}HoldReason{part}" for last in ("", "Last") for part in ("", "Code", "SubCode")),
    *("JobCurrentStartDate", "RemoteHost", "LastRemoteHost", "ResidentSetSize", "MemoryProvisioned", "DiskProvisioned"),
    *("CpusProvisioned", "RemoteUserCpu", "RemoteSysCpu"),
)


class Status(IntEnum):
    """The values of JobStatus."""

    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    TRANSFERRING_OUTPUT = 6
    SUSPENDED = 7


class Ad:
    """An attribute may be absent, or an expression that was left unevaluated. Either way it is None."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def number(self, name: str) -> int | None:
        value = self._values.get(name)
        return int(value) if isinstance(value, int | float) and abs(value) < 2**63 else None

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if not isinstance(value, str) or value.startswith("/Expr("):
            return None
        return value.encode(errors="replace").decode().strip() or None

    def is_expression(self, name: str) -> bool:
        return str(self._values.get(name)).startswith("/Expr(")

    def expression(self, name: str) -> str | None:
        """The attribute's value, as a submit file would give it."""
        value = self._values.get(name)
        if self.is_expression(name):
            return str(value).removeprefix("/Expr(").removesuffix(")/")
        return None if value is None or isinstance(value, list | dict) else json.dumps(value, ensure_ascii=False)

    def may_be_true(self, name: str) -> bool:
        return bool(self._values.get(name))

    @property
    def schedd(self) -> str | None:
        return (self.text("GlobalJobId") or "").partition("#")[0] or None

    @property
    def cluster(self) -> str:
        return str(self.number("ClusterId"))

    @property
    def proc(self) -> int:
        return self.number("ProcId") or 0

    @property
    def status(self) -> int:
        return self.number("JobStatus") or 0

    @property
    def starts(self) -> int:
        return self.number("NumJobStarts") or 0

    @property
    def node(self) -> str | None:
        slot = self.text("RemoteHost") or self.text("LastRemoteHost")
        return slot and slot.rpartition("@")[2]

    @property
    def exit_code(self) -> int | None:
        """Valid only for a completed job: a held or vacated one keeps the signal that stopped it."""
        if self.number("ExitBySignal"):
            return 128 + (self.number("ExitSignal") or 0)
        return self.number("ExitCode")

    @property
    def peak_mb(self) -> int:
        return _mebibytes(self.number("ResidentSetSize")) or 0

    @property
    def cpu_s(self) -> int:
        """CPU seconds since the job's latest start, or 0."""
        return (self.number("RemoteUserCpu") or 0) + (self.number("RemoteSysCpu") or 0)

    @property
    def granted(self) -> Resources:
        return Resources(
            cores=self.number("CpusProvisioned"),
            memory_mb=self.number("MemoryProvisioned"),
            disk_mb=_mebibytes(self.number("DiskProvisioned")),
        )

    @property
    def request(self) -> Resources:
        return Resources(
            cores=self.number("RequestCpus"),
            memory_mb=self.number("RequestMemory"),
            walltime_s=self.number("AllowedJobDuration") or self.number("AllowedExecuteDuration"),
            disk_mb=_mebibytes(self.number("RequestDisk")),
            gpus=self.number("RequestGPUs"),
        )

    def hold(self, last: bool = False) -> tuple[int, int, str]:
        """Code, subcode and text. Removal moves them to `Last...`."""
        name = "LastHoldReason" if last else "HoldReason"
        return self.number(f"{name}Code") or 0, self.number(f"{name}SubCode") or 0, self.text(name) or ""


def parse(text: str) -> list[Ad]:
    """condor_q prints nothing at all for no match. Raises ValueError."""
    found = json.loads(text, strict=False) if text.strip() else []
    if not isinstance(found, list) or not all(isinstance(values, dict) for values in found):
        raise ValueError("not a list of ads")
    return list(map(Ad, found))


def _mebibytes(kibibytes: int | None) -> int | None:
    return kibibytes and -(-kibibytes // 1024)
