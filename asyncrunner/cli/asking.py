"""Asking before doing what may not be meant."""

import signal
import sys

import click

from asyncrunner.model.errors import InputError
from asyncrunner.model.printable import printable

yes_option = click.option("--yes", "-y", "is_agreed", is_flag=True, help="Go ahead where it would ask.")


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(problem: str, question: str, cure: str) -> None:
    """Raises InputError unless the user agrees. A script cannot."""
    if not can_ask():
        raise InputError(f"{problem}; {cure}")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's would wait for the answer
    try:
        is_agreed = click.confirm(printable(f"{problem[0].upper()}{problem[1:]}. {question}"), err=True)
    finally:
        signal.signal(signal.SIGINT, usual)
    if not is_agreed:
        raise InputError(f"nothing was done; {cure}")
