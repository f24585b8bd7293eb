"""A pod's containers, with what ConfigMaps, Secrets and Services add to them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvfence.check.facts import (
    Fact,
    Node,
    Placement,
    Position,
    Reading,
    Role,
    Service,
    UnreadInput,
    Unresolved,
)
from kvfence.check.sources.container import (
    HOST_NETWORK,
    NOT_GIVEN,
    Container,
    bare_router,
    hinted_role,
    read_container,
    resolve,
    split,
)
from kvfence.check.sources.kubernetes.builders import LINE
from kvfence.check.sources.kubernetes.objects import Cluster, Object
from kvfence.check.sources.kubernetes.processes import declared_ports, processes
from kvfence.check.sources.kubernetes.services import Port
from kvfence.check.sources.manifest_secrets import decoded
from kvfence.check.sources.proxies import is_monitoring, unknown_proxy
from kvfence.check.sources.source import Source
from kvfence.check.sources.templates import UNKNOWN, is_templated, mask_value, unrendered
from kvfence.check.sources.words import Env
from kvfence.check.sources.yaml_tree import Tree, narrow

MAX_EXPANSION = 1 << 20

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_ENVSUBST = re.compile(r"\$\{[A-Za-z_]\w*(?::?[-=][^{}]*)?\}|\$[A-Z][A-Z0-9_]+")
_DEVICES = {"nvidia.com/": "cuda", "amd.com/gpu": "rocm", "google.com/tpu": "tpu"}
_ROLE_LABEL = re.compile(r"role|component|type")
# Anywhere else, a container with no image is part of a patch.
_IMAGE_IMPLIED = ("LLMInferenceService", "")
_FILLED_BY_KSERVE = ("ServingRuntime", "InferenceService", "InferenceServiceConfig")
_STORES = {"configMap": "ConfigMap", "secret": "Secret"}


@dataclass
class Workload:
    """Replicas of one instance, which may span several pods."""

    name: str
    templates: list[Tree]  # the leader's first
    replicas: int = 1
    hints: list[Tree] = field(default_factory=list)  # of its role
    labels: dict[str, str] = field(default_factory=dict)  # that its controller adds
    whole: bool = True  # false if a controller or chart adds flags that are not known
    paired: bool = False  # with a prefill, so that a worker with no role is a decode
    router: bool = False  # though no command says so
    published: Fact[str] | None = None
    open_env: bool = False  # whatever starts it may set other variables
    unread: UnreadInput | None = None  # a sign of an engine, which stands if no pod shows one
    image: str = ""  # that sign, if it is an image


def read_workload(workload: Workload, owner: Object, cluster: Cluster) -> Reading:
    reading = Reading()
    for template in workload.templates:
        part = _Pod(workload, template, owner, cluster).read()
        if any(n.is_engine for n in reading.nodes):
            # The other ranks of the leader's engine, unless they are the other half of a pair.
            halves = {Role.PREFILL, Role.DECODE}
            led = {node.role.value for node in reading.nodes if node.role} & halves
            other = halves - led if led else set()
            part.nodes = [node for node in part.nodes if node.role and node.role.value in other]
            for node in part.nodes:
                node.name += "/worker"
        reading.absorb(part)
    if workload.unread and not (reading.nodes or reading.unread):
        reading.unread.append(workload.unread)
    for node in reading.nodes:
        node.replicas = workload.replicas
        node.published = node.published or workload.published
        if workload.paired and node.role and node.role.value is Role.SINGLE:
            hinted = hinted_role(hint.fact for hint in workload.hints)
            node.role = hinted or Fact(Role.DECODE, node.at)
    return reading


class _Pod:
    def __init__(self, workload: Workload, template: Tree, owner: Object, cluster: Cluster) -> None:
        self.workload = workload
        self.spec = template.get("spec")
        self.labels = template.get("metadata", "labels").fields
        self.owner = owner
        self.cluster = cluster
        self.unread: list[UnreadInput] = []
        self.unrendered: list[Position] = []
        self.opened: dict[str, Tree] = {}

    def read(self) -> Reading:
        reading = Reading()
        parts: list[tuple[str, Node]] = []
        silent: list[Container] = []  # those that may forward to an engine beside them
        for tree in processes(self.spec):
            self.unrendered = []
            container = self._container(tree)
            part = read_container(container)
            if self.workload.router and not parts and all(n.is_engine for n in part.nodes):
                part = Reading([bare_router(container)])
            if self.unrendered and (part.nodes or "$" in tree.get("image").text[:1]):
                part.unread.append(unrendered(self.unrendered[0]))
            if not part.nodes and not is_monitoring(tree.get("image").text):
                silent.append(container)
            self._relocate(part)
            parts += [(tree.get("name").text, node) for node in part.nodes]
            reading.absorb(part)
        reading.others += _forwarders(silent, reading)
        # The first engine keeps the workload's name, by which its pods' logs are matched to it.
        for name, node in sorted(parts, key=lambda part: not part[1].is_engine)[1:]:
            node.name = f"{node.name}/{name}"
        reading.unread += self.unread
        return reading

    def _container(self, tree: Tree) -> Container:
        env, all_env = self._env(tree)
        words = list(self._words(tree, env))
        open_words = bool(self.unrendered)
        image = tree.get("image")
        if is_templated(image.text) or _ENVSUBST.search(image.text):
            self.unrendered.append(image.at)
            open_words |= not tree.get("command")  # the entry point may add flags
        partial = self.owner.partial or not (image or self.owner.kind in _IMAGE_IMPLIED)
        # A patch replaces either list whole, so one that has both leaves nothing to its base.
        own = not partial or ("command" in tree and "args" in tree)
        named = (value for key, value in self.labels.items() if _ROLE_LABEL.search(key.lower()))
        at = (tree.get("name") or tree).at
        hints = [hint.fact for hint in (*named, *self.workload.hints, tree.get("name")) if hint]
        return Container(
            self.workload.name,
            at,
            image.fact if image.text else None,
            list(resolve(words)),
            env,
            lambda path: self._mounted(tree, path),
            all_flags=own and self.workload.whole and not (self.owner.open_args or open_words),
            all_env=all_env and self.workload.whole and not (partial or self.workload.open_env),
            device=_device(tree),
            hints=[*hints, Fact(self.workload.name, at)],
            published=list(self._published(tree)),
            sibling_ports=frozenset(self._ports.values()) - set(declared_ports(tree).values()),
            placement=self._placement(tree),
            settings=self._settings(tree),
        )

    def _words(self, container: Tree, env: Env) -> Iterator[Fact[str]]:
        in_shell = False
        for tree in container.get("command").items + container.get("args").items:
            text = tree.text if isinstance(tree.value, str) else UNKNOWN
            if is_templated(text):
                text = mask_value(text)
                if not self.owner.kind.endswith(_FILLED_BY_KSERVE):
                    self.unrendered.append(tree.at)
            if not in_shell and _ENVSUBST.search(text) and tree.tag != LINE:
                text = _ENVSUBST.sub(UNKNOWN, text)
                self.unrendered.append(tree.at)
            in_shell |= bool(re.fullmatch(r"-[a-z]*c|\S*\.sh", text))
            word = Fact(_expand(text, env, in_shell), tree.at)
            if tree.tag == LINE:
                yield from split(Fact(_ENVSUBST.sub(UNKNOWN, word.value), word.at), self.unread)
            else:
                yield word

    def _store(self, kind: str, name: str) -> tuple[dict[str, Tree], bool]:
        """A ConfigMap's or Secret's entries, and whether those are all of them."""
        if (found := self.cluster.find(kind, name, self.owner)) is None:
            return {}, False
        data = found.tree.get("data")
        if kind == "ConfigMap":
            return data.fields, not found.partial
        self.cluster.used.add(found.tree)
        # No line of a Secret is ever quoted.
        blank = Source(found.file, "")
        return {key: Tree(value, blank) for key, value in decoded(found.tree).items()}, True

    def _env(self, container: Tree) -> tuple[Env, bool]:
        env: Env = {}
        whole = True
        for source in container.get("envFrom").items:
            for prefix, kind in _STORES.items():
                if name := source.get(f"{prefix}Ref", "name"):
                    entries, known = self._store(kind, name.text)
                    whole &= known
                    if not known:  # it may replace any value before it
                        env = {key: Fact(NOT_GIVEN, name.at) for key in env}
                    self.cluster.used.update(entries.values())
                    for key, value in entries.items():
                        at = name.at if kind == "Secret" else value.at
                        env[source.get("prefix").text + key] = Fact(value.text, at)
        for entry in container.get("env").items:
            whole &= UNKNOWN not in entry.get("name").text
            env[entry.get("name").text] = self._variable(entry, env)
        return env, whole

    def _variable(self, entry: Tree, env: Env) -> Fact[str | Unresolved]:
        at = (entry.get("value") or entry.get("name")).at
        for prefix, kind in _STORES.items():
            if reference := entry.get("valueFrom", f"{prefix}KeyRef"):
                entries, _ = self._store(kind, reference.get("name").text)
                if (value := entries.get(reference.get("key").text)) is None:
                    return Fact(Unresolved(f"its {kind} is not among the inputs"), at)
                self.cluster.used.add(value)
                return Fact(value.text, at if kind == "Secret" else value.at)
        if entry.get("valueFrom"):
            return Fact(Unresolved("it is set when the pod starts"), at)
        text = entry.get("value").text
        if is_templated(text):
            self.unrendered.append(at)
            return Fact(NOT_GIVEN, at)
        text = _expand(text, env, in_shell=False)
        return Fact(NOT_GIVEN if UNKNOWN in text or _ENVSUBST.search(text) else text, at)

    def _mounted(self, container: Tree, path: str) -> tuple[str, str] | None:
        path = posixpath.normpath(posixpath.join(container.get("workingDir").text or "/", path))
        volumes = {volume.get("name").text: volume for volume in self.spec.get("volumes").items}
        for mount in container.get("volumeMounts").items:
            root = mount.get("mountPath").text.rstrip("/")
            volume = volumes.get(mount.get("name").text)
            if volume is None or not f"{path}/".startswith(f"{root}/"):
                continue
            inner = (mount.get("subPath").text + path.removeprefix(root)).strip("/")
            for source in volume.get("projected", "sources").items or [volume]:
                name, items = source.get("configMap", "name"), source.get("configMap", "items")
                keys = {item.get("path").text: item.get("key").text for item in items.items}
                key = keys.get(inner, "") if keys else inner
                if entry := self._store("ConfigMap", name.text)[0].get(key):
                    self.cluster.used.add(entry)
                    self.opened[shown := f"ConfigMap/{name.text}/{key}"] = entry
                    return shown, entry.text
        return None

    def _relocate(self, reading: Reading) -> None:
        """Moves what was read from a ConfigMap's entry onto the lines of the file that holds it."""
        inner = {name: (e.fact, Source(name, e.text)) for name, e in self.opened.items()}

        def moved(thing: Any) -> Any:
            if isinstance(thing, Position) and thing.file in inner:
                entry, source = inner[thing.file]
                start = source.offset(thing.line, thing.start)
                return narrow(entry, start, start + thing.end - thing.start)
            if isinstance(thing, Fact | UnreadInput):
                return replace(thing, at=moved(thing.at))
            return {k: moved(v) for k, v in thing.items()} if isinstance(thing, dict) else thing

        if inner:
            reading.unread = [moved(item) for item in reading.unread]
            for node in reading.nodes:
                vars(node).update(moved(vars(node)))

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {key: value.text for key, value in self.labels.items()} | self.workload.labels

    @cached_property
    def _ports(self) -> dict[str, str]:
        return {k: v for each in processes(self.spec) for k, v in declared_ports(each).items()}

    def _served(self, container: Tree) -> Iterator[tuple[Port, str]]:
        """Each Service's port that leads here, with the container's own if that is known."""
        numbers = self._ports | declared_ports(container)
        for port in self.cluster.services.selecting(self._labels, self.owner):
            number = numbers.get(port.target.text, port.target.text)
            yield port, number if number.isdecimal() else ""

    def _placement(self, container: Tree) -> Placement:
        owner, served = self.owner, self._served(container)
        services = {Service(n, port.number, to) for port, to in served for n in port.owner.names}
        return Placement(
            owner.file,
            self.workload.name,
            owner.overlay,
            f"{owner.kind}/{owner.name}",
            self._labels,
            (*services, *map(Service, owner.former_names)),
            self.cluster.services.takes_name(self.workload.name, owner),
        )

    def _settings(self, container: Tree) -> Iterator[str]:
        """The text of each entry of the ConfigMaps that it mounts."""
        mounted = {mount.get("name").text for mount in container.get("volumeMounts").items}
        for volume in self.spec.get("volumes").items:
            if volume.get("name").text in mounted and (name := volume.get("configMap", "name")):
                yield from (entry.text for entry in self._store("ConfigMap", name.text)[0].values())

    def _published(self, container: Tree) -> Iterator[tuple[str | None, Fact[str]]]:
        ports = container.get("ports").items
        yield from (
            (to or None, port.public) for port, to in self._served(container) if port.public
        )
        for port in ports:
            if port.get("hostPort") and not port.get("hostIP").text.startswith("127."):
                number = port.get("containerPort").text
                yield number or None, Fact("a hostPort", port.get("hostPort").at)
        shared = self.spec.get("hostNetwork")
        if shared.text.lower() in ("true", "yes", "on", "y"):
            yield None, Fact(HOST_NETWORK, shared.at)
        elif is_templated(shared.text) or "$" in shared.text:
            self.unrendered.append(shared.at)


def _forwarders(silent: list[Container], reading: Reading) -> Iterator[Node]:
    """A public port that no known program of an engine's pod answers may be a proxy's."""
    engines = [node for node in reading.nodes if node.is_engine]
    taken = [node.published for node in reading.nodes]
    for container in silent if engines else ():
        if how := next((how for _, how in container.published if how not in taken), None):
            proxy = unknown_proxy(container.name, container.at, ["localhost"])
            proxy.published, proxy.placement = how, container.placement
            yield proxy


def _expand(text: str, env: Env, in_shell: bool) -> str:
    """Kubernetes's `$(NAME)`. It leaves an unknown one, which a shell then takes for a command."""
    room = MAX_EXPANSION

    def value(match: re.Match[str]) -> str:
        nonlocal room
        if match[1] is None:
            return "$"
        if (known := env.get(match[1])) is None:
            return match[0] if in_shell and not match[1].isupper() else UNKNOWN
        if not isinstance(known.value, str):
            return UNKNOWN
        room -= len(known.value)
        return known.value if room > 0 else UNKNOWN

    return _REFERENCE.sub(value, text)


def _device(container: Tree) -> Fact[str] | None:
    for section in ("limits", "requests"):
        for resource, amount in container.get("resources", section).fields.items():
            for prefix, device in _DEVICES.items():
                if resource.startswith(prefix) and amount.text != "0":
                    return Fact(device, amount.at)
    return None
