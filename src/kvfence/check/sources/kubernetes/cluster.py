"""Reads a set of objects, counting each process once however many objects describe it."""

from collections import defaultdict

from kvfence.check.facts import Node, Reading
from kvfence.check.sources.container import count, doubt
from kvfence.check.sources.engine_config import read_engine_config
from kvfence.check.sources.kubernetes.kinds import workloads
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.pod import read_workload
from kvfence.check.sources.kubernetes.search import LWS

MAX_OWNERS = 10

_STORES = ("ConfigMap", "Secret")


def read_objects(objects: list[Object], readings: dict[str, Reading]) -> None:
    cluster = Cluster(objects)
    images: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    pods, stores = [], []
    for item in cluster.objects:
        if item.kind == "Pod" and _owner(item):
            pods.append(item)
        elif item.kind in _STORES:
            stores.append(item)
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
    for store in stores:  # last, as it is now known what the pods use
        readings[store.file].absorb(_read(store, cluster))
    for file, node in cluster.services.loose_ends():
        readings[file].others.append(node)


def _read(item: Object, cluster: Cluster) -> Reading:
    reading = Reading()
    try:
        found = list(workloads(item, cluster))
    except RecursionError:
        problem = "the documents within this one nest too deeply to follow"
        return reading.mark_unread(item.tree.at, problem, "Give the inner ones as files.")
    pods = (pod for workload in found for pod in workload.templates)
    images = {c.get("image").text for pod in pods for c in pod.get("spec", "containers").items}
    # One sign is enough, and an image that a container was read with is no sign of another engine.
    signs = [w for w in found if not w.templates and not _is_among(w.image, images)]
    if not item.kind and signs and read_engine_config(item.file, item.tree).nodes:
        signs = []
    for workload in [*(w for w in found if w.templates), *signs[:1]]:
        workload.name = workload.name or "unnamed"
        reading.absorb(read_workload(workload, item, cluster))
    for node in (*reading.nodes, *reading.others):
        node.namespace = item.namespace or None
        if item.doubtful:
            doubt(node)
        if item.kind == "StatefulSet" and (size := node.flags.get("nnodes")):
            node.replicas = -(-node.replicas // max(count(str(size.value)), 1))
    return reading


def _is_among(sign: str, images: set[str]) -> bool:
    sign = sign.removeprefix("docker:")
    return bool(sign) and any(sign in (image, image.rpartition(":")[0]) for image in images)


def _image(node: Node) -> str:
    return node.image.value if node.image else ""


def _settings(node: Node) -> str:
    return repr([(name, flag.value) for name, flag in node.flags.items()])


def _is_retired(item: Object) -> bool:
    if item.kind == "ReplicaSet":
        return item.tree.get("spec", "replicas").text == "0" and _owner(item) is not None
    if item.kind == "ControllerRevision":  # a past copy of its owner
        return _owner(item) is not None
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
        root = found if any(w.templates for w in workloads(found, cluster)) else root
    return item  # owners in a ring
