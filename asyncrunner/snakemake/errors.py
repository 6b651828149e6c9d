"""On the node: leaves to stderr and the exit code only what the rule itself did.

Snakemake's report quotes the rule's source, ends alike for every failure and exits 1, which would mislead a diagnosis.
"""

import logging
import subprocess
import sys
import traceback

from snakemake.exceptions import RuleException, SpawnedJobError


class FirstError(logging.Filter):
    """On Snakemake's logger, it sends the report to stdout and keeps the first exception that is reported."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger
        self._error: BaseException | None = None
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        for handler in self._logger.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
                handler.setStream(sys.stdout)
        if record.levelno >= logging.ERROR and self._error is None:
            self._error = sys.exception()
        return True

    def tell(self) -> int:
        """Prints the rule's own error, and returns the code to exit with."""
        error = self._error
        if (
            error and type(error) in (RuleException, SpawnedJobError) and error.__context__
        ):  # wrappers of the rule's error
            error = error.__context__
        if isinstance(error, subprocess.CalledProcessError):  # the command has printed its own error
            return (error.returncode if error.returncode > 0 else 128 - error.returncode) % 256 or 1
        if error and type(error).__module__.startswith("snakemake"):
            print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        elif error:  # its frames have the lines of the translated Snakefile; the report has the true ones
            traceback.print_exception(error, limit=0, chain=False)
        return 1
