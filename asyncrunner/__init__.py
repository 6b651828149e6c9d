"""Run batch jobs, find out why they failed, and resubmit them with more of what ran out.

The names in `__all__`, which __init__.pyi lists, are the public API. The modules behind them may change.
"""

import ast
from importlib import import_module
from pkgutil import get_data

# Imported on first use, so that `asyncrunner scan` does not wait for a database library.
_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(get_data(__name__, "__init__.pyi")).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
