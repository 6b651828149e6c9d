"""The destination params of Galaxy's Kubernetes runner."""

import re
from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.galaxy.translation import NOT_FOR_THE_SCHEDULER, Translation
from asyncrunner.config.text_file import TextFile
from asyncrunner.model.errors import InputError, under

_IDS = {
    "k8s_run_as_user_id": "runAsUser",
    "k8s_run_as_group_id": "runAsGroup",
    "k8s_fs_group_id": "fsGroup",
    "k8s_supplemental_group_id": "supplementalGroups",
}
_PLAIN = {"k8s_pod_priority_class": "priorityClassName", "k8s_pull_policy": "imagePullPolicy"}
OF_THE_RUNNER = (*_IDS, *_PLAIN, "k8s_affinity", "k8s_node_selector", "k8s_extra_job_envs", "k8s_walltime_limit")
_IMAGE_PARTS = tuple(f"docker_{part}_override" for part in ("repo", "owner", "image", "tag"))
_IMAGES = ("docker_container_id_override", "docker_default_container_id")


def translate(params: dict[str, Any]) -> Translation:
    from asyncrunner.backends.kubernetes.params import read_params  # which loads Kubernetes' library

    result, rest = Translation(), dict(params)
    if image := _take_image(rest):
        result.params["image"] = image
    for key, value in rest.items():
        with under(key):
            _add(result, key, value)
    if {"requests_memory", "limits_memory"} <= params.keys():
        amounts = result.params["resources"]
        if amounts["requests"]["memory"] != amounts["limits"]["memory"]:
            result.left_out["requests_memory"] = "a job requests as much memory as its limit"
    read_params(result.params)
    return result


def _add(result: Translation, key: str, value: Any) -> None:
    params = result.params
    if match := re.fullmatch(r"(requests|limits)_(memory|cpu)", key):
        amount = _memory(value) if match[2] == "memory" else fields.text(value).strip()
        params.setdefault("resources", {}).setdefault(match[1], {})[match[2]] = amount
    elif key in ("k8s_affinity", "k8s_node_selector"):
        params["affinity" if key == "k8s_affinity" else "nodeSelector"] = _mapping(value)
    elif key == "k8s_extra_job_envs":
        params["env"] = [{"name": name, "value": text} for name, text in fields.environment(_mapping(value)).items()]
    elif key in _IDS and value in ("$uid", "$gid"):
        result.left_out[key] = f"{value} is that of Galaxy's own process; write the number"
    elif key in _IDS:
        number = fields.whole(least=0, most=2**31)(value)
        params.setdefault("securityContext", {})[_IDS[key]] = [number] if "supplemental" in key else number
    elif key in _PLAIN:
        params |= {} if value == "Default" else {_PLAIN[key]: fields.text(value)}
    elif key == "k8s_walltime_limit":
        params["activeDeadlineSeconds"] = fields.whole()(value)
    elif key == "max_pod_retries":
        result.left_out[key] = "Kubernetes' own restarts are off; add a rule under `resubmit`"
    else:
        result.left_out[key] = NOT_FOR_THE_SCHEDULER


def _memory(value: Any) -> str:
    """Galaxy takes a suffix in either case, so `500m` is 500M."""
    text = fields.text(value).strip()
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{0,18})?(?:e[0-9]{1,2})?) *(?:([kmgtp])(i?))?", text.lower())
    if not match:
        raise InputError(f"{text!r} is not an amount of memory; write it as in 4Gi, or 4G for 4,000,000,000 bytes")
    suffix = (match[2] or "").upper() + (match[3] or "")
    return match[1] + ("k" if suffix == "K" else suffix)


def _mapping(value: Any) -> dict[str, Any]:
    """Galaxy has these as YAML inside a string."""
    from asyncrunner.config.yaml_file import read_yaml

    try:
        return fields.map_of(fields.typed)(read_yaml(TextFile("", value)) or {} if isinstance(value, str) else value)
    except InputError as error:
        raise InputError(error.problem) from None


def _take_image(params: dict[str, Any]) -> str | None:
    if "docker_image_override" in params:
        *path, tag = (fields.text(params.pop(key, "")) for key in _IMAGE_PARTS)
        return "/".join(filter(None, path)) + (tag and f":{tag}")
    return next((fields.text(params.pop(key)) for key in _IMAGES if key in params), None)
