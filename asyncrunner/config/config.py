"""Loading a config: up to its first error to run it, or past its errors to check it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from asyncrunner.config.preview import preview
from asyncrunner.config.routing import Routing
from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.model.errors import InputError
from asyncrunner.model.records import Route
from asyncrunner.model.spec import Destination, Job

MOST_ERRORS = 50
_NEVER = "0 + 0"  # a condition that is never true, and that `check` does not warn about


class Config:
    """A checked config. The keywords are the top-level keys of `asyncrunner.yaml`; `Config.load` reads that file.

    A destination is a dict or a Destination, and its `resolver` may be the function itself. With no arguments, jobs run
    on this machine under the default rules. Raises InputError.
    """

    def __init__(
        self,
        *,
        backends: Mapping[str, Mapping[str, Any]] | None = None,
        destinations: Mapping[str, Destination | Mapping[str, Any]] | None = None,
        default: str | None = None,
        tools: Mapping[str, str | Mapping[str, Any]] | None = None,
        max_attempts: int | None = None,
        learn: bool | None = None,
        scouts: int | Mapping[str, Any] | None = None,
        brake: Mapping[str, Any] | None = None,
        retention: str | None = None,
        database: str | None = None,
    ) -> None:
        self._routing = Routing({key: value for key, value in locals().items() if key != "self"}, Path.cwd())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a config file. Raises InputError, with the file and line of the first mistake."""
        from asyncrunner.config.galaxy.detection import is_job_conf
        from asyncrunner.config.yaml_file import read_yaml

        file, config = TextFile(path), cls.__new__(cls)
        try:
            with file.locating():
                config._routing = Routing.of_file(file, read_yaml(file))
        except InputError:
            if is_job_conf(file):
                raise file.error("this looks like Galaxy's job_conf; convert it with `asyncrunner import`", 1) from None
            raise
        return config

    def preview(self, jobs: Iterable[Job | Mapping[str, Any]]) -> list[tuple[Job, tuple[Route, ...]]]:
        """Check and name the jobs as a submission would, and return each with the routes that it may take.

        It stores nothing and calls no resolver. A tag gives a route for each of its destinations. With a `database`, a
        job whose destination only another handler has gets no route.
        """
        return preview(jobs, self._routing)


def routing_of(config: Config | str | os.PathLike[str] | None) -> Routing:
    if not isinstance(config, Config):
        config = Config() if config is None else Config.load(config)
    return config._routing


def read_despite_errors(file: TextFile) -> tuple[Routing | None, list[InputError]]:
    """Finds several errors in one go: each faulty key is removed or replaced, and the config is read again."""
    from asyncrunner.config.yaml_file import read_yaml

    errors: list[InputError] = []
    value: Any = None
    while len(errors) < MOST_ERRORS:
        try:
            with file.locating():
                value = value if errors else read_yaml(file)
                return Routing.of_file(file, value), errors
        except InputError as error:
            if any(_is_within(error.keys, earlier.keys) or _is_within(earlier.keys, error.keys) for earlier in errors):
                break  # this error is caused by an earlier removal
            errors.append(error)
            if not _take_out_error(value, error.keys):
                break
    return None, errors


def _is_within(keys: Keys, others: Keys) -> bool:
    return keys[: len(others)] == others


def _take_out_error(value: Any, keys: Keys) -> bool:
    match keys:
        case ("destinations" | "tools", _, "resubmit", int(), *_):
            return _put(value, keys[:4], {"condition": _NEVER})
        case ("tools", _, "destination"):  # which may be given as the tool's whole value
            return _put(value, keys, None) or _put(value, keys[:2], None)
        case ("destinations", _, "resolver"):
            return _put(value, keys, lambda: None)
        case ("backends", _, "type") | ("backends" | "destinations",) | ("backends", _) | ():
            return False  # too much depends on it
        case ("destinations", _, "backend") if isinstance(value.get("backends"), dict):
            return _put(value, keys, next(iter(value["backends"]), None))
    return _put(value, keys[: next((n for n, key in enumerate(keys) if isinstance(key, int)), len(keys))], None)


def _put(value: Any, keys: Keys, item: Any) -> bool:
    """Sets the value at `keys`, or removes it if `item` is None. Returns whether that was possible."""
    try:
        for key in keys[:-1]:
            value = value[key]
        if item is None:
            del value[keys[-1]]
        else:
            value[keys[-1]] = item
    except (LookupError, TypeError):
        return False
    return True
