"""Following one queue: which supervisor has each attempt, and what has become of it.

Nothing of this is stored. After a restart the queue's files are read again from their beginnings, which rebuilds it.
"""

import asyncio
import math
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import Struct

from asyncrunner.backends.base import Ended, Observation, Running
from asyncrunner.backends.supervised import messages, verdict
from asyncrunner.backends.supervised.queue_files import MOST_READ, ORDERS, CannotWrite, QueueFiles
from asyncrunner.model.clock import Clock
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.state import Batch

DISMISSAL_S = 2  # for a bundle to read that it is dismissed, and to kill its attempts
RECENT = 1000  # attempts whose running times are kept
CANCELLED = Ended(verdict.never_started("cancelled", "it was taken out of its queue"))
TAKEN_BACK = Ended(verdict.never_started("rejected", "it was taken out of its queue."), is_false_start=True)
_FILES_GONE = "its queue's files are gone from the workdir"


class Supervisor:
    """A bundle, or a process on this machine."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.journal = f"{name}.journal"
        self.offset = 0
        self.opened = messages.Opened("", None)
        self.has_taken_any = False
        self.is_closed = False
        self.is_leaving = False  # it is short of time, or we have asked the scheduler to remove it
        self.end: Outcome | None = None  # how the supervisor ended. The backend sets this
        self.needs_dismissal = False  # it must be sent `Dismiss` if it ends without having closed
        self.has_stopped_at = -math.inf  # the monotonic time by which it has stopped, once dismissed
        self.is_settled = False  # it is gone, and all that it had claimed is known

    @property
    def is_open(self) -> bool:
        """It takes attempts, or will once it has started."""
        return not (self.is_closed or self.is_leaving or self.end)


class Claim(Struct, gc=False):
    """An attempt that a supervisor has taken. Without a time, its journal does not tell of a start."""

    supervisor: Supervisor
    since: float | None = None
    shell: int | None = None


class Followed:
    """A batch's attempts that have not ended."""

    def __init__(self, batch: Batch, indices: Collection[int], now: float) -> None:
        self.batch = batch
        self.since = now  # on the monotonic clock
        self.unclaimed = set(indices)  # as far as we know
        self.claims: dict[int, Claim] = {}
        self.withdrawn: dict[int, Ended] = {}  # how each ends if it has not been claimed
        self.stopped: set[int] = set()  # the withdrawn attempts that are to be stopped if they run
        self.changes: dict[int, Observation] = {}  # not yet reported
        self.is_watched = False  # `changes` are kept until it is
        self.is_released = False
        self.is_all_in_journals = True  # so a restart would not need its claims
        self.reason, self.reason_since = "", now  # for which its unclaimed attempts are shown to wait

    def end(self, index: int, ended: Ended, is_in_a_journal: bool = False) -> None:
        self.unclaimed.discard(index)
        self.claims.pop(index, None)
        self.changes[index] = ended
        self.is_all_in_journals &= is_in_a_journal

    @property
    def is_over(self) -> bool:
        return not (self.unclaimed or self.claims)


class Queue:
    def __init__(self, folder: str, files: QueueFiles, clock: Clock, is_new: bool) -> None:
        self.folder = folder
        self.key = folder.rpartition("/")[2]
        self._files = files
        self._clock = clock
        self.batches: dict[str, Followed] = {}
        self.supervisors: dict[str, Supervisor] = {}
        self.is_ours = is_new  # and not an earlier runner's
        self.exists = not is_new
        self.obstacle: str | None = None  # why it has no supervisor yet
        self.knows_supervisors = is_new  # those of an earlier runner have been added
        self.is_current = is_new  # all that was in its files at the last look has been read
        self.is_gone = False
        self.durations: deque[float] = deque(maxlen=RECENT)
        self.ends: deque[float] = deque(maxlen=10 * RECENT)  # monotonic times, which the local backend counts
        self.made_at = self.used_at = clock.monotonic()
        self._orders_offset: int | None = None  # set while the orders are being read again
        self._must_reread = False

    def follow(self, batch: Batch, indices: Collection[int], is_new: bool) -> Followed:
        if batch.key not in self.batches:
            self.batches[batch.key] = Followed(batch, indices, self._clock.monotonic())
            self._must_reread |= not is_new
            self.is_current &= is_new
        return self.batches[batch.key]

    def add(self, supervisor: Supervisor) -> None:
        self.supervisors[supervisor.name] = supervisor

    @property
    def waiting(self) -> Iterator[tuple[Followed, int]]:
        """Each batch that has attempts to be started, and how many."""
        for each in self.batches.values():
            if each.is_released and (count := len(each.unclaimed) - len(each.unclaimed.intersection(each.withdrawn))):
                yield each, count

    @property
    def left_behind(self) -> list[tuple[Followed, int, Claim]]:
        """The attempts whose supervisor is gone."""
        claims = ((each, *claim) for each in self.batches.values() for claim in each.claims.items())
        return [(each, index, claim) for each, index, claim in claims if claim.supervisor.is_settled]

    async def order(self, *orders: messages.Order) -> None:
        """Raises CannotWrite."""
        self.used_at = self._clock.monotonic()
        await self._files.append(self.folder, messages.encode(list(orders)))

    async def withdraw(self, key: str, indices: Collection[int], ended: Ended, stops: bool = False) -> None:
        followed = self.batches.get(key)
        done = (followed.stopped if stops else followed.withdrawn) if followed else ()
        if new := [index for index in indices if index not in done]:
            if not self.is_gone:
                await self.order(messages.Withdraw(key, new, stops))
            if followed:
                followed.withdrawn |= dict.fromkeys(new, ended)
                followed.stopped.update(new if stops else ())

    async def look(self) -> bool:
        """Reads what is new in the queue's files. Returns whether another look should follow soon."""
        if not self.knows_supervisors:
            return True
        if self._must_reread:
            self._must_reread, self._orders_offset = False, 0
            for each in self.supervisors.values():
                each.offset, each.is_settled = 0, False
        # Only a supervisor that was gone before this read is sure to have its whole journal in it.
        gone = [each for each in self.supervisors.values() if each.end and not each.is_settled]
        looked_at, is_whole = self._clock.monotonic(), await self._read(gone)
        if not is_whole or self._must_reread:
            self.is_current = False
            return True
        if unfenced := [each for each in gone if each.needs_dismissal and not (each.is_closed or self.is_gone)]:
            await self.order(*(messages.Dismiss(each.name) for each in unfenced))
            for each in unfenced:
                each.needs_dismissal = False
                each.has_stopped_at = self._clock.monotonic() + DISMISSAL_S * bool(each.opened.node)
            return True
        is_unsettled = any(each.has_stopped_at > looked_at for each in gone)
        gone = [each for each in gone if each.has_stopped_at <= looked_at]
        await self._find_claims(gone)
        if self._must_reread:
            return True
        for each in gone:
            each.is_settled = True
        self.is_current = True
        await self._tidy()
        return is_unsettled

    def take_changes(self) -> Iterator[tuple[str, int, Observation]]:
        for key, each in list(self.batches.items()):
            if each.is_watched:
                changes, each.changes = each.changes, {}
                yield from ((key, index, seen) for index, seen in changes.items())
                if each.is_over:
                    del self.batches[key]
                    self.used_at = self._clock.monotonic()

    async def _read(self, gone: list[Supervisor]) -> bool:
        """Whether each file has been read to its end."""
        writers = [each for each in self.supervisors.values() if not each.is_settled]
        offsets = {each.journal: each.offset for each in writers}
        offsets |= {} if self._orders_offset is None else {ORDERS: self._orders_offset}
        texts = await self._files.read(self.folder, offsets, is_last=bool(gone))
        if texts is None:
            self.is_gone = True
            return True
        if self._orders_offset is not None:
            lines = texts[ORDERS][: texts[ORDERS].rfind(b"\n") + 1]
            self._recall(lines)
            self._orders_offset = self._orders_offset + len(lines) if len(texts[ORDERS]) == MOST_READ else None
        for each in writers:
            text = texts[each.journal]
            # NFS shows NULs for what is still on its way, and for ever for what a lost node never sent.
            written = text.replace(b"\0", b"\n") if each in gone else text.partition(b"\0")[0]
            lines = written[: written.rfind(b"\n") + 1]
            each.offset += len(lines) or (len(written) if len(written) == MOST_READ else 0)
            for entry in messages.decode(messages.ENTRIES, lines):
                self._hear(each, entry)
            if lines:
                await asyncio.sleep(0)
        return all(len(text) < MOST_READ for text in texts.values())

    def _recall(self, orders: bytes) -> None:
        """An earlier runner may have withdrawn attempts, and not lived to store that."""
        for order in messages.decode(messages.ORDERS, orders):
            if isinstance(order, messages.Withdraw) and (followed := self.batches.get(order.key)):
                followed.withdrawn = dict.fromkeys(order.indices, TAKEN_BACK) | followed.withdrawn

    def _hear(self, supervisor: Supervisor, entry: messages.Entry) -> None:
        if isinstance(entry, messages.Opened):
            supervisor.opened = entry
            return
        if isinstance(entry, messages.Closed):
            supervisor.is_closed = True
            return
        if isinstance(entry, messages.Late):
            supervisor.is_leaving = True
            return
        supervisor.has_taken_any = True
        followed, index, opened = self.batches.get(entry.key), entry.index, supervisor.opened
        if followed is None or not (index in followed.unclaimed or index in followed.claims):
            return
        if isinstance(entry, messages.Started):
            followed.unclaimed.discard(index)
            followed.claims[index] = Claim(supervisor, entry.time, entry.shell)
            followed.changes[index] = Running(entry.time, opened.node, bundle=opened.scheduler_id)
        elif isinstance(entry, messages.Unstarted):
            why = f"{entry.why} on {opened.node}; is `workdir` writable, and on a shared disk?"
            false_start = Ended(verdict.never_started("rejected", why), is_false_start=True)
            followed.end(index, false_start if entry.why else followed.withdrawn.get(index, TAKEN_BACK), True)
        elif entry.verdict != "interrupted" or not opened.scheduler_id:  # else the scheduler is about to say why
            since = followed.claims[index].since if index in followed.claims else None
            followed.end(index, Ended(verdict.of_entry(followed.batch, entry, since, opened)), True)
            self.durations.append(entry.time - (since or entry.time))
            if entry.verdict is None:
                self.ends.append(self._clock.monotonic())

    async def _find_claims(self, gone: list[Supervisor]) -> None:
        """For what no journal tells: whether a withdrawn attempt was claimed, and what a dead supervisor had."""
        is_deserted = all(each.is_settled or each in gone for each in self.supervisors.values())
        asked = {key: each.unclaimed.intersection(each.withdrawn) for key, each in self.batches.items()}
        wanted = {
            key: sorted(each.unclaimed) for key, each in self.batches.items() if gone or asked[key] or self.is_gone
        }
        wanted = {key: indices for key, indices in wanted.items() if indices}
        if not wanted or (self.is_gone and not is_deserted):
            return
        found = dict.fromkeys(wanted) if self.is_gone else await self._files.owners(self.folder, wanted)
        if self._must_reread:
            return
        for key, owners in found.items():
            followed = self.batches[key]
            if owners is None:
                for index in wanted[key] if is_deserted else ():
                    followed.end(index, Ended(verdict.lost(_FILES_GONE, started=False)))
                continue
            for index, name in zip(wanted[key], owners, strict=False):
                owner = self.supervisors.get(name) or (gone[0] if is_deserted and gone else None)
                if owner:
                    followed.unclaimed.remove(index)
                    followed.claims[index] = Claim(owner)
            for index in asked[key].intersection(wanted[key][len(owners) :]):
                followed.end(index, followed.withdrawn[index])

    async def _tidy(self) -> None:
        over = [key for key, each in self.batches.items() if each.is_over and each.is_all_in_journals]
        if over and not self.is_gone:
            with suppress(CannotWrite):  # then the claims are removed with the queue
                await self._files.append(self.folder, messages.encode(list(map(messages.Finished, over))), over)
