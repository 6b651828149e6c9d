"""A stored script. Jobs name it by its key, so that an array of any size has one copy."""

import os
import re
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.model.placement import digest
from asyncrunner.model.spec import Job

MAX_SCRIPT = 4 * 2**20  # bytes, as Slurm's own default
KEY = re.compile(r"[0-9a-f]{24}")
# In the name of a script's log: what only the node knows, and an escaped percent sign.
PLACEHOLDER = re.compile(r"%(\d*)([jNu])|%%")


def appends_to_logs(job: Job) -> bool:
    """As sbatch tells a job of --open-mode=append."""
    return job.env.get("SLURM_OPEN_MODE") == "a"


class Script(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """In JSON, `text` and each `NAME=value` of `environment` are in base64, since they need not be UTF-8."""

    text: bytes
    environment: list[bytes] | None = None

    @classmethod
    def of(cls, text: str | bytes, environment: Mapping[str, str] | None) -> Self:
        variables = None if environment is None else [os.fsencode(f"{k}={v}") for k, v in sorted(environment.items())]
        return cls(text=os.fsencode(text), environment=variables)

    @property
    def key(self) -> str:
        return digest(self)

    @property
    def interpreter(self) -> list[str]:
        """As Linux reads the first line: a program, and the rest as one argument."""
        return list(map(os.fsdecode, self.text.partition(b"\n")[0][2:].strip().split(None, 1)))

    def check(self) -> None:
        if not (self.text.startswith(b"#!") and self.interpreter):
            raise InputError("a script's first line must name its interpreter; begin it with #!/bin/bash")
        if any(b"\0" in each for each in (self.text, *(self.environment or ()))):
            raise InputError("it has a NUL, so it is no script; run a program with `--` before it")
        if len(self.text) + sum(map(len, self.environment or ())) > MAX_SCRIPT:
            raise InputError(f"it is larger than {MAX_SCRIPT >> 20} MiB; keep its data in another file")
