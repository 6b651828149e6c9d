"""Moving the job records from SQLite to PostgreSQL."""

import os

from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.database import database_from_environment
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.model.handler import DATABASE_VARIABLE
from asyncrunner.store import moving


async def migrate(
    config: Config | str | os.PathLike[str] | None = None, state: str | os.PathLike[str] = DEFAULT_STATE
) -> int:
    """Move the state from SQLite to the config's `database`, which must be empty. Returns the number of jobs."""
    if not (url := routing_of(config).database or database_from_environment()):
        raise InputError(f"there is no database to move to; set `database` in the config, or {DATABASE_VARIABLE}")
    return await moving.move(state, url, Clock())
