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
    types: frozenset[str] = frozenset()  # of backend. It can follow an adopted job on any, with the default settings


def pool_of(backend: str, host: str | None) -> str:
    """What `max_active` bounds. A local backend is another one on each host."""
    return f"{backend} on {host}" if host else backend
