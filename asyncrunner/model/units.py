"""Sizes and times, as people write and read them."""

import math
import re
from decimal import Decimal
from functools import lru_cache

from asyncrunner.model.errors import InputError

_NUMBER = r"(\d{1,15}(?:\.\d{1,17})?|\.\d{1,17})"
_SIZE = re.compile(rf"{_NUMBER}\s*([kmgtp])i?b?", re.ASCII)
_KIB = {"k": 1, "m": 2**10, "g": 2**20, "t": 2**30, "p": 2**40}

_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)
_DAYS_AND_CLOCK = re.compile(r"(\d{1,5})-(\d{1,2})(?::([0-5]\d)(?::([0-5]\d))?)?", re.ASCII)
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*", re.ASCII)
_SECONDS = {
    word: Decimal(seconds)
    for seconds, words in {
        "0.001": "ms",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
    }.items()
    for word in words.split()
}


@lru_cache(maxsize=4096)
def parse_size(text: str) -> int:
    """Whole MiB, rounded up. K, M, G and T are binary however they are spelt."""
    word = text.strip().lower()
    if match := _SIZE.fullmatch("0m" if word == "0" else word):
        if mib := math.ceil(Decimal(match[1]) * _KIB[match[2]] / 1024):
            return mib
        raise InputError(f"{text!r} is no size at all; leave the key out to request nothing")
    if re.fullmatch(_NUMBER, word):
        raise InputError(f"the size {text!r} needs a unit, as in {word}M or {word}G")
    raise InputError(f"{text!r} is not a size; write a number and a unit, as in 500M, 4G or 1.5T")


@lru_cache(maxsize=4096)
def parse_duration(text: str) -> float:
    """Seconds, from `90m`, `1h30m`, `2:00:00` or `1-12:00:00`."""
    word = text.strip().lower()
    if match := _CLOCK.fullmatch(word) or _DAYS_AND_CLOCK.fullmatch(word):
        days, hours, minutes, seconds = (int(part or 0) for part in (None, *match.groups())[-4:])
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := re.fullmatch(r"(\d+):(\d\d)", word):
        large, small = match.groups()
        raise InputError(f"the time {text!r} is ambiguous; write {large}h{small}m or {large}m{small}s")
    if re.fullmatch(_NUMBER, word):
        raise InputError(f"the time {text!r} needs a unit, as in {word}s, {word}m or {word}h")
    spans = _SPAN.findall(word) if len(word) < 100 else []
    if spans and not _SPAN.sub("", word) and all(unit in _SECONDS for _, unit in spans):
        return float(sum(Decimal(number) * _SECONDS[unit] for number, unit in spans))
    raise InputError(f"{text!r} is not a time; write it as in 30s, 90m, 2h30m, 2:30:00 or 1-12:00:00")


def parse_walltime(text: str) -> int:
    """Whole seconds, rounded up."""
    if seconds := math.ceil(parse_duration(text)):
        return seconds
    raise InputError(f"{text!r} is no time at all; leave the key out to request no limit")


def format_size(mib: int) -> str:
    for unit, scale in (("T", 2**20), ("G", 2**10)):
        if mib >= scale:
            return f"{round(mib / scale, 2):g}{unit}"
    return f"{mib}M"


def format_exact_size(mib: int) -> str:
    """Not rounded, as a config or an #SBATCH line needs it."""
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    parts, rest = [], round(seconds)
    for unit, scale in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, scale)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)
