"""One of several runners on a database, as the others know it."""

from msgspec import Struct

DEFAULT_HANDLER = "main"
DATABASE_VARIABLE = "ASYNCRUNNER_DATABASE"
TOKEN_VARIABLE = "ASYNCRUNNER_TOKEN"
SECRET_VARIABLES = (DATABASE_VARIABLE, TOKEN_VARIABLE)  # jobs must not inherit them


class Handler(Struct, frozen=True, kw_only=True):
    name: str
    host: str
    folder: str  # its state folder
    backends: dict[str, str]  # the type of each
    destinations: frozenset[str]  # with the tags
    types: frozenset[str] = frozenset()  # the backend types on which it can follow an adopted job


def pool_of(backend: str, host: str | None) -> str:
    """The name of the pool that `max_active` limits. A local backend has a pool for each host."""
    return f"{backend} on {host}" if host else backend
