"""What `run` says before it submits anything: how many jobs, how large, and where they go."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from asyncrunner import Job, Route
from asyncrunner.cli.text import plural, print_json, print_lines
from asyncrunner.model.folder_files import DEFAULT_CONFIGS
from asyncrunner.model.names import as_line
from asyncrunner.model.printable import printable
from asyncrunner.model.resources import excess, format_amount

Planned = Sequence[tuple[Job, Sequence[Route]]]

_SCHEDULERS = {"slurm": "Slurm", "htcondor": "HTCondor", "kubernetes": "Kubernetes"}
_WORDING = {"cores": "{} cores", "memory_mb": "{}", "walltime_s": "{}", "disk_mb": "{} of disk", "gpus": "{} GPUs"}
_PLACES_NAMED = 4


def description(planned: Planned) -> str:
    """As in `2 cores, 1G to 4G, partition main, on Slurm here`."""
    routes = [route for routes in {id(routes): routes for _, routes in planned}.values() for route in routes]
    chosen = []
    for key in ("partition", "account"):
        if values := dict.fromkeys(str(route.params[key]) for route in routes if key in route.params):
            chosen.append(f"{key} {_either(list(values))}")
    places = list(dict.fromkeys(map(_place, routes))) or ["on another handler"]
    return ", ".join([*_amounts(routes), *chosen, _either(places)])


def warnings(planned: Planned, has_config: bool) -> Iterator[str]:
    """Warns if jobs would run on this machine by mistake, perhaps a login node, or could not run."""
    unasked = (routes for job, routes in planned if not (job.backend or job.destination))
    if any(route.backend_type == "local" for routes in unasked for route in routes):
        above = (folder / name for folder in Path.cwd().parents for name in DEFAULT_CONFIGS)
        if not has_config and (config := next(filter(os.path.isfile, above), None)):
            option = f"--config {shlex.quote(os.path.relpath(config))}"
            yield f"jobs run on this machine, although a parent folder has a config; add {option}, or --on local"
        elif shutil.which("sbatch"):
            yield "jobs run on this machine, although sbatch is on PATH; add --on slurm, or --on local if you mean it"
    for_slurm = (route for _, routes in planned for route in routes if route.backend_type == "slurm")
    if not has_config and next(for_slurm, None) and not shutil.which("sbatch"):
        yield "sbatch is not on PATH; run this on the cluster, give a config with `ssh`, or add --on local"
    for _, routes in planned:
        if routes and all(excess(route.request, route.limits) for route in routes):
            too_much = f"{excess(routes[0].request, routes[0].limits)} on destination {routes[0].destination!r}"
            yield f"a job's {too_much}, so it will be rejected; ask for less, or raise the `limits`"
            break


def show_dry_run(planned: Planned, as_json: bool) -> None:
    if as_json:
        jobs = ({"name": job.name, "job": job, "routes": routes} for job, routes in planned)
        print_json({"jobs": map(msgspec.to_builtins, jobs)})
    else:
        print_lines(printable(line) for job, routes in planned for line in _lines(job, routes))
    click.echo("This was a dry run: nothing was submitted or stored.", err=as_json)


def _lines(job: Job, routes: Sequence[Route]) -> Iterator[str]:
    yield f"{job.name}: {as_line(job.command)}"
    for route in routes:
        params = (key if value is True else f"{key} {value}" for key, value in route.params.items())
        yield f"  {', '.join([*_amounts([route]), *params, _place(route)])}"
    env = [f"{name}={value}" for name, value in job.env.items() if not (job.script and name.startswith("SLURM_"))]
    errors = None if job.stderr == job.stdout else job.stderr
    texts = {"tool": job.tool, "cwd": job.cwd, "stdout": job.stdout, "stderr": errors}
    lists = {key: [text] for key, text in texts.items() if text} | {"after": job.after, "outputs": job.outputs}
    if details := [f"{key} {shlex.join(words)}" for key, words in (lists | {"env": env}).items() if words]:
        yield f"  {', '.join(details)}"


def _amounts(routes: Sequence[Route]) -> Iterator[str]:
    for field, wording in _WORDING.items():
        if amounts := [amount for route in routes if (amount := getattr(route.request, field))]:
            least, most = (format_amount(field, pick(amounts)) for pick in (min, max))
            text = wording.format(least if least == most else f"{least} to {most}")
            yield text.removesuffix("s") if most == "1" else text


def _place(route: Route) -> str:
    if route.backend_type is None:
        return f"where the resolver of {route.destination!r} says"
    scheduler = _SCHEDULERS.get(route.backend_type, route.backend_type)
    place = "on this machine" if route.backend_type == "local" else f"on {scheduler} {route.address or 'here'}"
    place = f"in bundles {place}" if route.is_bundled else place
    return place if route.destination in (route.backend, "inline") else f"{place} (destination {route.destination})"


def _either(choices: list[str]) -> str:
    more = len(choices) - _PLACES_NAMED
    return " or ".join(choices[:_PLACES_NAMED] + ([plural(more, "other")] if more > 0 else []))
