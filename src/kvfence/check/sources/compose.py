"""Docker Compose files. What is not modelled leaves a value, or a whole service, unknown."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import reduce

from kvfence.check.facts import Fact, Node, Placement, Reading, Service
from kvfence.check.sources.container import (
    NOT_GIVEN,
    Container,
    count,
    doubt,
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
# A line of an env file, but for escapes and values of several lines.
_ENTRY = re.compile(
    r"""[ \t]*(?:export +)?(?P<name>[\w.-]+)[ \t]*=[ \t]*(?:'(?P<literal>[^'\\]*)'[ \t]*(?:#.*)?"""
    r"""|"(?P<quoted>[^"\\]*)"[ \t]*(?:#.*)?|(?P<bare>(?!["' \t]).*))"""
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", re.S)
_DEFAULT_NAME = re.compile(r"(?:docker-)?compose\.ya?ml")
_OVERRIDES = [f"{s}compose.override.{e}" for s in ("", "docker-") for e in ("yml", "yaml")]
_KEYS = ("image", "build", "command", "entrypoint", "extends", "environment", "ports")
_LOOPBACK = re.compile(r"127\.|localhost|\[?::1\b")
_CONFIG = "Check the output of `docker compose config` instead."


def is_compose(document: Tree) -> bool:
    services = document.get("services").fields.values()
    return "kind" not in document and any(key in service for service in services for key in _KEYS)


def read_compose(document: Tree, files: Files) -> Reading:
    project = _Project(document, files)
    project.variables = project.env_file(".env", own=True) or {}
    for name, service in document.get("services").fields.items():
        extended = project.extended(service)
        part = read_container(project.container(name, extended or service))
        service = extended or service
        replicas = service.get("deploy", "replicas") or service.get("scale")
        for node in part.nodes:
            node.replicas = count(project.expand(replicas.text))
            if not extended or project.may_be_overridden(node):
                doubt(node)
        project.reading.absorb(part)
    if included := document.get("include"):
        project.reading.mark_unread(included.at, "included files are not followed", _CONFIG)
    return project.reading


def overlay(base: Tree, over: Tree, key: str = "") -> Tree:
    """Compose's merge, for `extends` and override files."""
    if over.tag in ("!reset", "!override"):
        return replace(over, value=None) if over.tag == "!reset" else over
    if key == "environment":
        return over.holding(_environment(base) | _environment(over))
    if key == "env_file":  # a file that both name keeps its first place
        entries = {_path(entry): entry for tree in (base, over) for entry in _listed(tree)}
        return over.holding(list(entries.values()))
    if key in ("command", "entrypoint"):
        return over
    if base.fields and over.fields:
        merged = {name: overlay(base.get(name), tree, name) for name, tree in over.fields.items()}
        return over.holding(base.fields | merged)
    if base.items and over.items:
        return over.holding(base.items + over.items)
    return over if over or over.value == "" else base


def _listed(tree: Tree) -> list[Tree]:
    return tree.items or [tree] * bool(tree)


def _path(entry: Tree) -> str:
    return entry.text or entry.get("path").text


def _environment(tree: Tree) -> dict[str, Tree]:
    pairs = ((item, *item.text.partition("=")) for item in tree.items)
    return tree.fields | {name: it.holding(value if eq else None) for it, name, eq, value in pairs}


@dataclass
class _Project:
    document: Tree
    files: Files
    variables: dict[str, Fact[str]] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)
    open_variables: bool = False  # `.env` may set more than `variables`

    def may_be_overridden(self, node: Node) -> bool:
        """Whether Compose, unasked, applies another file that was not merged into this one."""
        merged = {posixpath.basename(tree.source.name) for tree in self.document.walk()}
        if "COMPOSE_FILE" in self.variables:
            others = set(re.split("[:;]", self.variables["COMPOSE_FILE"].value)) - merged
        elif any(map(_DEFAULT_NAME.fullmatch, merged)):
            others = {name for name in _OVERRIDES if name not in merged and self.files(name)}
        else:
            return False
        if others:
            problem = "Compose applies another file over this one, which was not followed"
            self.reading.mark_unread(node.at, problem, _CONFIG)
        return bool(others)

    def container(self, name: str, service: Tree) -> Container:
        at = service.at
        # With no image this is an override, of a service that another file defines.
        whole = "image" in service or "build" in service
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

    def expand(self, text: str, depth: int = 0) -> str:
        """As `docker compose` would in a shell that sets nothing: from `.env`, else the default."""
        room = MAX_VALUE

        def value(match: re.Match[str]) -> str:
            nonlocal room
            if match[0] == "$$":
                return "$"
            known, operator = self.variables.get(match[1] or match[2]), match[3] or ""
            if depth > MAX_EXTENDS or (self.open_variables and known is None):
                return UNKNOWN
            if known and UNKNOWN in known.value:
                return UNKNOWN
            is_set = known is not None and bool(known.value or ":" not in operator)
            if operator.endswith("+"):
                return UNKNOWN if known is None else self.expand(match[4], depth + 1) * is_set
            if operator.endswith("-") and not is_set:
                # `${X:-}` of a variable that the shell may set is no default.
                return self.expand(match[4], depth + 1) if known or match[4] else UNKNOWN
            room -= len(known.value) if known else 0
            return known.value if known and room > 0 else UNKNOWN

        return _VARIABLE.sub(value, text)

    def env_file(self, path: str, *, own: bool = False) -> dict[str, Fact[str]] | None:
        """A file's variables; None unless every line is understood. `own` is for `.env`."""
        if (found := self.files(path)) is None:
            return None
        source, entries, whole = Source(*found), {}, True
        for line in re.finditer(r"^[ \t]*+[^#\s][^\r\n]*", source.text, re.M):
            if not (entry := _ENTRY.fullmatch(line[0])):
                whole = False
                continue
            text = entry["quoted"] or (entry["bare"] or "").partition(" #")[0].strip()
            # In a service's file, a reference may also be to the service's other variables.
            unknown = "\\" in text or ("$" in text and not own)
            text = entry["literal"] or (UNKNOWN if unknown else self.expand(text))
            entries[entry["name"]] = tree = Tree(text, source, *line.span())
            if own:  # later lines may refer to it
                self.variables[entry["name"]] = tree.fact
        self.open_variables |= own and not whole
        self.reading.secrets |= credentials(Tree(entries, source))
        return {name: entry.fact for name, entry in entries.items()} if whole else None

    def _fact(self, tree: Tree) -> Fact[str]:
        if not is_templated(tree.text):
            return Fact(self.expand(tree.text), tree.at)
        self.reading.unread.append(unrendered(tree.at))
        return Fact(self.expand(mask_value(tree.text)), tree.at)

    def _words(self, tree: Tree) -> list[Fact[str]]:
        if tree.text:
            line = self._fact(tree)
            # No shell reads the line: Compose stops at the first of its operators.
            bare = _QUOTED.sub(lambda quoted: "x" * len(quoted[0]), line.value)
            if stop := re.search("[;&|<>`]", bare):
                line = Fact(f"{line.value[: stop.start()]} {UNKNOWN}", line.at)
            return split(line, self.reading.unread)
        return [self._fact(item) for item in tree.items]

    def extended(self, service: Tree) -> Tree | None:
        """The service with all that it extends, or None if that cannot be followed."""
        document, chain = self.document, [service]
        while (extends := chain[-1].get("extends")) and len(chain) <= MAX_EXTENDS:
            # Compose extends within each file before it merges files, and resolves a file's
            # paths from that file's folder. Neither is modelled.
            if len({tree.source.name for tree in chain[-1].walk()}) > 1:
                break
            if path := extends.get("file").text:
                try:
                    document = next(iter(load(*self.files(path) or ("", ""))), extends)
                except InputError:
                    break
                self.reading.secrets |= credentials(document)
            chain.append(document.get("services", extends.text or extends.get("service").text))
            parent = chain[-1]
            paths = any(key in parent for key in ("env_file", "volumes", "extends"))
            if not parent or (paths and "/" in posixpath.normpath(path)):
                break
            if len({tree.source.name for tree in parent.walk()}) > 1:
                break
        if extends:
            problem = "the service that this one extends cannot be followed"
            self.reading.mark_unread(service.get("extends").at, problem, _CONFIG)
            return None
        return reduce(overlay, reversed(chain))

    def _env(self, service: Tree) -> tuple[Env, bool]:
        facts: dict[str, Fact[str]] = {}
        whole = True
        for entry in _listed(service.get("env_file")):
            found = None if "format" in entry else self.env_file(self.expand(_path(entry)))
            if found is None:  # it may replace any value before it
                whole, found = False, {name: Fact(UNKNOWN, entry.at) for name in facts}
            facts |= found
        for name, tree in _environment(service.get("environment")).items():
            if tree.tag == "!reset":
                continue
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
