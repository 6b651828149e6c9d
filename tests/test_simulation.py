"""The promises, under seeded faults. `python -m tests.simulation 0 10000` runs many more."""

import pytest

from asyncrunner.backends.slurm.backend import SlurmBackend
from tests.simulation import bundles, promises
from tests.simulation.world import World

SEEDS = range(60)
PLACE_LOST_IN_THE_STORE = 2550  # an array's places went round its waiting jobs for ever


@pytest.mark.parametrize("seed", [*SEEDS, PLACE_LOST_IN_THE_STORE])
def test_the_promises_hold(seed, tmp_path):
    promises.check(World(seed, tmp_path).run())


@pytest.mark.parametrize("seed", range(30))
def test_they_hold_in_bundles(seed, tmp_path):
    bundles.check(bundles.BundleWorld(seed, tmp_path).run())


def test_trusting_only_the_journal_of_a_lost_bundle_is_caught(tmp_path, monkeypatch):
    async def nobody(self, folder, wanted):
        return {key: [] for key in wanted}

    monkeypatch.setattr(bundles.BundlingSlurm, "owners", nobody)
    with pytest.raises(AssertionError):
        for seed in range(30):
            bundles.check(bundles.BundleWorld(seed, tmp_path).run())


def test_they_hold_with_a_crash_before_and_after_each_commit_and_call(tmp_path):
    points = World(2, tmp_path, crash_at=0).run().points
    crashes = 0
    for point in range(1, points):
        promises.check(world := World(2, tmp_path, crash_at=point).run())
        crashes += world.crashes
    assert crashes > 40


def test_a_seed_repeats_its_run(tmp_path):
    one, other = (World(5, tmp_path).run() for _ in range(2))
    assert (one.records, one.events, one.points) == (other.records, other.events, other.points)


def test_releasing_a_batch_before_its_id_is_stored_is_caught(tmp_path, monkeypatch):
    usual = SlurmBackend.submit

    async def hasty(self, batch, members):
        receipt = await usual(self, batch, members)
        await self._commands.release(receipt.cluster, receipt.external_id)
        return receipt

    monkeypatch.setattr(SlurmBackend, "submit", hasty)
    with pytest.raises(AssertionError, match="started twice"):
        for seed in SEEDS:
            promises.no_attempt_starts_twice(World(seed, tmp_path).run())
