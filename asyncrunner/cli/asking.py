"""Asking the user to confirm what may be a mistake."""

import signal
import sys

import click

from asyncrunner.model.errors import InputError
from asyncrunner.model.printable import printable

yes_option = click.option("--yes", "-y", "is_agreed", is_flag=True, help="Do not ask for confirmation.")


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(problem: str, question: str, cure: str) -> None:
    """Raises InputError unless the user agrees, and always if there is no terminal."""
    if not can_ask():
        raise InputError(f"{problem}; {cure}")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's handler would hold Ctrl-C back
    try:
        is_agreed = click.confirm(printable(f"{problem[0].upper()}{problem[1:]}. {question}"), err=True)
    finally:
        signal.signal(signal.SIGINT, usual)
    if not is_agreed:
        raise InputError(f"nothing was done; {cure}")
