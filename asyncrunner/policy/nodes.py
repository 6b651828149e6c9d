"""Telling a bad node from bad jobs.

A node is blamed when several jobs in a row fail on it, and that is unlikely to be chance, given how jobs of the same
tools fare on other nodes. Jobs without a tool count as alike.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable

from msgspec import Struct

from asyncrunner.model.records import BadNode
from asyncrunner.model.state import AttemptState, JobState

NODE_FAULTS = ("node_failure", "transient", "stalled")  # causes after which a job keeps off that node
POSSIBLE_NODE_FAULTS = ("error", *NODE_FAULTS)
LEAST_FAILURES = 3
CHANCE = 0.05  # a node is blamed if its run of failures is less likely than this among the attempts seen
REMEMBERED = 5000  # attempts
MOST_FAILURES_KEPT = 200  # for each node, of those that are no longer in doubt
# A running job is past the point where another failed once it has run this many times as long, and this long.
OUTLIVES_BY, OUTLIVES_AT_LEAST_S = 5, 5
SLOW_TO_SHOW_S = 15  # for which a job that has failed may still seem to run

Tool = str | None


class Failure(Struct, frozen=True):
    tool: Tool
    started_at: float
    seconds: float
    is_first: bool  # its job has not failed on another node


class _Blame(Struct):
    since: float
    victims: set[str]
    failed_elsewhere: int = 0  # of the victims


class Running:
    """The attempts that ran at the last poll: by tool and node, when each started."""

    def __init__(self, jobs: Iterable[JobState], seen_at: float) -> None:
        self.seen_at = seen_at
        self.starts: dict[Tool, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            if (node := node_of(job.attempt)) and job.attempt.started_at:
                self.starts[job.tool][node].append(job.attempt.started_at)

    @property
    def nodes(self) -> set[str]:
        return {node for by_node in self.starts.values() for node in by_node}


def node_of(attempt: AttemptState) -> str | None:
    """None if the attempt had several nodes, since any of them may be at fault."""
    node = attempt.node
    return node if node and "," not in node and "[" not in node and not attempt.is_foreign else None


def failed_on(job: JobState) -> set[str]:
    """The nodes that its next attempt should keep off."""
    assert job.plan.placement
    backend = job.plan.placement.destination.backend
    return set(job.plan.unfit_nodes) | {
        each.node
        for each in job.attempts[job.budget_from :]
        if each.node and each.diagnosis and each.diagnosis.cause in NODE_FAULTS
        if not each.was_interrupted and each.placement.destination.backend == backend
    }


class Ledger:
    """What one backend's attempts have shown of its nodes."""

    def __init__(self, lasts_s: float, most_share: float, earlier: Collection[BadNode]) -> None:
        self._lasts_s = lasts_s
        self._most_share = most_share
        self._ends: deque[tuple[Tool, str, bool]] = deque(maxlen=REMEMBERED)  # with whether each succeeded
        self._counts: Counter[tuple[Tool, str, bool]] = Counter()  # of `_ends`, at the last review
        self._failures: dict[str, dict[str, Failure]] = {}  # by node and job, until they are disproved
        # When the latest success started. One that started before a failure does not clear the node.
        self._last_sound: dict[tuple[str, Tool], float] = {}
        self._blamed = {node.name: _Blame(node.since, set()) for node in earlier}
        self.avoided = {node.name: node for node in earlier}

    # Learning

    def note_success(self, job: JobState, node: str) -> None:
        self._ends.append((job.tool, node, True))
        self._last_sound[node, job.tool] = max(self._last_sound.get((node, job.tool), 0), job.attempt.started_at or 0)

    def note_failure(self, job: JobState, node: str) -> None:
        attempt = job.attempt
        is_first = all(each.node in (None, node) for each in job.attempts[job.budget_from : -1] if _has_failed(each))
        self._ends.append((job.tool, node, False))
        self._failures.setdefault(node, {})[job.name] = Failure(
            job.tool, attempt.started_at or 0, attempt.seconds_running, is_first
        )

    def note_own_failure(self, name: str, node: str) -> None:
        """The job has failed on a node that is not to blame, so its earlier failures were its own too."""
        for other, blame in list(self._blamed.items()):
            if other != node and name in blame.victims:
                blame.failed_elsewhere += 1
                if 2 * blame.failed_elsewhere > len(blame.victims):
                    self._pardon(other)
        for other, failures in self._failures.items():
            if other != node or len(failures) > MOST_FAILURES_KEPT:
                failures.pop(name, None)

    def _drop_what_is_disproved(self, node: str, running: Running, now: float) -> None:
        """Drops failures that are old, or after which a job of the same tool has got further on the same node."""
        failures, sure_at, survivors = self._failures[node], running.seen_at - SLOW_TO_SHOW_S, dict[Tool, float]()
        for tool in {each.tool for each in failures.values()}:  # the start of the youngest that has run for a while
            starts = running.starts[tool].get(node, ())
            survivors[tool] = max((at for at in starts if _outlives(sure_at - at, 0)), default=-1)

        def stands(failure: Failure) -> bool:
            survivor, started_at = survivors[failure.tool], failure.started_at
            is_outlived = survivor >= started_at and _outlives(sure_at - survivor, failure.seconds)
            is_old = now >= started_at + failure.seconds + self._lasts_s
            return not (is_outlived or is_old or self._last_sound.get((node, failure.tool), -1) >= started_at)

        self._failures[node] = {name: failure for name, failure in failures.items() if stands(failure)}

    def _pardon(self, node: str) -> None:
        for table in (self._blamed, self.avoided, self._failures):
            table.pop(node, None)

    # Judging

    def review(self, running: Running, now: float) -> None:
        """Blames nodes, and lets blame expire."""
        for node in [node for node, blame in self._blamed.items() if now >= blame.since + self._lasts_s]:
            self._pardon(node)
        self._counts = Counter(self._ends)
        for node in self._failures.keys() - self._blamed.keys():
            self._drop_what_is_disproved(node, running, now)
            if self._is_to_blame(node, running):
                self._blamed[node] = _Blame(now, set(self._failures[node]))
        self._failures = {node: failures for node, failures in self._failures.items() if failures}
        known = {node for _, node, _ in self._counts} | running.nodes
        for node, blame in self._blamed.items():
            if node not in self.avoided and len(self.avoided) < max(1, int(self._most_share * len(known))):
                until = blame.since + self._lasts_s
                self.avoided[node] = BadNode(name=node, since=blame.since, until=until, failed_jobs=len(blame.victims))

    def _is_to_blame(self, node: str, running: Running) -> bool:
        failures = [each for each in self._failures[node].values() if each.is_first]
        if len(failures) < LEAST_FAILURES:
            return False
        chance, counted, seen = 1.0, 0, 1
        for tool, count in Counter(each.tool for each in failures).items():
            longest = max(each.seconds for each in failures if each.tool == tool)
            ends = [(ok, n) for (t, at, ok), n in self._counts.items() if t == tool and self._is_other(at, node)]
            starts = (at for other, some in running.starts[tool].items() if other != node for at in some)
            passed = sum(n for ok, n in ends if ok) + sum(_outlives(running.seen_at - at, longest) for at in starts)
            failed = sum(n for ok, n in ends if not ok)
            if passed:
                chance *= ((failed + 1) / (passed + failed + 2)) ** count  # Laplace's rule
                counted, seen = counted + count, seen + passed + failed
        return counted >= LEAST_FAILURES and chance * seen < CHANCE

    def _is_other(self, node: str, suspect: str) -> bool:
        return node != suspect and node not in self._blamed

    def blame_for(self, name: str, node: str) -> str | None:
        """The explanation, if the node is blamed. The job then counts as one of its victims."""
        if (blame := self._blamed.get(node)) is None:
            return None
        blame.victims.add(name)
        return f"node {node} fails jobs, though similar ones succeed elsewhere"

    def is_in_doubt(self, name: str, node: str) -> bool:
        return name in self._failures.get(node, ())

    def failures_on(self, node: str) -> int:
        return len(self._failures.get(node, ()))

    def elsewhere(self, tool: Tool, node: str, running: Running) -> tuple[set[str], set[str]]:
        """The other nodes on which jobs of the tool run or have succeeded, and those on which they now fail."""
        failing = {other for other, some in self._failures.items() if any(each.tool == tool for each in some.values())}
        sound = {other for t, other, ok in self._counts if ok and t == tool} | running.starts[tool].keys()
        return sound - failing - {node}, failing - {node}


def _has_failed(attempt: AttemptState) -> bool:
    return (
        attempt.diagnosis is not None
        and attempt.diagnosis.cause in POSSIBLE_NODE_FAULTS
        and not attempt.was_interrupted
    )


def _outlives(seconds: float, failed_after: float) -> bool:
    return seconds >= max(OUTLIVES_AT_LEAST_S, OUTLIVES_BY * failed_after)
