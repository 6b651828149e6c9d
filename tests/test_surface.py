"""What programs are written against. A line of surface.txt stays for good, and whatever is added needs one."""

import inspect
import re
from pathlib import Path

import click
import msgspec

import asyncrunner
import asyncrunner.galaxy
from asyncrunner import InputError
from asyncrunner.backends.registry import TYPES
from asyncrunner.cli import commands
from asyncrunner.config.routing import Routing
from asyncrunner.futures.future import JobFuture
from asyncrunner.sidecar.app import ENDPOINTS
from asyncrunner.submitit.executor import AsyncrunnerExecutor
from asyncrunner.submitit.job import AsyncrunnerJob

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def call(name, function):
    """Without types, whose spelling varies with Python's version. An optional keyword may have a line of its own."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    for each in [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.default is not each.empty]:
        if f"python {name} also takes {each}" in PINNED:
            parameters.remove(each)
            yield f"{name} also takes {each}"
    yield f"{name}{inspect.Signature(parameters)}{' async' * inspect.iscoroutinefunction(function)}"


def members(name, kind):
    public = (*asyncrunner.__all__, *asyncrunner.galaxy.__all__)
    bases = [base for base in kind.__mro__[1:] if base.__name__ in public or base.__module__ == "builtins"]
    yield f"{name}: class of {', '.join(base.__name__ for base in bases)}"
    if issubclass(kind, msgspec.Struct):
        for position, each in enumerate(inspect.signature(kind).parameters.values()):
            place = "" if each.kind is each.KEYWORD_ONLY else f" (argument {position + 1})"
            yield f"{name}.{each.replace(annotation=each.empty)}{place}"
    for key, member in inspect.getmembers(kind):
        if key.startswith("_") and key not in ("__init__", "__aenter__"):
            continue
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from call(f"{name}.{key}", member)
        elif isinstance(member, property):
            yield f"{name}.{key}"


def python_names():
    for module in (asyncrunner, asyncrunner.galaxy):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield from members(name, value) if inspect.isclass(value) else call(name, value)


def front_ends():
    """What users meet without importing it. Snakemake is not installed here, so its settings are read as text."""
    yield from (f"future.{key}" for key in vars(JobFuture) if not key.startswith("_"))
    yield from call("submitit asyncrunner_", AsyncrunnerExecutor.__init__)
    yield from (f"submitit parameter asyncrunner_{key}" for key in AsyncrunnerExecutor._valid_parameters())
    yield from call("submitit job.record", AsyncrunnerJob.record)
    plugin = Path(asyncrunner.__file__).with_name("snakemake") / "plugin.py"
    yield from (f"snakemake --asyncrunner-{key}" for key in re.findall(r"(\w+): .* = _setting", plugin.read_text()))


def flags():
    for name, command in {"asyncrunner": commands, **commands.commands}.items():
        for each in command.params:
            if isinstance(each, click.Argument):
                yield f"{name} {each.name.upper()}{'...' * (each.nargs < 0)}"
            else:
                yield from (f"{name} {flag}{' VALUE' * (not each.is_flag)}" for flag in each.opts + each.secondary_opts)


def routes():
    for endpoint in ENDPOINTS:
        yield (route := f"{endpoint.method} {endpoint.path}")
        for part in ("query", "body", "answer"):
            yield from (f"{route} {part} {key}" for key in getattr(getattr(endpoint, part), "__struct_fields__", ()))


def keys_under(nest, path, read):
    """A reader lists its keys when it meets one that it does not know. Each is then asked for its own."""
    try:
        read(nest({"?": "?"}))
    except InputError as error:
        known = re.fullmatch("unknown key; use one of: (.*)", error.problem)
        for key in known[1].split(", ") if known and error.keys[-1] == "?" else ():
            yield f"{path}{key}"
            yield from keys_under(lambda value, key=key: nest({key: value}), f"{path}{key}.", read)


def config_keys():
    places = {
        "": lambda value: value,
        "tools.NAME.": lambda value: {"tools": {"t": value}},
        "destinations.NAME.": lambda value: {"destinations": {"d": value}},
        "destinations.DYNAMIC.": lambda value: {"destinations": {"d": {"resolver": lambda: None} | value}},
        **{f"backends.{t.upper()}.": lambda value, t=t: {"backends": {"b": {"type": t} | value}} for t in TYPES},
    }
    for path, nest in places.items():
        yield from keys_under(nest, path, lambda value: Routing(value, Path()))


def surface():
    parts = {"python": python_names(), "command": flags(), "config": config_keys(), "http": routes()}
    parts["front-end"] = front_ends()
    return {f"{part} {line}" for part, lines in parts.items() for line in lines}


def test_the_public_surface_is_as_pinned():
    pinned, present = PINNED, surface()
    assert not (gone := pinned - present), "users rely on these; put them back:\n" + "\n".join(sorted(gone))
    assert not (new := present - pinned), "if users need these, add them to surface.txt:\n" + "\n".join(sorted(new))
