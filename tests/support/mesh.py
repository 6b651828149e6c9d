"""A service mesh for the Kubernetes test bed: a real mutating webhook, which adds a proxy to Pods that ask for one.

Run as a program, this is the webhook's server.
"""

import base64
import json
import ssl
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tests.support.beds import ROOT
from tests.support.helpers import wait_for

PATCH = "mesh.test/patch"  # a Pod's annotation, with what the webhook is to do to it
PLACES = {"first": "/spec/containers/0", "last": "/spec/containers/-", "native": "/spec/initContainers"}
STAYS = "trap 'exit 0' TERM; echo proxy; sleep 600 & wait"


def proxy(kube, command=STAYS):
    resources = {"limits": {"memory": "32Mi"}}
    return {"name": "proxy", "image": kube.image, "command": ["sh", "-c", command], "resources": resources}


def with_proxy(kube, place, command=STAYS):
    """Metadata for a Pod, which also serves as a destination's params."""
    container = proxy(kube, command)
    value = [container | {"restartPolicy": "Always"}] if place == "native" else container
    return {"annotations": {PATCH: json.dumps([{"op": "add", "path": PLACES[place], "value": value}])}}


@contextmanager
def installed(kube):
    [node] = psutil.Process(int((kube.home / "pid").read_text())).children()
    # The API server reaches only the loopback of the node's own network.
    line = ["nsenter", f"--net=/proc/{node.pid}/ns/net", sys.executable, "-m", __name__, kube.home / "pki"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, cwd=ROOT) as server:
        try:
            _register(kube, port=int(server.stdout.readline()))
            yield
        finally:
            server.kill()
            kube.kubectl("delete", "mutatingwebhookconfiguration", "mesh", "--ignore-not-found")


def _register(kube, port):
    authority = base64.b64encode((kube.home / "pki/ca.crt").read_bytes()).decode()
    webhook = {
        "name": "mesh.asyncrunner.test",
        "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": authority},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    kube.apply(**kind, metadata={"name": "mesh"}, webhooks=[webhook])
    trial = [
        "run",
        "trial",
        f"--image={kube.image}",
        f"--overrides={json.dumps({'metadata': with_proxy(kube, 'last')})}",
    ]
    wait_for(lambda: "proxy" in kube.kubectl(*trial, "--dry-run=server", "-o", "jsonpath={.spec.containers[*].name}"))


class _Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        patch = request["object"]["metadata"].get("annotations", {}).get(PATCH, "[]")
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        review["response"]["patch"] = base64.b64encode(patch.encode()).decode()
        body = json.dumps(review).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _serve(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{pki}/apiserver.crt", f"{pki}/apiserver.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Webhook)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(sys.argv[1])
