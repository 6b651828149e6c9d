"""A Galaxy destination's `runner` and params, read as its stock runner for that scheduler would."""

from collections.abc import Mapping
from typing import Any

from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.backends.slurm.settings import SlurmSettings
from asyncrunner.config.galaxy import htcondor, kubernetes, slurm
from asyncrunner.config.galaxy.translation import Translation
from asyncrunner.model.settings import BackendSettings

TYPE_OF_RUNNER = {
    "local": "local",
    **dict.fromkeys(("slurm", "drmaa"), "slurm"),
    **dict.fromkeys(("condor", "htcondor"), "htcondor"),
    **dict.fromkeys(("k8s", "kubernetes"), "kubernetes"),
}


def translate(settings: BackendSettings, params: Mapping[str, Any]) -> Translation:
    """Raises InputError only for a value that is meant for the scheduler, and that the scheduler would refuse too."""
    # The CLI runner's `job_--exclusive` needs no value.
    given = {key: value for key, value in params.items() if value not in (None, "") or key.startswith("job_-")}
    match settings:
        case SlurmSettings():
            return slurm.translate(given)
        case HtcondorSettings():
            return htcondor.translate(given, settings.shared_filesystem)
        case KubernetesSettings():
            return kubernetes.translate(given)
    return Translation(left_out=dict.fromkeys(given, "a local backend has no options"))
