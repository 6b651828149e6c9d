"""The cure for an unknown key, which is often a scheduler's option, another word for ours, or out of place."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Literal

from asyncrunner.backends.registry import TYPES
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.model.errors import suggest
from asyncrunner.model.spec import Destination, Job, Rule

Section = Literal["config", "backend", "destination", "dynamic", "tool", "rule", "job"]

# Each of our keys, and what schedulers and other tools call it. The first that fits the place is meant.
_OTHER_WORDS = {
    "memory": "mem ram mem_mb memory_mb request_memory",
    "walltime": "time timelimit time_limit runtime wall_time walltime_s timeout",
    "cores": "cpu cpus ncpus threads cpus_per_task request_cpus",
    "disk": "tmp disk_mb request_disk",
    "gpus": "gpu request_gpus",
    "command": "cmd wrap executable arguments args",
    "name": "job_name",
    "cwd": "chdir workdir initialdir",
    "stdout": "output",
    "stderr": "error",
    "after": "dependency depends_on",
    "env": "environment",
    "setup": "module modules",
    "params": "options native_specification nativespecification",
    "resubmit": "retry retries max_retries requeue no_requeue rules",
    "condition": "if when",
    "times": "retries max_retries max_attempts",
    "multiply": "factor",
    "host": "hostname",
    "user": "username",
    "key": "identityfile identity_file",
}
# Schedulers' common options, and those that resemble a key of ours. For any other, the error lists our keys.
_OPTIONS = {
    "Slurm": "partition account qos constraint gres.* nodes nodelist exclude exclusive reservation licenses clusters? "
    "ntasks.* mem_.* gpus_per.* cpus_per.* cores_per.* core_spec mail_.* time_min comment nice begin deadline export",
    "HTCondor": r"requirements rank universe getenv accounting_group.* concurrency_limits transfer_.* \+.*",
    "Kubernetes": "image node_?selector tolerations affinity volumes volume_?mounts service_?account.*",
}
_TOP_KEYS = ("backends", "destinations", "default", "tools", "retention", "database")


def cure(key: str, known: Collection[str], section: Section | None) -> str:
    word = _plain(key)
    meanings = [word, *(ours for ours, words in _OTHER_WORDS.items() if word in words.split())]
    for ours in meanings:
        if ours in known:
            return f"did you mean {ours!r}?"
    if section is None or get_close_matches(word, known, cutoff=0.93):  # as `backend` is to `backends`
        return suggest(key, known)
    if scheduler := scheduler_with_option(key):
        return f"it is an option of {scheduler}, so {_under_params(key, section)}"
    for ours in meanings:
        if home := _home_of(ours, section):
            return f"{'it' if ours == word else f'that is called `{ours}`, and'} belongs {home}"
    if section == "config" and word in TYPES:
        return f"a scheduler is a backend, as in `backends: {{hpc: {{type: {word}}}}}`"
    usual = suggest(key, known)
    may_be_an_option = re.fullmatch(r"[a-z]\w*", word) and usual.startswith("use one of")
    if may_be_an_option and section in ("backend", "destination", "job"):
        return f"if it is the scheduler's option, {_under_params(key, section)}; otherwise {usual}"
    return usual


def scheduler_with_option(key: str) -> str | None:
    return next((name for name, words in _OPTIONS.items() if re.fullmatch(words.replace(" ", "|"), _plain(key))), None)


def _plain(key: str) -> str:
    return key.lstrip("-").lower().replace("-", "_")


def _under_params(key: str, section: Section) -> str:
    whose = {
        "destination": "",
        "job": "",
        "dynamic": " in the Destination that the resolver returns",
        "rule": " in another destination, which the rule names as its `destination`",
        "tool": " in a destination, which the tool names as its `destination`",
    }.get(section, " in a destination")
    return f"put it under `params`{whose}, as in `params: {{{key.lstrip('-')}: ...}}`"


def _home_of(key: str, section: Section) -> str | None:
    types = [name for name, kind in TYPES.items() if key in (*kind.__struct_fields__, "type")]
    backend = "in a backend" if len(types) == len(TYPES) else f"in a backend of type {' or '.join(types)}"
    destination = f"in a destination, as in `destinations: {{standard: {{{key}: ...}}}}`"
    if section in ("rule", "tool") and key not in ("limits", "max_attempts"):
        destination = f"in a destination, which the {section} names as its `destination`"
    homes = (
        (key in Destination.__struct_fields__ and key != "name", destination),
        (types, f"{backend}, under `backends`"),
        (key in SshSettings.__struct_fields__, f"under a backend's `ssh`, as in `ssh: {{{key}: ...}}`"),
        (key in ("multiply", "add"), f"under what a rule grows, as in `memory: {{{key}: ...}}`"),
        (key in Rule.__struct_fields__, f"in a rule, as in `resubmit: [{{{key}: ...}}]`"),
        (key in _TOP_KEYS, "at the top of the config"),
        (key in Job.__struct_fields__, "in each job, not in the config"),
    )
    home = next((home for fits, home in homes if fits), None)
    return f"in the config, {home}" if home and section == "job" and key not in _TOP_KEYS else home
