"""What `submitit.JobEnvironment()` is on a node, and when a callable is told to checkpoint."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from submitit.core.job_environment import SignalHandler
from submitit.core.utils import DelayedSubmission, JobPaths
from submitit.slurm.slurm import SlurmJobEnvironment

STARTED_AT, SIGNAL_DELAY = "ASYNCRUNNER_SUBMITIT_STARTED_AT", "ASYNCRUNNER_SUBMITIT_SIGNAL_DELAY_S"
_CHECKPOINT_MESSAGE = "asyncrunner: checkpointed before the time limit"  # the catalogue of messages knows it
_EXIT_CODE = 85  # model.outcome.CHECKPOINTED, not imported since every program that uses submitit loads this file


class AsyncrunnerJobEnvironment(SlurmJobEnvironment):
    """Ranks and hosts are Slurm's, where there are any. The job's id is its name, which outlasts its attempts."""

    @property
    def raw_job_id(self) -> str:
        return os.environ["ASYNCRUNNER_JOB"]

    @property
    def array_job_id(self) -> str | None:
        return self.raw_job_id.rpartition("_")[0] or None

    @property
    def array_task_id(self) -> str | None:
        return self.raw_job_id.partition("_")[2] or None

    def _handle_signals(self, paths: JobPaths, submission: DelayedSubmission) -> None:
        """A timer in this process sends the warning before the time limit, since only Slurm could send one itself."""
        if not is_checkpointable(submission):
            return
        handler = SignalHandler(self, paths, submission)

        def checkpoint_and_end(number: int) -> None:
            """Whether the job is resubmitted depends on why the scheduler sent SIGTERM."""
            with suppress(SystemExit):
                handler.checkpoint_and_exit(number)
            print("It has checkpointed and stopped, since it got SIGTERM.", file=sys.stderr)
            sys.exit(128 + number)

        signal.signal(signal.SIGTERM, self._only_once(checkpoint_and_end))
        signal.signal(self._usr_sig(), self._only_once(handler.checkpoint_and_try_requeue))
        if walltime := int(os.environ["ASYNCRUNNER_WALLTIME_S"] or 0):
            due = int(os.environ[STARTED_AT]) + walltime - min(int(os.environ[SIGNAL_DELAY]), walltime / 2)
            timer = threading.Timer(due - time.time(), signal.pthread_kill, (threading.get_ident(), self._usr_sig()))
            timer.daemon = True
            timer.start()

    def _only_once(self, handle: Callable[[int], None]) -> Callable[[int, FrameType | None], None]:
        """A second signal must not break into the checkpoint, and a forked worker must not write one."""
        process = os.getpid()

        def once(number: int, _frame: FrameType | None) -> None:
            if os.getpid() != process or (self.global_rank and number == signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            elif not self.global_rank:
                for each in (signal.SIGTERM, self._usr_sig()):
                    signal.signal(each, signal.SIG_IGN)
                handle(number)

        return once

    def _requeue(self, countdown: int) -> None:
        """Exits instead of requeueing: the job's rules resubmit it."""
        print(_CHECKPOINT_MESSAGE, file=sys.stderr)
        sys.exit(_EXIT_CODE)


def is_checkpointable(submission: DelayedSubmission) -> bool:
    return hasattr(submission.function, "checkpoint")
