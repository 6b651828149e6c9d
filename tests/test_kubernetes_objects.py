"""Kubernetes' Jobs and Pods, on captures and on the wordings of its source; and its watch, on a scripted server."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import psutil
import pytest
import uvloop
from aiohttp import web

from asyncrunner import Config, InputError, Resources
from asyncrunner.backends.base import Misconfigured, Queued, Running, Shrunk, cancel_all
from asyncrunner.backends.kubernetes import limits, params, suspension, verdict
from asyncrunner.backends.kubernetes.api import Api
from asyncrunner.backends.kubernetes.logs import PodLogs
from asyncrunner.backends.kubernetes.mirror import Mirror
from asyncrunner.backends.kubernetes.objects import Amounts, Container, Job, Pod, mebibytes
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.model.clock import Clock
from tests.support.helpers import until, write

CAPTURES = Path(__file__).parent / "captures/kubernetes"


def captured(case, kind=Pod, **status):
    value = json.loads((CAPTURES / f"{case}.json").read_text())[kind.__name__.lower()]
    value["status"] |= status
    return msgspec.convert(value, kind)


@pytest.mark.parametrize(
    ("case", "cause", "exit_code"),
    [
        ("success", None, 0),
        ("termination-file", None, 0),
        ("exit-3", None, 3),
        ("bad-command-in-shell", None, 127),
        ("bad-command", "error", 128),
        ("oom-pid1", "memory", 137),
        ("oom-child-exit-137", "memory", 137),
        ("oom-child-exit-1", "memory", 1),
        ("oom-child-exit-0", "memory", 0),
        ("oom-reported-as-error", None, 137),
        ("sigkill-not-oom", None, 137),
        ("deadline-pod", "walltime", 137),
        ("deadline-pod-trap-exit-0", "walltime", 0),
        ("evicted-api", "preempted", 137),
        ("evicted-api-trap-exit-0", "preempted", 0),
        ("preempted", "preempted", 137),
        ("pod-deleted", "cancelled", 137),
        ("pod-deleted-trap-exit-0", "cancelled", 0),
        ("evicted-ephemeral-storage", "disk", None),
        ("kubelet-rejected", "node_failure", None),
    ],
)
def test_endings(case, cause, exit_code):
    pod = captured(case)
    outcome = verdict.of_pod(pod)
    assert (verdict.has_ended(pod), outcome.cause, outcome.exit_code) == (True, cause, exit_code)


def test_a_deadline_that_passes_for_want_of_an_image_is_no_lack_of_time():
    outcome = verdict.of_pod(captured("deadline-pod-missing-image"), obstacle="ErrImagePull")
    assert (outcome.cause, outcome.started) == ("rejected", False)


@pytest.mark.parametrize(
    ("case", "cause"),
    [("success", None), ("evicted-api-trap-exit-0", "preempted"), ("pod-deleted-trap-exit-0", "cancelled")],
)
def test_a_deadline_that_only_a_sidecar_passes_changes_no_verdict(case, cause):
    pod = captured(case, reason="DeadlineExceeded", startTime="2020-01-01T00:00:00Z")
    pod.spec.active_deadline_seconds = 10**9
    assert verdict.of_pod(pod).cause == cause


def test_a_container_that_could_not_start_did_not_do_so_in_1970():
    assert verdict.of_pod(captured("bad-command")).started_at is None


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("unschedulable", "Insufficient memory"),
        ("missing-image", "Image"),
        ("invalid-image-name", "InvalidImageName"),
        ("missing-secret", 'secret "nope" not found'),
    ],
)
def test_what_keeps_a_pod_from_starting(case, reason):
    assert reason in verdict.progress(captured(case)).reason


def test_pods_that_show_nothing():
    assert [verdict.progress(captured(case)) for case in ("missing-volume", "oom-at-start")] == [Queued()] * 2
    assert type(verdict.progress(captured("oom-child-still-running"))) is Running


@pytest.mark.parametrize(
    ("case", "cause"),
    [("success", None), ("deadline-job", "walltime"), ("evicted-api-failure-policy", "preempted"), ("exit-3", "lost")],
)
def test_a_job_whose_pod_is_gone(case, cause):
    assert verdict.of_job(captured(case, Job)).cause == cause


def disrupted(why, **status):
    return {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": why}], **status}


def evicted(message):
    return disrupted("TerminationByKubelet", reason="Evicted", message=message)


LOW = "The node was low on resource: {}. Threshold quantity: 100Mi, available: 50Mi. "
GREEDY = "Container main was using 9Gi, request is 0, has larger consumption of it."


@pytest.mark.parametrize(
    ("status", "cause", "certainty"),
    [
        (disrupted("DeletionByTaintManager"), "node_failure", "certain"),
        (disrupted("DeletionByPodGC"), "node_failure", "certain"),
        (disrupted("SomethingNew"), "preempted", "certain"),
        (disrupted("TerminationByKubelet", reason="Terminated"), "node_failure", "certain"),
        (evicted(LOW.format("memory")), "preempted", "certain"),
        (evicted(LOW.format("memory") + GREEDY), "memory", "probable"),
        (evicted(LOW.format("ephemeral-storage") + GREEDY), "disk", "probable"),
        (evicted('Container main exceeded its local ephemeral storage limit "1Gi". '), "disk", "certain"),
    ],
)
def test_endings_that_one_node_cannot_give(status, cause, certainty):
    outcome = verdict.of_pod(captured("sigkill-not-oom", **status))
    assert (outcome.cause, outcome.certainty) == (cause, certainty)


def test_an_unknown_phase_is_logged_and_tolerated(caplog):
    pod = captured("missing-volume", phase="Hibernating")
    assert (verdict.has_ended(pod), verdict.progress(pod)) == (False, Queued())
    assert "unknown phase 'Hibernating'" in caplog.text


def test_what_was_granted_is_our_container_s_and_not_a_proxy_s():
    pod, memory = captured("oom-pid1"), {"proxy": "9Gi", "main": "64Mi"}
    pod.spec.containers = [Container(name=n, resources=Amounts(limits={"memory": m})) for n, m in memory.items()]
    assert verdict.of_pod(pod).granted == Resources(memory_mb=64)


@pytest.mark.parametrize(
    ("queue", "generation", "is_held"),
    [(None, 1, True), (None, 3, False), ("asyncrunner-held", 1, True), ("default", 1, False)],
    ids=["as created", "suspended by someone else", "in our holding queue", "put in a default queue by Kueue"],
)
def test_only_a_job_that_we_hold_is_released(queue, generation, is_held):
    metadata = {"generation": generation, "labels": {"kueue.x-k8s.io/queue-name": queue} if queue else {}}
    assert suspension.is_held(msgspec.convert({"metadata": metadata, "spec": {"suspend": True}}, Job)) == is_held


@pytest.mark.parametrize(
    ("message", "most"),
    [
        ("maximum memory usage per Container is 1G, but limit is 2Gi", {"memory_mb": 953}),
        ("maximum memory usage per Pod is 2Gi, but limit is 2281701376", {"memory_mb": 1920}),  # beside 128Mi
        ("maximum memory usage per Container is 4Gi, but limit is 8Gi", {}),  # of another container
        ("maximum cpu usage per Container is 500m, but limit is 4", {}),
        (
            "[maximum cpu usage per Container is 2, but limit is 4, "
            "maximum ephemeral-storage usage per Container is 50Mi, but limit is 100Mi]",
            {"cores": 2, "disk_mb": 50},
        ),
        (
            "exceeded quota: q, requested: limits.memory=2Gi,requests.cpu=4, "
            "used: limits.memory=0,requests.cpu=7, limited: limits.memory=1Gi,requests.cpu=8",
            {"memory_mb": 1024},
        ),
    ],
)
def test_the_most_that_a_namespace_takes(message, most):
    assert limits.named_in(message, Resources(cores=4, memory_mb=2048, disk_mb=100)) == Resources(**most)


def test_quantities():
    amounts = ["2Gi", "4G", "107374182400m", "1048576", "1e9", "0.5Gi", "1k", "4GB"]
    assert list(map(mebibytes, amounts)) == [2048, 3815, 103, 1, 954, 512, 1, None]


def test_params_are_sorted_and_those_that_set_a_resource_are_read_as_it():
    resources = {"requests": {"cpu": 2, "memory": "1Gi"}, "limits": {"memory": "4G", "cpu": 3, "nvidia.com/gpu": 1}}
    given = {"host_pid": True, "image": "i", "resources": resources, "activeDeadlineSeconds": 60}
    read = params.read_params(given | {"container": {"security_context": {"runAsUser": 1}}})
    assert read.request == Resources(cores=2, memory_mb=3815, walltime_s=60, gpus=1)
    left = {"requests": {}, "limits": {"cpu": 3}}
    assert read.options == {
        "pod": {"hostPID": True},
        "container": {"image": "i", "resources": left, "securityContext": {"runAsUser": 1}},
    }


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"toleration": []}, "did you mean 'tolerations'"),
        ({"restart_policy": "OnFailure"}, "add a rule"),
        ({"container": {"command": ["x"]}}, "give the job a `command`"),
        ({"resources": {"limits": {"memory": "500m"}}}, "less than a megabyte"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "not a quantity"),
        ({"env": {"A": "b"}}, "the destination's `env`"),
        ({"nodeSelector": "gpu"}, "expected names and values"),
    ],
)
def test_bad_params(given, complaint):
    with pytest.raises(InputError, match=complaint):
        Config(backends={"b": {"type": "kubernetes"}}, destinations={"d": {"params": given}})


def api_of(cluster):
    kubeconfig = {
        "users": [{"name": "u", "user": {"token": "t"}}],
        "current-context": "x",
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
    }
    return Api(KubernetesSettings(kubeconfig=write("kubeconfig", json.dumps(kubeconfig))), Clock())


@asynccontextmanager
async def scripted_api(serve, tls=None, **cluster):
    await (server := web.ServerRunner(web.Server(serve))).setup()
    await web.TCPSite(server, "127.0.0.1", 0, ssl_context=tls).start()
    api = api_of(cluster | {"server": f"{'https' if tls else 'http'}://127.0.0.1:{server.addresses[0][1]}"})
    try:
        yield api
    finally:
        await api.close()
        await server.cleanup()


async def say_hello(_):
    return web.Response(text="hello")


async def test_a_log_that_was_rotated_is_read_from_its_start_again():
    async with scripted_api(say_hello) as api:
        logs = PodLogs(api, Path.cwd())
        assert await anext(logs.read("pods/p/main", 5)) == b""
        with pytest.raises(Shrunk):
            await anext(logs.read("pods/p/main", 6))


def certify(name, *options):
    """As older clusters did, with no key identifiers."""
    bare = ["-addext", "subjectKeyIdentifier=none", "-addext", "authorityKeyIdentifier=none"]
    key = ["-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
    line = ["openssl", "req", "-x509", "-config", "/dev/null", "-subj", f"/CN={name}", "-out", f"{name}.crt"]
    subprocess.run([*line, *key, *bare, *options], check=True, capture_output=True)


async def test_certificates_without_key_identifiers_are_taken_but_chain_and_name_are_checked(monkeypatch):
    usual = ssl.create_default_context

    def as_since_python_3_13(*arguments, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", as_since_python_3_13)
    for authority in ("ca", "other-ca"):
        certify(authority, "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign")
    certify("server", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("server.crt", "server.key")

    async def call(cluster):
        async with scripted_api(say_hello, tls, **{"certificate-authority": "ca.crt"} | cluster) as api:
            return await api.call("GET", "pods")

    assert await call({}) == b"hello"
    with pytest.raises(Misconfigured, match="unable to get local issuer"):
        await call({"certificate-authority": "other-ca.crt"})
    with pytest.raises(Misconfigured, match="Hostname mismatch"):
        await call({"tls-server-name": "other.example.org"})


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "answer", [b"", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"], ids=["none", "begun"]
)
def test_a_cancelled_request_leaves_no_socket_open_though_the_server_is_frozen(run, answer):
    certify("server")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("server.crt", "server.key")

    def answer_once(listener):
        connection = tls.wrap_socket(listener.accept()[0], server_side=True)
        connection.recv(65536)
        connection.sendall(answer)
        return connection

    async def read(api, has_begun):
        async with api.stream("GET", "pods") as response:
            has_begun.set()
            await response.read()

    async def cancel_and_close(listener):
        port = listener.getsockname()[1]
        api = api_of({"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True})
        request = asyncio.create_task(read(api, has_begun := asyncio.Event()))
        with await asyncio.to_thread(answer_once, listener):
            if answer:
                await has_begun.wait()
            await cancel_all([request])
            await api.close()
            return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(cancel_and_close(listener)) == []


def pod(name, version, **more):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version), **more}}


async def test_a_watch_that_expires_or_stays_empty_is_listed_again_and_misses_nothing(caplog):
    huge = pod("b", 3, labels={"new": ""}, annotations={"a": "<" * 5_000_000})
    unread, bookmark = pod("a", 4, annotations={"new": ""}), pod("", 5) | {"spec": {"containers": None}}
    answers = [
        ("list", {"metadata": {"continue": "next"}, "items": [pod("a", 1)]}),
        ("list next", {"metadata": {"resourceVersion": "2"}, "items": [pod("b", 2)]}),
        ("watch 2", [("MODIFIED", huge), ("MODIFIED", unread), ("NEW", pod("x", 4)), ("BOOKMARK", bookmark)]),
        ("watch 5", [("ERROR", {"kind": "Status", "status": "Failure", "code": 410})]),
        ("list", {"metadata": {"resourceVersion": "7"}, "items": [pod("b", 3, labels={"new": ""}), pod("c", 7)]}),
        ("watch 7", []),
        ("list", {"metadata": {"resourceVersion": "1"}, "items": None}),
    ]
    asked, heard, expected = [], [], [request for request, _ in answers]

    async def serve(request):
        query = request.query
        if not answers:
            return web.Response(status=503)
        place = query.get("resourceVersion") or query.get("continue", "")
        asked.append(f"{'watch' if 'watch' in query else 'list'} {place}".strip())
        if isinstance(answer := answers.pop(0)[1], dict):
            return web.json_response(answer)
        return web.Response(text="".join(json.dumps({"type": kind, "object": item}) + "\n" for kind, item in answer))

    async with scripted_api(serve) as api:
        mirror = Mirror(api, Pod, "pods", lambda item, is_gone: heard.append(f"{'-' * is_gone}{item.metadata.name}"))
        watching = asyncio.create_task(mirror.run())
        await until(lambda: mirror.problem)
        watching.cancel()
        await asyncio.wait([watching])
    assert (asked, heard) == (expected, ["a", "b", "b", "-a", "c", "-b", "-c"])
    assert "unknown event 'NEW'" in caplog.text
