"""The objects of one namespace that may run an engine or lead to one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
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
        group = f".{item['apiVersion'].partition('/')[0]}" if is_custom(item) else ""
        kind = item["kind"].lower() + group
        return f"{self.namespace}/{kind}/{item['metadata']['name']}"

    def owners(self, item: Json) -> Iterator[Json]:
        """Those among the objects, from the nearest to the topmost."""
        above, seen = [item], set()
        while above:
            for reference in above.pop()["metadata"].get("ownerReferences", ()):
                if (uid := reference["uid"]) in self._by_uid and uid not in seen:
                    seen.add(uid)
                    above.append(self._by_uid[uid])
                    yield above[-1]

    @cached_property
    def _by_uid(self) -> dict[str, Json]:
        return {item["metadata"].get("uid"): item for item in self.objects}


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
    for item in snapshot.objects:
        if item["kind"] == "ReplicaSet" and item["metadata"].get("ownerReferences"):
            item["spec"] = {}  # a revision, which only links its pods to their Deployment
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


def is_custom(item: Json) -> bool:
    """Whether its type is from outside the core, `apps` and `batch` groups."""
    return "." in item["apiVersion"].rpartition("/")[0]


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
