"""Reads a set of objects, counting each process once however many objects describe it."""

import re
from collections import defaultdict

from kvfence.check.facts import Node, Reading
from kvfence.check.sources.container import count
from kvfence.check.sources.kubernetes.helm import charted
from kvfence.check.sources.kubernetes.kinds import LWS, workloads
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.pod import read_workload
from kvfence.check.sources.words import vocabulary

MAX_OWNERS = 10

_ENGINE_IMAGE = re.compile(r"^(?:\S*/)?(?:lmsysorg/sglang|vllm-openai)(?:[:@]\S+)?$")
_NO_PODS = vocabulary(
    "Node Event ConfigMap ControllerRevision CustomResourceDefinition ServingRuntime "
    "ClusterServingRuntime LLMInferenceServiceConfig"
)


def read_objects(objects: list[Object], readings: dict[str, Reading]) -> None:
    cluster = Cluster(objects)
    images: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    pods = []
    for item in cluster.objects:
        if item.kind == "Pod" and _owner(item):
            pods.append(item)
        elif _root(item, cluster) is item and not _is_retired(item):
            part = _read(item, cluster)
            images[item.kind, item.namespace, item.name] |= {_image(node) for node in part.nodes}
            readings[item.file].absorb(part)
    alike: dict[tuple[str, ...], Node] = {}
    for pod in pods:
        if _is_retired(pod) or pod.tree.get("metadata", "labels", LWS + "worker-index").text > "0":
            continue
        root, part = _root(pod, cluster), _read(pod, cluster)
        nodes, part.nodes = part.nodes, []
        for node in nodes:
            # A pod that a stalled rollout left on another image is a node of its own.
            if _image(node) in images[root.kind, root.namespace, root.name]:
                continue
            node.name = node.name.replace(pod.name, (_owner(pod) or ("", ""))[1], 1)
            key = (pod.file, pod.namespace, node.name, _image(node), _settings(node))
            if alike.setdefault(key, node) is node:
                part.nodes.append(node)
            else:
                alike[key].replicas += 1
        readings[pod.file].absorb(part)


def _read(item: Object, cluster: Cluster) -> Reading:
    reading = Reading()
    found = [] if item.kind else charted(item.tree)
    if not found and (item.kind or item.partial or "metadata" in item.tree):
        found = list(workloads(item, cluster))
    for workload in found:
        workload.name = workload.name or "unnamed"
        reading.absorb(read_workload(workload, item, cluster))
    if not found and item.kind not in _NO_PODS and "servingEngineSpec" not in item.tree:
        places = (t for t in item.tree.walk() if _ENGINE_IMAGE.search(t.text[:200]))
        if image := next(places, None):
            problem = "this names an engine's image, in a layout that is not known"
            remedy = "Check the output of `helm template` or `kubectl get pods -o yaml` instead."
            reading.mark_unread(image.at, problem, remedy)
    for node in reading.nodes:
        node.namespace = item.namespace or None
        if item.kind == "StatefulSet" and (size := node.flags.get("nnodes")):
            node.replicas = -(-node.replicas // max(count(str(size.value)), 1))
    return reading


def _image(node: Node) -> str:
    return node.image.value if node.image else ""


def _settings(node: Node) -> str:
    return repr([(name, flag.value) for name, flag in node.flags.items()])


def _is_retired(item: Object) -> bool:
    if item.kind == "ReplicaSet":
        return item.tree.get("spec", "replicas").text == "0" and _owner(item) is not None
    return item.kind == "Pod" and item.tree.get("status", "phase").text in ("Succeeded", "Failed")


def _owner(item: Object) -> tuple[str, str] | None:
    """The kind and name of its controller, passing over a Deployment's ReplicaSet."""
    labels = item.tree.get("metadata", "labels")
    for reference in item.tree.get("metadata", "ownerReferences").items:
        kind, name = reference.get("kind").text, reference.get("name").text
        if kind == "ReplicaSet" and (suffix := labels.get("pod-template-hash").text):
            return "Deployment", name.removesuffix(f"-{suffix}")
        if kind in ("Pod", "StatefulSet") and (group := labels.get(LWS + "name").text):
            return "LeaderWorkerSet", group
        return kind, name
    return None


def _root(item: Object, cluster: Cluster) -> Object:
    """Its topmost controller among the inputs that describes pods; else itself."""
    root = above = item
    for _ in range(MAX_OWNERS):
        if (owner := _owner(above)) is None or (found := cluster.find(*owner, above)) is None:
            return root
        above = found
        root = found if next(workloads(found, cluster), None) else root
    return item  # owners in a ring
