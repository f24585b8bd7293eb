"""Live Kubernetes namespaces, read through the user's kubectl.

`kubectl` runs the program, `snapshot` lists the objects, `specs` reads them as manifests, and
`containers` ties each container's log to its own spec.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from kvfence.check.facts import Node, Origin, Position, Reading
from kvfence.check.namespace.containers import LiveContainer, share_pools
from kvfence.check.namespace.kubectl import Kubectl
from kvfence.check.namespace.snapshot import Snapshot, config_maps, take_snapshot
from kvfence.check.namespace.specs import containers_of, read_specs

CALLS_AT_ONCE = 8


def read_namespaces(
    names: Sequence[str],
    context: str | None,
    timeout: float,
    given: Reading,
    status: Callable[[str], object],
) -> None:
    """Add the namespaces to `given`, whose files may be about their pods."""
    clients = [Kubectl(name, context, timeout) for name in dict.fromkeys(names)]
    snapshots: list[Snapshot] = []
    containers: list[LiveContainer] = []
    pool = ThreadPoolExecutor(CALLS_AT_ONCE)
    try:
        for kubectl in clients:
            status(f"Listing namespace {kubectl.namespace}")
            snapshots.append(take_snapshot(kubectl, pool))
            containers += containers_of(snapshots[-1], kubectl)
        readings = read_specs(snapshots, containers)
        status(f"Reading the logs of {len(containers):,} containers")
        for done, _ in enumerate(pool.map(LiveContainer.read_logs, containers), 1):
            status(f"Read the logs of {done:,} of {len(containers):,} containers")
    finally:
        pool.shutdown(cancel_futures=True)
    if any(container.logged_program and not container.declared for container in containers):
        readings = read_specs(snapshots, containers)
    whole = Reading()
    for reading in (*readings.values(), *(snapshot.unseen for snapshot in snapshots)):
        whole.absorb(reading)
    containers = _without_plain_workers(containers)
    saved = _take_saved(given, containers)
    for container in containers:
        whole.nodes += container.nodes(saved.get(container, []))
        whole.absorb(container.reading)
    share_pools(whole.nodes)
    for node in (*whole.nodes, *whole.others):
        node.from_cluster = True
        node.name = f"{node.namespace}/{node.name}" if len(clients) > 1 else node.name
    serving = [c for c in containers if c.declared or c.current or readings[c.file].nodes]
    for snapshot in snapshots:
        _mark_changed_config_maps(snapshot, serving, whole)
        if not any(node.namespace == snapshot.namespace for node in whole.nodes):
            problem = f"Namespace {snapshot.namespace} shows no engine, router or gateway."
            remedy = "Check its name and --context."
            whole.mark_unread(Position(snapshot.namespace), problem, remedy)
    whole.unread = list(dict.fromkeys(whole.unread))
    given.absorb(whole)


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
