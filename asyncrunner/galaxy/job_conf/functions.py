"""Finding a dynamic destination's function by reading its package. Nothing is run."""

import ast
import os
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from asyncrunner.config.galaxy.arguments import NAMES
from asyncrunner.galaxy.job_conf.contents import Environment, JobConf


class Module(Struct, frozen=True):
    """What one Python file of rule functions defines."""

    path: Path
    names: dict[str, list[str]]  # with the arguments that each needs, where they can be seen
    needs_galaxy: bool  # it imports from galaxy or from its own package, so it cannot be loaded as it is


def function_of(conf: JobConf, each: Environment) -> tuple[str, str] | None:
    """The package and the name, if it is one function of the site's own."""
    package, name = str(each.params.get("rules_module") or conf.rules_module), each.params.get("function")
    is_own = each.runner == "dynamic" and each.params.get("type", "python") == "python" and package != "tpv.rules"
    return (package, str(name)) if is_own and name else None


def modules_of(conf: JobConf, package: str) -> list[Module] | None:
    """The package's modules, in the order in which Galaxy searches them. None if the package is not found."""
    home = Path(conf.file.name).expanduser().absolute().parent
    parts = package.split(".")
    if all(map(str.isidentifier, parts)):
        for root in (home, home / "lib", home.parent / "lib", *map(Path, sys.path)):
            folder = root.joinpath(*parts).absolute()
            if os.path.isdir(folder):
                paths = sorted([*folder.glob("[!_]*.py"), *folder.glob("[!_]*/__init__.py")], reverse=True)
                return list(filter(None, (_read(path) for path in paths if path.is_file())))
    return None


def unmet_arguments(module: Module, name: str, each: Environment) -> list[str]:
    return [one for one in module.names[name] if one not in (*NAMES, "job", "tool", "user", *each.params)]


def _read(path: Path) -> Module | None:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):  # Galaxy too passes over such a file
        names: dict[str, list[str]] = {}
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.FunctionDef(name=name, args=given):
                    needed = [each.arg for each in given.args[: len(given.args) - len(given.defaults)]]
                    names.setdefault(name, [] if node.decorator_list else needed)
                case ast.Name(id=name, ctx=ast.Store()):
                    names.setdefault(name, [])
                case ast.ImportFrom():
                    names = {alias.asname or alias.name: [] for alias in node.names} | names
                    imported.add("" if node.level else str(node.module).partition(".")[0])
                case ast.Import():
                    imported.update(alias.name.partition(".")[0] for alias in node.names)
        return Module(path, names, bool(imported & {"galaxy", ""}))
    return None
