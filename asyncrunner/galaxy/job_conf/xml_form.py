"""An XML job_conf in the shape of a YAML one, so that one reader serves both."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.galaxy.job_conf.macros import expand_macros
from asyncrunner.galaxy.job_conf.xml_file import Element, read_xml

# Each form ignores the other's word for a target, so the two change places.
_TARGETS = {"destination": "environment", "environment": "destination"}
_ENV = {"id": "name", "exec": "execute"}


def read_as_yaml(file: TextFile) -> dict[str, Any]:
    """Also notes each key's line in `file.lines`."""
    root = read_xml(file)
    if root.tag != "job_conf" and not any(root.all("destinations")):
        raise file.error(f"this is no job_conf: it starts with <{root.tag}>, and not <job_conf>", root.line)
    root = expand_macros(file, root)

    def listed(elements: Iterable[Element], keys: Keys, read: Callable[[Element, Keys], Any]) -> list[Any]:
        items: list[Any] = []
        for position, element in enumerate(elements):
            file.lines[(*keys, position)] = element.line
            items.append(read(element, (*keys, position)))
        return items

    def params(parent: Element, keys: Keys) -> dict[str, str]:
        found = {}
        for param in parent.all("param"):
            key = param.attributes.get("id", "")
            file.lines[(*keys, "params", key)] = param.line
            found[key] = os.environ.get(param.attributes.get("from_environ", ""), param.text).strip()
        return found

    def destination(element: Element, keys: Keys) -> dict[str, Any]:
        return {
            **{key: element.attributes.get(key) for key in ("id", "runner", "shell")},
            "tags": [tag.strip() for tag in element.attributes.get("tags", "").split(",") if tag.strip()],
            "params": params(element, keys),
            "env": listed(element.all("env"), (*keys, "env"), lambda e, _: _renamed(e, _ENV) | {"value": e.text}),
            "resubmit": listed(element.all("resubmit"), (*keys, "resubmit"), lambda e, _: _renamed(e, _TARGETS)),
        }

    runners = {}
    for plugin in root.all("plugins", "plugin"):
        name = plugin.attributes.get("id", "")
        file.lines["runners", name] = plugin.line
        own = {key: value for key, value in plugin.attributes.items() if key in ("load", "workers")}
        runners[name] = params(plugin, ("runners", name)) | own
    section = next(root.all("destinations"), Element("", {}, root.line))
    file.lines["execution",] = section.line
    default = os.environ.get(section.attributes.get("default_from_environ", ""), section.attributes.get("default"))
    environments = listed(section.all("destination"), ("execution", "environments"), destination)
    return {
        "runners": runners,
        "execution": {"default": default, "environments": environments},
        "tools": listed(root.all("tools", "tool"), ("tools",), lambda e, _: _renamed(e, _TARGETS)),
        "limits": listed(root.all("limits", "limit"), ("limits",), lambda e, _: e.attributes | {"value": e.text}),
    }


def _renamed(element: Element, names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in element.attributes.items()}
