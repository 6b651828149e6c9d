"""Which jobs go in bundles, and how large and how many those are."""

import pytest

from asyncrunner import Config, InputError, Job
from asyncrunner.model.resources import NOTHING, Resources, parse_resources
from asyncrunner.policy import bundling
from tests.support.helpers import cli

BUNDLE = parse_resources(8, "4G", "1h")


@pytest.mark.parametrize(
    ("given", "first", "limits", "size"),
    [
        (NOTHING, NOTHING, NOTHING, (8, None, "1h")),
        (NOTHING, parse_resources(1, "200M", "10m"), NOTHING, (8, "2G", "1h")),
        (NOTHING, parse_resources(4, "3G", "2h"), NOTHING, (8, "8G", "4h")),
        (NOTHING, parse_resources(1, "30G"), NOTHING, (8, "16G", "1h")),
        (NOTHING, parse_resources(1, "1G"), parse_resources(4, "3G", "30m"), (4, "3G", "30m")),
        (Resources(cores=32), parse_resources(1, "100M"), NOTHING, (32, "4G", "1h")),
    ],
)
def test_what_is_not_given_is_chosen(given, first, limits, size):
    assert bundling.size_for(given, first, limits) == parse_resources(*size)


def test_only_what_was_chosen_shrinks():
    assert bundling.smaller(BUNDLE, NOTHING, NOTHING) == parse_resources(4, "2G", "1h")
    assert bundling.smaller(BUNDLE, NOTHING, Resources(walltime_s=1800)) == parse_resources(8, "4G", "30m")
    assert bundling.smaller(BUNDLE, BUNDLE, Resources(walltime_s=1800)) == BUNDLE


@pytest.mark.parametrize(
    ("asked", "fits"),
    [
        ((8, "4G", "54m"), True),
        ((9,), False),
        ((1, "5G"), False),
        ((1, None, "55m"), False),
        ((1, None, None, None, 1), False),
    ],
)
def test_a_job_that_is_too_large_is_told(asked, fits):
    assert (bundling.why_too_large(parse_resources(*asked), BUNDLE) is None) == fits


def test_what_cannot_be_shared():
    assert not bundling.why_not_params({"partition": "p", "nodes": "1", "ntasks": 1, "exclusive": True})
    assert all(map(bundling.why_not_params, [{"ntasks": "4"}, {"gres": "gpu:1"}, {"licenses": "matlab"}]))
    assert [bool(bundling.why_not_text(text)) for text in ("a\n  srun b", "# no srun here", "./srunner")] == [1, 0, 0]


def test_more_bundles_are_wanted_as_jobs_turn_out_to_be_long():
    assert [bundling.wanted(2500, durations, 3600) for durations in ([], [0.05], [6], [3000])] == [4, 4, 50, 2500]
    assert bundling.wanted(9 / 8, [], 3600) == 2


@pytest.mark.parametrize(
    ("backend", "why"),
    [
        ({"type": "local"}, "need no bundles"),
        ({"type": "kubernetes"}, "shared disk"),
        ({"type": "htcondor", "shared_filesystem": False}, "shared_filesystem"),
    ],
)
def test_elsewhere_it_is_refused_with_the_reason(backend, why):
    with pytest.raises(InputError, match=why):
        Config(backends={"b": backend}, destinations={"d": {"bundle": True}})
    with pytest.raises(InputError, match=why):
        Config(backends={"b": backend}).preview([Job(command="true", bundle={})])


def test_mistakes_are_named():
    assert "need no bundles" in cli("run", "--bundle", "--", "true", status=2).stderr
    for value, words in ((8, "the size of each scheduler job"), ({"mem": "4G"}, "memory")):
        with pytest.raises(InputError, match=words):
            Config(backends={"b": {"type": "slurm"}}, destinations={"d": {"bundle": value}})
