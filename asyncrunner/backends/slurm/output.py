"""Reading what Slurm's tools print."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from sys import intern

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.model.resources import Resources
from asyncrunner.model.units import parse_size

FINAL_STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
)
_OOM_STATUS, CANNOT_OPEN_LOGS = 253, 4021
_OWN_STATUS = {"0:125": _OOM_STATUS, "0:53": CANNOT_OPEN_LOGS}

# Nothing here changes while a job merely runs, so an unchanged line needs no reading. Free text comes last.
QUEUE_FORMAT = ":|,".join(
    (
        *("ArrayJobID", "ArrayTaskID", "State", "exit_code", "DerivedEC", "RestartCnt", "Requeue", "StartTime"),
        *("EndTime", "TimeLimit", "tres-alloc", "NumNodes", "Partition", "NodeList", "PreemptTime", "Account", "QOS"),
        *("Reason", "WorkDir", "Name:"),
    )
)
ACCOUNT_FORMAT = "JobID,State,ExitCode,Start,End,TimelimitRaw,AllocTRES,MaxRSS,TotalCPU,NodeList,WorkDir,JobName"


class QueueRow(Struct, frozen=True, gc=False):
    """One line of squeue: a job, a task, or a range of tasks that wait."""

    job_id: str
    tasks: str
    state: str
    wait_status: int
    step_ran_out_of_memory: bool
    restarts: int
    may_requeue: bool
    start: float | None
    end: float | None
    granted: Resources
    tres: str
    nodes: int
    partition: str
    node: str | None
    preempted_at: float | None
    account: str
    qos: str
    reason: str

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES


def parse_queue_row(line: str) -> QueueRow | None:
    fields = line.split("|", 18)
    if len(fields) < 19 or not fields[0].isdecimal():
        return None
    job_id, tasks, state, status, derived, restarts, requeue, start, end, limit, tres, nodes = fields[:12]
    partition, node, preempted_at, account, qos, reason = fields[12:18]
    return QueueRow(
        job_id=job_id,
        tasks=tasks,
        state=intern(state),  # since thousands of rows have the same
        wait_status=_wait_status(status),
        step_ran_out_of_memory=_wait_status(derived) == _OOM_STATUS,
        restarts=_number(restarts) or 0,
        may_requeue=requeue != "0",
        start=_number(start),
        end=_number(end),
        granted=_granted(tres, clock_seconds(limit)),
        tres=intern(tres),
        nodes=_number(nodes.partition("-")[0]) or 1,
        partition=intern(partition),
        node=_node(node),
        preempted_at=_number(preempted_at),
        account=intern(account),
        qos=intern(qos),
        reason=intern(reason),
    )


@lru_cache(maxsize=256)
def _wait_status(text: str) -> int:
    """Slurm 22.05 prints it raw, and later versions as `CODE:SIGNAL`."""
    if ":" not in text:
        return _number(text) or 0
    code, _, signal = map(_number, text.partition(":"))
    return _OWN_STATUS.get(text) or signal or (code or 0) << 8


def task_indices(text: str) -> Sequence[int]:
    """From `3-4,6-20:2%5`. A job that is no array is task 0."""
    if text.isdecimal():
        return (int(text),)
    if text in ("N/A", ""):
        return (0,)
    ranges = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text.partition("%")[0])
    return [
        index
        for first, last, step in ranges
        for index in range(int(first), int(last or first) + 1, int(step or 1) or 1)
    ]


class Account(Struct, gc=False):
    """What accounting has on one job or task."""

    label: str
    state: str
    state_in_full: str  # such as `CANCELLED by 1001`
    exit_code: str
    start: float | None
    end: float | None
    node: str | None
    granted: Resources
    peak_mb: int | None = None
    steps_out_of_memory: tuple[str, ...] = ()
    batch_exit_code: str | None = None  # of the batch step. Empty if it never ran, None if steps go unrecorded
    last_step_end: float = 0  # among the steps that srun started
    steps_cpu_s: float = 0
    has_open_step: bool = False  # a step's usage is recorded only with its end, which may come after the job's

    @property
    def cpu_s(self) -> float | None:
        """Slurm shows 0 for what it has not measured."""
        return None if self.has_open_step else round(self.steps_cpu_s, 3) or None

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES


Accounts = dict[tuple[str, int], Account]  # by job id and task

_ACCOUNT_ID = re.compile(r"(\d+)(?:_\[?([\d,:%-]+)\]?)?")
_OF_AN_ARRAY = re.compile(r"^(\d+)_", re.M)
_COMPONENT = re.compile(r"^(\d{1,10})\+(\d{1,3})", re.M)


def with_own_ids(text: str) -> str:
    """The second component of the heterogeneous job 100 is `100+1` in accounting, and has the id 101."""
    return _COMPONENT.sub(lambda match: str(int(match[1]) + int(match[2])), text) if "+" in text else text


def parse_accounts(text: str, keys: dict[str, str], arrays: Collection[str] = ()) -> Accounts:
    """`keys` gives each id's batch, since ids start again when a cluster is rebuilt."""
    accounts: Accounts = {}
    by_label: dict[str, Account] = {}
    text = with_own_ids(text)
    if not set(arrays).issuperset(keys):
        arrays = {*arrays, *_OF_AN_ARRAY.findall(text)}
    for line in text.split("\n"):
        if len(fields := line.split("|", 10)) < 11:
            continue
        label, state, exit_code, start, end, minutes, tres, rss, cpu, node, rest = fields
        owner_label, _, step = label.partition(".")
        if step:
            if owner := by_label.get(owner_label):
                owner.peak_mb = max(owner.peak_mb or 0, mebibytes(rss)) or None  # 0 means never sampled
                owner.steps_cpu_s += _cpu_seconds(cpu)
                owner.has_open_step |= step != "extern" and _number(end) is None
                if step != "extern" and _state(state) == "OUT_OF_MEMORY":
                    owner.steps_out_of_memory += (label,)
                if step == "batch":
                    owner.batch_exit_code = exit_code
                elif step != "extern":
                    owner.last_step_end = max(owner.last_step_end, _number(end) or math.inf)
        elif (match := _ACCOUNT_ID.fullmatch(label)) and match[1] in keys:
            job_id, tasks = match.groups("")
            if not tasks and job_id in arrays:
                continue  # a task whose index accounting does not know yet. It is not task 0
            # A job that ends before accounting hears of its start is at first called "allocation".
            if keys[job_id] in rest or rest.endswith("|allocation"):
                granted = _granted(tres, (_number(minutes) or 0) * 60)
                account = by_label[label] = Account(
                    label, _state(state), state, exit_code, _number(start), _number(end), _node(node), granted
                )
                for index in task_indices(tasks):
                    accounts[job_id, index] = account
    return accounts


def exit_code_of(wait_status: int) -> int | None:
    """None for the special statuses with which Slurm reports its own errors."""
    signal = wait_status & 0x7F
    if not signal:
        return wait_status >> 8 & 0xFF
    return 128 + signal if wait_status < 256 and signal <= 64 else None


def accounted_exit_code(account: Account) -> int | None:
    """Before 25.11 sacct takes 128 off any higher code, so this is the last source to ask."""
    code, _, signal = map(_number, account.exit_code.partition(":"))
    if signal:
        return 128 + signal if signal <= 64 and signal != 53 else None
    return code or {"COMPLETED": 0, "FAILED": 128}.get(account.state)


@lru_cache(maxsize=256)
def _state(text: str) -> str:
    word = text.partition(" ")[0]
    if word.endswith("+"):  # cut to the column's width
        return next((state for state in FINAL_STATES if state.startswith(word[:-1])), word)
    return word


@lru_cache(maxsize=4096)  # jobs that start in the same second then share the number
def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _node(text: str) -> str | None:
    return None if text in ("", "None assigned", "(null)", "n/a") else intern(text)


def mebibytes(text: str) -> int:
    try:
        return -(-int(text) // 2**20) if text.isdecimal() else parse_size(text)
    except InputError:
        return 0


@lru_cache(maxsize=256)
def clock_seconds(text: str) -> int:
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _cpu_seconds(text: str) -> float:
    """Below an hour it has milliseconds, as in `01:02.345`."""
    match = re.fullmatch(r"([0-9:-]{1,20})(\.[0-9]+)?", text)
    return clock_seconds(match[1]) + float(match[2] or 0) if match else 0


def tres_amounts(tres: str) -> dict[str, int]:
    """From `cpu=2,mem=4G,gres/gpu=1`, with memory in MiB."""
    texts = dict(part.split("=", 1) for part in tres.split(",") if "=" in part)
    amounts = {name: int(text) for name, text in texts.items() if text.isdecimal()}
    return amounts if "mem" in amounts or "mem" not in texts else amounts | {"mem": mebibytes(texts["mem"])}


@lru_cache(maxsize=256)
def _granted(tres: str, seconds: int) -> Resources:
    """Memory is for each node, as `--mem` is. Cores are those of all nodes, as CPU time is."""
    amounts = tres_amounts(tres)
    memory = amounts.get("mem", 0) // (amounts.get("node") or 1)
    return Resources(cores=amounts.get("cpu") or None, memory_mb=memory or None, walltime_s=seconds or None)
