"""Telling a job_conf from a config, since one is easily given for the other."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from asyncrunner.config.text_file import TextFile
from asyncrunner.config.yaml_file import read_yaml
from asyncrunner.model.errors import InputError


def is_job_conf(file: TextFile) -> bool:
    """By its content. One that is broken, or a template, is still one."""
    with suppress(InputError):
        text = file.read()
        if is_xml(text) or file.name.endswith(".xml") or re.search(r"^(runners|execution):|^<job_conf", text, re.M):
            return True
        return ("runners" in text or "execution" in text) and has_sections(read_yaml(TextFile(file.name, text)))
    return False


def is_xml(text: str) -> bool:
    return bool(re.match(r"\s*<(?!<)", text))


def has_sections(value: Any) -> bool:
    return isinstance(value, Mapping) and ("runners" in value or "execution" in value)
