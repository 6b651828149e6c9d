"""What a state folder remembers of earlier commands: each job's config, and the shell in which each config was used.

A job that is resumed under the wrong config could start on the login node, so a config is never guessed.
"""

from bisect import bisect_right
from collections.abc import Container, Iterable

from msgspec import Struct

from asyncrunner import JobRecord, StateError
from asyncrunner.handover import state_files
from asyncrunner.handover.place import Place, each_job
from asyncrunner.handover.shell import Shell
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import CONFIGS, NO_CONFIG, NO_FILE, ConfigUse
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import LIVE_STATES, STATES, State


class NotRemembered(StateError):
    """No background runner can go on with the jobs unless the user says how."""


class _Kept(Struct):
    shells: dict[str, Shell] = {}  # by config, the latest last
    moved: dict[str, str] = {}  # the config of each job that has got another since it was first submitted


class EarlierRuns:
    """A snapshot, read when it is made. A config is given by its path, as in ConfigUse."""

    def __init__(self, files: StateFiles) -> None:
        self._files = files
        self._path = files.path / "resume.json"
        self._kept = state_files.read(self._path, _Kept) or _Kept()
        self._uses = [ConfigUse(NO_FILE), *(state_files.read(files.path / CONFIGS, list[ConfigUse]) or ())]
        self.latest = self._uses[-1]  # the live runner's, if there is one
        self.shells = self._kept.shells

    def remember(self, config: str, shell: Shell) -> None:
        if config != NO_FILE and self.shells.get(config) != shell:
            self.shells.pop(config, None)
            self.shells[config] = shell
            state_files.write(self._path, self._kept)

    async def move(self, jobs: JobSource, config: str, names: Container[str] | None = None) -> None:
        """From now on the jobs of these names, or else all that could run again, belong to this config."""
        states = [state for state in STATES if state != "succeeded"]
        if await self._are_all_recent(jobs, config, states):
            return
        moved = {
            job.name: config
            async for job in each_job(jobs, state=states)
            if (names is None or job.name in names) and self.config_of(job) != config
        }
        if moved:
            self._kept.moved |= moved
            state_files.write(self._path, self._kept)

    def config_of(self, job: JobRecord) -> str:
        use = self._uses[bisect_right(self._uses, job.submitted_at, key=lambda use: use.since) - 1]
        return self._kept.moved.get(job.name, use.path)

    async def configs_in_use(self, jobs: JobSource) -> set[str]:
        """The configs of the live jobs."""
        if await self._are_all_recent(jobs, self.latest.path, LIVE_STATES):
            return {self.latest.path} if await jobs.jobs(state=LIVE_STATES, limit=1) else set()
        return {self.config_of(job) async for job in each_job(jobs, state=LIVE_STATES)}

    async def config_to_resume(self, jobs: JobSource) -> str | None:
        """None if no job is live. Raises NotRemembered."""
        configs = await self.configs_in_use(jobs)
        if len(configs) > 1:
            cause = f"were submitted under different configs ({', '.join(map(in_words, sorted(configs)))})"
        elif configs - self.shells.keys():
            cause = "come from `serve`, a program or an earlier release, so their config is not remembered"
        else:
            return next(iter(configs), None)
        line = Place(self._files.state).command_line("resume")
        raise NotRemembered(
            f"the unfinished jobs in {self._files.path} {cause}; "
            f"start them as they were started before, or name their config: {line} --config FILE"
        )

    async def _are_all_recent(self, jobs: JobSource, config: str, states: Iterable[State]) -> bool:
        """Whether all such jobs were submitted under the latest config. That is usual, and saves reading every job."""
        if config != self.latest.path or set(self._kept.moved.values()) - {config}:
            return False
        return all(job.submitted_at >= self.latest.since for job in await jobs.jobs(state=states, limit=1))


def in_words(config: str) -> str:
    return {NO_CONFIG: "no config", NO_FILE: "an unknown config"}.get(config, config)
