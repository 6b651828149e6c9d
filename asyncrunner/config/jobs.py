"""Checking jobs, and naming those that have no name."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from asyncrunner.config import fields, guards, learning
from asyncrunner.config.bundles import read_bundle
from asyncrunner.config.database import check_fits_an_index
from asyncrunner.config.destinations import Static, read_static
from asyncrunner.config.routing import Routing
from asyncrunner.config.rules import read_rules
from asyncrunner.model import script
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.handler import Handler
from asyncrunner.model.names import GENERATED_NAME, identity
from asyncrunner.model.resources import Resources, parse_resources
from asyncrunner.model.spec import EMPTY, Destination, Job

_FEW_WORDS = 100_000  # the pointers of fewer words cannot exceed Linux's limit on arguments
_read_entries = fields.list_of(fields.filled)
_read_words = fields.list_of(fields.argument)


def _is_plain(text: str) -> bool:
    """A quick test that nearly every command passes, and that makes the full check unnecessary."""
    return text.isascii() and len(text) <= fields.MAX_WORD and "\0" not in text and text.strip() != ""


def _command(value: Any) -> str | list[str]:
    if type(value) is str and _is_plain(value):
        return value
    is_words = type(value) is list and len(value) < _FEW_WORDS and {*map(type, value)} == {str}
    if is_words and _is_plain("".join(value)) and value[0].strip():
        return list(value)
    words = _read_words(value)
    if not words or not words[0].strip():
        raise InputError("it is empty; give a line of shell, or a list of a program and its arguments")
    if isinstance(value, list | tuple):
        fields.check_room({}, words)
        return words
    if "\xa0" in words[0] and " " not in words[0]:
        raise InputError("its spaces are no-break spaces, as in text copied from a web page; type them again")
    return words[0]


def _destination(value: Any) -> str | Destination:
    return read_static(value) if isinstance(value, Mapping | Destination) else fields.name(value)


def _output(value: Any) -> str:
    if posixpath.basename((path := fields.filled(value)).rstrip("/")) in ("", ".", "..", "~"):
        raise InputError(f"{path!r} cannot be set aside; name a file or folder that the job makes")
    return path


def _script(value: Any) -> str:
    if not script.KEY.fullmatch(key := fields.text(value)):
        raise InputError("it takes the key of a stored script, from `add_script`; to run a file, give it as `command`")
    return key


READERS: dict[str, fields.Reader[Any]] = {
    "command": _command,
    **dict.fromkeys(("name", "tool", "user"), fields.name),
    "destination": _destination,
    **fields.RESOURCES,
    "env": fields.environment,
    **dict.fromkeys(("cwd", "stdout", "stderr"), fields.filled),
    "scan": fields.list_of(fields.filled),
    "labels": fields.map_of(fields.text),
    "pipefail": fields.flag,
    "after": lambda value: _read_entries(value) or None,
    "array": fields.name,
    "at_once": fields.whole(),
    "outputs": lambda value: fields.list_of(_output)(value) or None,
    "script": _script,
    "backend": fields.name,
    "rescues": fields.name,
    "params": lambda value: fields.params(value) or None,
    **{key: learning.READERS[key] for key in ("scouts", "brake")},
    "bundle": read_bundle,
    "stall": guards.read_stall,
    "checkpoint": guards.read_checkpoint,
    "resubmit": lambda value: read_rules(value) or None,
}


def _read(value: Any) -> dict[str, Any]:
    if type(value) is Job:
        value = {key: item for key, item in asdict(value).items() if item is not None and item != EMPTY.get(key)}
    elif type(value) is dict and len(value) == 1 and type(value.get("command")) is str and _is_plain(value["command"]):
        return value.copy()  # a line of a file of commands
    given = fields.read_fields(value, READERS, "command: bwa mem ref.fa s1.fq", "job")
    fields.require(given, "command", "bwa mem ref.fa s1.fq")
    return given


def _read_next(previous: Job, value: Any) -> Job:
    """Most jobs differ from the previous one only in command and name, so their other fields are not read again."""
    is_alike = (
        type(value) is Job
        and value == replace(previous, command=value.command, name=value.name)
        and not isinstance(value.destination, Destination)
        # True equals 1, but is no number of cores.
        and (value.at_once is previous.at_once and value.scouts is value.brake is None)
        and (value.params is None or repr(value.params) == repr(previous.params))
        and (value.bundle is previous.bundle and value.resubmit is None)
        and (value.cores is previous.cores and value.gpus is previous.gpus and value.pipefail is previous.pipefail)
    )
    if is_alike:
        try:
            name = None if value.name is None else fields.name(value.name)
            return replace(previous, command=_command(value.command), name=name)
        except InputError:
            pass  # raised again below, with the key
    return Job(**EMPTY | _read(value))


def read_job(value: Any, defaults: Mapping[str, Any] | None = None) -> Job:
    given = _read(value)
    if not defaults:
        return Job(**given)
    if "labels" in given and "labels" in defaults:
        given["labels"] = defaults["labels"] | given["labels"]
    if given.get("params") and defaults.get("params"):
        given["params"] = defaults["params"] | given["params"]
    if "env" in given and "env" in defaults:
        given["env"] = defaults["env"] | given["env"]
        with under("env"):
            fields.check_room(given["env"])
    return Job(**{**defaults, **given})


def read_resources(given: Mapping[str, Any]) -> Resources:
    return parse_resources(**fields.read_fields(given, fields.RESOURCES, "memory='4G'"))


def check_jobs(
    jobs: Iterable[Job | Mapping[str, Any]], routing: Routing, others: Collection[Handler] | None = None
) -> list[tuple[str, Job]]:
    """Returns each job with its name. An error's first key is the job's position. `others` are the other handlers."""
    return check_each(jobs, Checker(routing, others))


def check_each(jobs: Iterable[Job | Mapping[str, Any]], checker: "Checker") -> list[tuple[str, Job]]:
    checked: list[tuple[str, Job]] = []
    check, job = checker.check, Job(command="", **EMPTY)
    try:
        for value in jobs:
            job = check(_read_next(job, value))
            checked.append((job.name or "", job))
    except InputError as error:
        error.keys = (len(checked), *error.keys)
        raise
    return checked


class Checker:
    """Checks the jobs of one submission against the config and each other. It keeps none of them."""

    def __init__(self, routing: Routing, others: Collection[Handler] | None, may_go_elsewhere: bool = False) -> None:
        """`may_go_elsewhere` is for when there may be other handlers, but they are not known."""
        self._routing = routing
        self._may_go_elsewhere = may_go_elsewhere
        self._others = others
        self._unnamed: dict[str, int] = {}  # how many have each identity
        self._named: dict[str, int] = {}  # a hash of what runs under each name
        self._writers: dict[tuple[str | None, str], str] = {}  # the job that writes each log, by folder and path
        self._makers: dict[tuple[str | None, str], str] = {}  # the job that makes each output

    def check(self, job: Job) -> Job:
        """Checks a job whose fields have already been read, and returns it with a name."""
        routing = self._routing
        if job.at_once and not job.array:
            raise InputError("it counts the jobs of an array; give them one under `array`", "at_once")
        if not job.tool and (job.brake or (isinstance(job.scouts, dict) and job.scouts["jobs"])):
            raise InputError("it counts the jobs of a tool; give them a `tool`", "brake" if job.brake else "scouts")
        if job.script and isinstance(job.command, str):
            raise InputError("with a `script` it is a list: the script's name, and then its arguments", "command")
        if self._others is not None:
            check_fits_an_index(job)
        try:
            destinations = routing.route(job)
        except InputError:
            is_for_another = any(_is_only_for(other, job, routing) for other in self._others or ())
            if not (is_for_another or (self._may_go_elsewhere and job.destination)):
                raise
            destinations = []
        for destination in destinations:
            if (job.params or job.resubmit or job.bundle not in (None, False)) and isinstance(destination, Static):
                routing.placement(destination, (), job)
            if destination.spec.env or job.env:  # the arguments alone were checked when they were read
                words = [job.command] if isinstance(job.command, str) else job.command
                fields.check_room(destination.spec.env | job.env, words)
        name = job.name
        if name is None:
            key = identity(job)
            count = self._unnamed[key] = self._unnamed.get(key, 0) + 1
            name = f"{key}-{count}"
            job = replace(job, name=name)
            if name in self._named:
                self._claim_name(job, name)
        else:
            self._claim_name(job, name)
        if (job.stdout or job.stderr) and routing.shares_files:
            _claim_logs(job, name, self._writers, routing.is_all_here)
        if job.outputs and routing.shares_files:
            _claim_outputs(job, name, self._makers, routing.is_all_here)
        return job

    def _claim_name(self, job: Job, name: str) -> None:
        """Jobs may share a name only if they are the same job, as `is_same_job` has it."""
        command = job.command if isinstance(job.command, str) else tuple(job.command)
        work = hash((command, job.cwd, frozenset(job.env.items()) if job.env else None))
        is_taken = self._named.setdefault(name, work) != work
        generated = self._unnamed and GENERATED_NAME.fullmatch(name)
        if generated and int(generated[2]) <= self._unnamed.get(generated[1], 0):
            is_taken |= generated[1] != identity(job)
        if is_taken:
            raise InputError(f"an earlier job is also named {name!r}; give each a name of its own", "name")


def _is_only_for(other: Handler, job: Job, routing: Routing) -> bool:
    if isinstance(wanted := job.destination, Destination):
        return wanted.backend in other.backends.keys() - routing.backends.keys()
    return wanted in other.destinations


def _claim_logs(job: Job, name: str, writers: dict[tuple[str | None, str], str], is_here: bool) -> None:
    """Two jobs with one log would overwrite each other, and each be diagnosed from the other's lines."""
    for key, path in (("stdout", job.stdout), ("stderr", job.stderr)):
        if not path or path.startswith("/dev/") or (job.script and re.search(r"%\d*j", path)):
            continue
        if (other := _first_to_claim(path, job, name, writers, is_here)) != name:
            raise InputError(f"job {other!r} also writes to {path}; give each job a file of its own", key)


def _claim_outputs(job: Job, name: str, makers: dict[tuple[str | None, str], str], is_here: bool) -> None:
    for path in job.outputs or ():
        if (other := _first_to_claim(posixpath.normpath(path), job, name, makers, is_here)) != name:
            problem = f"{path} is also an output of job {other!r}, and one's retry would set aside the other's work"
            raise InputError(f"{problem}; name only what each job alone writes", "outputs")


def _first_to_claim(path: str, job: Job, name: str, claims: dict[tuple[str | None, str], str], is_here: bool) -> str:
    is_absolute = path.startswith(("/", "~"))
    is_shared = is_absolute or job.cwd or is_here  # else each job has a folder of its own
    return claims.setdefault((None if is_absolute else job.cwd, path), name) if is_shared else name
