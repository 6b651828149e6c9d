"""`learn`, `scouts` and `brake`, of the config, a destination or a tool; and a destination's `auto`."""

from collections.abc import Mapping
from typing import Any

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError
from asyncrunner.model.placement import Auto, Brake, Scouts
from asyncrunner.model.units import parse_duration, parse_size

DEFAULT_AUTO = {"start": "1G", "floor": "100M"}
DEFAULT_SCOUTS_WAIT = "6h"
DEFAULT_BRAKE_JOBS, LONGEST_BRAKE = 20, 1000


def _scouts(value: Any) -> dict[str, Any]:
    count = fields.whole(least=0)
    if not isinstance(value, Mapping):
        return {"jobs": count(value)}
    given = fields.read_fields(value, {"jobs": count, "wait": fields.walltime}, "{jobs: 5, wait: 1h}")
    fields.require(given, "jobs", "5")
    return given


def _brake(value: Any) -> dict[str, Any] | bool:
    if not isinstance(value, Mapping) and fields.text(value).lower() == "false":
        return False
    given = fields.read_fields(
        value, {"share": fields.share, "of": fields.whole(most=LONGEST_BRAKE)}, "{share: 50%, of: 20}"
    )
    fields.require(given, "share", "50%")
    if not given["share"]:
        raise InputError("a share of 0 would pause every job; use more, or `brake: false`", "share")
    return given


def read_auto(value: Any) -> dict[str, str]:
    given = fields.read_fields(value, dict.fromkeys(("start", "floor", "ceiling"), fields.size), "{start: 2G}")
    sizes = [parse_size(given[key]) for key in ("floor", "start", "ceiling") if key in given]
    if sizes != sorted(sizes):
        raise InputError("`floor`, `start` and `ceiling` must be in that order of size")
    return given


READERS: dict[str, fields.Reader[Any]] = {"learn": fields.flag, "scouts": _scouts, "brake": _brake}


def compile_scouts(given: Mapping[str, Any] | None) -> Scouts | None:
    if not (given and given["jobs"]):
        return None
    return Scouts(given["jobs"], parse_duration(given.get("wait", DEFAULT_SCOUTS_WAIT)))


def compile_brake(given: Mapping[str, Any] | None) -> Brake | None:
    return Brake(given["share"], given.get("of", DEFAULT_BRAKE_JOBS)) if given else None


def compile_auto(given: Mapping[str, str], limit_mb: int | None) -> tuple[Auto, int]:
    """The bounds of `memory: auto`, and its start value. A default is adjusted to fit the values that are given."""
    sizes = {key: parse_size(text) for key, text in given.items()}
    usual = {key: parse_size(text) for key, text in DEFAULT_AUTO.items()}
    start = sizes.get("start") or min(
        filter(None, (max(usual["start"], sizes.get("floor", 0)), sizes.get("ceiling"), limit_mb))
    )
    return Auto(floor_mb=sizes.get("floor") or min(usual["floor"], start), ceiling_mb=sizes.get("ceiling")), start
