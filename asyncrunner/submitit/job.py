"""A submitit Job whose state is that of ours, over all its attempts."""

import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from submitit.core import core, utils

from asyncrunner import JobRecord, UnknownJob
from asyncrunner.handover.place import Place
from asyncrunner.model.log_files import kept_log
from asyncrunner.model.state import ENDED_STATES
from asyncrunner.submitit.following import Following, Whereabouts, following
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.follower import failure_in_words, has_own_error

# Programs that use submitit compare with Slurm's words.
_STATES = {"running": "RUNNING", "succeeded": "COMPLETED", "failed": "FAILED", "cancelled": "CANCELLED"}
_FAILURES = {"memory": "OUT_OF_MEMORY", "walltime": "TIMEOUT", "node_failure": "NODE_FAIL"}


class AsyncrunnerJob(core.Job[core.R]):
    def record(self) -> JobRecord:
        """The job as asyncrunner has it, with its attempts."""
        if (record := loop.run(self._following.record_of(self.job_id))) is None:
            raise UnknownJob(self.job_id)
        return record

    def done(self, force_check: bool = False) -> bool:
        """Goes by the job's state and not by the result file, which an attempt that is retried also writes."""
        return self._following.state_of(self.job_id) in ENDED_STATES

    @property
    def state(self) -> str:
        state = self._following.state_of(self.job_id)
        if state == "failed" and (attempts := self.record().attempts):
            return _FAILURES.get(attempts[-1].cause or "", "FAILED")
        return _STATES.get(state, "PENDING")

    def get_info(self, mode: str = "force") -> dict[str, str]:
        nodes = [attempt.node or "" for attempt in self.record().attempts[-1:]]
        return {"JobID": self.job_id, "State": self.state, "NodeList": "".join(nodes)}

    def cancel(self, check: bool = True) -> None:
        loop.run(self._following.cancel(self.job_id, timeout=60 if check else 1))

    def cancel_at_deletion(self, value: bool = True) -> Self:
        if value:
            _to_cancel_at_exit[self.job_id] = self._following
        else:
            _to_cancel_at_exit.pop(self.job_id, None)
        self._cancel_at_deletion = value
        return self

    def __del__(self) -> None:
        """It does not wait, since the garbage collector may run on the event loop's thread."""
        if self._cancel_at_deletion and self.job_id in _to_cancel_at_exit:
            cancelling = loop.start(self._following.cancel(job_id := self.job_id, timeout=1))
            cancelling.add_done_callback(lambda done: done.exception() or _to_cancel_at_exit.pop(job_id, None))

    def _register_in_watcher(self) -> None:
        pass

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        record, result = self.record(), self.paths.result_pickle
        self._fetch_result(is_due=record.state == "succeeded")
        if record.state == "succeeded":
            return super()._get_outcome_and_result()
        diagnosis = failure_in_words(record, Place.from_here(self._whereabouts.state))
        if record.attempts and record.attempts[-1].started_at and result.exists():  # else it is an earlier attempt's
            outcome, trace = utils.pickle_load(result)
            if outcome == "error" and has_own_error(record):
                return outcome, f"{trace}\n{diagnosis}"
            if outcome == "error":  # as when `checkpoint` has raised
                diagnosis += f"\nAs it was being stopped, it raised this:\n{trace}"
        raise utils.UncompletedJobError(diagnosis)

    def _get_logs_string(self, name: str) -> str | None:
        """The logs of all attempts, joined, as submitit appends those of a requeued job."""
        last: Path = getattr(self.paths, name)
        paths = [*(Path(kept_log(str(last), attempt.number)) for attempt in self.record().attempts), last]
        self._fetch(paths)
        texts = []
        for path in paths:
            with suppress(FileNotFoundError):  # the next attempt may rename it at any moment
                texts.append(path.read_text(errors="replace"))
        return "".join(texts) if texts else None

    def _fetch_result(self, is_due: bool) -> None:
        if not self._whereabouts.remote_folder:
            return
        result, give_up_at = self.paths.result_pickle, time.monotonic() + is_due * self._results_timeout_s
        self._fetch([result])
        while not result.exists() and time.monotonic() < give_up_at:  # a network file system may hide it
            time.sleep(1)
            self._fetch([result])
        if result.exists() and is_due:
            loop.run(self._following.remove(self._whereabouts, [result, self.paths.submitted_pickle]))

    def _fetch(self, paths: list[Path]) -> None:
        if self._whereabouts.remote_folder:
            loop.run(self._following.fetch(self._whereabouts, paths))

    @cached_property
    def _whereabouts(self) -> Whereabouts:
        return Whereabouts.load(self.paths._folder, self.job_id.partition("_")[0])

    @property
    def _following(self) -> Following:
        return following(self._whereabouts)


def _cancel_at_exit() -> None:
    """By the time that the last jobs are deleted, the event loop's thread has stopped."""
    while _to_cancel_at_exit:
        job_id, jobs = _to_cancel_at_exit.popitem()
        loop.run(jobs.cancel(job_id, timeout=1))


_to_cancel_at_exit: dict[str, Following] = {}
loop.at_exit(_cancel_at_exit)
os.register_at_fork(after_in_child=_to_cancel_at_exit.clear)
