"""The Helm chart on a real API server, in a namespace at the restricted Pod Security level."""

import json
import os

import pytest

from lab.cluster import running
from lab.errors import LabError
from tests.deploy.test_chart import CHART, EVERYTHING, EXAMPLE, OPERATED
from tests.deploy.tools import succeed

pytestmark = pytest.mark.cluster

SCOPE = "--namespace=restricted"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster")) as cluster:
        for namespace in ("restricted", "models"):
            cluster.kubectl("create", "namespace", namespace)
        level = "pod-security.kubernetes.io/enforce=restricted"
        cluster.kubectl("label", "namespace", "restricted", level)
        yield cluster


def helm(cluster, verb, values):
    path = cluster.folder / "values.json"
    path.write_text(json.dumps(values))
    env = {"PATH": os.environ["PATH"], "HOME": cluster.folder, "KUBECONFIG": cluster.kubeconfig}
    succeed("helm", verb, "kv", CHART, SCOPE, "-f", EXAMPLE, "-f", path, env=env)


def stored(cluster, kind, scope=SCOPE):
    items = json.loads(cluster.kubectl("get", kind, scope, "--output=json"))["items"]
    return {item["metadata"]["name"]: item for item in items}


def create_pod(cluster, deployment):
    """What a controller would do, and the step at which Pod Security is enforced."""
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"generateName": "kv-", "namespace": "restricted"}
    cluster.create({"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata})


def test_the_chart_installs_and_upgrades_and_its_pods_are_admitted(cluster):
    for verb, values in (("install", {}), ("upgrade", EVERYTHING), ("upgrade", OPERATED)):
        helm(cluster, verb, values)
        deployments = stored(cluster, "deployments")
        for deployment in deployments.values():
            create_pod(cluster, deployment)
    assert len(stored(cluster, "pods")) == 6
    assert stored(cluster, "hpa").keys() == {"kv-gateway"}
    assert stored(cluster, "services")["kv-gateway"]["metadata"]["annotations"]["on"] == "service"
    assert len(stored(cluster, "networkpolicies", "--namespace=models")) == 2

    (container,) = deployments["kv-gateway"]["spec"]["template"]["spec"]["containers"]
    container["securityContext"] |= {"privileged": True, "allowPrivilegeEscalation": True}
    with pytest.raises(LabError, match=r'violates PodSecurity "restricted.*privileged'):
        create_pod(cluster, deployments["kv-gateway"])

    helm(cluster, "upgrade", {})
    assert stored(cluster, "hpa") == stored(cluster, "networkpolicies", "--namespace=models") == {}
    assert stored(cluster, "deployments")["kv-gateway"]["spec"]["replicas"] == 2
