"""What Galaxy's rule functions import. None of it needs Galaxy."""

from typing import NoReturn

from asyncrunner.config.galaxy.answers import JobDestination, JobMappingException, JobNotReadyException
from asyncrunner.model.errors import Refused

__all__ = ["JobDestination", "JobMappingException", "JobNotReadyException", "refuse"]


def refuse(reason: str) -> NoReturn:
    """A resolver that holds the place of a destination which `asyncrunner import` could not carry over."""
    raise Refused(reason)
