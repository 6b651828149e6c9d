"""How an attempt ended, why, and what was decided."""

from typing import Any, Literal, get_args

from msgspec import Struct

from asyncrunner.model.open_ended import Open
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.spec import Action

Cause = Literal[
    "memory",
    "gpu_memory",
    "walltime",
    "disk",
    "node_failure",
    "preempted",
    "cancelled",
    "rejected",
    "lost",
    "error",
    "transient",
    "stalled",
    "checkpointed",
]
Certainty = Literal["certain", "probable"]
GuardAct = Literal["checkpoint", "stalled"]  # the guard has sent the checkpoint signal, or ended the command
CAUSES: tuple[Cause, ...] = get_args(Cause)
IDLE_SHARE = 0.02  # of one core
HEAP_IS_CAPPED = "the heap is capped; use $ASYNCRUNNER_MEMORY_MB"
CHECKPOINTED = 85  # as an exit status
OWN_FAILURES: tuple[Cause, ...] = ("error", "transient")  # the program ended itself, and not for lack of a resource
_BY_SIGPIPE = 128 + 13
_SCHEDULERS = ("sacct", "squeue", "job", "bundle")  # as sources of evidence

IN_WORDS: dict[Cause, str] = {
    "memory": "ran out of memory",
    "gpu_memory": "ran out of GPU memory",
    "walltime": "ran out of time",
    "disk": "ran out of disk space",
    "node_failure": "lost its node",
    "preempted": "was preempted",
    "cancelled": "was cancelled",
    "rejected": "was rejected",
    "lost": "vanished without a result",
    "error": "failed with an error",
    "transient": "met a transient fault",
    "stalled": "stalled",
    "checkpointed": "checkpointed",
}


class Evidence(Struct, frozen=True, gc=False):
    """One fact behind a diagnosis. `source` says where `text` came from, such as "sacct" or "stderr"."""

    source: str
    text: str


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a backend knows about the end of an attempt. With no `cause`, the command ended by itself."""

    cause: Cause | None = None
    certainty: Certainty = "certain"
    evidence: tuple[Evidence, ...] = ()
    exit_code: int | None = None
    reported_codes: tuple[int, ...] = ()
    pipeline_codes: tuple[int, ...] = ()  # of each member of a pipeline whose last one hid another's failure
    guard_s_act: GuardAct | None = None
    # False when only the job's own exit record is left, which cannot tell of a step that was killed.
    witnessed: bool = True
    started: bool = True
    started_at: float | None = None
    ended_at: float | None = None
    node: str | None = None
    bundle: str | None = None
    peak_memory_mb: int | None = None
    cpu_s: float | None = None  # on all its cores together
    unsampled_share: float = 0  # the largest share of its running time that may follow the last memory sample
    granted: Resources = NOTHING
    site_limits: Resources = NOTHING  # with a refusal: the most that the site takes of what was too much
    has_no_stderr: bool = False  # it was empty, and has been removed
    # How to rerun it, if we caused its end: by putting it in a bundle, or by withdrawing it to change its nodes.
    rerun: Literal["bundled", "apart", "elsewhere", "anywhere"] | None = None

    @property
    def measured_peak_mb(self) -> int | None:
        return None if self.unsampled_share > 0.5 else self.peak_memory_mb or None

    @property
    def hidden_exit_code(self) -> int | None:
        """The exit code of the last failed member of a pipeline, if the command exited 0 all the same."""
        if not self.pipeline_codes:
            return None
        # After the checkpoint signal, the guard turns an exit 0 into CHECKPOINTED.
        harmless = (0, CHECKPOINTED) if self.guard_s_act == "checkpoint" else (0,)
        failures = (code for code in reversed(self.pipeline_codes) if code not in (*harmless, _BY_SIGPIPE))
        return next(failures, None) if self.exit_code in harmless else None

    @property
    def pipeline_in_words(self) -> str:
        return " | ".join(map(str, self.pipeline_codes))

    @property
    def exit_codes(self) -> list[int]:
        status = () if self.exit_code is None else (self.exit_code,)
        return list(dict.fromkeys(self.reported_codes + status))


def refusal(source: str, text: str, site_limits: Resources = NOTHING) -> Outcome:
    return Outcome(cause="rejected", evidence=(Evidence(source, text),), started=False, site_limits=site_limits)


class Diagnosis(Struct, frozen=True, omit_defaults=True, gc=False):
    """Why an attempt failed. With no `cause`, it succeeded."""

    cause: Cause | None = None
    certainty: Certainty | None = None
    evidence: tuple[Evidence, ...] = ()
    is_heap_capped: bool = False  # by the program, so that more memory would not help
    was_idle: bool = False  # when it ran out of time

    @property
    def error_line(self) -> str | None:
        """The most useful line of evidence. For a plain error the scheduler's is skipped, as it gives no detail."""
        if self.cause != "error":
            return self.evidence[0].text if self.cause and self.evidence else None
        return next((each.text for each in reversed(self.evidence) if each.source not in _SCHEDULERS), None)


class Decision(Struct, frozen=True, kw_only=True):
    """What the rules decided after a failed attempt.

    `rule` is the condition that matched, and `notes` say why other rules were passed over. `changes` is what differs in
    the next attempt, as in {"memory_mb": {"from": 100, "to": 200}}.
    """

    action: Open[Action]
    rule: str | None = None
    changes: dict[str, Any] = {}
    notes: tuple[str, ...] = ()
