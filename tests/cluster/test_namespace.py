"""`kvfence check --namespace` with the real kubectl and API server, as a restricted user."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab.cluster import running
from lab.loopback import free_ports
from tests.check import pods
from tests.check.pods import findings, kube, subjects, unread
from tests.cli.conftest import Result

pytestmark = pytest.mark.cluster

ROLE = Path(__file__).parents[2] / "deploy" / "check-role.yaml"
KEY = "sk-kept-in-a-secret-0123456789"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster"), ("auditor", "intern")) as cluster:
        cluster.create(custom_type("leaderworkerset.x-k8s.io", "LeaderWorkerSet"))
        for namespace in ("leaking", "sound", "idle", "empty"):
            scope = f"--namespace={namespace}"
            cluster.kubectl("create", "namespace", namespace)
            cluster.kubectl("apply", scope, f"--filename={ROLE}")
            binding = ("rolebinding", "auditor", "--role=kvfence-check", "--user=auditor")
            cluster.kubectl("create", *binding, scope)
        for role in ("prefill", "decode"):
            deploy(cluster, "leaking", role, "0.5.19", pods.leaking_log(role))
            deploy(cluster, "sound", role, "0.5.23", pods.sound_log(role))
        yield cluster


def custom_type(group, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = f"{kind.lower()}s.{group}"
    return kube("CustomResourceDefinition", name, "", "apiextensions.k8s.io/v1", spec=spec)


def deploy(cluster, namespace, role, version, log):
    """A Deployment, and what its controllers would make. The pod has restarted once."""

    def created(item):
        return json.loads(cluster.kubectl("create", "-f-", "-ojson", stdin=json.dumps(item)))

    key = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": role, "key": "token"}}}
    settings = [{"configMapRef": {"name": role}}]
    pod = pods.pod(f"{role}-5d9f-x7k2p", role, version, namespace, env=[key], envFrom=settings)
    service = {"selector": pod["metadata"]["labels"], "ports": [{"port": 30000}]}
    cluster.create(
        kube("Secret", role, namespace, stringData={"token": KEY}),
        kube("ConfigMap", role, namespace, data={pods.RELEASE: "1"}),
        kube("Service", role, namespace, spec=service),
    )
    workload = created(pods.deployment(role, pod))
    revision = pods.deployment(f"{role}-5d9f", pod) | {"kind": "ReplicaSet"}
    revision = created(pods.own(workload, revision))
    start_up = log[: log.index("ready to roll!\n")]
    cluster.run_pod(pods.own(revision, pod), start_up, previous=log)


@pytest.fixture
def check(cluster):
    def run(*arguments, user="auditor", kubeconfig=cluster.kubeconfig):
        env = os.environ | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(cluster.folder)}
        command = [sys.executable, "-m", "kvfence", "check", f"--context={user}", "--format=json"]
        done = subprocess.run(
            [*command, *arguments], env=env, capture_output=True, text=True, check=False
        )
        return Result(done.returncode, done.stdout, done.stderr)

    return run


def test_the_leaking_pair_fails(check):
    result = check("--namespace", "leaking")
    assert result.status == 1
    assert subjects(result, "pool-below-context", "fail") == {"prefill-5d9f-x7k2p"}
    (exposure,) = findings(result, "past-exposure", "fail")
    assert exposure["locations"][0]["file"].endswith("engine.previous.log")
    assert not unread(result)


def test_the_sound_pair_passes(check):
    result = check("--namespace", "sound")
    assert (result.status, result.verdicts) == (0, {"pass"}), result.out
    assert len(subjects(result, "pool-below-context", "pass")) == 2
    assert findings(result, "past-exposure", "pass")


def test_two_namespaces_stay_apart_and_are_only_read(check, cluster):
    result = check("--namespace=leaking", "--namespace=sound")
    assert result.status == 1
    assert subjects(result, "pool-below-context", "fail") == {"leaking/prefill-5d9f-x7k2p"}
    assert KEY not in result.out + result.err
    requests = cluster.requests("auditor")
    asked = [request["objectRef"] for request in requests if "objectRef" in request]
    assert {request["verb"] for request in requests} == {"get", "list"}
    assert {"pods", "configmaps", "leaderworkersets"} <= {o["resource"] for o in asked}
    assert "secrets" not in {o["resource"] for o in asked}
    assert {o.get("subresource") for o in asked} == {None, "log"}


def test_a_custom_workload_with_no_pods_is_judged(check, cluster):
    template = pods.deployment("", pods.pod("", "prefill", "0.5.19"))["spec"]["template"]
    spec = {"replicas": 0, "leaderWorkerTemplate": {"workerTemplate": template}}
    cluster.create(kube("LeaderWorkerSet", "big", "idle", "leaderworkerset.x-k8s.io/v1", spec=spec))
    result = check("--namespace=idle")
    assert subjects(result, "deferred-release", "fail") == {"big"}


def test_what_a_user_may_not_see_is_inconclusive(check, cluster):
    scope = "--namespace=sound"
    cluster.kubectl("create", "role", "pods", "--verb=get,list", "--resource=pods", scope)
    cluster.kubectl("create", "rolebinding", "intern", "--role=pods", "--user=intern", scope)
    result = check(scope, user="intern")
    assert "inconclusive" in result.verdicts
    for hidden in ("services", "ingresses", "leaderworkersets", "configmaps", "pods/log"):
        assert hidden in unread(result)
    assert "httproutes" not in unread(result)


@pytest.mark.parametrize(
    ("namespace", "user", "message"),
    [
        ("nowhere", "admin", "the cluster has no namespace nowhere"),
        ("nowhere", "auditor", "nowhere does not exist, or shows you nothing"),
        ("empty", "auditor", "Namespace empty shows no engine"),
        ("sound", "nobody", "nobody"),
    ],
)
def test_a_wrong_name_is_an_error(check, namespace, user, message):
    result = check(f"--namespace={namespace}", user=user)
    assert (result.status, result.out) == (2, "")
    assert message in " ".join(result.err.split())


def test_a_cluster_that_is_down_is_an_error(check, cluster, tmp_path):
    config = json.loads(cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "config").write_text(json.dumps(config))
    result = check("--namespace=sound", kubeconfig=tmp_path / "config")
    assert result.status == 2
    assert "cannot read the cluster" in result.err
    assert "refused" in result.err
