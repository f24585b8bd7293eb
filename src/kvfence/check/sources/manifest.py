"""All the YAML and JSON of one run, read together: ConfigMaps, Services and patches cross files."""

import posixpath
import re
from collections.abc import Callable, Sequence

from kvfence.check.bulk import may_matter
from kvfence.check.facts import Node, Position, Reading
from kvfence.check.sources.compose import is_compose, overlay, read_compose
from kvfence.check.sources.engine_config import read_engine_config
from kvfence.check.sources.kubernetes.charts import render_charts
from kvfence.check.sources.kubernetes.cluster import read_objects
from kvfence.check.sources.kubernetes.kustomize import build
from kvfence.check.sources.kubernetes.objects import unlisted
from kvfence.check.sources.litellm import read_litellm
from kvfence.check.sources.manifest_secrets import credentials
from kvfence.check.sources.templates import load_template
from kvfence.check.sources.words import Files, vocabulary
from kvfence.check.sources.yaml_tree import Tree

_SUPPORTING = vocabulary(
    "ConfigMap Secret Service Ingress HTTPRoute GRPCRoute Route Kustomization Component "
    "TCPRoute TLSRoute VirtualService IngressRoute HTTPProxy InferencePool "
    "ServingRuntime ClusterServingRuntime LLMInferenceServiceConfig"
)


def read_manifests(
    files: Sequence[tuple[str, str]], neighbours: Callable[[str], Files]
) -> dict[str, Reading]:
    """A Reading for each file. A broken one is marked unread, and the others are still read."""
    charts = render_charts(files)
    kept = [(name, text) for name, text in files if name not in charts.replaced]
    found = _read_together([*kept, *(output[1:] for output in charts.outputs)], neighbours)
    readings = {name: found.get(name) or Reading(supporting=True) for name, _ in files}
    for owner, name, _ in charts.outputs:
        readings[owner].absorb(found[name])
    for item in charts.unread:
        readings[item.at.file].unread.append(item)
        readings[item.at.file].supporting = True
    for name, text in files:
        for tree in load_template(name, text)[0] if name in charts.replaced else ():
            readings[name].secrets |= credentials(tree)
    return readings


def _read_together(
    files: Sequence[tuple[str, str]], neighbours: Callable[[str], Files]
) -> dict[str, Reading]:
    readings = {name: Reading() for name, _ in files}
    documents: dict[str, list[Tree]] = {}
    parsed: dict[str, list[Tree]] = {}
    projects: dict[str, Tree] = {}
    templates = set()
    for name, text in files:
        trees, lost, is_template = load_template(name, text)
        readings[name].unread += [lost] if lost else []
        templates |= {name} if is_template else set()
        documents[name], parsed[name] = [], trees
        for tree in trees:
            if may_matter(tree.text):
                problem = "this document is one piece of text, with no keys and values"
                readings[name].mark_unread(
                    Position(name), problem, "Mend the file, or leave it out."
                )
            readings[name].secrets |= credentials(tree)
            readings[name].supporting |= _may_support(tree)
            if is_compose(tree):
                projects[name] = overlay(projects[name], tree) if name in projects else tree
                continue
            documents[name].append(tree)
            if "kind" not in tree and not is_template:
                readings[name].absorb(read_engine_config(name, tree))
    read_litellm(parsed, templates, readings, neighbours)
    for name, project in _overridden(projects, readings).items():
        readings[name].absorb(read_compose(project, neighbours(name)))
    for objects in build(documents, readings):
        read_objects(objects, readings)
    for name, reading in readings.items():
        reading.nodes = _without_other_ranks(reading.nodes)
        # An overlay's base is read once for each overlay, and a template has said so already.
        unread = reading.unread[:1] if name in templates and reading.unread else reading.unread
        reading.unread = list(dict.fromkeys(unread))
        for node in reading.nodes if name in templates else ():
            node.name = re.sub(r"\$_{4,}-?", "", node.name).strip("-") or posixpath.basename(name)
            node.all_flags = node.all_env = False
    return readings


def _may_support(document: Tree) -> bool:
    kinds = {item.get("kind").text for item in unlisted(document)}
    is_patch = any("op" in item for item in document.items)
    return is_patch or bool(kinds & _SUPPORTING)


def _overridden(projects: dict[str, Tree], readings: dict[str, Reading]) -> dict[str, Tree]:
    """Compose applies `compose.override.yaml` to the `compose.yaml` beside it, unasked."""
    merged = dict(projects)
    for name, project in projects.items():
        stem, found, _ = name.rpartition(".override.")
        bases = [base for base in (f"{stem}.yaml", f"{stem}.yml") if found and base in merged]
        if bases:
            merged[bases[0]] = overlay(merged[bases[0]], project)
            readings[name].supporting = True
            del merged[name]
    return merged


def _without_other_ranks(nodes: list[Node]) -> list[Node]:
    """Drops the ranks above 0 of a multi-node engine that has a service or workload for each."""

    def setting(node: Node, name: str) -> str:
        return str(node.flags[name].value) if name in node.flags else ""

    def instance(node: Node) -> tuple[object, ...]:
        facts = (fact.value if fact else None for fact in (node.role, node.image, node.model))
        return (node.program, setting(node, "nnodes"), *facts)

    def follows(node: Node) -> bool:
        return node.is_engine and bool(re.fullmatch(r"[1-9]\d*", setting(node, "node_rank")))

    leaders = {instance(node) for node in nodes if not follows(node)}
    return [node for node in nodes if not follows(node) or instance(node) not in leaders]
