"""What real sites add to Kubernetes: a service mesh, Kueue, LimitRanges and quotas. The test plays Kueue's part."""

import asyncio
import json
import os
from datetime import datetime

import pytest

from asyncrunner import Resources, Runner, check_config, diagnose
from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.kubernetes.backend import KubernetesBackend
from asyncrunner.policy import lifecycle
from tests.support import mesh
from tests.support.helpers import (
    FIRST_ATTEMPT_SLEEPS,
    column,
    evidence,
    job,
    lines_of,
    read_log,
    run_all,
    running_id,
    until,
    until_problem,
    until_reason,
    wait_for,
    write,
)

QUEUE = "kueue.x-k8s.io/queue-name"


@pytest.fixture
def meshed(kube):
    with mesh.installed(kube):
        yield kube


def get(kube, *words):
    return json.loads(kube.kubectl("get", *words, "-o", "json"))


def pods_of(kube, name):
    return get(kube, "pods", "-l", f"job-name={name}")["items"]


def end_of(kube, name, container):
    statuses = [each for pod in pods_of(kube, name) for each in pod["status"].get("containerStatuses", ())]
    return next((each["state"].get("terminated") for each in statuses if each["name"] == container), None)


def patch_pod(kube, name, **spec):
    [pod] = pods_of(kube, name)
    kube.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", json.dumps({"spec": spec}))


def suspend(kube, name, value=True):
    kube.kubectl("patch", "job", name, "-p", json.dumps({"spec": {"suspend": value}}))


async def test_our_container_is_judged_wherever_a_mesh_puts_its_proxy(meshed):
    cases = {  # the proxy's place and command, our command, and the attempt's cause and exit code
        "beside one that exits": (("first", "true"), "echo ours; sleep 1; exit 3", ("error", 3)),
        "beside one that stays": (("first",), "exit 3", ("error", 3)),
        "beside a native one": (("native",), "exit 3", ("error", 3)),
        "killed": (("first",), "exec memhog 200", ("memory", 137)),
        "fine beside one that stays": (("last",), "true", (None, 0)),
        "fine beside one that fails": (("first", "exit 1"), "sleep 1", (None, 0)),
    }
    async with Runner(meshed.config(memory="64M", resubmit=[])) as runner:
        await runner.submit_many(
            job(
                name,
                command=command,
                destination={"params": mesh.with_proxy(meshed, *proxy), "resubmit": []},
                memory="64M",
            )
            for name, (proxy, command, _) in cases.items()
        )
        for name, (_, _, expected) in cases.items():
            [attempt] = (await runner.wait(name)).attempts
            assert (attempt.cause, attempt.exit_code) == expected, name
        assert await read_log(runner, "beside one that exits") == "ours\n"
    assert not meshed.jobs()


async def test_a_proxy_changes_no_verdict_on_what_ends_while_no_runner_watches(meshed):
    wait = f"until [ -e {meshed.folder}/go ]; do sleep 0.1; done"
    cases = {
        "in time": ("first", wait),
        "overdue": ("first", f"trap 'exit 0' TERM; touch {meshed.folder}/trapping; sleep 600 & wait"),
        "unseen": ("native", wait),
    }
    async with Runner(meshed.config()) as runner:
        await runner.submit_many(
            job(name, command=command, destination=meshed.destination(mesh.with_proxy(meshed, place), resubmit=[]))
            for name, (place, command) in cases.items()
        )
        ids = {name: await running_id(runner, name) for name in cases}
    (meshed.folder / "go").touch()
    await until(lambda: (meshed.folder / "trapping").exists() and end_of(meshed, ids["in time"], "main"))
    # Walltimes that pass while the proxy still runs: one just after our command has ended, and one before.
    started = datetime.fromisoformat(pods_of(meshed, ids["in time"])[0]["status"]["startTime"])
    finished = datetime.fromisoformat(end_of(meshed, ids["in time"], "main")["finishedAt"])
    for name, seconds in (("in time", (finished - started).seconds + 1), ("overdue", 1)):
        patch_pod(meshed, ids[name], activeDeadlineSeconds=seconds)
    meshed.kubectl("wait", "--for=condition=Failed", "--timeout=100s", f"job/{ids['in time']}")
    meshed.kubectl("wait", "--for=condition=Complete", "--timeout=100s", f"job/{ids['unseen']}")
    meshed.kubectl("delete", "pods", "-l", f"job-name={ids['unseen']}")
    async with Runner(meshed.config()) as runner:
        assert [column(await runner.wait(name), "cause") for name in cases] == [[None], ["walltime"], [None]]


async def test_diagnose_looks_past_a_proxy_that_keeps_a_job_running(meshed):
    cases = {  # whether the proxy is in the Job's own template, and the work's command
        "killed": (False, "memhog 200; sleep 2; exit 1"),
        "killed-too": (True, "memhog 200; sleep 2; exit 1"),
        "three": (False, "echo last words; exit 3"),
        "done": (False, "true"),
        "unproven": (True, "true"),
    }
    for name, (is_declared, command) in cases.items():
        work = {"name": "work", "image": meshed.image, "command": ["sh", "-c", command]}
        work["resources"] = {"limits": {"memory": "64Mi"}}
        template = {
            "metadata": {} if is_declared else mesh.with_proxy(meshed, "first"),
            "spec": {"restartPolicy": "Never", "containers": [mesh.proxy(meshed), work] if is_declared else [work]},
        }
        meshed.apply(apiVersion="batch/v1", kind="Job", metadata={"name": name}, spec={"template": template})
    await until(lambda: all(end_of(meshed, name, "work") for name in cases))
    records = await diagnose("kubernetes", list(cases), meshed.config())
    assert [(record.state, *column(record, "cause")) for record in records] == [
        ("failed", "memory"),
        ("failed", "memory"),
        ("failed", "error"),
        ("succeeded", None),
        ("running", None),
    ]
    assert [column(record, "memory_mb") for record in records[:2]] == [[64], [64]]
    assert "last words" in evidence(records[2].attempts[0])


def logging_its_runs(kube, name):
    """Its first attempt runs until it is stopped, and exits 0 once the test has made the file NAME.go."""
    note = f"echo $1 $ASYNCRUNNER_ATTEMPT >> {kube.folder}/{name}"
    trap = f"trap 'until [ -e {kube.folder}/{name}.go ]; do sleep 0.1; done; note stop; exit 0' TERM"
    return job(name, command=f"note() {{ {note}; }}; {trap}; note start; {{ {FIRST_ATTEMPT_SLEEPS}; }} & wait")


async def test_a_job_that_is_suspended_while_it_runs_was_preempted(kube):
    names = ("suspended", "resumed", "unseen")
    async with Runner(kube.config()) as runner:
        await runner.submit_many(logging_its_runs(kube, name) for name in names)
        ids = {name: await running_id(runner, name) for name in names}
        await until(lambda: all(lines_of(kube.folder / name) for name in names))
    (kube.folder / "unseen.go").touch()
    (kube.folder / "suspended.go").touch()
    suspend(kube, ids["unseen"])
    await until(lambda: not pods_of(kube, ids["unseen"]))
    async with Runner(kube.config()) as runner:
        await runner.wait("unseen")
        suspend(kube, ids["suspended"])
        suspend(kube, ids["resumed"])
        # This blocks the event loop, so the runner finds one Job resumed already.
        wait_for(lambda: "deletionTimestamp" in pods_of(kube, ids["resumed"])[0]["metadata"])
        suspend(kube, ids["resumed"], False)
        await until(lambda: "deletionTimestamp" in get(kube, "job", ids["resumed"])["metadata"])
        assert lines_of(kube.folder / "resumed") == ["start 1"]
        (kube.folder / "resumed.go").touch()
        for name in names:
            record = await runner.wait(name)
            assert column(record, "cause") == ["preempted", None], name
            assert "suspended" in evidence(record.attempts[0])
            assert lines_of(kube.folder / name) == ["start 1", "stop 1", "start 2"]


async def test_a_job_in_a_queue_of_kueue_is_held_and_then_left_for_kueue_to_admit(kube, monkeypatch):
    release, held = KubernetesBackend.release, []

    async def release_twice(backend, batch):
        """As when the reply to the first is lost."""
        held.append(get(kube, "job", batch.external_id))
        await release(backend, batch)
        if len(held) == 1:
            raise Unreachable("the reply was lost")

    monkeypatch.setattr(KubernetesBackend, "release", release_twice)
    params = {"labels": {QUEUE: "team"}, "schedulingGates": [{"name": "example.org/gate"}]}
    async with Runner(kube.config({"reject_after": "1s"}, params=params)) as runner:
        await runner.submit(job(command=f"echo run >> {kube.folder}/runs"))
        await until_reason(runner, "j", "waiting for Kueue to admit it from the queue 'team'")
        [name] = column(await runner.get("j"), "external_id")
        assert [(each["metadata"]["labels"][QUEUE], each["spec"]["suspend"]) for each in held] == [
            ("asyncrunner-held", True),
            ("team", True),
        ]
        # Admitted, and put back before its Pod starts. That costs no attempt.
        suspend(kube, name, False)
        await until_reason(runner, "j", "SchedulingGated")
        suspend(kube, name)
        await until_reason(runner, "j", "waiting for Kueue")
        # A job that is stuck for another reason shows that `reject_after` has passed.
        await runner.submit(job("stuck", destination={"params": {"node_selector": {"no": "where"}}}))
        assert column(await runner.wait("stuck"), "cause") == ["rejected"]
        assert ((await runner.get("j")).state, pods_of(kube, name)) == ("queued", [])
        suspend(kube, name, False)
        await until_reason(runner, "j", "SchedulingGated")
        patch_pod(kube, name, schedulingGates=None)
        assert column(await runner.wait("j"), "cause") == [None]
    assert lines_of(kube.folder / "runs") == ["run"]


async def test_a_queue_that_the_site_forbids_is_rejected_and_a_forbidden_release_needs_repair(kube):
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"], "operations": ["CREATE", "UPDATE"]}
    queue = f"object.metadata.?labels[?'{QUEUE}'].orValue('')"
    validations = [
        {"expression": f"{queue} != 'closed'", "message": "that queue is closed"},
        {"expression": f"{queue} != 'fixed' || oldObject == null", "message": "no Job may move there"},
    ]
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "queues"}}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}
    kube.apply(**common, kind="ValidatingAdmissionPolicy", spec=policy)
    binding = {"policyName": "queues", "validationActions": ["Deny"]}
    kube.apply(**common, kind="ValidatingAdmissionPolicyBinding", spec=binding)
    closed, fixed = ({"params": {"labels": {QUEUE: name}}} for name in ("closed", "fixed"))
    path = write("config.yaml", json.dumps({"backends": {"hpc": kube.backend()}, "destinations": {"d": closed}}))

    async def check_finds_it():
        return "that queue is closed" in str((await check_config(path, connect=True)).problems)

    try:
        await until(check_finds_it)
        async with Runner(kube.config()) as runner:
            await runner.submit(job(destination=closed))
            assert "that queue is closed" in (await runner.wait("j")).reason
            await runner.submit(job("held", destination=fixed))
            await until_problem(runner, "no Job may move there")
            assert [health.needs_repair for health in await runner.backends()] == [True]
    finally:
        kube.kubectl("delete", "validatingadmissionpolicybinding/queues", "validatingadmissionpolicy/queues")


async def restrict(kube, limit_range=None, quota=None):
    """Replaces the namespace's LimitRange and ResourceQuota."""
    kube.kubectl("delete", "limitranges,resourcequotas", "--all")
    if limit_range:
        limits = [{"type": "Container"} | limit_range]
        kube.apply(apiVersion="v1", kind="LimitRange", metadata={"name": "site"}, spec={"limits": limits})
    if quota:
        kube.apply(apiVersion="v1", kind="ResourceQuota", metadata={"name": "site"}, spec={"hard": quota})
        await until(lambda: "used" in get(kube, "quota", "site")["status"])


def roles(kube):
    """The one that is shipped, and one that may neither try a Pod out nor patch a Job."""
    return {"shipped": {}, "limited": {"kubeconfig": kube.env["TESTBED_KUBERNETES_LIMITED_KUBECONFIG"]}}


async def test_a_job_gets_a_cpu_limit_only_where_its_pod_needs_one(kube):
    sites = [  # and the limit that a job with one core then has, in microseconds for each 100,000
        ({}, -1),
        ({"limit_range": {"default": {"cpu": "500m"}}}, 100_000),
        ({"limit_range": {"default": {"cpu": "2"}}}, 200_000),
        ({"limit_range": {"default": {"cpu": "4"}, "maxLimitRequestRatio": {"cpu": "2"}}}, 100_000),
        ({"quota": {"limits.cpu": "8"}}, 100_000),
    ]

    async def limit_under(role, name):
        async with Runner(kube.config(roles(kube)[role], cores=1), state=role) as runner:
            await runner.submit(job(name, command="cat /sys/fs/cgroup/cpu*/cpu.cfs_quota_us | head -1"))
            record = await runner.wait(name)
            assert record.state == "succeeded", record.reason
            return int(await read_log(runner, name))

    for site, expected in sites:
        await restrict(kube, **site)
        limits = await asyncio.gather(*(limit_under(role, str(site)) for role in roles(kube)))
        assert limits == [expected, expected], site
    await until(lambda: not kube.jobs())


@pytest.mark.parametrize("role", ["shipped", "limited"])
async def test_what_a_limit_range_forbids_is_rejected_without_waiting_and_its_maximum_is_named(kube, role, monkeypatch):
    diagnosed, site_limits = lifecycle.diagnosed, {}

    def note_limits(job, *arguments):
        site_limits.setdefault(job.name, job.attempt.outcome.site_limits)
        diagnosed(job, *arguments)

    monkeypatch.setattr(lifecycle, "diagnosed", note_limits)
    await restrict(kube, {"min": {"memory": "32Mi"}, "max": {"cpu": "1500m", "memory": "200Mi"}})
    jobs = [job("memory", memory="300M"), job("cores", cores=2), job("small", memory="16M")]
    records = await run_all(kube.config(roles(kube)[role] | {"reject_after": "never"}), jobs)
    assert [record.attempts[0].cause for record in records] == ["rejected"] * 3
    assert "minimum memory usage per Container is 32Mi" in records[2].reason
    assert site_limits == {"memory": Resources(memory_mb=200), "cores": Resources(cores=1), "small": Resources()}


async def test_check_reports_the_destinations_whose_jobs_would_be_refused(kube):
    await restrict(kube, {"default": {"cpu": "500m"}, "max": {"memory": "1Gi"}}, {"requests.ephemeral-storage": "1Gi"})
    refused = {
        "Unsupported value": {"params": {"dnsPolicy": "Nonsense"}},
        "unknown field": {"params": {"tolerations": [{"kye": "batch"}]}},
        "has no image": {"params": {"image": ""}},
        'serviceaccount "nope" not found': {"params": {"service_account": "nope"}},
        "maximum memory usage per Container is 1Gi": {"memory": "2G"},
        "exceeded quota": {"disk": "2G"},
    }
    destinations = {f"d{n}": {"disk": "1M"} | each for n, each in enumerate(refused.values())}
    destinations["fine"] = {"cores": 1, "disk": "1M", "params": {"labels": {QUEUE: "team"}}}
    config = {"backends": {"k": kube.backend()}, "destinations": destinations, "default": "fine"}
    report = await check_config(write("asyncrunner.yaml", json.dumps(config)), connect=True)
    assert len(report.problems) == len(refused), report.problems
    for problem, complaint in zip(report.problems, refused, strict=True):
        assert complaint in problem.message
    assert not kube.jobs()


async def test_jobs_run_after_the_current_folder_is_removed(kube, tmp_path):
    """The credentials are first read then, and come from a plug-in."""
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    answer = write("credential", json.dumps(credential | {"status": {"token": kube.token}}))
    plug_in = {"apiVersion": credential["apiVersion"], "command": "cat", "args": [answer]}
    config = kube.config({"kubeconfig": kube.kubeconfig({"exec": plug_in})})
    (start := tmp_path / "start").mkdir()
    os.chdir(start)
    async with Runner(config, state="../state") as runner:
        start.rmdir()
        await runner.submit_many([job(command="echo ran")], origin=str(start))  # as the sidecar does
        assert ((await runner.wait("j")).state, await read_log(runner, "j")) == ("succeeded", "ran\n")
