"""From a file to a JobConf, with a problem noted for each part that cannot be read."""

import re
from collections.abc import Mapping
from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.galaxy.detection import has_sections, is_xml
from asyncrunner.config.galaxy.entries import is_true, read_env_entry, read_resubmit
from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.config.yaml_file import read_yaml
from asyncrunner.galaxy.job_conf.contents import Environment, JobConf, Runner, ToolMapping
from asyncrunner.galaxy.job_conf.xml_form import read_as_yaml
from asyncrunner.model.errors import InputError, under

_NO_PARAMS = ("id", "tags", "runner", "shell", "env", "resubmit", "params", "metrics")
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)|(?:^|[ \t])#[^\n]*", re.S | re.M)
_JINJA = re.compile(r"\{%[-+ ]|\{\{ |(?<!\$)\{\{\w+\}\}")
_mapping = fields.map_of(fields.anything)
_list = fields.list_of(fields.anything)


def read_job_conf(file: TextFile) -> JobConf:
    """Raises InputError if nothing can be made of it."""
    text = file.read()
    if not text.strip():
        raise file.error("it is empty; give Galaxy's job_conf", 1)
    uncommented = _COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    if match := _JINJA.search(uncommented):
        problem = "this is a Jinja template; give the rendered file, as it is on Galaxy's server"
        raise file.error(problem, uncommented.count("\n", 0, match.start()) + 1)
    conf = JobConf(file=file, is_xml=is_xml(text))
    with file.locating():
        value = read_as_yaml(file) if conf.is_xml else read_yaml(file)
        if not has_sections(value):
            raise InputError("this is no job_conf, as it has neither `runners` nor `execution`; give Galaxy's own file")
        _read_runners(conf, value)
        execution = _optional(value, "execution", _mapping, {})
        with under("execution"):
            conf.default = _optional(execution, "default", fields.text)
            listed = _optional(execution, "environments", lambda v: v if isinstance(v, list) else _mapping(v), {})
        tools, limits = (_optional(value, key, _list, []) for key in ("tools", "limits"))
    for key, item in enumerate(listed) if isinstance(listed, list) else listed.items():
        keys = ("execution", "environments", key)
        with conf.noting(keys, f"destination {key!r}" if isinstance(key, str) else "a destination"):
            _read_environment(conf, keys, _mapping(item))
    for position, item in enumerate(tools):
        with conf.noting(("tools", position), "a tool"):
            _read_tool(conf, ("tools", position), _mapping(item))
    for position, item in enumerate(limits):
        with conf.noting(("limits", position), "a limit"):
            conf.limits.append(_required(_mapping(item), "type"))
    return conf


def _optional(given: Mapping[str, Any], key: str, reader: fields.Reader[Any], default: Any = None) -> Any:
    with under(key):
        return default if fields.is_absent(given.get(key)) or given[key] == "" else reader(given[key])


def _required(given: Mapping[str, Any], key: str) -> str:
    name = _optional(given, key, fields.name)
    if name is None:
        raise InputError(f"`{key}` is missing; add it")
    return str(name)


def _read_runners(conf: JobConf, value: Mapping[str, Any]) -> None:
    dynamic = {}
    for name, item in _optional(value, "runners", _mapping, {}).items():
        with conf.noting(("runners", name), f"runner {name!r}"):
            params = {} if fields.is_absent(item) else fields.map_of(fields.typed)(item)
            if name == "dynamic":
                dynamic = params
            elif _optional(params, "enabled", is_true, True):
                conf.runners[name] = Runner(_required(params, "load"), params)
    dynamic = _optional(value, "dynamic", _mapping, dynamic)
    conf.rules_module = _optional(dynamic, "rules_module", fields.name, conf.rules_module)


def _read_environment(conf: JobConf, keys: Keys, given: dict[str, Any]) -> None:
    name = keys[-1] if isinstance(keys[-1], str) else _required(given, "id")
    flat = {key: item for key, item in given.items() if key not in _NO_PARAMS}
    nested = _optional(given, "params", fields.map_of(fields.typed))
    params = fields.typed(flat) if nested is None else nested
    if not _optional(params, "enabled", is_true, True):
        return
    params.pop("enabled", None)
    tags = _optional(given, "tags", fields.list_of(fields.name), [])
    env, rules = (_optional(given, key, _list, []) for key in ("env", "resubmit"))
    each = Environment(id=name, keys=keys, runner=_required(given, "runner"), tags=tags, params=params)
    for key in flat if nested is not None else ():
        conf.note("warning", (*keys, key), f"{each.subject}: Galaxy ignores {key!r} beside `params`; move it there")
    if tags and not isinstance(given["tags"], list):
        conf.note("warning", (*keys, "tags"), f"{each.subject}: Galaxy takes each letter for a tag; write a list")
    if earlier := conf.environments.get(name):
        line = conf.file.line_of(earlier.keys)
        conf.note("warning", keys, f"{each.subject}: it replaces the one on line {line}; rename or remove one")
    conf.environments[name] = each
    for position, item in enumerate(env):
        with conf.noting((*keys, "env", position), f"{each.subject}, env"):
            each.env.append(read_env_entry(item))
    for position, item in enumerate(rules):
        with conf.noting((*keys, "resubmit", position), f"{each.subject}, rule {position + 1}"):
            each.rules[position] = read_resubmit(item)


def _read_tool(conf: JobConf, keys: Keys, given: dict[str, Any]) -> None:
    is_class = "class" in given and "id" not in given
    name = _required(given, "class" if is_class else "id")
    target, misspelt = (_optional(given, key, fields.name) for key in ("environment", "destination"))
    if conf.is_xml and misspelt and not target:
        conf.note("warning", keys, f"tool {name!r}: in XML, Galaxy ignores `environment`; write `destination`")
    conf.tools.append(ToolMapping(keys=keys, name=name, is_class=is_class, target=target or misspelt))
