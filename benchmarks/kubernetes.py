"""Real Kubernetes: creating Jobs against bare POSTs, and following them against the library's own Watch."""

import asyncio
import json
import os
import ssl
import time
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from asyncrunner import Runner
from benchmarks import clusters
from benchmarks.harness import (
    US,
    add_release_option,
    apart,
    compare,
    contending_versions,
    count,
    show_tables,
    take_turns,
)

GATED = {"schedulingGates": [{"name": "example.org/never"}]}  # each Job gets its Pod, which does not start
AT_ONCE = 64  # as many as we send
_MERGE = {"Content-Type": "application/merge-patch+json"}

show = show_tables


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=2000)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    add_release_option(parser)


def measure(arguments):
    versions, tables = clusters.versions("kubernetes-asyncio"), {}
    with clusters.started("Kubernetes") as bed:
        versions["Kubernetes"] = json.loads(bed.kubectl("get", "--raw", "/version"))["gitVersion"]
        backend = {"type": "kubernetes", "kubeconfig": bed.kubeconfig(), "image": bed.image}
        for part in arguments.part or PARTS:
            tables[part] = PARTS[part](bed, backend | {"max_active": arguments.jobs}, arguments)
    return {"versions": versions, "tables": tables}


def _creation(bed, backend, arguments):
    size = arguments.jobs

    def submit(ours):
        return ours.call(clusters.submit, backend, GATED, size, clusters.new_state())

    def turn(work):
        _empty(bed, backend)
        took = work()
        assert [job["spec"]["suspend"] for job in _items(bed, "jobs")] == [False] * size, "Jobs are missing or held"
        return took

    contenders = {ours.name: partial(submit, ours) for ours in contending_versions(arguments)} | {
        "bare POSTs": partial(apart, _post, backend, size, False),
        "bare, suspended and resumed": partial(apart, _post, backend, size, True),
    }
    samples = take_turns({name: partial(turn, work) for name, work in contenders.items()}, arguments.rounds)
    return {"title": f"Creating {size:,} Jobs on Kubernetes", **compare(samples, "s")}


def _watching(bed, backend, arguments):
    size, rounds = arguments.jobs, arguments.rounds
    _empty(bed, backend)
    apart(clusters.submit, backend, GATED, size, state := clusters.new_state())
    while len(_items(bed, "pods")) < size:
        time.sleep(1)
    contenders = {
        US: partial(apart, _our_watch, backend, state),
        "Watch": partial(apart, _library_watch, backend, None),
        "Watch, giving dicts": partial(apart, _library_watch, backend, "object"),
    }
    return {"title": f"A watch event, among {size:,} Jobs", **compare(take_turns(contenders, rounds), "µs of CPU", 1e6)}


PARTS = {"creation": _creation, "watch": _watching}


def _path(kind, namespace):
    return f"/{'apis/batch' if kind == 'jobs' else 'api'}/v1/namespaces/{namespace}/{kind}"


def _items(bed, kind):
    return json.loads(bed.kubectl("get", "--raw", _path(kind, bed.env["TESTBED_KUBERNETES_NAMESPACE"])))["items"]


def _empty(bed, backend):
    """By a new cluster, which is quicker than deleting, and leaves the controllers no backlog."""
    if _items(bed, "jobs"):
        bed.start()
        os.replace(bed.kubeconfig(), backend["kubeconfig"])


@asynccontextmanager
async def _jobs_api(backend):
    """Gives a function that makes one request, with aiohttp alone and the runner's credentials."""
    with open(backend["kubeconfig"]) as file:
        given = json.load(file)
    cluster, user, context = (given[f"{part}s"][0][part] for part in ("cluster", "user", "context"))
    tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
    url, headers = cluster["server"] + _path("jobs", context["namespace"]), {"Authorization": f"Bearer {user['token']}"}
    connector = aiohttp.TCPConnector(ssl=tls)
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as session:

        async def call(method, path="", body=None):
            async with session.request(method, url + path, json=body, headers=_MERGE if method == "PATCH" else {}) as r:
                return await r.read()

        yield call


async def _for_each(work, items):
    async def work_off(left):
        for item in left:
            await work(item)

    left = iter(items)
    await asyncio.gather(*(work_off(left) for _ in range(AT_ONCE)))


async def _post(backend, size, suspend):
    async def create(n):
        container = {"name": "main", "image": backend["image"], "command": ["echo", str(n)]}
        pod = GATED | {"restartPolicy": "Never", "containers": [container]}
        spec = {"suspend": suspend, "backoffLimit": 0, "template": {"spec": pod}}
        await call("POST", body={"metadata": {"name": f"job-{n}"}, "spec": spec})
        if suspend:
            await call("PATCH", f"/job-{n}", {"spec": {"suspend": False}})

    async with _jobs_api(backend) as call:
        start = time.perf_counter()
        await _for_each(create, range(size))
        return time.perf_counter() - start


async def _stir(backend):
    """Changes every Job, then deletes one: who has heard of that has heard it all. Gives their number, and its name."""
    async with _jobs_api(backend) as call:
        jobs = [job["metadata"] for job in json.loads(await call("GET"))["items"]]
        change = {"metadata": {"labels": {"stirred": str(time.time())}}}  # we read labels, so no event is passed over
        await _for_each(lambda job: call("PATCH", f"/{job['name']}", change), jobs)
        await call("DELETE", f"/{jobs[0]['name']}", {"propagationPolicy": "Background"})
    return len(jobs), jobs[0]["annotations"]["asyncrunner/job"]


async def _our_watch(backend, state):
    """All that the runner does meanwhile counts, its polls included."""
    async with Runner(clusters.config(backend, params=GATED), state) as runner:
        await _until_quiet()
        start = time.process_time()
        events, last = await asyncio.to_thread(apart, _stir, backend)
        await asyncio.wait_for(runner.wait(last), clusters.PATIENCE_S)
        return (time.process_time() - start) / events


async def _until_quiet():
    """Until it has taken in the Jobs that are there."""
    while True:
        before = time.process_time()
        await asyncio.sleep(1)
        if time.process_time() - before < 0.05:
            return


async def _library_watch(backend, return_type):
    from kubernetes_asyncio import client, config, watch

    loader = await config.load_kube_config(backend["kubeconfig"])
    namespace, heard = loader.current_context["context"]["namespace"], 0
    async with client.ApiClient() as api, watch.Watch(return_type) as watcher:
        list_jobs = client.BatchV1Api(api).list_namespaced_job
        version = (await list_jobs(namespace, limit=1)).metadata.resource_version
        start = time.process_time()
        stirring = asyncio.create_task(asyncio.to_thread(apart, _stir, backend))
        async for event in watcher.stream(list_jobs, namespace, resource_version=version):
            if event["type"] == "DELETED":
                break
            heard += 1
        assert heard >= (await stirring)[0], "it has missed events"
        return (time.process_time() - start) / heard
