"""Live Kubernetes namespaces, read through the user's kubectl.

`kubectl` runs the program, `snapshot` lists the objects, and `containers` ties each container's
log to its own spec. The objects are read as any manifest is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from kvfence.check.facts import Node, Origin, Position, Reading
from kvfence.check.namespace.containers import LiveContainer, share_pools
from kvfence.check.namespace.kubectl import Json, Kubectl
from kvfence.check.namespace.snapshot import Snapshot, config_maps, manifest, take_snapshot
from kvfence.check.sources.manifest import read_manifests
from kvfence.check.sources.yaml_tree import load

CALLS_AT_ONCE = 8


def read_namespaces(
    names: Sequence[str],
    context: str | None,
    timeout: float,
    given: Reading,
    progress: Callable[[str], object],
) -> None:
    """Add the namespaces to `given`, whose files may be about their pods."""
    clients = [Kubectl(name, context, timeout) for name in dict.fromkeys(names)]
    containers: list[LiveContainer] = []
    pool = ThreadPoolExecutor(CALLS_AT_ONCE)
    whole = Reading()
    try:
        snapshots = []
        for kubectl in clients:
            progress(f"Listing namespace {kubectl.namespace}")
            snapshots.append(take_snapshot(kubectl, pool))
        # Together, since a route or a gateway may lead into another namespace.
        files = {s.file(item): manifest(item) for s in snapshots for item in s.objects}
        readings = read_manifests(list(files.items()), lambda _: lambda _: None)
        for kubectl, snapshot in zip(clients, snapshots, strict=True):
            _drop_what_pods_show(snapshot, readings)
            for pod in (item for item in snapshot.objects if item["kind"] == "Pod"):
                file = snapshot.file(pod)
                containers += _containers(kubectl, pod, file, files[file], readings[file])
        for done, _ in enumerate(pool.map(LiveContainer.read_logs, containers), 1):
            progress(f"Read the logs of {done:,} of {len(containers):,} containers")
    finally:
        pool.shutdown(cancel_futures=True)
    for reading in (*readings.values(), *(snapshot.unseen for snapshot in snapshots)):
        whole.absorb(reading)
    containers = _without_plain_workers(containers)
    saved = _take_saved(given, containers)
    for container in containers:
        whole.nodes += container.nodes(saved.get(container, []))
        whole.absorb(container.reading)
    share_pools(whole.nodes)
    for node in whole.nodes:
        node.from_cluster = True
    serving = [c for c in containers if c.declared or c.current or readings[c.file].nodes]
    for snapshot in snapshots:
        _mark_changed_config_maps(snapshot, serving, whole)
        if not any(node.namespace == snapshot.namespace for node in whole.nodes):
            problem = f"Namespace {snapshot.namespace} shows no engine, router or gateway."
            whole.mark_unread(
                Position(snapshot.namespace), problem, "Check its name and --context."
            )
    whole.unread = list(dict.fromkeys(whole.unread))
    given.absorb(whole)


def _containers(
    kubectl: Kubectl, pod: Json, file: str, text: str, reading: Reading
) -> Iterator[LiveContainer]:
    """A pod's containers and sidecars. Each takes its engines out of `reading`."""
    spec = load(file, text)[0].get("spec")
    for part in ("containers", "initContainers"):
        for tree, plain in zip(spec.get(part).items, pod["spec"].get(part, ()), strict=True):
            if part == "containers" or plain.get("restartPolicy"):
                line = tree.get("image").at.line
                own = [
                    n for n in reading.nodes if n.is_engine and n.image and n.image.at.line == line
                ]
                reading.nodes = [n for n in reading.nodes if not any(n is o for o in own)]
                yield LiveContainer(kubectl, pod, plain, file, own)


def _drop_what_pods_show(snapshot: Snapshot, readings: dict[str, Reading]) -> None:
    """A workload counts only for what none of its pods runs, as when it is scaled to zero."""
    by_uid = {item["metadata"].get("uid"): item for item in snapshot.objects}
    images: dict[str, set[str]] = defaultdict(set)  # that the pods below each object run
    parents = set()
    for item in snapshot.objects:
        if "template" not in item.get("spec", {}) and item["kind"] != "Pod":
            continue
        runs = item["spec"].get("containers", []) + item["spec"].get("initContainers", [])
        above, seen = [item], set()
        while above:
            for owner in above.pop()["metadata"].get("ownerReferences", ()):
                if (parent := by_uid.get(owner["uid"])) and owner["uid"] not in seen:
                    seen.add(owner["uid"])
                    above.append(parent)
                    parents.add(snapshot.file(parent))
                    images[snapshot.file(parent)] |= {container["image"] for container in runs}
    for item in snapshot.objects:
        file = snapshot.file(item)
        reading, running = readings[file], images[file]
        # An operator's own object is spelt out, with its defaults, in the workloads that it made.
        custom = "." in item.get("apiVersion", "").rpartition("/")[0]
        revision = item["kind"] == "ReplicaSet" and item["metadata"].get("ownerReferences")
        if (custom and file in parents) or revision:
            reading.nodes, reading.unread = [], []
        elif item["kind"] != "Pod" and running:
            reading.nodes = [n for n in reading.nodes if n.image and n.image.value not in running]
            reading.unread = reading.unread if reading.nodes else []


def _without_plain_workers(containers: list[LiveContainer]) -> list[LiveContainer]:
    """A LeaderWorkerSet's worker that logs no engine, such as Ray's, is part of its leader's."""
    led = {c.group for c in containers if c.group and c.current and not c.is_worker}
    return [c for c in containers if c.current or c.failed or not (c.is_worker and c.group in led)]


def _take_saved(given: Reading, containers: list[LiveContainer]) -> dict[LiveContainer, list[Node]]:
    """Take out the nodes of the user's files that are named after exactly one engine's pod."""
    engines = [c for c in containers if c.declared or c.current]
    uses = Counter(c.pod_name for c in engines)
    by_name = {c.pod_name: c for c in engines if uses[c.pod_name] == 1}
    in_file = Counter(node.at.file for node in given.nodes)
    saved, others = defaultdict(list), []
    for node in given.nodes:
        stem = re.split(r"\.|[-_]server.?info", PurePath(node.at.file).name)[0]
        fits = node.is_engine and Origin.DECLARED not in node.origins and in_file[node.at.file] == 1
        if fits and stem in by_name:
            saved[by_name[stem]].append(node)
        else:
            others.append(node)
    given.nodes = others
    return saved


def _mark_changed_config_maps(
    snapshot: Snapshot, containers: list[LiveContainer], whole: Reading
) -> None:
    """A process keeps the settings that it started with, whatever its ConfigMap says now."""
    changed = {}
    for item in (item for item in snapshot.objects if item["kind"] == "ConfigMap"):
        metadata = item["metadata"]
        writes = (w for w in metadata.get("managedFields", ()) if "f:data" in w.get("fieldsV1", {}))
        times = [metadata.get("creationTimestamp") or "", *(w.get("time", "") for w in writes)]
        changed[metadata["name"]] = snapshot.file(item), max(times)
    for container in (c for c in containers if c.kubectl.namespace == snapshot.namespace):
        mounted = {mount["name"] for mount in container.spec.get("volumeMounts", ())}
        volumes = [v for v in container.pod["spec"].get("volumes", ()) if v["name"] in mounted]
        for name in changed.keys() & config_maps([container.spec, volumes]):
            file, time = changed[name]
            if container.started and time > container.started:
                problem = f"ConfigMap {name} changed after a pod that reads it had started."
                whole.mark_unread(Position(file), problem, "Restart its pods, and check again.")
