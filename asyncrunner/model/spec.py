"""What users write: jobs, destinations and rules.

These hold what was typed. The config package checks them when they are loaded or submitted, so that a stricter check
in a later version cannot make a stored job unreadable.
"""

from copy import deepcopy
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.open_ended import Open
from asyncrunner.model.resources import Resources, parse_resources

Action = Literal["retry", "pause", "fail"]
AUTO = "auto"  # as a destination's memory


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What to do about a failed attempt when `condition` holds.

    For example, Rule(condition="memory_limit_reached", memory={"multiply": 2, "max": "64G"}). `action` is "retry",
    "pause" or "fail". `destination` moves the next attempt, `delay` postpones it, and `times` limits how often the rule
    applies to one job.
    """

    condition: str | None = None
    action: Open[Action] = "retry"
    destination: str | None = None
    handler: str | None = None
    delay: str | float | None = None
    jitter: str | float | None = None
    times: int | None = None
    memory: dict[str, Any] | None = None
    walltime: dict[str, Any] | None = None
    disk: dict[str, Any] | None = None


class Destination(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where attempts run, with which resources, and the rules for when they fail.

    The fields are the keys of a destination in the config, as in Destination(backend="hpc", memory="4G").
    `resubmit=None` means the default rules, and `[]` means none.

    `resolver` is allowed only in a Config. To set its `debounce` or `timeout`, give the destination as a dict.
    """

    name: str | None = None
    backend: str | None = None
    cores: int | None = None
    memory: str | None = None
    walltime: str | None = None
    disk: str | None = None
    gpus: int | None = None
    limits: dict[str, Any] | None = None
    params: dict[str, Any] = {}
    galaxy_params: dict[str, Any] = {}
    env: dict[str, str] = {}
    setup: list[str] = []
    tags: list[str] = []
    resubmit: list[Rule] | None = None
    max_attempts: int | None = None
    tolerate_oom: bool = False
    pipefail: bool = False
    markers: dict[str, list[str]] = {}
    exit_codes: dict[str, list[int]] = {}
    scan: list[str] = []
    auto: dict[str, str] | None = None
    learn: bool | None = None
    scouts: int | dict[str, Any] | None = None
    brake: dict[str, Any] | bool | None = None
    bundle: dict[str, Any] | bool | None = None
    stall: str | None = None
    checkpoint: str | None = None
    resolver: Any = None  # only in a Config, so never stored: a function, or text such as `site_rules.py:route`


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A command to run and the resources that it needs, as in Job(command="bwa mem ref.fa s1.fq", memory="4G").

    A string as `command` runs in bash, and a list runs without a shell. `name` identifies the job, and defaults to a
    hash of `command`, `cwd` and `env`. `tool` groups jobs that behave alike, so that their memory needs can be learned.
    Sizes and times need a unit, as in "4G" and "90m". The fields are checked at submission.
    """

    command: str | list[str]
    name: str | None = None
    tool: str | None = None
    user: str | None = None
    destination: str | Destination | None = None
    cores: int | None = None
    memory: str | None = None
    walltime: str | None = None
    disk: str | None = None
    gpus: int | None = None
    env: dict[str, str] = {}
    cwd: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    scan: list[str] = []
    labels: dict[str, str] = {}
    pipefail: bool | None = None  # None means the destination's setting
    after: list[str] | None = None
    array: str | None = None
    at_once: int | None = None  # the most jobs of its array that may be in flight at a time
    outputs: list[str] | None = None
    script: str | None = None  # a key from `add_script`. It runs in place of the command's first word
    backend: str | None = None  # the name or type of the only backend on which it may run
    rescues: str | None = None  # the scheduler's id of a failed job, which counts as its first attempt
    params: dict[str, Any] | None = None  # this and the next five override the destination's
    scouts: int | dict[str, Any] | None = None
    brake: dict[str, Any] | bool | None = None
    bundle: dict[str, Any] | bool | None = None
    stall: str | None = None
    checkpoint: str | None = None
    resubmit: list[Rule] | None = None  # tried before its tool's and its destination's


# The engine's jobs share these, which saves a tenth of their memory. So users are only given copies of jobs.
EMPTY: dict[str, Any] = {"env": {}, "scan": [], "labels": {}}


def copy_of(job: Job) -> Job:
    return replace(
        job,
        command=job.command[:],
        destination=deepcopy(job.destination) if isinstance(job.destination, Destination) else job.destination,
        env=job.env.copy(),
        scan=job.scan[:],
        labels=job.labels.copy(),
        after=job.after and job.after[:],
        outputs=job.outputs and job.outputs[:],
        params=job.params and deepcopy(job.params),
        scouts=job.scouts and deepcopy(job.scouts),
        brake=job.brake and deepcopy(job.brake),
        bundle=job.bundle and deepcopy(job.bundle),
        resubmit=job.resubmit and deepcopy(job.resubmit),
    )


def length_of(command: str | list[str]) -> int:
    return len(command) if isinstance(command, str) else sum(map(len, command))


def own_request(spec: Job | Destination) -> Resources:
    return parse_resources(
        spec.cores, None if spec.memory == AUTO else spec.memory, spec.walltime, spec.disk, spec.gpus
    )


def is_same_job(one: Job, other: Job) -> bool:
    return (one.command, one.cwd, _own_env(one)) == (other.command, other.cwd, _own_env(other))


def _own_env(job: Job) -> dict[str, str]:
    """A script's task stays the same job when its array is made longer."""
    if not job.script:
        return job.env
    return {k: v for k, v in job.env.items() if not k.startswith("SLURM_") or k == "SLURM_ARRAY_TASK_ID"}


def routing_keys(job: Job) -> tuple[object, ...]:
    """The fields that a job's placement depends on."""
    return job.destination, job.tool, job.backend, *overlay_keys(job)


def overlay_keys(job: Job) -> tuple[object, ...]:
    """The fields of a job that override its destination's."""
    return job.params, job.scouts, job.brake, job.bundle, job.stall, job.checkpoint, job.resubmit
