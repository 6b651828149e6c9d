"""Jobs that harm their batch's folder, under a user whom its mode keeps out."""

import pytest

from asyncrunner import Runner
from tests.support.helpers import job
from tests.test_backend_faults import FOLDER, HARMS, NO_RULES


@pytest.mark.parametrize("scheduler", ["cluster", "pool"])
async def test_a_job_that_harms_its_files_fails_alone(scheduler, bed, monkeypatch):
    monkeypatch.setattr("asyncrunner.backends.slurm.watcher.LOST", 3)
    monkeypatch.setattr("asyncrunner.backends.htcondor.watcher.LOST", 3)
    monkeypatch.setattr("asyncrunner.engine.stages.diagnose.LOOKS_AGAIN", (1,))
    harms = HARMS | {"closes its folder": f"chmod 000 {FOLDER}", "makes it read-only": f"chmod 555 {FOLDER}"}
    async with Runner(bed.config(**NO_RULES)) as runner:
        for n, (name, harm) in enumerate(harms.items()):  # of different sizes, so that each has its own batch
            await runner.submit(job(name, command=f"{harm}; false | true", pipefail=True, memory=f"{50 + n}M"))
        await runner.submit(job("fine", command="true | true"))
        states = {name: (await runner.wait(name)).state for name in [*harms, "fine"]}
        assert states == dict.fromkeys(harms, "failed") | {"fine": "succeeded"}
        assert (await runner.backends())[0].problem is None


@pytest.fixture
def bed(scheduler, request):
    return request.getfixturevalue(scheduler)
