"""The sidecar's real process, on real schedulers."""

import asyncio
import json
from collections import defaultdict
from pathlib import Path

import pytest

from asyncrunner import Client, Config, Runner
from asyncrunner.engine.stages import prune as pruner
from tests.clusters.test_foreign import on_slurm
from tests.support.beds import ROOT
from tests.support.helpers import cli_json, job, lines_of, sidecar, until, write


async def test_each_transition_is_seen_once_through_kills_and_restarts(cluster):
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend()}}))
    runs, go, seen = cluster.folder / "runs", cluster.folder / "go", []
    command = f'echo "$ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT" >>{runs}; '
    command += f"until [ -e {go}$ASYNCRUNNER_ATTEMPT ]; do sleep 0.2; done; "
    jobs = [job(f"j{n}", command=command + cluster.hog(150, 0), memory="100M") for n in range(6)]

    async def follow():
        async for event in client.events():
            seen.append(event)

    def count(state):
        return sum(event.state == state for event in seen)

    async with Client(patience=None) as client:
        following = asyncio.create_task(follow())
        with sidecar():
            await client.submit_many(jobs)  # and it is killed at once
        with sidecar():
            await until(lambda: count("running") == 6)
        write(f"{go}1", "")  # they run out of memory while nobody watches
        with sidecar():
            await until(lambda: count("running") == 12)
        with sidecar():
            write(f"{go}2", "")
            await until(lambda: count("succeeded") == 6)
            assert [event.id for event in seen] == list(range(1, await client.last_event_id() + 1))
            adopted = await asyncio.to_thread(cli_json, "adopt", "hpc", on_slurm(cluster, "true", 50))
            assert adopted["counts"]["succeeded"] == 1
    await following
    lives = defaultdict(list)
    for event in seen:
        lives[event.name].append((event.state, event.attempt, event.cause))
    first = [("waiting", 0, None), ("queued", 1, None), ("running", 1, None), ("waiting", 1, "memory")]
    for each in jobs:
        assert lives[each.name] == [*first, ("queued", 2, None), ("running", 2, None), ("succeeded", 2, None)]
    assert sorted(lines_of(runs)) == [f"{each.name} {attempt}" for each in jobs for attempt in (1, 2)]


@pytest.mark.parametrize(
    ("fixture", "settings"), [("cluster", {}), ("pool", {}), ("pool", {"shared_filesystem": False})]
)
async def test_pruning_leaves_only_working_folders(request, monkeypatch, fixture, settings):
    monkeypatch.setattr(pruner, "SHARED_FOR", 0)
    bed = request.getfixturevalue(fixture)
    async with Runner(Config(backends={"hpc": bed.backend(**settings)}, retention="3s")) as runner:
        await runner.submit(job(command="echo kept >result"))
        assert (await runner.wait("j")).state == "succeeded"
        await until(lambda: [path.name for path in Path(bed.folder).rglob("*") if not path.is_dir()] == ["result"])


def test_the_api_server_accepts_the_example_manifest(kube):
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    answer = kube.kubectl("apply", *options, "-f", ROOT / "examples/kubernetes/sidecar.yaml")
    assert "statefulset.apps/application created" in answer
