"""What a runner has done since it started, for Prometheus. Labels are states, causes and names from the config."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.state import JobState, State

_LATENCIES = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 90)


class Metrics:
    """The counters keep their values across reloads."""

    def __init__(self) -> None:
        self._registry = ours = CollectorRegistry()
        self._ended: dict[tuple[str, str], int] = defaultdict(int)  # since the last `render`, as a Counter is slow
        self._jobs = Gauge("asyncrunner_jobs", "Jobs in the state.", ["state"], registry=ours)
        self._attempts = Counter(
            "asyncrunner_attempts", "Attempts that ended; a success has no cause.", ["backend", "cause"], registry=ours
        )
        self._calls = Histogram(
            "asyncrunner_scheduler_call_seconds",
            "Commands and requests sent to a scheduler.",
            ["backend", "purpose"],
            buckets=_LATENCIES,
            registry=ours,
        )
        self._up = Gauge("asyncrunner_backend_up", "Whether a backend answers.", ["backend"], registry=ours)
        self._bad_nodes = Gauge("asyncrunner_bad_nodes", "Nodes that are being avoided.", ["backend"], registry=ours)
        self._outages = Counter("asyncrunner_outages", "Times a backend stopped answering.", ["backend"], registry=ours)
        self._asked = Counter("asyncrunner_resolver_calls", "Calls to a resolver.", ["destination"], registry=ours)
        self._saved = Counter(
            "asyncrunner_resolver_calls_saved", "Jobs that shared another's call.", ["destination"], registry=ours
        )

    def add_backend(self, name: str) -> Callable[[], None]:
        """Returns the function that counts an outage. Counters start at 0, or a rate would miss their first step."""
        for cause in ("none", *CAUSES):
            self._attempts.labels(name, cause)
        return self._outages.labels(name).inc

    def call_listener(self, backend: str, purpose: str) -> Callable[[float], None]:
        return self._calls.labels(backend, purpose).observe

    def note_ends(self, diagnosed: Iterable[JobState]) -> None:
        for job in diagnosed:
            attempt = job.attempts[-1]
            if attempt.diagnosis:
                self._ended[attempt.placement.destination.backend, attempt.diagnosis.cause or "none"] += 1

    def note_answer(self, destination: str, askers: int) -> None:
        self._asked.labels(destination).inc()
        self._saved.labels(destination).inc(askers - 1)

    def render(self, counts: Mapping[State, int], answering: Mapping[str, bool], bad_nodes: Mapping[str, int]) -> str:
        while self._ended:
            labels, count = self._ended.popitem()
            self._attempts.labels(*labels).inc(count)
        for gauge, values in ((self._jobs, counts), (self._up, answering), (self._bad_nodes, bad_nodes)):
            gauge.clear()
            for label, value in values.items():
                gauge.labels(label).set(value)
        return generate_latest(self._registry).decode()
