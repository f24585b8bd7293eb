"""A real Kubernetes API server on loopback, with RBAC, an audit log and a stand-in kubelet.

There is no scheduler, controller or container runtime. A pod "runs" once `Cluster.run_pod` has
written its status and given the stand-in kubelet its logs. etcd, kube-apiserver, kubectl and
openssl must be on PATH: `make test-cluster` installs them.
"""

import json
import secrets
import shutil
import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from lab.errors import LabError
from lab.loopback import HOST, free_ports, url
from lab.supervisor import Supervisor, run_step

PROGRAMS = ("etcd", "kube-apiserver", "kubectl", "openssl")
ADMIN = "admin"
NODE = "stand-in"
START_SECONDS = 180

Json = dict[str, Any]
Logs = dict[tuple[str, bool], bytes]  # by NAMESPACE/POD/CONTAINER, and whether it is the previous


def missing_programs() -> list[str]:
    return [program for program in PROGRAMS if not shutil.which(program)]


@dataclass
class Cluster:
    folder: Path
    logs: Logs

    @property
    def kubeconfig(self) -> Path:
        """It has a context named after each user. The current one is the administrator's."""
        return self.folder / "kubeconfig"

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run(
            ["kubectl", *own, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        if done.returncode:
            raise LabError(f"kubectl {arguments[0]} failed: {done.stderr.strip()}")
        return done.stdout

    def create(self, *objects: Json) -> None:
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--filename=-", stdin=json.dumps(items))

    def set_status(self, status: Json, *target: str) -> None:
        patch = json.dumps({"status": status})
        self.kubectl("patch", *target, "--subresource=status", "--type=merge", f"--patch={patch}")

    def run_pod(self, pod: Json, log: str, previous: str | None = None) -> None:
        """Create a pod of one container, as if that had written these logs."""
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        (container,) = pod["spec"]["containers"]
        self.create(pod | {"spec": pod["spec"] | {"nodeName": NODE}})
        state = {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": True,
            "restartCount": int(previous is not None),
            "state": {"running": {"startedAt": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}},
        }
        status = {"phase": "Running", "containerStatuses": [state]}
        self.set_status(status, "pod", name, f"--namespace={namespace}")
        path = f"{namespace}/{name}/{container['name']}"
        self.logs[path, False] = log.encode()
        if previous is not None:
            self.logs[path, True] = previous.encode()

    def requests(self, user: str) -> list[Json]:
        """The audit log's record of each request by that user, allowed or not."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        return [e for e in map(json.loads, lines) if e["user"].get("username") == user]


@contextmanager
def running(folder: Path, users: tuple[str, ...] = ()) -> Iterator[Cluster]:
    """Start a cluster whose files are all in `folder`. The `users` start with no rights."""
    if missing := missing_programs():
        raise LabError(f"{', '.join(missing)} must be on PATH: see `make test-cluster`")
    client, peer, port = free_ports(3)
    certificate, key = folder / "server.crt", folder / "server.key"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -addext subjectAltName=IP:{HOST}"
    run_step("openssl", ["openssl", *request.split(), "-keyout", key, "-out", certificate], folder)
    cluster = Cluster(folder, {})
    _write_accounts(cluster, (ADMIN, *users), port, certificate)
    rules = [{"level": "Metadata", "users": [ADMIN, *users], "omitStages": ["ResponseComplete"]}]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
    (folder / "audit.json").write_text(json.dumps(policy))
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": url(client),
        "advertise-client-urls": url(client),
        "listen-peer-urls": url(peer),
        "initial-advertise-peer-urls": url(peer),
        "initial-cluster": f"default={url(peer)}",
    }
    server = {
        "etcd-servers": url(client),
        "bind-address": HOST,
        "advertise-address": HOST,
        "endpoint-reconciler-type": "none",  # it refuses a loopback address
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "kubelet-certificate-authority": certificate,
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-issuer": f"https://{HOST}:{port}",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.96.0.0/24",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "allow-privileged": "true",  # as on real clusters, so that it is Pod Security that refuses
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
        "audit-policy-file": folder / "audit.json",
        "audit-log-path": folder / "audit.log",
    }
    with Supervisor(folder) as supervisor, _kubelet(cluster.logs, certificate, key) as kubelet:
        for program, options in (("etcd", etcd), ("kube-apiserver", server)):
            node = supervisor.start(program, [program, *(f"--{k}={v}" for k, v in options.items())])
        supervisor.wait(node, lambda: _is_ready(port, certificate), START_SECONDS)
        status = {
            "addresses": [{"type": "InternalIP", "address": HOST}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet}},
        }
        cluster.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}, "status": status}
        )
        yield cluster


def _write_accounts(cluster: Cluster, users: tuple[str, ...], port: int, authority: Path) -> None:
    tokens = {user: secrets.token_hex(16) for user in users}
    rows = (f"{t},{u},{u},{'system:masters' if u == ADMIN else 'lab'}\n" for u, t in tokens.items())
    (cluster.folder / "tokens.csv").write_text("".join(rows))
    server = {"server": f"https://{HOST}:{port}", "certificate-authority": str(authority)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": ADMIN,
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": user, "user": {"token": token}} for user, token in tokens.items()],
        "contexts": [{"name": user, "context": {"cluster": "lab", "user": user}} for user in users],
    }
    cluster.kubeconfig.touch(0o600)
    cluster.kubeconfig.write_text(json.dumps(config))


def _is_ready(port: int, authority: Path) -> bool:
    context = ssl.create_default_context(cafile=authority)
    with closing(HTTPSConnection(HOST, port, timeout=5, context=context)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False


@contextmanager
def _kubelet(logs: Logs, certificate: Path, key: Path) -> Iterator[int]:
    """Serve /containerLogs, and nothing else of a kubelet's, on the port that is yielded."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            _, _, path, query, _ = urlsplit(self.path)
            options = parse_qs(query)
            body = logs.get((path.removeprefix("/containerLogs/"), "previous" in options))
            if body is not None and "limitBytes" in options:
                body = body[: int(options["limitBytes"][0])]
            self.send_response(400 if body is None else 200)
            body = b"container not found" if body is None else body
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
