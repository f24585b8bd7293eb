"""What a namespace's objects declare, read as manifests, with each pod as a node of its own."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

from kvfence.check.facts import Program, Reading
from kvfence.check.namespace.containers import LiveContainer
from kvfence.check.namespace.kubectl import Json, Kubectl
from kvfence.check.namespace.snapshot import Snapshot, is_custom
from kvfence.check.sources.manifest import read_manifests
from kvfence.check.sources.yaml_tree import load

_PARTS = ("containers", "initContainers")
_COMMANDS = {Program.SGLANG: ["sglang", "serve"], Program.VLLM: ["vllm", "serve"]}


def containers_of(snapshot: Snapshot, kubectl: Kubectl) -> Iterator[LiveContainer]:
    """The containers and sidecars of every pod."""
    for pod in (item for item in snapshot.objects if item["kind"] == "Pod"):
        sidecars = [c for c in pod["spec"].get("initContainers", ()) if c.get("restartPolicy")]
        for spec in pod["spec"]["containers"] + sidecars:
            yield LiveContainer(kubectl, pod, spec, snapshot.file(pod))


def read_specs(
    snapshots: Sequence[Snapshot], containers: Sequence[LiveContainer]
) -> dict[str, Reading]:
    """A Reading for each object, less the engines, which go to their containers.

    The namespaces are read together, since a route or a gateway may lead into another.
    """
    by_pod = defaultdict(list)
    for container in containers:
        by_pod[container.file].append(container)
    files = {
        (file := snapshot.file(item)): _manifest(item, by_pod.get(file, []))
        for snapshot in snapshots
        for item in snapshot.objects
    }
    readings = read_manifests(list(files.items()), lambda _: lambda _: None)
    for snapshot in snapshots:
        _drop_what_pods_show(snapshot, readings)
        _place(snapshot, readings)
    for file, own in by_pod.items():
        if any(node.is_engine for node in readings[file].nodes):
            _hand_out(readings[file], _image_lines(file, files[file]), own)
    return readings


def _manifest(item: Json, containers: list[LiveContainer]) -> str:
    """With no owner, a pod is read for itself and not as a replica."""
    dropped = ("managedFields", "ownerReferences", "status", "binaryData")
    shown = {key: value for key, value in item.items() if key not in dropped}
    shown["metadata"] = {k: v for k, v in item["metadata"].items() if k not in dropped}
    # Where only its log shows an engine, a command makes its variables and Services count.
    if hidden := {c.spec["name"]: c.logged_program for c in containers if not c.declared}:
        shown = deepcopy(shown)
        for spec in (spec for part in _PARTS for spec in shown["spec"].get(part, ())):
            if program := hidden.get(spec["name"]):
                spec |= {"command": _COMMANDS[program], "args": []}
    return json.dumps(shown, indent=2, ensure_ascii=False)


def _image_lines(file: str, text: str) -> dict[str, int]:
    spec = load(file, text)[0].get("spec")
    trees = (tree for part in _PARTS for tree in spec.get(part).items)
    return {tree.get("name").text: tree.get("image").at.line for tree in trees}


def _hand_out(reading: Reading, lines: dict[str, int], containers: list[LiveContainer]) -> None:
    """Move a pod's engines to their containers, which the place of each one's image tells."""
    for container in containers:
        line = lines[container.spec["name"]]
        own = [n for n in reading.nodes if n.is_engine and n.image and n.image.at.line == line]
        reading.nodes = [node for node in reading.nodes if not any(node is o for o in own)]
        if container.logged_program and not container.declared:
            own = [replace(n, flags={}, role=None, all_flags=False, all_env=False) for n in own]
        container.declared = own


def _drop_what_pods_show(snapshot: Snapshot, readings: dict[str, Reading]) -> None:
    """A workload counts only for what none of its pods runs, as when it is scaled to zero."""
    images: dict[str, set[str]] = {}  # that the pods below each owner run
    for item in snapshot.objects:
        if item["kind"] == "Pod" or "template" in item.get("spec", {}):
            runs = {c["image"] for part in _PARTS for c in item["spec"].get(part, ())}
            for owner in snapshot.owners(item):
                images.setdefault(snapshot.file(owner), set()).update(runs)
    for item in snapshot.objects:
        if item["kind"] == "Pod" or (file := snapshot.file(item)) not in images:
            continue
        reading, running = readings[file], images[file]
        # An operator's own object is spelt out, with its defaults, in the workloads that it made.
        if is_custom(item):
            readings[file] = Reading(secrets=reading.secrets)
        elif running:
            reading.nodes = [n for n in reading.nodes if n.image and n.image.value not in running]
            reading.unread = reading.unread if reading.nodes else []
            reading.others = []


def _place(snapshot: Snapshot, readings: dict[str, Reading]) -> None:
    """A namespace is one whole, and a pod belongs with the others of its topmost owner."""
    for item in snapshot.objects:
        *_, top = item, *snapshot.owners(item)
        owner, reading = f"{top['kind']}/{top['metadata']['name']}", readings[snapshot.file(item)]
        for node in (*reading.nodes, *reading.others):
            if node.placement:
                whole = f"{snapshot.namespace}/objects"
                node.placement = replace(node.placement, file=whole, owner=owner)
