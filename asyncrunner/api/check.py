"""Everything that can be found wrong with a config before a job is run."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from msgspec.structs import force_setattr, replace

from asyncrunner.api import logins
from asyncrunner.api.check_connection import try_backend
from asyncrunner.api.dry_run import outcome_of, rehearse
from asyncrunner.backends.shell.launch import OUR_VARIABLE
from asyncrunner.config.config import read_despite_errors
from asyncrunner.config.destinations import Dynamic, Static
from asyncrunner.config.galaxy.detection import is_job_conf
from asyncrunner.config.routing import Routing
from asyncrunner.config.rules import compile_rules
from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.config.unknown_keys import scheduler_with_option
from asyncrunner.galaxy.job_conf.lint import examine
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.records import ConfigReport, Problem
from asyncrunner.model.resources import Resources
from asyncrunner.model.spec import Destination, Job, Rule
from asyncrunner.model.state import JobState
from asyncrunner.policy import reachability
from asyncrunner.policy.rules import DEFAULT_MAX_ATTEMPTS, DEFAULT_RULES

LONGEST_REHEARSAL = 200  # attempts. A job that is still retried after this many counts as looping
_ASSUMED_GRANT = Resources(memory_mb=1024, walltime_s=3600, disk_mb=1024)  # stands for a scheduler's defaults


async def check_config(path: str | os.PathLike[str], *, connect: bool = False) -> ConfigReport:
    """Check a config file, or Galaxy's job_conf, and return its errors and warnings.

    A config's resolvers are imported but not called. Nothing of a job_conf is imported. With `connect`, each backend is
    also tested, from the login to a test submission.
    """
    file = TextFile(path)
    if is_job_conf(file):
        if connect:
            raise InputError("a job_conf has no backends to connect to; check what `asyncrunner import` makes of it")
        return _check_job_conf(file)
    routing, errors = read_despite_errors(file)
    problems = [_problem("error", file, error) for error in errors]
    if routing is None:
        return _report(problems)
    doubts = [*_unexpanded(routing), *_stray_params(routing), *_never_firing(routing)]
    doubts += [doubt async for doubt in _loops(routing)]
    # Only the first warning for each key.
    problems += [_problem("warning", file, doubt) for doubt in {doubt.keys: doubt for doubt in doubts[::-1]}.values()]
    passed = {}
    if connect:
        await logins.offer(routing.backends)
        tried = await asyncio.gather(*(try_backend(name, routing) for name in routing.backends))
        for name, (steps, failures) in zip(routing.backends, tried, strict=True):
            passed[name] = steps
            problems += [_problem("error", file, failure) for failure in failures]
    rules = sum(len(rules) for _, rules, _ in _rule_lists(routing))
    has_defaults = any(each.spec.resubmit is None for each in routing.destinations.values())
    report = _report(problems, len(routing.destinations), rules, len(DEFAULT_RULES) if has_defaults else 0)
    return replace(report, steps_passed=passed)


def _check_job_conf(file: TextFile) -> ConfigReport:
    try:
        conf = examine(file)
    except InputError as error:
        problem = _problem("error", TextFile(error.file or file.name), error)  # which may be a file of macros
        return _report([problem])
    return _report(conf.problems, len(conf.environments), sum(len(each.rules) for each in conf.environments.values()))


def _report(problems: list[Problem], destinations: int = 0, rules: int = 0, default_rules: int = 0) -> ConfigReport:
    in_order = sorted(problems, key=lambda problem: problem.line or 0)
    return ConfigReport(destinations=destinations, rules=rules, problems=in_order, default_rules=default_rules)


def _problem(severity: Literal["error", "warning"], file: TextFile, error: InputError) -> Problem:
    line = error.line if error.file else file.line_of(error.keys)
    return Problem(severity=severity, file=file.name, line=line, message=str(InputError(error.problem, *error.keys)))


def _rule_lists(routing: Routing) -> Iterator[tuple[tuple[str, str, str], list[Rule], int]]:
    """Each `resubmit` list: its keys in the config, its rules, and the most attempts that a job can have under it."""
    usual = routing.top.get("max_attempts", DEFAULT_MAX_ATTEMPTS)
    most = max(usual, *(destination.spec.max_attempts or 0 for destination in routing.destinations.values()))
    for name, destination in routing.destinations.items():
        yield ("destinations", name, "resubmit"), destination.spec.resubmit or [], destination.spec.max_attempts or most
    for name, tool in routing.tools.items():
        yield ("tools", name, "resubmit"), tool.resubmit, most


def _unexpanded(routing: Routing) -> Iterator[InputError]:
    for name, destination in routing.destinations.items():
        for variable, value in destination.spec.env.items():
            if match := re.search(r"\$\{?[A-Za-z_]\w*\}?", OUR_VARIABLE.sub("", value)):
                cure = f"to expand it, use `setup: [export {variable}=...]`"
                yield InputError(f"{match[0]} reaches the job as it is; {cure}", "destinations", name, "env", variable)


def _stray_params(routing: Routing) -> Iterator[InputError]:
    """These are only warnings, since a site's plug-in or a submit file's variable may have any name."""
    for name, destination in routing.destinations.items():
        kind = routing.settings_of(destination).type_name if isinstance(destination, Static) else None
        for key in destination.spec.params if kind in ("slurm", "htcondor") else ():
            keys = ("destinations", name, "params", key)
            if key in Destination.__struct_fields__ and (kind, key) != ("slurm", "gpus"):
                yield InputError("this is asyncrunner's key, not the scheduler's; move it out of `params`", *keys)
            elif kind == "htcondor" and scheduler_with_option(key) == "Slurm":
                yield InputError("this is Slurm's option, which HTCondor would silently ignore; remove it", *keys)


def _never_firing(routing: Routing) -> Iterator[InputError]:
    for keys, rules, most in _rule_lists(routing):
        compiled = compile_rules(rules)
        for position in range(len(rules)):
            if why := reachability.why_never(compiled, position, most):
                yield InputError(f"this rule can never fire: {why}; change it, move it or remove it", *keys, position)


async def _loops(routing: Routing) -> AsyncIterator[InputError]:
    """Finds endless retries by a dry run of a job that always fails the same way. Resolvers are replaced by a stub."""
    answer = Destination(backend=next(iter(routing.backends)))
    for destination in routing.destinations.values():
        if isinstance(destination, Dynamic):
            for field, value in (("function", lambda **_: answer), ("debounce", 0)):
                force_setattr(destination, field, value)
    anywhere = next(iter(routing.destinations))
    for (section, name, _), rules, _ in _rule_lists(routing):
        if not rules:
            continue
        if section == "tools":
            start = Job(command="", tool=name, destination=routing.tools[name].destination or anywhere)
        else:
            start = Job(command="", destination=name)
        conditions = [rule.condition for rule in rules if rule.condition and "exit_code" in rule.condition]
        codes = {n for each in conditions for n in reachability.constants_of(each) if type(n) is int and 0 < n < 10**9}
        for failure in (*(cause for cause in CAUSES if cause != "checkpointed"), *map(str, sorted(codes))):
            job = await rehearse(routing, "", start, [outcome_of(failure, _ASSUMED_GRANT)] * LONGEST_REHEARSAL)
            if keys := _looping_rule(routing, job):
                yield InputError(
                    f"only max_attempts ends the retries of a job that keeps failing with {failure}; "
                    "bound them with `times`, `failures <= 3` or a `max` for the growth",
                    *keys,
                )


def _looping_rule(routing: Routing, job: JobState) -> Keys | None:
    notes = job.attempt.decision.notes if job.attempts and job.attempt.decision else ()
    if len(job.attempts) < 3 or not (job.state == "succeeded" or any("max_attempts (" in note for note in notes)):
        return None
    before = job.attempts[-2]
    assert before.decision
    owners = (("tools", job.spec.tool), ("destinations", before.placement.destination.name))
    for owner in owners:
        for keys, rules, _ in _rule_lists(routing):
            for position, rule in enumerate(rules if keys[:2] == owner else ()):
                if (rule.condition or "any_failure") == before.decision.rule and not rule.times:
                    return (*keys, position)
    return None
