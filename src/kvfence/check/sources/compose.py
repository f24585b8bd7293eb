"""Docker Compose files."""

import posixpath
import re
from dataclasses import dataclass, field

from kvfence.check.facts import Fact, Placement, Reading, Service
from kvfence.check.sources.container import (
    NOT_GIVEN,
    Container,
    count,
    read_container,
    resolve,
    split,
)
from kvfence.check.sources.manifest_secrets import credentials
from kvfence.check.sources.source import Source
from kvfence.check.sources.templates import UNKNOWN, is_templated, mask_value, unrendered
from kvfence.check.sources.words import Env, Files
from kvfence.check.sources.yaml_tree import Tree, load
from kvfence.errors import InputError

MAX_EXTENDS = 10
MAX_VALUE = 1 << 20

_VARIABLE = re.compile(
    r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*+\})*+))?\})"
)
_ASSIGNMENT = re.compile(r"^[ \t]*(?:export +)?(\w+)[ \t]*=[ \t]*([^\r\n]*)", re.M)
_KEYS = ("image", "build", "command", "entrypoint", "extends", "environment", "ports")
_LOOPBACK = re.compile(r"127\.|localhost|\[?::1\b")
_CONFIG = "Check the output of `docker compose config` instead."


def is_compose(document: Tree) -> bool:
    services = document.get("services").fields.values()
    return "kind" not in document and any(key in service for service in services for key in _KEYS)


def read_compose(document: Tree, files: Files) -> Reading:
    project = _Project(document, files)
    project.variables = project.env_file(".env") or {}
    for name, service in document.get("services").fields.items():
        part = read_container(project.container(name, service))
        replicas = service.get("deploy", "replicas") or service.get("scale")
        for node in part.nodes:
            node.replicas = count(project.expand(replicas.text))
        project.reading.absorb(part)
    if included := document.get("include"):
        project.reading.mark_unread(included.at, "included files are not followed", _CONFIG)
    return project.reading


def overlay(base: Tree, over: Tree, key: str = "") -> Tree:
    """Compose's merge, for `extends` and override files."""
    if over.tag in ("!reset", "!override"):
        return over.holding(None) if over.tag == "!reset" else over
    if key == "environment":
        return over.holding(_environment(base) | _environment(over))
    if base.fields and over.fields:
        merged = {name: overlay(base.get(name), tree, name) for name, tree in over.fields.items()}
        return over.holding(base.fields | merged)
    if base.items and over.items and key not in ("command", "entrypoint"):
        return over.holding(base.items + over.items)
    return over


def _environment(tree: Tree) -> dict[str, Tree]:
    pairs = ((item, *item.text.partition("=")) for item in tree.items)
    return tree.fields | {name: it.holding(value if eq else None) for it, name, eq, value in pairs}


@dataclass
class _Project:
    document: Tree
    files: Files
    variables: dict[str, Fact[str]] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)

    def container(self, name: str, service: Tree) -> Container:
        at = service.at
        service, whole = self._extended(service)
        # With no image this is an override, of a service that another file defines.
        whole &= "image" in service or "build" in service
        words = self._words(service.get("entrypoint")) + self._words(service.get("command"))
        env, all_env = self._env(service)
        return Container(
            name,
            at,
            self._fact(service.get("image")) if service.get("image").text else None,
            list(resolve(words)),
            env,
            self._mounted(service),
            all_flags=whole,
            all_env=whole and all_env,
            device=_device(service),
            hints=[Fact(name, at), service.get("container_name").fact],
            published=self._published(service),
            placement=self._placement(name, service),
        )

    def _placement(self, name: str, service: Tree) -> Placement:
        aliases = [service.get("container_name"), service.get("hostname")]
        aliases += [
            a for n in service.get("networks").fields.values() for a in n.get("aliases").items
        ]
        names = [name, *(self.expand(alias.text) for alias in aliases if alias.text)]
        file = self.document.at.file
        return Placement(file, name, file, services=tuple(Service(n.lower()) for n in names))

    def expand(self, text: str) -> str:
        """As `docker compose` would in a shell that sets nothing: from `.env`, else the default."""
        room = MAX_VALUE

        def value(match: re.Match[str]) -> str:
            nonlocal room
            if match[0] == "$$":
                return "$"
            known, operator = self.variables.get(match[1] or match[2]), match[3] or ""
            is_set = known is not None and bool(known.value or ":" not in operator)
            if operator.endswith("+"):
                return UNKNOWN if known is None else self.expand(match[4]) * is_set
            if operator.endswith("-") and not is_set:
                return self.expand(match[4])
            room -= len(known.value) if known else 0
            return known.value if known and room > 0 else UNKNOWN

        return _VARIABLE.sub(value, text)

    def env_file(self, path: str) -> dict[str, Fact[str]] | None:
        if (found := self.files(path)) is None:
            return None
        source, entries = Source(*found), {}
        for match in _ASSIGNMENT.finditer(source.text):
            quoted = re.match(r"""(["'])(.*)\1""", match[2])
            text = quoted[2] if quoted else match[2].partition(" #")[0].strip()
            text = text if match[2].startswith("'") else self.expand(text)
            entries[match[1]] = Tree(text, source, match.start(1), match.end())
        self.reading.secrets |= credentials(Tree(entries, source))
        return {name: entry.fact for name, entry in entries.items()}

    def _fact(self, tree: Tree) -> Fact[str]:
        if not is_templated(tree.text):
            return Fact(self.expand(tree.text), tree.at)
        self.reading.unread.append(unrendered(tree.at))
        return Fact(self.expand(mask_value(tree.text)), tree.at)

    def _words(self, tree: Tree) -> list[Fact[str]]:
        if tree.text:
            return split(self._fact(tree), self.reading.unread)
        return [self._fact(item) for item in tree.items]

    def _extended(self, service: Tree) -> tuple[Tree, bool]:
        document, parent = self.document, service
        for _ in range(MAX_EXTENDS):
            if not (extends := parent.get("extends")):
                return service, True
            if path := extends.get("file").text:
                try:
                    document = next(iter(load(*self.files(path) or ("", ""))), extends)
                except InputError:
                    break
                self.reading.secrets |= credentials(document)
            parent = document.get("services", extends.text or extends.get("service").text)
            if not parent:
                break
            service = overlay(parent, service)
        problem = "the service that this one extends cannot be read"
        self.reading.mark_unread(service.get("extends").at, problem, _CONFIG)
        return service, False

    def _env(self, service: Tree) -> tuple[Env, bool]:
        facts: dict[str, Fact[str]] = {}
        whole = True
        for entry in service.get("env_file").items or filter(None, [service.get("env_file")]):
            found = self.env_file(self.expand(entry.text or entry.get("path").text))
            whole &= found is not None
            facts |= found or {}
        for name, tree in _environment(service.get("environment")).items():
            inherited = self.variables.get(name) or Fact(UNKNOWN, tree.at)
            facts[name] = inherited if tree.value is None else Fact(self.expand(tree.text), tree.at)
        env: Env = {n: Fact(NOT_GIVEN, f.at) if UNKNOWN in f.value else f for n, f in facts.items()}
        return env, whole

    def _mounted(self, service: Tree) -> Files:
        mounts = {}
        for volume in service.get("volumes").items:
            source, _, target = self.expand(volume.text).partition(":")
            target = target.partition(":")[0] or volume.get("target").text
            mounts[target.rstrip("/")] = source or self.expand(volume.get("source").text)
        for config in service.get("configs").items:
            name = config.text or config.get("source").text
            defined = self.document.get("configs", name, "file")
            mounts[config.get("target").text or f"/{name}"] = defined.text

        def read(path: str) -> tuple[str, str] | None:
            path = posixpath.normpath(posixpath.join(service.get("working_dir").text or "/", path))
            for target in sorted(mounts, key=len, reverse=True):
                if mounts[target] and f"{path}/".startswith(f"{target}/"):
                    return self.files(mounts[target] + path.removeprefix(target))
            return None

        return read

    def _published(self, service: Tree) -> list[tuple[str | None, Fact[str]]]:
        if self.expand((mode := service.get("network_mode")).text) == "host":
            return [(None, Fact("the host's network", mode.at))]
        found = []
        for port in service.get("ports").items:
            short = self.expand(port.text)
            if not _LOOPBACK.match(short or self.expand(port.get("host_ip").text)):
                target = short.rpartition(":")[2].partition("/")[0] or port.get("target").text
                how = Fact("a published port", port.at)
                found.append((target if target.isdecimal() else None, how))
        return found


def _device(service: Tree) -> Fact[str] | None:
    reserved = service.get("deploy", "resources", "reservations", "devices")
    for tree in (*service.get("devices").walk(), service.get("runtime"), *reserved.walk()):
        if tree.text.startswith(("/dev/kfd", "amd")):
            return Fact("rocm", tree.at)
        if tree.text.startswith(("nvidia", "/dev/nvidia")):
            return Fact("cuda", tree.at)
    gpus = service.get("gpus") or next((t for t in reserved.walk() if t.text == "gpu"), None)
    return Fact("cuda", gpus.at) if gpus else None
