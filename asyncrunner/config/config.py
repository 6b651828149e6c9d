"""The public face of a config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from asyncrunner.config.routing import Routing
from asyncrunner.config.text_file import TextFile
from asyncrunner.model.errors import InputError
from asyncrunner.model.spec import Destination


class Config:
    """Backends, destinations and rules, checked when made. The arguments are the keys of `asyncrunner.yaml`.

    A `resolver` may also be the function itself. With no arguments, jobs run on this machine under the default rules.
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
        sections = {"backends": backends, "destinations": destinations, "default": default, "tools": tools}
        policies = {"max_attempts": max_attempts, "learn": learn, "scouts": scouts, "brake": brake}
        self._routing = Routing({**sections, **policies, "retention": retention, "database": database}, Path.cwd())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises InputError, with the file and line."""
        from asyncrunner.config.galaxy.reading import is_job_conf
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


def routing_of(config: Config | str | os.PathLike[str] | None) -> Routing:
    if not isinstance(config, Config):
        config = Config() if config is None else Config.load(config)
    return config._routing
