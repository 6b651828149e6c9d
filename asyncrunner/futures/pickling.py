"""A function and its arguments, as the bytes that node.py reads."""

import hashlib
import importlib.util
import json
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from asyncrunner import AsyncrunnerError
from asyncrunner.futures import node
from asyncrunner.synchronous.functions import tool_of


class Function(Struct):
    file: str  # named for its content, so that calls can share it
    content: bytes  # until it is written
    tool: str


def check_installed() -> None:
    if not importlib.util.find_spec("cloudpickle"):
        raise AsyncrunnerError("Executor needs cloudpickle; install it, as with `pip install 'asyncrunner[functions]'`")


def dumps(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def function_of(function: Callable[..., Any]) -> Function:
    content = b"%b\n%b" % (json.dumps({"python": node.PYTHON, "path": _own_path()}).encode(), dumps(function))
    return Function(f"function-{hashlib.sha256(content).hexdigest()[:16]}", content, tool_of(function))


def _own_path() -> list[str]:
    """Where the program finds modules, apart from this interpreter's folders: the node's has its own."""
    library = sysconfig.get_path("stdlib")
    theirs = (library, f"{library}/lib-dynload", *site.getsitepackages(), site.getusersitepackages())
    return [os.path.abspath(each) for each in sys.path if each not in theirs and os.path.exists(each or ".")]
