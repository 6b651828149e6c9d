"""What Galaxy's rule functions import. None of it needs Galaxy."""

from typing import NoReturn

from asyncrunner.config.galaxy.answers import JobDestination, JobMappingException, JobNotReadyException
from asyncrunner.model.errors import Refused

__all__ = ["JobDestination", "JobMappingException", "JobNotReadyException", "refuse"]


def refuse(reason: str) -> NoReturn:
    """A resolver that fails every job. `asyncrunner import` uses it for a destination that it cannot convert."""
    raise Refused(reason)
