"""Job ids, in the forms in which HTCondor's tools print them and people paste them."""

import re
from typing import NamedTuple

from asyncrunner.model.errors import InputError

_ID = re.compile(
    r"""
    (?:(?P<schedd>[\w.][\w.@-]*)\#)?                    # ap.example.org#123.0#1700000000, a GlobalJobId
    \(?(?P<cluster>\d{1,9})
    (?:\.(?P<first>\d{1,9})                             # 123.0
        (?:\.0+                                         # (123.000.000), from the event log
        |\ ?-\ ?(?:(?P=cluster)\.)?(?P<last>\d{1,9})    # 123.0-9 from condor_q, 123.0 - 123.9 from condor_submit
        )?
    )?\)?\.?                                            # "submitted to cluster 123."
    (?:\#\d+|@(?P<jobsub_schedd>[\w.][\w.@-]*))?        # 123.0@ap.example.org
    """,
    re.VERBOSE | re.ASCII,
)


class JobIds(NamedTuple):
    """Some jobs of one cluster."""

    schedd: str | None
    cluster: str
    procs: range | None  # None for all


def parse_ids(text: str) -> list[JobIds]:
    """Parses a list of ids, separated by commas or blanks."""
    found = []
    for word in re.split(r"\s*,\s*|(?<![-\s])\s+(?![-\s])", text.strip().strip(",")):
        if not (match := _ID.fullmatch(word)) or not int(match["cluster"]):
            raise InputError(
                f"{word!r} is not the id of an HTCondor job; write it as in 123.0, or 123 for a whole cluster"
            )
        procs = None if match["first"] is None else range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        found.append(JobIds(match["schedd"] or match["jobsub_schedd"], str(int(match["cluster"])), procs))
    return found
