"""Run batch jobs, find out why they failed, and resubmit them with more of what ran out.

The names below are the public API. The modules behind them may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrunner.api.check import check_config
    from asyncrunner.api.dry_run import dry_run
    from asyncrunner.api.migrate import migrate
    from asyncrunner.api.runner import Runner
    from asyncrunner.api.state_folder import StateFolder
    from asyncrunner.config.config import Config
    from asyncrunner.config.jobs_file import load_jobs
    from asyncrunner.diagnosis.scanner import Finding, scan_file
    from asyncrunner.engine.adoption import diagnose
    from asyncrunner.galaxy.job_conf.importing import import_job_conf
    from asyncrunner.model.errors import (
        AsyncrunnerError,
        InputError,
        NotReady,
        Refused,
        StateError,
        Unavailable,
        UnknownJob,
    )
    from asyncrunner.model.outcome import Decision, Evidence
    from asyncrunner.model.records import (
        AttemptRecord,
        BackendHealth,
        ConfigReport,
        Event,
        FailureCount,
        JobPage,
        JobRecord,
        Problem,
        ToolReport,
    )
    from asyncrunner.model.resources import Resources
    from asyncrunner.model.spec import Destination, Job, Rule
    from asyncrunner.sidecar.client import Client

__all__ = [
    "AsyncrunnerError",
    "AttemptRecord",
    "BackendHealth",
    "Client",
    "Config",
    "ConfigReport",
    "Decision",
    "Destination",
    "Event",
    "Evidence",
    "FailureCount",
    "Finding",
    "InputError",
    "Job",
    "JobPage",
    "JobRecord",
    "NotReady",
    "Problem",
    "Refused",
    "Resources",
    "Rule",
    "Runner",
    "StateError",
    "StateFolder",
    "ToolReport",
    "Unavailable",
    "UnknownJob",
    "check_config",
    "diagnose",
    "dry_run",
    "import_job_conf",
    "load_jobs",
    "migrate",
    "scan_file",
]

# Imported on first use, so that `asyncrunner scan` does not wait for a database library.
_HOMES = {
    "config.config": ("Config",),
    "galaxy.job_conf.importing": ("import_job_conf",),
    "config.jobs_file": ("load_jobs",),
    "diagnosis.scanner": ("Finding", "scan_file"),
    "engine.adoption": ("diagnose",),
    "api.check": ("check_config",),
    "api.migrate": ("migrate",),
    "api.dry_run": ("dry_run",),
    "api.runner": ("Runner",),
    "api.state_folder": ("StateFolder",),
    "model.errors": (
        "AsyncrunnerError",
        "InputError",
        "NotReady",
        "Refused",
        "StateError",
        "Unavailable",
        "UnknownJob",
    ),
    "model.outcome": ("Decision", "Evidence"),
    "model.records": (
        "AttemptRecord",
        "BackendHealth",
        "ConfigReport",
        "Event",
        "FailureCount",
        "JobPage",
        "JobRecord",
        "Problem",
        "ToolReport",
    ),
    "model.resources": ("Resources",),
    "model.spec": ("Destination", "Job", "Rule"),
    "sidecar.client": ("Client",),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
