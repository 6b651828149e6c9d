"""The params of Galaxy's HTCondor runners, which write every one into the submit file."""

import re
from typing import Any

from asyncrunner.backends.htcondor.params import command_text, read_params
from asyncrunner.config.galaxy.translation import Translation, seconds_of
from asyncrunner.model.errors import InputError, under

_AMOUNT = re.compile(r"request_?(memory|disk|cpus|gpus)")
_PLAIN = re.compile(r"[0-9.]+\s*[a-z]*", re.I)
_GALAXYS_OWN = re.compile(
    r"(docker_(?!image$|network_type$|pull_policy$|override_entrypoint$)|singularity_|htcondor_|tpv_|metadata_|__).*"
    r"|container(_override|_resolvers.*|_monitor.*)?|require_container|tmp_dir|enabled|metrics|max_held_count"
    r"|embed_metadata_in_job|outputs_to_working_directory|use_metadata_binary|scaling_factor"
)


def translate(params: dict[str, Any], shared_filesystem: bool) -> Translation:
    result = Translation()
    macros = set(re.findall(r"\$\((\w+)", str(list(params.values())).lower()))
    for key, value in params.items():
        # The prefix is Pulsar's. An attribute's name keeps its case, as HTCondor does not mind.
        name = key if key.startswith("+") else key.lower().removeprefix("submit_")
        with under(key):
            if name == "request_walltime":
                result.params |= _walltime(command_text(value))
            elif amount := _AMOUNT.fullmatch(name):
                _add_amount(result, f"request_{amount[1]}", command_text(value))
            elif _GALAXYS_OWN.fullmatch(name) and name not in macros:
                result.left_out[key] = "it is for Galaxy, and means nothing to HTCondor"
            else:
                try:
                    options = read_params({name: value}, shared_filesystem).options
                except InputError as error:
                    result.left_out[key] = error.problem
                else:
                    result.params |= options or {name: value}
    return result


def _walltime(text: str) -> dict[str, int]:
    seconds = seconds_of(text, bare_unit=1)
    if seconds is None:
        raise InputError(f"{text!r} is not a time; write seconds, or as in 2:00:00 or 1-12:00:00")
    return {"allowed_job_duration": seconds} if seconds else {}


def _add_amount(result: Translation, name: str, text: str) -> None:
    text = re.sub(r"^([0-9]+)\.0*$", r"\1", text)  # TPV renders cores as 4.0
    if text == "0" or not _PLAIN.fullmatch(text):
        result.expressions[name] = text
        return
    try:
        read_params({name: text})
    except InputError as error:
        raise InputError(error.problem) from None
    result.params[name] = text
