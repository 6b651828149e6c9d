"""The runner plug-in, `asyncrunner.galaxy.runner:SidecarRunner`. It alone needs Galaxy installed."""

import asyncio
import logging
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from galaxy import model
from galaxy.jobs.runners import AsynchronousJobRunner, AsynchronousJobState
from galaxy.tool_util.output_checker import DETECTED_JOB_STATE
from galaxy.util import asbool

from asyncrunner.galaxy import handover
from asyncrunner.galaxy.follower import End, Follower
from asyncrunner.galaxy.handover import Files, Verdict
from asyncrunner.model.errors import AsyncrunnerError, InputError
from asyncrunner.model.records import JobRecord
from asyncrunner.sidecar.client import Client

log = logging.getLogger("galaxy.jobs.runners.asyncrunner")  # where Galaxy's log settings reach it

_TEXT_SETTINGS = ("state", "url", "token_file", "ca_file", "backend", "instance")
_RULES_PARAM = "__asyncrunner_resubmit"
_LATE_FILE_S = 60  # NFS may go on denying a new file for this long
_GIVEN_UP = ("deleting", "deleted", "stop", "stopped")


class _Job(AsynchronousJobState):  # type: ignore[misc]
    """Galaxy's state of one job, with the job that the sidecar is given for it and how that ended."""

    def __init__(self, wrapper: Any, name: str, settings: Any) -> None:
        folder = os.path.abspath(wrapper.working_directory)
        # By name, since Galaxy 26 has changed their order.
        super().__init__(job_wrapper=wrapper, job_destination=wrapper.job_destination, files_dir=folder, job_id=name)
        self.files = Files(
            folder, self.job_file, os.path.abspath(self.exit_code_file), self.output_file, self.error_file
        )
        stored = wrapper.get_job()
        params = {key: value for key, value in self.job_destination.params.items() if key != _RULES_PARAM}
        destination = handover.destination_for(self.job_destination.id, params, settings.backend, settings.reruns)
        user = None if stored.user_id is None else str(stored.user_id)
        self.spec = handover.job_for(name, stored.tool_id, user, destination, self.files)
        self.has_started = False
        self.over_limit: Verdict | None = None  # set if it broke one of Galaxy's own limits
        self.end: End | None = None
        self.ended_at = 0.0

    @property
    def has_exit_code(self) -> bool:
        with suppress(OSError, ValueError):
            return int(Path(self.files.exit_code).read_text()) >= 0
        return False


class SidecarRunner(AsynchronousJobRunner):  # type: ignore[misc]
    """Runs Galaxy's jobs through a sidecar. Only the monitor thread calls it, so an outage blocks nothing else."""

    runner_name = "SidecarRunner"

    def __init__(self, app: Any, nworkers: int, **settings: Any) -> None:
        specs: dict[str, Any] = {name: {"map": str, "default": None} for name in _TEXT_SETTINGS}
        specs["reruns"] = {"map": int, "valid": lambda n: int(n) >= 0, "default": 3}
        super().__init__(app, nworkers, runner_param_specs=specs, **settings)
        state, url, token_file, ca_file, _, instance = (self.runner_params[name] for name in _TEXT_SETTINGS)
        if bool(state) == bool(url):
            raise InputError("the asyncrunner runner needs either `state`, the sidecar's state folder, or its `url`")
        token = Path(token_file).read_text() if token_file else None
        self._client = Client(url, state or "", token=token, ca_file=ca_file, patience=0)
        self._prefix = f"galaxy-{instance or app.security.encode_id(0, kind='asyncrunner')[:8]}-"
        self._follower = Follower(self._client, self._prefix)
        self._jobs: dict[str, _Job] = {}
        self._ended: list[_Job] = []
        self._to_cancel: deque[str] = deque()
        self._problem: str | None = None
        self._loop = asyncio.Runner()

    def queue_job(self, wrapper: Any) -> None:
        if not self.prepare_job(wrapper, include_metadata=_embeds_metadata(wrapper)):
            return
        stored = wrapper.get_job()
        attempt = 1 + sum(each.state == model.Job.states.RESUBMITTED for each in stored.state_history)
        job = _Job(wrapper, f"{self._prefix}{wrapper.get_id_tag()}-{attempt}", self.runner_params)
        script = self.get_job_file(wrapper, exit_code_path=job.files.exit_code, shell=wrapper.shell)
        self.write_executable_script(job.job_file, handover.fit_for_arrays(script), job_io=wrapper.job_io)
        # Galaxy forgets the rules of a destination that a function built, such as TPV's, when it restarts.
        stored.destination_params = (stored.destination_params or {}) | {_RULES_PARAM: job.job_destination.resubmit}
        wrapper.set_external_id(job.job_id, stored)  # first, so that after a crash the same name is submitted
        self.monitor_job(job)

    def recover(self, stored: Any, wrapper: Any) -> None:
        name = stored.job_runner_external_id
        if name is None:
            self.put(wrapper)
            return
        job, destination = _Job(wrapper, name, self.runner_params), wrapper.job_destination
        destination.resubmit = destination.resubmit or destination.params.get(_RULES_PARAM, [])
        job.running = stored.state != model.Job.states.QUEUED
        job.has_started = job.running or os.path.exists(job.files.stdout)
        self.monitor_job(job)

    def stop_job(self, wrapper: Any) -> None:
        if name := wrapper.get_job().job_runner_external_id:
            self._to_cancel.append(name)

    # In the monitor thread

    def monitor(self) -> None:
        with self._loop:
            self._loop.run(self._client.__aenter__())
            try:
                super().monitor()
            finally:
                self._loop.run(self._client.__aexit__())

    def check_watched_items(self) -> None:
        follower = self._follower
        while self.watched:
            self._guarded(self._start_following, self.watched.pop(0))
        while self._to_cancel:
            follower.cancel(self._to_cancel.popleft())
        self._talk_to_sidecar()
        while follower.started:
            job = self._jobs.get(follower.started.pop())
            if job and not job.running:
                self._guarded(self._note_start, job)
        while follower.ended:
            name, end = follower.ended.popitem()
            if job := self._jobs.pop(name, None):
                job.end, job.ended_at = end, time.monotonic()
                self._ended.append(job)
        self._ended = [job for job in self._ended if not self._hand_to_worker(job)]
        self._cancel_the_deleted()
        for job in [job for job in self._jobs.values() if job.running and not (job.over_limit or self._problem)]:
            self._guarded(self._check_running, job)

    def _talk_to_sidecar(self) -> None:
        try:
            self._loop.run(self._follower.turn())
        except AsyncrunnerError as error:
            if str(error) != self._problem:
                log.warning("%s. Jobs wait for it", error)
            self._problem = str(error)
        else:
            if self._problem:
                log.warning("The sidecar answers again")
            self._problem = None

    def _guarded(self, action: Any, job: _Job) -> None:
        """One job's trouble must not stop the turn of the others."""
        try:
            action(job)
        except Exception:
            log.exception("(%s) %s failed", job.job_id, action.__name__)

    def _start_following(self, job: _Job) -> None:
        self._jobs[job.job_id] = job
        if job.has_started:
            self._follower.follow(job.job_id)
        else:
            self._follower.submit(job.spec)
        if job.job_wrapper.get_state() in _GIVEN_UP:  # too early for `stop_job` to find its name, or before a restart
            self._follower.cancel(job.job_id)

    def _note_start(self, job: _Job) -> None:
        job.running = True
        if job.job_wrapper.get_state() == model.Job.states.QUEUED:
            job.job_wrapper.change_state(model.Job.states.RUNNING)

    def _check_running(self, job: _Job) -> None:
        job.job_wrapper.check_for_entry_points()
        if job.check_limits():  # it is failed only once it is gone, or a resubmission could run beside it
            job.over_limit = Verdict(job.runner_state, job.fail_message)
            self._follower.cancel(job.job_id)

    def _hand_to_worker(self, job: _Job) -> bool:
        """False while the file with its exit code may still appear."""
        assert job.end
        if (
            handover.should_have_exit_code(job.end)
            and not job.has_exit_code
            and time.monotonic() - job.ended_at < _LATE_FILE_S
        ):
            return False
        self.work_queue.put((self._conclude, job))
        return True

    def _cancel_the_deleted(self) -> None:
        """Cancels the jobs whose cancellation had not reached the sidecar when Galaxy last stopped."""
        while self._follower.unfollowed:
            name = self._follower.unfollowed.pop()
            number = name.removeprefix(self._prefix).partition("-")[0]
            if number.isdecimal():
                stored = self.sa_session.get(model.Job, int(number))
                if stored and stored.job_runner_external_id == name and stored.state in (*_GIVEN_UP, "error"):
                    self._follower.cancel(name)

    # In a worker thread

    def _conclude(self, job: _Job) -> None:
        assert job.end
        wrapper, state = job.job_wrapper, job.job_wrapper.get_state()
        job.stop_job = False
        if state in (model.Job.states.DELETING, model.Job.states.DELETED):
            if wrapper.cleanup_job in ("always", "onsuccess"):
                wrapper.cleanup()
            return
        if state in model.Job.terminal_states:
            return
        was_cut_short = isinstance(job.end, JobRecord) and job.end.state == "cancelled"
        verdict = (was_cut_short and job.over_limit) or handover.verdict_on(job.end, job.has_exit_code)
        streams = {"stdout": self._read(job.files.tool_stdout), "stderr": self._read(job.files.tool_stderr)}
        is_stopped = state in _GIVEN_UP  # as an interactive tool is, by its user: its outputs are kept
        if verdict and not is_stopped and (verdict.is_final or self._fails_its_checks(job, streams)):
            job.runner_state, job.fail_message = verdict.runner_state, verdict.message
            self.fail_job(job, full_status=streams)
            return
        for path in (job.files.stdout, job.files.stderr):  # a Pod has neither
            with suppress(OSError):
                Path(path).touch()
        if not _embeds_metadata(wrapper):
            self._handle_metadata_externally(wrapper, resolve_requirements=True)
        self.finish_job(job)

    def _fails_its_checks(self, job: _Job, streams: dict[str, str]) -> bool:
        wrapper = job.job_wrapper
        found = wrapper.check_tool_output(*streams.values(), tool_exit_code=job.read_exit_code(), job=wrapper.get_job())
        return bool(found != DETECTED_JOB_STATE.OK)

    def _read(self, path: str) -> str:
        with suppress(OSError), open(path, "rb") as file:
            return str(self._job_io_for_db(file))
        return ""


def _embeds_metadata(wrapper: Any) -> bool:
    return bool(asbool(wrapper.job_destination.params.get("embed_metadata_in_job", True)))
