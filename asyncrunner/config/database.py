"""Where the state is kept, if not in SQLite."""

import os
from typing import Any

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.handler import DATABASE_VARIABLE
from asyncrunner.model.spec import Job

LONGEST_KEY = 2000  # bytes: PostgreSQL indexes little more


def database_url(value: Any) -> str:
    """The error does not quote the URL, which may have a password."""
    url = fields.filled(value).strip()
    if url.partition("://")[0].partition("+")[0] not in ("postgresql", "postgres") or "://" not in url:
        raise InputError("write it as in postgresql://USER@HOST:5432/NAME, or leave it out for SQLite")
    return url


def database_from_environment() -> str | None:
    url = os.environ.get(DATABASE_VARIABLE)
    with under(DATABASE_VARIABLE):
        return database_url(url) if url else None


def check_fits_an_index(job: Job) -> None:
    for key, text in (("name", job.name), ("tool", job.tool), ("array", job.array)):
        if text and len(text.encode()) > LONGEST_KEY:
            raise InputError(f"with PostgreSQL it may have {LONGEST_KEY:,} bytes in UTF-8; shorten it", key)
