"""A job_conf as one of our configs, with a comment for whatever is not carried over."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from asyncrunner import backends
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.config.backends import read_backend
from asyncrunner.config.galaxy.entries import env_and_setup
from asyncrunner.config.galaxy.params import translate
from asyncrunner.config.resolvers import ARGUMENTS
from asyncrunner.config.rules import read_rule
from asyncrunner.config.text_file import TextFile
from asyncrunner.galaxy.job_conf.contents import Environment, JobConf
from asyncrunner.galaxy.job_conf.functions import function_of, modules_of, unmet_arguments
from asyncrunner.galaxy.job_conf.lint import examine
from asyncrunner.galaxy.job_conf.printing import comments, entry
from asyncrunner.galaxy.job_conf.runners import backend_for, inherited_params
from asyncrunner.model.errors import InputError
from asyncrunner.model.units import format_duration, format_exact_size

_Backends = dict[str, tuple[dict[str, Any], list[str]]]  # by name: its keys, and comments


def import_job_conf(path: str | os.PathLike[str]) -> str:
    """Convert Galaxy's job_conf, and return the text of an `asyncrunner.yaml`.

    Comments in it mark what could not be converted. Raises InputError.
    """
    conf = examine(TextFile(path))
    if not conf.environments:
        first = conf.problems[0]
        raise InputError(first.message, file=first.file, line=first.line)
    return "".join(f"{line}\n" for line in _lines(conf))


def _lines(conf: JobConf) -> Iterator[str]:
    yield from comments([f"From Galaxy's {Path(conf.file.name).name}."])
    problems = sorted(conf.problems, key=lambda problem: problem.line or 0)
    yield from comments(f"Line {each.line} there, {each.severity}: {each.message}" for each in problems)
    yield from comments(
        f"Left out: the limit {kind}. See `max_active`, `walltime` and `limits`." for kind in conf.limits
    )
    found: _Backends = {}
    destinations = list(_destinations(conf, found))
    for name in conf.runners:  # a rule function may name one that no destination does
        try:
            found[name] = found.get(name) or backend_for(conf, name, {})
        except InputError as error:
            yield from comments([f"NOT CARRIED OVER: the runner {name} ({error})."])
    yield "backends:"
    for name, (backend, notes) in found.items():
        yield from entry(name, backend, "  ", notes)
    if conf.default and conf.members(conf.default):
        yield from entry("default", conf.default)
    yield "destinations:"
    yield from destinations
    yield from _tools(conf)


def _destinations(conf: JobConf, found: _Backends) -> Iterator[str]:
    for each in conf.environments.values():
        notes: list[str] = []
        keys = _dynamic(conf, each, notes) if each.is_dynamic else _static(conf, each, found, notes)
        keys["tags"] = [tag for tag in each.tags if tag not in conf.environments]
        notes += [f"Left out: the tag {tag}, which is also an id." for tag in each.tags if tag in conf.environments]
        keys = {key: value for key, value in keys.items() if value} | {"resubmit": list(_rules(conf, each, notes))}
        yield from entry(each.id, keys, "  ", notes)


def _add_backend(conf: JobConf, each: Environment, found: _Backends) -> str:
    """Returns the backend's name, which is the runner's. The CLI runner may reach several hosts, which are numbered."""
    backend, notes = backend_for(conf, each.runner, each.params)
    numbered = (f"{each.runner}-{n}" for n in count(2) if f"{each.runner}-{n}" not in conf.runners)
    name = each.runner
    while found.setdefault(name, (backend, []))[0] != backend:
        name = next(numbered)
    found[name][1].extend(note for note in notes if note not in found[name][1])
    return name


def _static(conf: JobConf, each: Environment, found: _Backends, notes: list[str]) -> dict[str, Any]:
    try:
        backend = _add_backend(conf, each, found)
    except InputError as error:
        return _refusing(str(error), notes)
    settings = read_backend(found[backend][0], Path())
    try:
        translation = translate(settings, inherited_params(conf, each.runner) | each.params)
        params = backends.read_params(settings, translation.params)
    except InputError as error:
        return _refusing(f"its params could not be read: {error}", notes)
    by_reason: dict[str, list[str]] = {}
    for key, reason in translation.left_out.items():
        by_reason.setdefault(reason, []).append(key)
    notes += [f"Left out: {', '.join(keys)} ({reason})." for reason, keys in by_reason.items()]
    notes += translation.doubts.values()
    request, options = params.request, dict(params.options)
    if isinstance(settings, KubernetesSettings):
        options = options.get("pod", {}) | options.get("container", {})
        if resources := {key: amounts for key, amounts in options.pop("resources", {}).items() if amounts}:
            options["resources"] = resources
    if params.memory_per_core_mb:
        options["mem-per-cpu"] = _size(params.memory_per_core_mb)
    return {
        "backend": backend,
        "cores": request.cores,
        "memory": _size(request.memory_mb),
        "walltime": request.walltime_s and format_duration(request.walltime_s),
        "disk": _size(request.disk_mb),
        "gpus": request.gpus,
        "params": options,
        "galaxy_params": translation.expressions,
        **env_and_setup(each.env),
    }


def _size(mib: int | None) -> str | None:
    return None if mib is None else format_exact_size(mib)


def _dynamic(conf: JobConf, each: Environment, notes: list[str]) -> dict[str, Any]:
    if each.env:
        notes.append("Left out: its env, which has no effect on a dynamic destination.")
    function = function_of(conf, each)
    if not function:
        return _refusing("it is routed by TPV, by a stock rule or by tool id, and only Galaxy can do that", notes)
    package, name = function
    params = {k: v for k, v in each.params.items() if k not in ("type", "function", "rules_module", *ARGUMENTS)}
    notes += [
        f"Left out: the param {key}, as every resolver has that argument." for key in ARGUMENTS if key in each.params
    ]
    module = next((module for module in modules_of(conf, package) or () if name in module.names), None)
    unmet = unmet_arguments(module, name, each) if module else []
    if unmet:
        return _refusing(f"its function {name} takes {unmet[0]}, which is not among its params", notes, params)
    if module and not module.needs_galaxy:
        return {"resolver": f"{module.path}:{name}", "params": params}
    place = module.path if module else "FILE.py"
    notes.append(f"Once its file imports from asyncrunner.galaxy and not galaxy, write `resolver: {place}:{name}`.")
    return _refusing(f"its function {name} of {package} is not set up yet", notes, params)


def _refusing(why: str, notes: list[str], params: dict[str, Any] | None = None) -> dict[str, Any]:
    """A destination that refuses every job, so that the config loads but no job runs with the wrong resources."""
    notes.append("NOT CARRIED OVER: until this is replaced, it refuses every job.")
    return {"resolver": "asyncrunner.galaxy:refuse", "params": (params or {}) | {"reason": why}}


def _rules(conf: JobConf, each: Environment, notes: list[str]) -> Iterator[dict[str, str]]:
    for position, rule in each.rules.items():
        ours = rule.as_ours()
        try:
            read_rule(ours)
            if "destination" in ours and not conf.members(ours["destination"]):
                raise InputError("its target does not exist")
        except InputError as error:
            notes.append(f"Left out: the rule {ours} ({error}).")
            continue
        if rule.handler:
            notes.append(
                f"The handler {rule.handler} of rule {position + 1} now means a sidecar of that name, if one runs."
            )
        if rule.destination and not rule.environment:
            notes.append(f"Rule {position + 1} now goes to {rule.destination}, which Galaxy ignored.")
        yield ours


def _tools(conf: JobConf) -> Iterator[str]:
    targets: dict[str, str] = {}
    notes = []
    for tool in conf.tools:
        if tool.is_class:
            notes.append(f"Left out: the tool class {tool.name}; list its tools by id.")
        elif tool.target and conf.members(tool.target) and targets.setdefault(tool.name, tool.target) != tool.target:
            notes.append(f"Left out: a second destination for {tool.name}, {tool.target}.")
    if targets:
        notes.append("A job's `tool` must equal one of these; Galaxy also tries it in lower case and shortened.")
    yield from entry("tools", targets, notes=notes) if targets else comments(notes)
