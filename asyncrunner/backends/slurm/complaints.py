"""What it means when one of Slurm's commands fails."""

import re
from typing import Literal

_PASSING = re.compile(
    r"Submit\w*Limit|MaxSubmit|rate limit|temporarily unable|sleeping and retrying|job record, try again|MaxJobCount|"
    r"Job creation temporarily disabled|submissions disabled|inactive or drain|nodes are busy|not available now|"
    r"Partition in DOWN state|down, drained or reserved|maintenance reservation|Invalid job array specification",
    re.I,
)
_SILENCE = re.compile(
    r"timed out|unable to contact|connection (refused|failure|reset|rejected|forced)|zero bytes|munge|standby mode|"
    r"authentication error|message (send|receive) failure|unexpected message|transport endpoint|shutting down|"
    r"talking to the database|configuration (source|file)|temporarily unavailable|I/O error|socket error|"
    r"missing socket|Incompatible versions|unable to (resolve|establish)|Slurm internal error",
    re.I,
)
_OWN_WORDS = re.compile("Batch job submission failed: |allocation failure: ")  # the latter with --test-only
# Slurm words every policy refusal alike, but names the limit on a line before.
_POLICY = "violates accounting/QOS policy"
_NAMED_LIMIT = re.compile(r"error: (QOS|Assoc|Max)\w+")
_OWN_SUBMIT_LIMIT = re.compile(r"error: (QOSMaxSubmitJobPerUser|AssocMaxSubmitJob)Limit")
_FROM_SLURM = re.compile(r"^(s[a-z]+: (error|fatal|unrecognized|option)|slurm_\w+ error|allocation failure)", re.M)
_ALSO_OWN = re.compile(
    "Socket timed out on send/recv|Unable to contact slurm controller|can't be reached now|sleeping and retrying"
)

Kind = Literal[
    "silence",  # Slurm did not answer
    "passing",  # it will take the job later
    "limit",  # a limit on the user's jobs in the queue, which may be 0
    "policy",  # a site's filter refuses, perhaps for good and perhaps because of the user's other jobs
    "final",
    "unknown",  # not one of Slurm's messages, so from a site's wrapper
]


def classify(stderr: str) -> Kind:
    # With -M, a misspelt cluster gets the same message as a controller that is down, plus "known by database".
    if "can't be reached now" in stderr and "known by database" not in stderr:
        return "silence"
    is_from_slurm = _FROM_SLURM.search(stderr) or _ALSO_OWN.search(stderr)
    if _OWN_WORDS.search(stderr):  # the rest may be a site's free text
        lines = stderr.split("\n")
        stderr = "\n".join(line for line in lines if _OWN_WORDS.search(line) or _NAMED_LIMIT.search(line))
    if _OWN_SUBMIT_LIMIT.search(stderr):
        return "limit"
    if _POLICY in stderr and not _NAMED_LIMIT.search(stderr):
        return "policy"
    if _PASSING.search(stderr):
        return "passing"
    if not is_from_slurm:
        return "unknown" if stderr.strip() else "silence"
    return "silence" if _SILENCE.search(stderr) else "final"


def is_from_sbatch(text: str) -> bool:
    """Whether sbatch wrote this. A wrapper may mention timeouts too, and even begin with `sbatch: error:`."""
    return not text.strip() or bool(_OWN_WORDS.search(text) or _ALSO_OWN.search(text))


def without_prefixes(complaint: str) -> str:
    return _OWN_WORDS.sub("", re.sub(r"sbatch: (error: )?", "", complaint))
