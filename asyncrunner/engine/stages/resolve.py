"""Takes each waiting job through its delay to a destination."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from asyncrunner.config.destinations import Dynamic, Static, read_static
from asyncrunner.config.galaxy import answers
from asyncrunner.config.galaxy.arguments import ALIKE_FOR_ALL, argument
from asyncrunner.config.resolvers import describe
from asyncrunner.config.routing import Routing
from asyncrunner.engine.live_jobs import LiveJobs, Ticket
from asyncrunner.engine.stages.resolver_calls import NoAnswer, ResolverCalls
from asyncrunner.engine.worker import INSTANT, Worker
from asyncrunner.model.errors import InputError, NotReady, Refused
from asyncrunner.model.placement import Placement
from asyncrunner.model.resources import excess
from asyncrunner.model.spec import Destination, copy_of
from asyncrunner.model.state import JobState
from asyncrunner.policy import lifecycle

MAX_CHAIN = 20  # resolvers in a row for one attempt; more is a circle

Via = tuple[Dynamic, ...]  # the dynamic destinations that have been passed


class ResubmitCoordinator(Worker):
    """The resolve stage. A job with a static destination and no delay is placed at once."""

    def __init__(
        self,
        live: LiveJobs,
        routing: Routing,
        is_answering: Callable[[str], bool],
        count_answer: Callable[[str, int], None],
    ) -> None:
        super().__init__(live)
        self._routing = routing
        self._is_answering = is_answering
        self._count_answer = count_answer
        self._delayed: list[tuple[float, int, Ticket]] = []  # a heap
        self._order = itertools.count()
        self._calls: dict[Dynamic, ResolverCalls[tuple[Ticket, Via]]] = {}

    def take(self, jobs: Iterable[JobState]) -> None:
        self._live.for_each(jobs, self._resolve_or_delay)

    def would_move(self, job: JobState) -> bool:
        """Whether the job has a placement that this config would not give it."""
        if not lifecycle.follows_the_config(job):
            return False
        try:
            candidates, plan = self._candidates(job), job.plan
            offered = {self._placement(each, (), job).key for each in candidates if isinstance(each, Static)}
        except InputError:
            return True
        is_gone = any(each is None or each.key not in offered for each in (plan.placement, *plan.alternatives))
        return is_gone or len(candidates) != plan.choices

    @property
    def is_busy(self) -> bool:
        return self._woken.is_set() or self._is_working or any(calls.is_busy for calls in self._calls.values())

    async def turn(self) -> float | None:
        due = []
        while self._delayed and self._delayed[0][0] - self._clock.monotonic() < INSTANT:
            due.append(heapq.heappop(self._delayed)[2])
        await self._live.in_slices(due, lambda ticket: self._resolve(ticket.job) if ticket.is_valid else None)
        return self._delayed[0][0] - self._clock.monotonic() if self._delayed else None

    def _resolve_or_delay(self, job: JobState) -> None:
        plan = job.plan
        if plan.not_before and (left := plan.not_before - self._clock.now()) > 0:
            due = self._clock.monotonic() + min(left, plan.delay or left)
            heapq.heappush(self._delayed, (due, next(self._order), Ticket.of(job)))
            self.wake()
        else:
            self._resolve(job)

    def _candidates(self, job: JobState) -> list[Static | Dynamic]:
        return self._routing.members(job.plan.target) if job.plan.target else self._routing.route(job.spec)

    def _placement(self, static: Static, via: Via, job: JobState) -> Placement:
        return self._routing.placement(static, via, job.spec)

    def _resolve(self, job: JobState) -> None:
        plan = job.plan
        if plan.placement:
            self._live.apply(job, lifecycle.placed, plan.placement, plan.answered, plan.alternatives, plan.choices)
            return
        try:
            self._go_to(self._candidates(job), job, ())
        except InputError as error:  # the destination existed at submission, so the config has changed
            self._live.apply(job, lifecycle.unresolved, "paused", f"under the present config, {error.problem}")

    def _go_to(self, candidates: list[Static | Dynamic], job: JobState, via: Via) -> None:
        destination, others = (candidates[0], ()) if len(candidates) == 1 else self._choose(candidates, job, via)
        if isinstance(destination, Static) and (why := self._why_no_rescue(job, destination)):
            self._live.apply(job, lifecycle.unresolved, "failed", why)
        elif isinstance(destination, Static):
            placement = self._placement(destination, via, job)
            self._live.apply(job, lifecycle.placed, placement, bool(via), others, len(candidates))
        elif len(via) == MAX_CHAIN:
            circle = ", ".join(dict.fromkeys(dynamic.name for dynamic in via))
            self._live.apply(job, lifecycle.unresolved, "failed", f"resolvers pass the job in a circle: {circle}")
        else:
            arguments = _arguments(job, destination)
            standard = (name for name in arguments if name not in destination.spec.params and name not in ALIKE_FOR_ALL)
            question = tuple((job.name, job.plan.after) if name == "job" else arguments[name] for name in standard)
            self._calls_to(destination).ask((Ticket.of(job), (*via, destination)), arguments, question)

    def _why_no_rescue(self, job: JobState, destination: Static) -> str | None:
        if job.attempts or not job.spec.rescues:
            return None
        kind = self._routing.settings_of(destination).type_name
        if job.spec.backend and kind in ("slurm", "htcondor"):
            return None
        return "with `rescues` a job needs a `backend`, which is Slurm or HTCondor; add the one whose id it is"

    def _choose(
        self, candidates: list[Static | Dynamic], job: JobState, via: Via
    ) -> tuple[Static | Dynamic, tuple[Placement, ...]]:
        """Picks one of a tag's destinations, and those to fall back on in an outage.

        The pick is random, as in Galaxy, but prefers one whose limits allow the job and whose backend answers.
        """
        placements = {member: self._placement(member, via, job) for member in candidates if isinstance(member, Static)}
        for need in (job.asked, job.plan.grown):
            roomy = [
                c for c in candidates if isinstance(c, Dynamic) or not excess(need, placements[c].destination.limits)
            ]
            candidates = roomy or candidates
        up = [c for c in candidates if isinstance(c, Dynamic) or self._is_answering(placements[c].destination.backend)]
        chosen = self._pick(up or candidates)
        static = [placements[member] for member in candidates if isinstance(member, Static) and member is not chosen]
        backend = placements[chosen].destination.backend if isinstance(chosen, Static) else None
        return chosen, tuple(placement for placement in static if placement.destination.backend != backend)

    @staticmethod
    def _pick(equals: list[Static | Dynamic]) -> Static | Dynamic:
        return random.choice(equals)

    def _calls_to(self, dynamic: Dynamic) -> ResolverCalls[tuple[Ticket, Via]]:
        if dynamic not in self._calls:
            self._calls[dynamic] = ResolverCalls(self._live, dynamic, partial(self._answered, dynamic))
            self._spawn(self._calls[dynamic].run())
        return self._calls[dynamic]

    async def _answered(self, dynamic: Dynamic, askers: list[tuple[Ticket, Via]], answer: object) -> None:
        self._count_answer(dynamic.name, len(askers))
        candidates, trouble = self._understand(dynamic, answer)
        why = f"the resolver of {dynamic.name!r} {trouble}".encode(errors="replace").decode()

        def follow(asker: tuple[Ticket, Via]) -> None:
            ticket, via = asker
            if not ticket.is_valid:
                return
            if candidates:
                try:
                    self._go_to(candidates, ticket.job, via)
                except InputError as error:
                    unfit = f"the answer of the resolver of {dynamic.name!r} does not fit the job's {error}"
                    self._live.apply(ticket.job, lifecycle.unresolved, "failed", unfit)
            elif isinstance(answer, NotReady):
                self._live.apply(ticket.job, lifecycle.deferred, why)
            else:
                self._live.apply(ticket.job, lifecycle.unresolved, "failed", why)

        await self._live.in_slices(askers, follow)

    def _understand(self, dynamic: Dynamic, answer: object) -> tuple[list[Static | Dynamic], str | None]:
        try:
            match answer:
                case str():
                    return self._routing.members(answer), None
                case Destination():
                    return [self._routing.inline(read_static(answer), dynamic.name)], None
                case answers.JobDestination():
                    return [self._routing.inline(read_static(answers.as_ours(answer)), dynamic.name)], None
                case NotReady():
                    return [], f"is not ready: {answer}".removesuffix(": ")
                case Refused():
                    return [], f"refused the job: {answer}".removesuffix(": ")
                case NoAnswer():
                    return [], str(answer)
                case BaseException():
                    return [], f"raised {describe(answer)}"
            return [], f"returned {answer!r:.100}; it must return a Destination, a destination's name or a tag"
        except InputError as error:
            return [], f"gave a wrong answer: {error}"
        except Exception as error:  # raised by the answer's own methods
            return [], f"gave an answer that cannot be read: {describe(error)}"


def _arguments(job: JobState, dynamic: Dynamic) -> dict[str, Any]:
    basis = job.basis if job.basis and job.basis.diagnosis and job.basis.diagnosis.cause else None
    offered = dynamic.spec.params | {
        **({"job": copy_of(job.spec)} if "job" in dynamic.arguments and not dynamic.is_galaxys else {}),
        "attempt": len(job.attempts) + 1,
        "cause": basis.diagnosis.cause if basis and basis.diagnosis else None,
        "previous": basis.request if basis else None,
    }
    return {
        name: offered[name] if name in offered else argument(name, job, dynamic.name, dynamic.spec.params)
        for name in dynamic.arguments
    }
