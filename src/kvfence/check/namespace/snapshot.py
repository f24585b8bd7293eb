"""The objects of one namespace that may run an engine or lead to one."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from kvfence.check.facts import Position, Reading
from kvfence.check.namespace.kubectl import Json, Kubectl, KubectlError
from kvfence.errors import InputError

# All that is ever listed, by API group. deploy/check-role.yaml grants the same.
RESOURCES = {
    "": "pods services",
    "apps": "deployments replicasets statefulsets daemonsets",
    "batch": "jobs cronjobs",
    "leaderworkerset.x-k8s.io": "leaderworkersets",
    "workloads.x-k8s.io": "rolebasedgroups",
    "nvidia.com": "dynamographdeployments dynamocomponentdeployments",
    "serving.kserve.io": "inferenceservices llminferenceservices",
    "ome.io": "inferenceservices",
    "ray.io": "rayservices rayclusters",
    "production-stack.vllm.ai": "vllmruntimes",
    "networking.k8s.io": "ingresses",
    "gateway.networking.k8s.io": "httproutes grpcroutes tcproutes tlsroutes",
    "inference.networking.k8s.io": "inferencepools",
    "inference.networking.x-k8s.io": "inferencepools",
    "route.openshift.io": "routes",
    "networking.istio.io": "virtualservices",
    "traefik.io": "ingressroutes",
    "projectcontour.io": "httpproxies",
}
GRANT = "Ask for the Role in kvfence's deploy/check-role.yaml."

_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_CONFIG_MAP_KEYS = ("configMap", "configMapRef", "configMapKeyRef")
_IN_EVERY_POD = {"kube-root-ca.crt", "openshift-service-ca.crt", "istio-ca-root-cert"}
_NAMES_A_CALL = 50


@dataclass
class Snapshot:
    namespace: str
    objects: list[Json] = field(default_factory=list)
    unseen: Reading = field(default_factory=Reading)

    def file(self, item: Json) -> str:
        """What stands for a file's name in positions, such as `serving/pod/prefill-0`."""
        group = item.get("apiVersion", "").rpartition("/")[0]
        kind = item["kind"].lower() + (f".{group}" if "." in group else "")
        return f"{self.namespace}/{kind}/{item['metadata']['name']}"


def take_snapshot(kubectl: Kubectl, pool: Executor) -> Snapshot:
    snapshot = Snapshot(kubectl.namespace)
    try:
        served, complaint = kubectl.resource_types()
    except KubectlError as error:
        raise InputError(f"kubectl cannot read the cluster: {error}") from None
    failures: dict[str, list[str]] = defaultdict(list)
    calls = []
    for group, resources in RESOURCES.items():
        for name in (f"{resource}.{group}".rstrip(".") for resource in resources.split()):
            if name in served or not group:
                calls.append((name, pool.submit(kubectl.get, name)))
            elif f" {group}/" in complaint:
                failures["its API does not answer"].append(name)

    def collect() -> None:
        while calls:
            name, call = calls.pop(0)
            try:
                snapshot.objects += filter(_is_current, call.result())
            except KubectlError as error:
                failures["" if error.reason == "Forbidden" else str(error)].append(name)

    collect()
    if not snapshot.objects:
        _require_namespace(kubectl)
    names = sorted({name for item in snapshot.objects for name in config_maps(item.get("spec"))})
    for start in range(0, len(names), _NAMES_A_CALL):
        batch = names[start : start + _NAMES_A_CALL]
        calls.append(("configmaps", pool.submit(kubectl.get, "configmaps", *batch)))
    collect()
    for cause, types in failures.items():
        what = f"{', '.join(dict.fromkeys(types))} in namespace {kubectl.namespace}"
        problem = (
            f"kubectl could not read {what} ({cause})" if cause else f"You may not read {what}"
        )
        snapshot.unseen.mark_unread(
            Position(kubectl.namespace),
            f"{problem}, which could hide an engine or a way in.",
            "Try again." if cause else GRANT,
        )
    return snapshot


def manifest(item: Json) -> str:
    """An object as a manifest. With no owner, a pod is read for itself and not as a replica."""
    kept = {
        k: v for k, v in item["metadata"].items() if k not in ("managedFields", "ownerReferences")
    }
    parts = {k: v for k, v in item.items() if k not in ("status", "binaryData")}
    return json.dumps(parts | {"metadata": kept}, indent=2, ensure_ascii=False)


def config_maps(value: Any) -> Iterator[str]:
    """The names of the ConfigMaps that a spec refers to."""
    if isinstance(value, list):
        for entry in value:
            yield from config_maps(entry)
    elif isinstance(value, dict):
        for key, child in value.items():
            if key not in _CONFIG_MAP_KEYS or not isinstance(child, dict):
                yield from config_maps(child)
            elif _NAME.fullmatch(name := str(child.get("name", ""))) and name not in _IN_EVERY_POD:
                yield name


def _is_current(item: Json) -> bool:
    """Whether it runs, or may run again."""
    status = item.get("status") or {}
    if item["kind"] == "Job":
        ended = (c for c in status.get("conditions") or () if c["type"] in ("Complete", "Failed"))
        return not any(condition["status"] == "True" for condition in ended)
    return item["kind"] != "Pod" or status.get("phase") not in ("Succeeded", "Failed")


def _require_namespace(kubectl: Kubectl) -> None:
    """A list in a namespace that does not exist is empty, and no error."""
    try:
        exists = kubectl.get("namespaces", kubectl.namespace)
    except KubectlError as error:
        raise InputError(
            f"namespace {kubectl.namespace} does not exist, or shows you nothing: {error}. {GRANT}"
        ) from None
    if not exists:
        raise InputError(f"the cluster has no namespace {kubectl.namespace}")
