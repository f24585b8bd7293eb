"""Where a node's description lies, and the addresses by which nodes name each other."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from kvfence.check.facts import Node, Origin, Program

_ADDRESS = re.compile(r"(?:\w+://)?(\[[\da-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?(?:/\S*)?")
_ORDINALS = re.compile(r"(?:-\d+){1,2}$")
_DEFAULT_PORTS = {Program.SGLANG: "30000", Program.VLLM: "8000", Program.SGLANG_ROUTER: "30000"}
_THIS_HOST = ("localhost", "host.docker.internal")


@dataclass(frozen=True)
class Address:
    host: str
    port: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address | None":
        match = _ADDRESS.fullmatch(text.strip().lower())
        return cls(match[1].strip("[].")[:253], match[2] or "") if match else None

    @property
    def is_numeric(self) -> bool:
        try:
            ip_address(self.host)
        except ValueError:
            return False
        return True

    @property
    def is_local(self) -> bool:
        if not self.is_numeric:
            return self.host in _THIS_HOST
        return ip_address(self.host).is_loopback or ip_address(self.host).is_unspecified

    @property
    def namespace(self) -> str | None:
        """The one that a name in a cluster's own domain states."""
        parts = self.host.split(".")
        return next((parts[at - 1] for at in (2, 3) if parts[at:][:1] in (["svc"], ["pod"])), None)

    def names(self) -> Iterator[tuple[str, str | None]]:
        """Each name and namespace that it may stand for: [POD.]SERVICE[.NAMESPACE[.svc…]]."""
        yield self.host, None
        parts = self.host.split(".")
        workload = _ORDINALS.sub("", parts[0])  # a StatefulSet's or LeaderWorkerSet's pod
        if namespace := self.namespace:
            if parts[2] in ("svc", "pod"):
                yield parts[0], namespace
            else:
                yield from ((workload, namespace), (parts[1], namespace))
        elif not self.is_numeric:
            if len(parts) == 2:
                yield parts[0], parts[1]
            if workload != parts[0] and len(parts) in (2, 3):
                namespace = parts[2] if len(parts) == 3 else None
                yield from ((workload, namespace), (parts[1], namespace))


def is_declared(node: Node) -> bool:
    return node.origins == {Origin.DECLARED}


def in_cluster(node: Node) -> bool:
    return bool(node.placement and node.placement.owner)


def unit(node: Node) -> str:
    """What is applied with it: its Compose project, overlay or live namespace, or else its file."""
    if node.from_cluster:
        return f"{node.namespace}/"
    return node.placement.project or node.placement.file if node.placement else node.at.file


def folder(node: Node) -> tuple[str, ...]:
    path = unit(node)
    return () if "://" in path else tuple(p for p in path.split("/")[:-1] if p != ".")


def listens_on(node: Node) -> str:
    """Its port, or nothing if that is unknown."""
    if (port := node.flags.get("port")) is not None:
        return str(port.value) if str(port.value).isdecimal() else ""
    return _DEFAULT_PORTS.get(node.program, "") if node.program and node.all_flags else ""


def infer_namespaces(running: Sequence[Node], declared: Sequence[Node]) -> None:
    """Give a log or URL the namespace that its host, its kubelet name or its folder states."""
    known = {node.namespace for node in declared if node.namespace}
    # A folder that holds another namespace's manifests too is only named like a namespace.
    holds: dict[tuple[str, ...], set[str]] = {}
    for node in declared:
        for depth in range(len(path := folder(node)) if node.namespace else 0):
            holds.setdefault(path[: depth + 1], set()).add(node.namespace or "")
    for node in running:
        if node.namespace:
            continue
        if address := Address.parse(node.url or ""):
            named = (namespace for _, namespace in address.names() if namespace in known)
            node.namespace = address.namespace or next(named, None)
            continue
        path = folder(node)
        hints = [
            *re.findall(r"^[a-z\d.-]+_([a-z\d-]+)_[a-z\d.-]+$", node.at.file.rpartition("/")[2]),
            *(
                name.partition("_")[0]
                for depth, name in reversed(list(enumerate(path, 1)))
                if holds.get(path[:depth], set()) <= {name}
            ),
        ]
        node.namespace = next((hint for hint in hints if hint in known), None)
