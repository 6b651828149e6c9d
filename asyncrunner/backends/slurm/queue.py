"""Finding what has changed in squeue's answer. It runs off the event loop, since that may have 100,000 lines."""

import re
from collections import defaultdict
from io import BytesIO

from asyncrunner.backends.slurm.options import NAME_PREFIX
from asyncrunner.backends.slurm.output import QueueRow, parse_queue_row

Rows = dict[int, QueueRow | None]  # by the hash of their line, which is a tenth of its size
Identity = tuple[str, str]  # a batch's job id and key

_OUR_NAME = re.compile(rf"\|{NAME_PREFIX}([\w-]+)$".encode())


def changes(answer: bytes, known: dict[Identity, Rows | None]) -> tuple[dict[Identity, Rows], list[tuple[str, str]]]:
    """The rows of each batch that has other lines now, and the key and id of each held job that has our name."""
    found: dict[Identity, Rows] = {identity: {} for identity in known}
    by_id: dict[bytes, list[tuple[bytes, Rows, Rows]]] = defaultdict(list)
    for (job_id, key), before in known.items():
        by_id[job_id.encode()].append((key.encode(), before or {}, found[job_id, key]))
    held: dict[tuple[str, str], None] = {}
    for line in BytesIO(answer):
        label = line[: line.find(b"|")]
        if b"|JobHeld" in line and label.isdigit() and (name := _OUR_NAME.search(line)):
            held[name[1].decode(), label.decode()] = None
        for word, old, new in by_id.get(label, ()):
            if (mark := hash(line)) in old:
                new[mark] = old[mark]
            elif word in line:  # the key is in its name and its folder. An id alone may be from a cluster since rebuilt
                new[mark] = parse_queue_row(line.decode(errors="replace"))
    is_same = {each for each, before in known.items() if before is not None and before.keys() == found[each].keys()}
    return {identity: rows for identity, rows in found.items() if identity not in is_same}, list(held)
