"""Readers of single values. Each returns the value in a standard form, or raises InputError."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import msgspec

from asyncrunner.config import unknown_keys
from asyncrunner.config.unknown_keys import Section
from asyncrunner.model.errors import InputError, suggest
from asyncrunner.model.units import parse_duration, parse_size, parse_walltime

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)
Reader = Callable[[Any], T]

MAX_NAME = 1000
MAX_WORD = 131_071  # bytes: Linux starts no program with a longer argument or variable
# Linux usually allows 2 MiB for all arguments and variables together. Some is left for those that a job inherits.
MAX_WORDS = 2 * 2**20 - 32 * 1024
_NULLS = ("", "~", "null", "Null", "NULL")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_RESERVED_BY_BASH = re.compile(
    r"PPID|SHELLOPTS|BASHOPTS|BASHPID|PIPESTATUS|BASH|BASH_(?!ENV$|XTRACEFD$|COMPAT$)[A-Z0-9_]+|_ar_\w*"
)
_DECIMAL = re.compile(r"-?(?:[0-9]{1,18}\.[0-9]*|\.[0-9]+|[0-9]{1,18})(?:[eE][-+]?[0-9]{1,2})?")


class Unquoted(str):
    """A scalar as it was typed without quotes: text, a number, a flag or nothing, as its key requires."""

    __slots__ = ()


def is_absent(value: Any) -> bool:
    return value is None or (type(value) is Unquoted and value in _NULLS)


def read_fields(
    value: Any, readers: Mapping[str, Reader[Any]], example: str, section: Section | None = None
) -> dict[str, Any]:
    """Reads each key that is present with its reader. With `section`, an unknown key's error says where it belongs."""
    if isinstance(value, msgspec.Struct):
        value = set_in(value)
    elif not isinstance(value, Mapping):
        raise InputError(f"expected keys and values, as in `{example}`, but found {_kind(value)}")
    fields = {}
    for key, item in value.items():
        if key not in readers:
            raise InputError(f"unknown key; {unknown_keys.cure(str(key), readers, section)}", str(key))
        if not is_absent(item):
            fields[key] = _under(key, readers[key], item)
    return fields


def set_in(struct: msgspec.Struct) -> dict[str, Any]:
    return {key: item for key, item in msgspec.structs.asdict(struct).items() if item is not None}


def require(fields: Mapping[str, Any], key: str, example: str) -> None:
    if key not in fields:
        raise InputError(f"`{key}` is missing; add it, as in `{key}: {example}`")


def refuse_bare(value: Any, **cures: str) -> None:
    """Refuses a key with nothing under it, where reading that as absent is unlikely to be what the user meant."""
    for key, cure in cures.items():
        if isinstance(value, Mapping) and type(value.get(key)) is Unquoted and not value[key]:
            raise InputError(f"it is empty; {cure}", key)


def text(value: Any) -> str:
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    if type(value) is not str:
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, str | int | float | os.PathLike):
            raise InputError(f"expected text, but found {_kind(value)}; put it in quotes")
        value = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in value:
        raise InputError("it has a NUL character, which no command can be given; remove it")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{value!r} is not valid Unicode; write it in UTF-8") from None
    return str(value)


def filled(value: Any) -> str:
    result = text(value)
    if not result.strip():
        raise InputError("it is empty; give it a value, or leave the key out")
    return result


def name(value: Any) -> str:
    result = filled(value)
    if len(result) > MAX_NAME:
        raise InputError(f"it is longer than {MAX_NAME} characters; shorten it")
    return result


def argument(value: Any) -> str:
    result = text(value)
    if len(result) > MAX_WORD // 4 and len(result.encode()) > MAX_WORD:
        raise InputError(f"it is longer than the {MAX_WORD:,} bytes that Linux allows; put it in a script or a file")
    return result


def flag(value: Any) -> bool:
    word = text(value).lower()
    if word not in ("true", "false"):
        raise InputError(f"expected true or false, but found {text(value)!r}")
    return word == "true"


def whole(least: int = 1, most: int = 10**9) -> Reader[int]:
    def read(value: Any) -> int:
        word = text(value).strip()
        if not (re.fullmatch(r"[0-9]{1,18}(\.0*)?", word) and least <= int(float(word)) <= most):
            raise InputError(f"expected a whole number from {least} to {most:,}, but found {word!r}")
        return int(float(word))

    return read


def number(value: Any) -> float:
    word = text(value).strip()
    if not _DECIMAL.fullmatch(word):
        raise InputError(f"expected a number, as in 1.5, but found {word!r}")
    return float(word)


def share(value: Any) -> float:
    """From `0.25` or `25%`."""
    word = text(value).strip()
    result = number(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    if not 0 <= result <= 1:
        raise InputError(f"{word!r} is not a share; write it as in 0.25 or 25%")
    return result


def _amount(value: Any, example: str) -> str:
    if isinstance(value, Mapping | list | tuple):
        growth = "; growth belongs in a rule under `resubmit`" if "multiply" in value or "add" in value else ""
        raise InputError(f"expected one amount, as in {example}, but found {_kind(value)}{growth}")
    return text(value)


def size(value: Any) -> str:
    result = _amount(value, "4G")
    parse_size(result)
    return result


def walltime(value: Any) -> str:
    result = f"{math.ceil(value.total_seconds())}s" if isinstance(value, timedelta) else _amount(value, "2h")
    parse_walltime(result)
    return result


def seconds(value: Any) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else parse_duration(text(value))


def interval(value: Any) -> float:
    result = seconds(value)
    if result <= 0:
        raise InputError("it must be longer than 0, as in 10s")
    return result


def one_of(*choices: str) -> Reader[str]:
    def read(value: Any) -> str:
        word = text(value)
        if word not in choices:
            raise InputError(f"{word!r} is not known; {suggest(word, choices)}")
        return word

    return read


def list_of(reader: Reader[T]) -> Reader[list[T]]:
    """One item stands for a list of one."""

    def read(value: Any) -> list[T]:
        if not isinstance(value, list | tuple):
            return [reader(value)]
        return [_under(position, reader, item) for position, item in enumerate(value)]

    return read


def map_of(reader: Reader[T], key_reader: Reader[str] = name, example: str = "{NAME: value}") -> Reader[dict[str, T]]:
    def read(value: Any) -> dict[str, T]:
        if not isinstance(value, Mapping):
            raise InputError(f"expected names and values, as in `{example}`, but found {_kind(value)}")
        return {_under(str(key), key_reader, key): _under(str(key), reader, item) for key, item in value.items()}

    return read


def anything(value: Any) -> Any:
    return value


def typed(value: Any, depth: int = 0) -> Any:
    """For free-form params, whose readers expect YAML's own numbers and flags."""
    if depth > 50:
        raise InputError("it contains itself, or is nested too deeply")
    if isinstance(value, Mapping):
        return map_of(lambda item: typed(item, depth + 1))(value)
    if isinstance(value, list | tuple):
        return list_of(lambda item: typed(item, depth + 1))(value)
    if is_absent(value):
        return None
    if type(value) is Unquoted:
        if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
            return flag(value)
        if _DECIMAL.fullmatch(value) and not re.match(r"-?0[0-9]", value):
            return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value if isinstance(value, int | float) else text(value)


def _variable_name(value: Any) -> str:
    result = text(value)
    if not _VARIABLE_NAME.fullmatch(result):
        raise InputError("a variable's name has only letters, digits and _, and does not start with a digit")
    if _RESERVED_BY_BASH.fullmatch(result):
        raise InputError("the shell that starts the job sets this variable itself; use another name")
    return result


def environment(value: Any) -> dict[str, str]:
    variables = map_of(text, _variable_name)(value)
    for key, item in variables.items():
        _under(key, argument, f"{key}={item}")
    check_room(variables)
    return variables


def check_room(variables: Mapping[str, str], words: Sequence[str] = ()) -> None:
    """Checks Linux's limit on arguments and variables. Each takes a NUL and a pointer beside its own bytes."""
    texts = [*words, *map("=".join, variables.items())]
    size = len("".join(texts).encode()) + 9 * len(texts)
    if size > MAX_WORDS:
        what = " and ".join(["arguments"] * bool(words) + ["variables"] * bool(variables))
        raise InputError(
            f"its {len(texts):,} {what} take {size:,} bytes, and Linux starts no program with over {MAX_WORDS:,}; "
            "put them in a file"
        )


def _gpus(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"[\w.:-]+:[0-9]+", value):
        option = "gres" if value.startswith("gpu:") else "gpus"
        raise InputError(f"it takes only a number; for a type of GPU on Slurm, write `params: {{{option}: '{value}'}}`")
    return whole(least=0)(value)


params = map_of(typed, example="{partition: main, exclusive: true}")
RESOURCES: dict[str, Reader[Any]] = {
    "cores": whole(),
    "memory": size,
    "walltime": walltime,
    "disk": size,
    "gpus": _gpus,
}
_READER_OF_TYPE: dict[object, Reader[Any]] = {
    bool: flag,
    bool | None: flag,
    int | None: whole(),
    str | None: name,
    list[str]: list_of(text),
    dict[str, Any]: map_of(typed),
}


def readers_of(struct: type[msgspec.Struct], **special: Reader[Any]) -> dict[str, Reader[Any]]:
    """A struct's fields are its keys. Each is read as is usual for its type, unless it has a special reader."""
    types = {field.name: field.type for field in msgspec.structs.fields(struct)}
    readers = {key: _READER_OF_TYPE[kind] for key, kind in types.items() if kind in _READER_OF_TYPE} | special
    if readers.keys() != types.keys():
        raise TypeError(f"{struct.__name__} and its readers differ in {sorted(readers.keys() ^ types.keys())}")
    return readers


def carried_over(source: msgspec.Struct, target: type[S], /, **converted: Any) -> S:
    """A `target` with the `converted` fields, and the others copied from `source`'s fields of the same name."""
    return target(**{key: getattr(source, key) for key in target.__struct_fields__ if hasattr(source, key)} | converted)


def _under(key: str | int, reader: Reader[T], value: Any) -> T:
    try:
        return reader(value)
    except InputError as error:  # as errors.under does, but this runs for every field of every job
        error.keys = (key, *error.keys)
        raise


def _kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return "keys and values"
    if isinstance(value, list | tuple):
        return "a list"
    return "nothing" if is_absent(value) else repr(str(value)[:60]) if isinstance(value, str) else repr(value)[:60]
