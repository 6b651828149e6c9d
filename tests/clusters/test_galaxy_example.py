"""The example of Galaxy's rule functions, on the real HTCondor."""

import shutil

from ruamel.yaml import YAML

from asyncrunner import Config
from tests.support.beds import ROOT
from tests.support.helpers import column, run_one, until


async def test_a_failing_job_gets_exactly_three_attempts_each_with_more_memory(pool):
    shutil.copy(ROOT / "examples/galaxy/rules.py", "rules.py")
    example = YAML(typ="safe").load(ROOT / "examples/galaxy/asyncrunner.yaml")
    for destination in example["destinations"].values():
        destination["params"]["base_mb"] = 256  # to fit the test bed
    record = await run_one(Config(**example | {"backends": {"pool": pool.backend()}}), command="exit 3")
    assert (record.state, column(record, "exit_code")) == ("failed", [3, 3, 3])
    assert (column(record, "memory_mb"), column(record, "destination")) == ([256, 384, 512], ["condor"] * 3)

    def requested():
        ids = column(record, "external_id")
        return [pool.admin("condor_history", each, "-limit", "1", "-af", "RequestMemory").strip() for each in ids]

    await until(lambda: all(requested()))
    assert requested() == ["256", "384", "512"]
