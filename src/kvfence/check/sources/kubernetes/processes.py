"""The parts of a pod that may run a server, and the ports that they declare."""

from collections.abc import Iterator

from kvfence.check.sources.programs import entry_point
from kvfence.check.sources.signs import launches
from kvfence.check.sources.yaml_tree import Tree


def processes(spec: Tree) -> Iterator[Tree]:
    """Containers and sidecars, and any other container or start hook that launches an engine."""
    containers = spec.get("containers").items
    yield from containers
    for container in spec.get("initContainers").items + spec.get("ephemeralContainers").items:
        if container.get("restartPolicy") or _starts_engine(container):
            yield container
    for container in containers:
        if command := container.get("lifecycle", "postStart", "exec", "command"):
            start = {"command": command, "args": command.holding([])}
            if _starts_engine(hook := container.holding(container.fields | start)):
                yield hook


def declared_ports(container: Tree) -> dict[str, str]:
    """Each number, by its name if it has one."""
    ports = (
        (p.get("name").text, p.get("containerPort").text) for p in container.get("ports").items
    )
    return {name or number: number for name, number in ports if number}


def _starts_engine(container: Tree) -> bool:
    command = container.get("command").items
    if not command and (program := entry_point(container.get("image").fact)):
        return program.is_engine
    return launches(" ".join(word.text for word in command + container.get("args").items))
