"""Finds engines in a layout that has no reader, by their images, commands and arguments."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kvfence.check.facts import UnreadInput
from kvfence.check.sources import signs
from kvfence.check.sources.container import count, is_chore
from kvfence.check.sources.kubernetes import helm, ray
from kvfence.check.sources.kubernetes.builders import line, pod_of, variable, words
from kvfence.check.sources.kubernetes.pod import Workload
from kvfence.check.sources.litellm import settings as litellm
from kvfence.check.sources.templates import UNKNOWN
from kvfence.check.sources.words import vocabulary
from kvfence.check.sources.yaml_tree import Tree, embedded
from kvfence.errors import InputError

LWS = "leaderworkerset.sigs.k8s.io/"
MAX_EMBEDDING = 3  # documents within strings within documents

# These describe, and launch nothing.
_PROSE = vocabulary(
    "metadata annotations description summary message notes help openAPIV3Schema openAPIV3 "
    "selector labels podLabels matchLabels nodeSelector"
)
_SCHEMA_KEYS = ("openapi", "swagger")
_ENTRY_POINTS = ("entryPoint", "EntryPoint", "entrypoint", "Entrypoint")
_COMMANDS = ("command", "Command", "Cmd")
_ARGUMENTS = ("args", "arguments", "Args")
_EXTRA = re.compile(r"args|arguments|flags|options|params", re.I)
_VARIABLES = ("env", "envs", "environment", "Environment", "Env", "env_vars", "extraEnv")
_DOCUMENT = re.compile(r"""(?:\s*#[^\n]*\n)*+\s*(?:---|[{\[]|(?:- +)?["']?[\w./-]+["']?:\s)""")
# A mapping with none of these keys is only a way down to others.
_TELLING = frozenset({*_SCHEMA_KEYS, *_VARIABLES, *helm.SECTIONS}) | vocabulary(
    "kind $schema replicas slices import_path image Image resources runtime_env spec containers "
    "leaderWorkerTemplate model_loading_config"
)
_POD_FIELDS = vocabulary("containers initContainers ephemeralContainers volumes affinity")
_ONE_LINE_SCRIPTS = vocabulary("run script commands entrypoint shell ExecStart")


@dataclass(frozen=True)
class Search:
    """A place in a document, with what the levels above it say."""

    name: str
    # Gives the workloads of an object of a kind that has a reader, and None for anything else.
    known: Callable[[Tree], list[Workload] | None]
    used: set[Tree]  # entries of ConfigMaps, which were read with the pods that use them
    replicas: int = 1
    hints: tuple[Tree, ...] = ()
    image: Tree | None = None
    env: tuple[Tree, ...] = ()
    ports: tuple[Tree, ...] = ()  # those that a SkyPilot task opens
    own_code: bool = False  # a Ray application that may change what it is given
    depth: int = 0

    def within(self, tree: Tree) -> Iterator[Workload]:
        """The workloads at or below a value. One with no pods is a sign that was not read."""
        if tree.items:
            yield from self._list(tree)
        elif tree.text:
            yield from self._text(tree)
        elif litellm.is_config(tree):  # its models name engines, but start none
            yield from self._fields(tree, litellm.SECTIONS)
        elif _TELLING.isdisjoint(tree.fields):  # most of a large document
            yield from self._fields(tree, set())
        elif (found := self.known(tree)) is not None:
            yield from found
        elif not _is_schema(tree):
            yield from self._below(tree)._mapping(tree)

    def _below(self, tree: Tree) -> "Search":
        replicas = count(tree.get("replicas").text) * count(tree.get("slices").text)
        path = tree.get("import_path").text
        return replace(
            self,
            replicas=self.replicas * replicas,
            image=_image(tree) or self.image,
            env=(*self.env, *_variables(tree)),
            ports=(*self.ports, *_opened(tree.get("resources", "ports"))),
            own_code=not path.startswith("ray.serve.llm") if path else self.own_code,
        )

    def _mapping(self, tree: Tree) -> Iterator[Workload]:
        name, replicas, hints = self.name, self.replicas, list(self.hints)
        if group := tree.get("leaderWorkerTemplate"):
            templates = [group.get("leaderTemplate"), group.get("workerTemplate")]
            labels = {LWS + "name": name, LWS + "worker-index": "0"}
            yield Workload(name, list(filter(None, templates)), replicas, hints, labels)
        elif charted := helm.charted(tree):
            yield from charted
            yield from self._fields(tree, helm.SECTIONS)
        elif _has_containers(tree.get("spec")):
            labels = {
                "statefulset.kubernetes.io/pod-name": f"{name}-0",
                "apps.kubernetes.io/pod-index": "0",
            }
            yield Workload(name, [tree], replicas, hints, labels)
            yield from self._fields(tree, {"spec", "status"})
            yield from self._fields(tree.get("spec"), _POD_FIELDS)
        elif _has_containers(tree):
            yield Workload(name, [tree.holding({"spec": tree})], replicas, hints)
            yield from self._fields(tree, _POD_FIELDS)
        elif ray.is_llm_config(tree):
            workload = ray.llm(tree, name, self.image, list(self.env), hints)
            yield replace(workload, whole=workload.whole and not self.own_code)
        elif container := self._container(tree):
            read = {"image", *_ENTRY_POINTS, *_COMMANDS, *_ARGUMENTS, *_VARIABLES}
            rest = list(self._fields(tree, read))
            # A chart may put the settings beside a command into it.
            more = any(_EXTRA.search(k) for k, v in tree.fields.items() if v and k not in read)
            whole = not (rest or more or tree.get("image").fields)
            yield Workload(name, [pod_of(container)], replicas, hints, whole=whole)
            yield from rest
        else:
            below = list(self._fields(tree, {"servingEngineSpec", "import_path"}))
            yield from below or self.within(tree.get("import_path"))

    def _fields(self, tree: Tree, skipped: frozenset[str] | set[str]) -> Iterator[Workload]:
        for key, child in tree.fields.items():
            if key in _PROSE or key in skipped or child in self.used:
                continue
            inner = self
            if not child.text and re.search("prefill|decode", key, re.I):
                label = child.holding(key)
                inner = replace(self, name=f"{self.name}-{key}", hints=(label, *self.hints))
            found = list(inner.within(child))
            yield from found
            if not found and not child.text and signs.sign(child):
                yield self._unread(child, "setting")

    def _list(self, tree: Tree) -> Iterator[Workload]:
        texts = [item.text for item in tree.items]
        if all(texts) and signs.launches(" ".join(texts)) and not any(map(_is_script, texts)):
            yield replace(self._workload(tree, tree.items), whole=False)
            return
        if signs.key_of(tree) == "commands" and all(texts) and any(map(signs.launches, texts)):
            yield self._script(tree.holding("\n".join(texts)))
            return
        for entry in tree.items:
            own = entry.get("name")
            name = f"{self.name}-{own.text}" if own.text else self.name
            if entry.text and signs.key_of(tree) == "llm_configs":
                yield self._unread(entry, "settings file")
            else:
                inner = replace(self, name=name, hints=(own, *self.hints)) if own else self
                yield from inner.within(entry)

    def _text(self, tree: Tree) -> Iterator[Workload]:
        text = tree.text
        if signs.mentions_engine(text) and (documents := self._documents(tree)):
            inner = replace(self, depth=self.depth + 1)
            for document in documents:
                yield from inner.within(document)
        elif signs.launches(text):
            yield self._script(tree)
        elif (shown := signs.sign(tree)) and not is_chore(text):
            yield self._unread(tree, shown)

    def _documents(self, tree: Tree) -> list[Tree]:
        if self.depth >= MAX_EMBEDDING or not _DOCUMENT.match(tree.text):
            return []
        try:
            return [] if "{{" in tree.text else embedded(tree)
        except InputError:
            return []

    def _script(self, script: Tree) -> Workload:
        key = signs.key_of(script)
        if _DOCUMENT.match(script.text) or key.endswith((".py", ".md")):
            return self._unread(script, "command")
        command = [*words(script, "sh", "-c"), script, *words(script, "sh", UNKNOWN)]
        whole = "\n" in script.text.strip() or key in _ONE_LINE_SCRIPTS or key.endswith(".sh")
        # Its caller's arguments may be any number of words.
        whole &= not re.search(r"\$\{?[@*]", script.text)
        unread = self._unread(script, "command").unread
        return replace(self._workload(script, command), whole=whole, unread=unread)

    def _workload(self, cause: Tree, command: list[Tree]) -> Workload:
        fields = {
            "image": self.image or cause.holding(None),
            "command": cause.holding(command),
            "args": cause.holding([]),
            "env": cause.holding(list(self.env)),
            "ports": cause.holding(list(self.ports)),
        }
        pod = pod_of(cause.holding(fields))
        return Workload(self.name, [pod], self.replicas, list(self.hints), open_env=True)

    def _container(self, tree: Tree) -> Tree | None:
        """A mapping with an image and a command, in the shape of a Kubernetes container."""
        entry, command, args = (_words(tree, k) for k in (_ENTRY_POINTS, _COMMANDS, _ARGUMENTS))
        if not (image := _image(tree)) or not (entry or command or args):
            return None
        if "source" in tree:  # Argo's script, which its command runs
            return None
        env = {"env": tree.holding(_variables(tree))}
        if tree.get("environmentFiles") or tree.get("secrets"):  # ECS's, which add variables
            env["env"].items.append(variable(UNKNOWN, tree.holding("")))
        start = {"command": tree.holding(entry + command), "args": tree.holding(args)}
        ports = {"ports": tree.get("portMappings") or tree.get("ports")}  # ECS's name first
        return tree.holding(tree.fields | {"image": image} | start | env | ports)

    def _unread(self, tree: Tree, shown: str) -> Workload:
        problem = f"this names an engine's {shown}, in a layout that is not known"
        remedy = "Check the output of `helm template` or `kubectl get pods -o yaml` instead."
        item = UnreadInput(tree.at, problem, remedy)
        return Workload(self.name, [], unread=item, image=tree.text if shown == "image" else "")


def _opened(ports: Tree) -> Iterator[Tree]:
    """Each port or range, as an entry of a container's `ports`."""
    for port in ports.items or filter(None, [ports]):
        number = port if port.text.isdecimal() else port.holding(None)
        yield port.holding({"hostPort": port, "containerPort": number})


def _has_containers(tree: Tree) -> bool:
    return any(container.fields for container in tree.get("containers").items)


def _is_schema(tree: Tree) -> bool:
    declared = "json-schema.org" in tree.get("$schema").text
    return declared or any(tree.get(key).text for key in _SCHEMA_KEYS)


def _is_script(word: str) -> bool:
    return " " in word and signs.launches(word)


def _image(tree: Tree) -> Tree | None:
    """The image that a mapping names: whole, in a chart's parts, or as SkyPilot does."""
    image = tree.get("image") or tree.get("Image") or tree.get("resources", "image_id")
    if image.text:
        return image.holding(image.text.removeprefix("docker:"))
    if not (name := image.get("repository") or image.get("name")).text:
        return None
    path = "/".join(filter(None, (image.get("registry").text, name.text)))
    tag = image.get("tag")
    return (tag or name).holding(f"{path}:{tag.text}" if tag.text else path)


def _words(tree: Tree, keys: tuple[str, ...]) -> list[Tree]:
    value = next(filter(None, map(tree.get, keys)), tree.holding(None))
    if re.search(r"[;&|\n]", value.text.strip()) and not value.text.startswith("-"):
        return [*words(value, "sh", "-c"), value]
    return [line(value)] if value.text else value.items


def _variables(tree: Tree) -> list[Tree]:
    """A mapping's variables, in any of their usual forms, as a container's `env` entries."""
    entries: list[Tree] = []
    for value in (*map(tree.get, _VARIABLES), tree.get("runtime_env", "env_vars")):
        entries += [variable(name, each) for name, each in value.fields.items()]
        for item in value.items:
            name, equals, text = item.text.partition("=")
            if "Name" in item:
                entries.append(variable(item.get("Name").text, item.get("Value")))
            else:
                entries.append(variable(name, item.holding(text)) if equals else item)
    return entries
