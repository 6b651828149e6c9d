"""Finding a user's resolver function, and the arguments that it asks for."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.galaxy import arguments as galaxy
from asyncrunner.model.errors import InputError, suggest
from asyncrunner.model.placement import digest

ARGUMENTS = ("job", "tool", "user", "attempt", "cause", "previous")


class ResolverLoader:
    """Finds the function that `resolver` names. It runs each file once, however many destinations name it."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._modules: dict[Path, ModuleType] = {}

    def load(self, value: Any) -> Callable[..., Any]:
        if callable(value):
            function: Callable[..., Any] = value
            return function
        where, _, name = fields.text(value).strip().rpartition(":")
        if not where or not name.isidentifier():
            raise InputError("name the function too, as in `site_rules.py:route` or `package.module:route`")
        sys.path.insert(0, str(self._base))  # for the modules beside it
        try:
            module = self._run_file(where) if where.endswith(".py") else importlib.import_module(where)
        except InputError as error:
            raise InputError(error.problem if error.file is None else str(error)) from None
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load {where}: {describe(error)}") from None
        finally:
            sys.path.remove(str(self._base))
        if str(self._base) not in sys.path:
            sys.path.append(str(self._base))  # for imports made during a call; last, so that it hides no module
        functions: dict[str, Callable[..., Any]] = {key: item for key, item in vars(module).items() if callable(item)}
        if name not in functions:
            raise InputError(f"{where} has no function {name!r}; {suggest(name, functions)}")
        return functions[name]

    def _run_file(self, name: str) -> ModuleType:
        path = self._base / Path(name).expanduser()
        if path not in self._modules:
            spec = importlib.util.spec_from_file_location(f"asyncrunner_resolvers_{digest(ascii(path))}", path)
            if not (path.is_file() and spec and spec.loader):
                raise InputError(f"there is no file {path}; a resolver's path is relative to the config file")
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._modules[path] = module
        return self._modules[path]


def arguments_of(function: Callable[..., Any], params: Collection[str]) -> tuple[str, ...]:
    known = (*ARGUMENTS, *galaxy.NAMES, *params)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InputError("its arguments cannot be seen; wrap it in a plain Python function") from None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for parameter in named:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError("a resolver gets its arguments by name; remove the `/` from its signature")
        if parameter.name not in known and parameter.default is parameter.empty:
            raise InputError(
                f"the function takes {parameter.name!r}, which is not among the destination's `params` "
                f"or the standard arguments; {suggest(parameter.name, known)}"
            )
    return tuple(parameter.name for parameter in named if parameter.name in known)


def describe(error: BaseException) -> str:
    """An exception from a user's code, in one line, with the place that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if len(frames) > 1 else ""
    return f"{type(error).__name__}: {error}{place}".encode(errors="replace").decode()
