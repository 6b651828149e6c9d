"""What Galaxy's job script is told of its resources, on the real schedulers."""

import os
from pathlib import Path

import pytest

from asyncrunner import Runner
from asyncrunner.galaxy import handover
from tests.support.helpers import write

# As Galaxy's does before version 26, it asks Slurm whether or not it was told.
SCRIPT = r"""#!/bin/sh
[ -z "$SLURM_JOB_ID" ] || GALAXY_MEMORY_MB=`scontrol -do show job "$SLURM_JOB_ID" | grep -o ' Mem=[0-9]*' | cut -c6-`
echo "$GALAXY_MEMORY_MB"
"""


async def told(bed, params):
    """To each of two jobs, which go in one batch."""
    folder, destination = str(bed.folder), handover.destination_for("d", params, None, reruns=0)
    os.chmod(script := write(f"{folder}/script", handover.fit_for_arrays(SCRIPT)), 0o755)
    files = [handover.Files(folder, script, *(f"{folder}/{n}.{end}" for end in ("ec", "o", "e"))) for n in range(2)]
    async with Runner(bed.config()) as runner:
        await runner.submit_many(handover.job_for(each.stdout, "t", None, destination, each) for each in files)
        records = [await runner.wait(each.stdout) for each in files]
    assert [record.attempts[0].external_id[-1] for record in records] == ["0", "1"]
    return [Path(each.stdout).read_text().strip() for each in files]


@pytest.mark.parametrize(
    ("specification", "memory"),
    [("--mem=100", "100"), ("--ntasks=2 --mem-per-cpu=60", "120"), ("--mem=0", "16000"), ("--time=5", "100")],
)
async def test_each_task_of_an_array_is_told_its_memory(cluster, specification, memory):
    assert await told(cluster, {"nativeSpecification": specification}) == [memory] * 2


async def test_each_job_of_a_cluster_is_told_its_memory(pool):
    assert await told(pool, {"request_memory": "150"}) == ["150"] * 2
