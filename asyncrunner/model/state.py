"""What is stored about a job. Changing a field here changes the format of the state folder."""

from enum import StrEnum
from typing import Literal, get_args

from msgspec import Struct, field, json

from asyncrunner.model.outcome import Decision, Diagnosis, Outcome
from asyncrunner.model.placement import Placement, ResubmitRule
from asyncrunner.model.resources import NOTHING, Resources, overlaid
from asyncrunner.model.spec import Job, own_request

State = Literal["waiting", "queued", "running", "paused", "succeeded", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
LIVE_STATES: tuple[State, ...] = ("waiting", "queued", "running")
ENDED_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")
RETRIABLE_STATES: tuple[State, ...] = ("paused", "failed", "cancelled")

_decode_spec = json.Decoder(Job).decode

STDOUT = "stdout"  # among files to scan
# Parts of a job's reason that the command looks for.
RUNNING_IT = ": running it "
BRAKE_IS_ON = "the brake is on"


QUEUE_CURSOR = "queue:"


def in_bundles(backend: str) -> str:
    return f"{backend} in bundles"


def shared_path(cursor: str | None) -> str | None:
    """The event log or queue that a batch with this cursor shares with others. No batch joins one that is idle."""
    return (cursor or "").partition(":")[2] or None


class Step(StrEnum):
    """What the engine must do next for a job. It is stored, so a restart carries on like any other moment."""

    AFTER = "after"  # wait for its predecessors
    RESOLVE = "resolve"  # sit out any delay, then find the destination
    DISPATCH = "dispatch"  # find a slot
    SUBMIT = "submit"  # get the attempt's batch accepted
    WATCH = "watch"
    REMOVE = "remove"  # watch, and ask the scheduler to end the attempt until it is gone
    DIAGNOSE = "diagnose"
    REST = "rest"  # nothing: the job has ended or paused


WAITING = frozenset({Step.AFTER, Step.RESOLVE, Step.DISPATCH})
IN_FLIGHT = frozenset({Step.SUBMIT, Step.WATCH, Step.REMOVE, Step.DIAGNOSE})


class Plan(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How the next attempt, or the one in flight, comes about. Jobs that are alike share one."""

    after: int = 0  # the attempt whose request it builds on
    rule: int | None = None  # the position of the rule of that attempt which called for it
    grown: Resources = NOTHING
    target: str | None = None  # the rule's destination
    not_before: float = 0
    delay: float = 0  # the longest wait that `not_before` can mean, whatever is done to the clock
    placement: Placement | None = None
    answered: bool = False  # a resolver gave the placement, and must not be asked again
    deferrals: int = 0
    false_starts: int = 0  # how often the scheduler could not start its script, for a reason that may pass
    unfit_nodes: tuple[str, ...] = ()  # the nodes of those false starts
    takes_any_node: bool = False  # because avoiding bad nodes left it none
    turned_away: int = 0  # 1 once its batch was turned away, plus 1 for each time it was turned away alone
    choices: int = 1  # the destinations among which its placement was chosen
    alternatives: tuple[Placement, ...] = ()  # its tag's members on other backends, in case of an outage
    is_apart: bool = False  # it goes as a plain job, although its destination has bundles

    @property
    def is_bundled(self) -> bool:
        return self.placement is not None and self.placement.destination.bundle is not None and not self.is_apart

    @property
    def pool(self) -> str:
        """The pool in which the attempt takes a slot. A scheduler's own pool counts bundles, not their attempts."""
        assert self.placement
        backend = self.placement.destination.backend
        return in_bundles(backend) if self.is_bundled else backend


class Files(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Where an attempt's files are, on its backend's file system."""

    folder: str  # empty for an attempt that was submitted by other means
    cwd: str
    make_cwd: bool = False
    stdout: str | None = None  # only where the job names a file of its own
    stderr: str | None = None
    patterns: tuple[str, str] | None = None  # of the two names, if the node completes them. The two above are links
    submitted_from: str | None = None  # for a script
    scan: tuple[str, ...] = ()
    scans_stdout: bool = False
    merged: bool = False  # the scheduler keeps both streams as one
    host: str | None = None  # the only one from which the attempt can be followed


class Batch(Struct, kw_only=True, omit_defaults=True):
    """Attempts submitted in one call. It holds what they have in common, so that their rows need not."""

    key: str
    backend: str
    size: int
    folder: str
    placement: Placement  # of any member: all have the same params
    request: Resources
    files: Files | None = None  # of the members that have none of their own
    external_id: str | None = None
    id_prefix: str | None = None  # before a member's index, in its id. Without one, its id is the batch's
    cluster: str | None = None
    cursor: str | None = None  # the backend's note of where its events begin
    title: str | None = None  # under which the scheduler lists it: its members' tool, or their script's job name
    script: str | None = None  # of all its members
    has_pipelines: bool = False  # so an exit 0 is no success until the exit record has been read
    put_back: int = 0  # members that had a false start, and have gone to other batches
    bundle: Resources | None = None  # the size of the bundles that its members go in
    serves: str | None = None  # a queue's folder, if its members are bundles and not attempts
    failed_on: tuple[str, ...] | None = ()  # nodes that its members should keep off. With None, they take any
    avoided: tuple[str, ...] = ()  # the nodes that the scheduler has been told to keep it off
    released: bool = False
    abandoned: bool = False  # refused, or given up in an outage; its members no longer belong to it
    ended: bool = False  # every member has ended

    @property
    def queue(self) -> str | None:
        """The folder from which supervisors take its members."""
        return shared_path(self.cursor) if self.cursor and self.cursor.startswith(QUEUE_CURSOR) else None


class AttemptState(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One try of a job."""

    number: int
    placement: Placement
    request: Resources
    asked: Resources = NOTHING  # the job's own request at the time, which shows when the user has changed it
    sized_by: str | None = None  # in words, where its memory came from
    is_learned: bool = False
    handler: str | None = None  # the one that made it
    batch_key: str | None = field(default=None, name="batch")
    batch: Batch | None = field(default=None, name="loaded")  # never stored here: the store fills it in by its key
    index: int = 0
    own_files: Files | None = field(default=None, name="files")  # where the batch's do not apply
    own_id: str | None = field(default=None, name="external_id")  # where none follows from a batch
    queued_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    node: str | None = None
    bundle: str | None = None  # the scheduler's id for the one in which it ran
    restarts: int = 0
    outcome: Outcome | None = None
    diagnosis: Diagnosis | None = None
    decision: Decision | None = None
    charged_to: ResubmitRule | None = None  # the rule whose `times` its retry used up
    command: str | list[str] | None = None  # the job's at the time, once that has been replaced

    @property
    def files(self) -> Files | None:
        return self.own_files or (self.batch.files if self.batch else None)

    @property
    def was_interrupted(self) -> bool:
        """Whether it ended because its bundle did, or because it was withdrawn just as it started."""
        return self.outcome is not None and self.outcome.rerun is not None

    @property
    def has_checkpointed(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.cause == "checkpointed"

    @property
    def seconds_running(self) -> float:
        return max(0, self.ended_at - self.started_at) if self.started_at and self.ended_at else 0

    @property
    def is_foreign(self) -> bool:
        """Submitted by other means, so it has no batch and takes no slot."""
        return self.own_files is not None and not self.own_files.folder

    @property
    def external_id(self) -> str | None:
        """The scheduler's id, once the scheduler has accepted the attempt."""
        batch = self.batch
        if self.own_id or batch is None or self.queued_at is None:
            return self.own_id
        return f"{batch.id_prefix}{self.index}" if batch.id_prefix else batch.external_id

    @property
    def cluster(self) -> str | None:
        return self.batch.cluster if self.batch and self.queued_at is not None else None


class Progress(Struct, omit_defaults=True, gc=False):
    """The part of a job that changes on its way, and is stored again each time."""

    plan: Plan
    attempts: tuple[AttemptState, ...] = ()  # the garbage collector would visit a list
    reason: str | None = None
    budget_from: int = 0  # attempts up to this one came before the last `retry`, and count against no budget
    cancelling: bool = False
    pausing: str | None = None  # why, if it is being cancelled only so as to pause
    override: Resources = NOTHING  # from `retry`. Kept apart, so that submitting the same job again does not undo it
    is_unlearned: bool = False  # its size is not to be taken from other jobs
    is_blocked: bool = False  # it rests only because of how its predecessors stand
    is_stale: bool = False  # a predecessor is run again, so it starts anew whatever comes of this attempt
    adopted: bool = False  # submitted by other means: its one attempt has no batch
    handler: str | None = None  # its owner, or the last one; None on SQLite


class JobState(Progress, kw_only=True, gc=False):
    """A job as the engine has it: what was submitted, and how far it has come."""

    name: str
    tool: str | None  # copied from the spec
    array: str | None = None  # copied from the spec
    spec_or_json: Job | bytes  # as JSON it takes less than half the room, and the garbage collector skips it
    origin: str  # the folder from which it was submitted
    submitted_at: float
    state: State
    step: Step
    id: int = 0  # its place in the order of submission, which the store gives it
    # The state and tool under which the store has counted it.
    counted_state: State | None = None
    counted_tool: str | None = None

    @property
    def spec(self) -> Job:
        spec = self.spec_or_json
        return _decode_spec(spec) if isinstance(spec, bytes) else spec

    def set_spec(self, spec: Job) -> None:
        self.spec_or_json, self.tool, self.array = spec, spec.tool, spec.array

    def pack_spec(self) -> None:
        """Keeps the spec as JSON, to save memory while the job is in flight and seldom needs it."""
        if not isinstance(self.spec_or_json, bytes):
            self.spec_or_json = bytes(memoryview(json.encode(self.spec_or_json)))  # a copy, without room to grow

    @property
    def attempt(self) -> AttemptState:
        return self.attempts[-1]

    @property
    def attempts_spent(self) -> int:
        """The attempts that count against `max_attempts`."""
        return sum(not each.has_checkpointed for each in self.attempts[self.budget_from :])

    @property
    def asked(self) -> Resources:
        own = own_request(self.spec)
        return own if self.override is NOTHING else overlaid(own, self.override)

    @property
    def basis(self) -> AttemptState | None:
        return self.attempts[self.plan.after - 1] if self.plan.after else None

    @property
    def wanted_handler(self) -> str | None:
        """The handler named by the rule that called for the next attempt."""
        basis, rule = self.basis, self.plan.rule
        return basis.placement.destination.rules[rule].handler if basis and rule is not None else None

    @property
    def further_logs(self) -> list[str]:
        """The extra files to scan after a failure, from the job and its destination. One may be STDOUT."""
        hinted = self.plan.placement.destination.hints.scan if self.plan.placement else ()
        return list(dict.fromkeys((*self.spec.scan, *hinted))) if hinted or self.spec.scan else []

    @property
    def flying_on(self) -> str | None:
        """The backend on which the job holds a slot, in the pool of its plan."""
        has_slot = self.step in IN_FLIGHT and not self.attempt.is_foreign
        return self.attempt.placement.destination.backend if has_slot else None


class Cleanup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Files of pruned jobs that are still to be removed: in a batch's folder, or else one that batches shared."""

    backend: str
    folder: str | None = None
    members: list[int] | None = None  # by default all, and the folder itself
    cursor: str | None = None  # the batch's
    shared_file: str | None = None
    not_before: float = 0
