"""Builds the parts of a container that a controller or a chart would have written."""

from dataclasses import replace

from kvfence.check.sources.kubernetes.patch import put
from kvfence.check.sources.yaml_tree import Tree

# Marks an argument that holds several, to be split as a shell would.
LINE = "!line"


def words(cause: Tree, *texts: str) -> list[Tree]:
    """Arguments placed on the setting that causes them."""
    place = cause if cause.text or cause.key is None else cause.key
    return [place.holding(text) for text in texts]


def option(flag: str, value: Tree) -> list[Tree]:
    return words(value, flag, value.text) if value.text else []


def line(arguments: Tree) -> Tree:
    return replace(arguments, tag=LINE)


def variable(name: str, value: Tree) -> Tree:
    """An `env` entry. A value that is no string is a reference to something else."""
    source = "value" if isinstance(value.value, str) else "valueFrom"
    return value.holding({"name": value.holding(name), source: value})


def with_gpus(container: Tree, number: Tree, resource: Tree) -> Tree:
    limits = number.holding({resource.text or "nvidia.com/gpu": number})
    return put(container, "resources.limits", limits) if number else container


def pod_of(*containers: Tree, volumes: Tree | None = None) -> Tree:
    first = containers[0]
    spec = {"containers": first.holding(list(containers)), "volumes": volumes or first.holding([])}
    return first.holding({"spec": first.holding(spec)})
