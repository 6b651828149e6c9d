"""Two real sidecars on real PostgreSQL and real Slurm, with jobs that count their own runs."""

import asyncio
import json
import signal
from collections import Counter

import pytest

from asyncrunner import Client, StateError
from tests.support.helpers import job, lines_of, sidecar, until, write

JOBS = 300


@pytest.mark.timeout(900)
async def test_no_attempt_is_lost_or_repeated_through_a_freeze_a_database_restart_and_a_kill(cluster, postgres):
    backend = cluster.backend(max_active=40)
    write("asyncrunner.yaml", json.dumps({"database": postgres.url, "backends": {"hpc": backend}}))
    tally, log = cluster.folder / "tally", "serve.log"
    # Every tenth fails once.
    line = f'run="$ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT"; echo "$run" >> {tally}; case $run in *"0 1") exit 1; esac'
    destination = {"memory": "20M", "resubmit": [{"condition": "attempt <= 1"}]}
    jobs = [job(f"j{n}", command=line, destination=destination) for n in range(JOBS)]

    async def ran(count):
        await until(lambda: len(lines_of(tally)) >= count)

    async def logged(words):
        await until(lambda: any(words in each for each in lines_of(log)))

    with sidecar("--handler", "a", state="a") as a, sidecar("--handler", "b", state="b"):
        async with Client(state="b", patience=None) as client, Client(state="b", patience=0) as impatient:
            await client.submit_many(jobs[:150])
            await ran(20)
            a.send_signal(signal.SIGSTOP)
            await logged("handler b takes over")
            a.send_signal(signal.SIGCONT)
            await logged("handler a is at work again")
            for number in range(100):  # until b has noticed, and deals it jobs again
                await client.submit(job(f"probe{number}", destination=destination))
                if (await client.wait(f"probe{number}")).attempts[0].handler == "a":
                    break

            await client.submit_many(jobs[150:])
            with postgres.outage():
                with pytest.raises(StateError, match="PostgreSQL"):
                    await impatient.submit(job("refused"))
                await logged("cannot use the PostgreSQL database")
            await ran(len(lines_of(tally)) + 10)

            assert {each.handler for each in await client.jobs(state=["waiting", "queued", "running"])} == {"a", "b"}
            a.kill()
            records = [await client.wait(each.name) for each in jobs]
    assert {each.state for each in records} == {"succeeded"}
    attempts = [f"j{n} {attempt}" for n in range(JOBS) for attempt in ((1,) if n % 10 else (1, 2))]
    assert Counter(lines_of(tally)) == Counter(attempts)
    assert not cluster.jobs()


async def test_handlers_share_max_active_among_their_bundles_and_take_those_over(cluster, postgres):
    config = {"database": postgres.url, "backends": {"hpc": cluster.backend(max_active=3)}}
    write("asyncrunner.yaml", json.dumps(config))
    tally = cluster.folder / "tally"
    line = f"echo $ASYNCRUNNER_JOB >> {tally}; until [ -e {cluster.folder}/go ]; do sleep 0.2; done"
    jobs = [job(f"j{n}", command=line, bundle={"cores": 2}) for n in range(40)]
    with sidecar("--handler", "a", state="a") as a, sidecar("--handler", "b", state="b"):
        async with Client(state="a") as first, Client(state="b") as client:
            await first.submit_many(jobs[:20])
            await client.submit_many(jobs[20:])
            await until(lambda: len(lines_of(tally)) == 6)
            await asyncio.sleep(2)
            assert len(cluster.jobs()) == 3
            a.kill()
            (cluster.folder / "go").touch()
            records = [await client.wait(each.name) for each in jobs]
    assert {(each.state, len(each.attempts)) for each in records} == {("succeeded", 1)}
    assert sorted(lines_of(tally)) == sorted(each.name for each in jobs)
