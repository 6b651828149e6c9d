"""A key that is declared is also read, and reaches the destination that is stored."""

import inspect

import pytest
from msgspec import Struct

from asyncrunner import Config, Destination, InputError, Rule
from asyncrunner.config import fields
from asyncrunner.config.config import routing_of
from tests.support.helpers import write

RULE = {
    "condition": "exit_code == 3",
    "action": "retry",
    "destination": "d",
    "handler": "other",
    "delay": "5s",
    "jitter": "10%",
    "times": 2,
    "memory": {"multiply": 2, "max": "8G"},
    "walltime": {"add": "1h"},
    "disk": {"add": "1G", "per_core": True},
}
DESTINATION = {
    "backend": "b",
    "cores": 2,
    "memory": "auto",
    "walltime": "1h",
    "disk": "1G",
    "gpus": 1,
    "limits": {"cores": 8},
    "params": {"partition": "main"},
    "galaxy_params": {"nativeSpecification": "--qos=long"},
    "env": {"A": "a"},
    "setup": ["true"],
    "resubmit": [RULE],
    "max_attempts": 3,
    "tolerate_oom": True,
    "pipefail": True,
    "markers": {"memory": ["table is full"]},
    "exit_codes": {"disk": [42]},
    "scan": ["run.log"],
    "auto": {"start": "2G"},
    "learn": False,
    "scouts": 2,
    "brake": {"share": "50%"},
    "bundle": {"cores": 4},
    "stall": "30m",
    "checkpoint": "USR1@2m",
}


def stored_key(**changes):
    config = Config(backends={name: {"type": "slurm"} for name in "ab"}, destinations={"d": DESTINATION | changes})
    return routing_of(config).destinations["d"].placement().key


def test_a_destination_is_stored_under_the_key_that_the_first_release_gave_it():
    assert (
        stored_key(pipefail=None, bundle=None, stall=None, checkpoint=None) == "ef118d413a4eeea1642b777c"
    )  # which had neither


@pytest.mark.parametrize(
    "key", [key for key in Destination.__struct_fields__ if key not in ("name", "tags", "resolver")]
)
def test_each_key_of_a_destination_changes_what_is_stored(key):
    without = {"backend": {"backend": "a"}, "memory": {"memory": None, "auto": None}}.get(key, {key: None})
    assert stored_key(**without) != stored_key()


@pytest.mark.parametrize("key", Rule.__struct_fields__)
def test_each_key_of_a_rule_changes_what_is_stored(key):
    one, other = {
        "action": ({"action": "pause"}, {"action": "fail"}),
        "delay": (RULE, RULE | {"delay": "6s"}),
    }.get(key, (RULE, RULE | {key: None}))
    assert stored_key(resubmit=[one]) != stored_key(resubmit=[other])


def test_the_arguments_of_config_are_the_keys_of_the_file():
    with pytest.raises(InputError) as caught:
        Config.load(write("c.yaml", "zzz: 1"))
    assert caught.value.problem == f"unknown key; use one of: {', '.join(sorted(inspect.signature(Config).parameters))}"


class Section(Struct):
    quiet: bool = False
    weight: float = 1


def test_a_field_is_read_as_is_usual_for_its_type():
    readers = fields.readers_of(Section, weight=fields.number)
    assert fields.read_fields({"quiet": "True", "weight": "2"}, readers, "") == {"quiet": True, "weight": 2.0}


@pytest.mark.parametrize(("special", "named"), [((), "weight"), (("weight", "loud"), "loud")])
def test_a_field_without_a_reader_or_a_reader_without_a_field_is_refused(special, named):
    with pytest.raises(TypeError, match=rf"differ in \['{named}'\]"):
        fields.readers_of(Section, **dict.fromkeys(special, fields.number))
