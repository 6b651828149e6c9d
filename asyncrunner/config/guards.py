"""`stall` and `checkpoint`, of a destination or a job."""

from typing import Any

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError, suggest
from asyncrunner.model.placement import SIGNAL_NUMBERS, Checkpoint
from asyncrunner.model.units import parse_walltime

NEVER = "never"  # lets a job turn off its destination's setting


def read_stall(value: Any) -> str:
    return NEVER if value is False or value == NEVER else fields.walltime(value)


def read_checkpoint(value: Any) -> str:
    if value is False or value == NEVER:
        return NEVER
    name, at, lead = fields.filled(value).partition("@")
    if not at:
        raise InputError("it takes a signal, and how long before the time limit to send it, as in USR1@2m")
    signal = name.strip().upper().removeprefix("B:").removeprefix("SIG")
    signal = next((each for each, number in SIGNAL_NUMBERS.items() if signal == str(number)), signal)
    if signal not in SIGNAL_NUMBERS:
        raise InputError(f"{name!r} is no signal for a checkpoint; {suggest(signal, SIGNAL_NUMBERS)}")
    lead = lead.strip()
    return f"{signal}@{fields.walltime(f'{lead}s' if lead.isdecimal() else lead)}"  # as in sbatch's --signal


def compile_stall(given: str | None) -> int | None:
    return parse_walltime(given) if given and given != NEVER else None


def compile_checkpoint(given: str | None) -> Checkpoint | None:
    if not given or given == NEVER:
        return None
    signal, _, lead = given.partition("@")
    return Checkpoint(signal, parse_walltime(lead))
