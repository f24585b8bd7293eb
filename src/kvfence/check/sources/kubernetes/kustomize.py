"""Builds Kustomize overlays from the files at hand. A patch with no base is a partial object."""

import posixpath
import re
from dataclasses import replace
from fnmatch import fnmatchcase

from kvfence.check.facts import Reading
from kvfence.check.sources.kubernetes.objects import Object, unlisted
from kvfence.check.sources.kubernetes.patch import PatchError, apply, merge, put
from kvfence.check.sources.yaml_tree import Tree, load, narrow
from kvfence.errors import InputError

MAX_LAYERS = 30
MAX_STEPS = 200_000  # layers and objects, over all overlays

_FILES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_BUILD = "Check the output of `kustomize build` instead, or add the missing files to the inputs."
_NOT_FOLLOWED = ("replacements", "helmCharts", "transformers", "generators")


def build(documents: dict[str, list[Tree]], readings: dict[str, Reading]) -> list[list[Object]]:
    """Sets of objects that are applied together: the loose files', then each overlay's."""
    builder = _Overlays(documents, readings)
    layers = builder.layers
    used = {
        found
        for name, layer in layers.items()
        for field in ("resources", "bases", "components")
        for entry in layer.get(field).items
        if (found := builder.locate(name, entry.text))
    }
    roots = [name for name in layers if name not in used]
    components = [name for name in roots if layers[name].get("kind").text == "Component"]

    def overlay(name: str) -> list[Object]:
        return [replace(item, overlay=name) for item in builder.layer(name, [], ())]

    built = [overlay(name) for name in roots if name not in components]
    # Layers in a ring have no root.
    built += [
        overlay(name)
        for name in layers
        if name not in builder.consumed and layers[name].get("kind").text != "Component"
    ]
    for name in components:
        builder.consumed |= builder.named_by(name)
    loose = [name for name in documents if name not in builder.consumed and name not in layers]
    objects = _fold_patches([item for name in loose for item in builder.objects(name)], readings)
    for name in components:
        objects = builder.layer(name, objects, ())
    for name in builder.consumed:
        readings[name].supporting = True
    return [objects, *built]


def _is_layer(name: str, document: Tree) -> bool:
    version = document.get("apiVersion").text
    return version.startswith("kustomize.config.") or posixpath.basename(name) in _FILES


def _fold_patches(objects: list[Object], readings: dict[str, Reading]) -> list[Object]:
    """A workload with no image is a patch, of its namesake if there is just one."""
    bases: dict[tuple[str, str], list[Object]] = {}
    patches = []
    for item in objects:
        containers = item.tree.get("spec", "template", "spec", "containers").items
        if containers and not any("image" in container for container in containers):
            patches.append(item)
        elif containers:
            bases.setdefault((item.kind, item.name), []).append(item)
    folded, patched = set(), set()
    for patch in patches:
        found = bases.get((patch.kind, patch.name), [])
        if len(found) == 1 and found[0] not in patched:
            found[0].tree = merge(found[0].tree, patch.tree)
            patched.add(found[0])
            folded.add(patch)
            readings[patch.file].supporting = True
        else:
            patch.partial = True
    return [item for item in objects if item not in folded]


class _Overlays:
    def __init__(self, documents: dict[str, list[Tree]], readings: dict[str, Reading]) -> None:
        self.documents = documents
        self.readings = readings
        self.paths = {posixpath.normpath(name): name for name in documents}
        self.layers = {n: d[0] for n, d in documents.items() if d and _is_layer(n, d[0])}
        self.consumed: set[str] = set()
        self.steps = 0

    def locate(self, layer: str, path: str) -> str | None:
        path = posixpath.join(posixpath.dirname(layer), path)
        candidates = map(posixpath.normpath, [path, *(posixpath.join(path, f) for f in _FILES)])
        return next((self.paths[c] for c in candidates if c in self.paths), None)

    def named_by(self, layer: str) -> set[str]:
        texts = (tree.text for tree in self.layers[layer].walk() if tree.text)
        return {found for text in texts if (found := self.locate(layer, text))}

    def objects(self, name: str) -> list[Object]:
        objects = []
        for document in self.documents[name]:
            if not any("op" in item for item in document.items):
                objects += [Object(tree, name) for tree in unlisted(document)]
                continue
            # A JSON patch that no overlay names: only its file's name tells what it is for.
            stem = posixpath.splitext(posixpath.basename(name))[0].removeprefix("patch-")
            fields = {"kind": document.holding("Deployment"), "name": document.holding(stem)}
            self._patch(name, made := list[Object](), document.holding(fields), document)
            objects += made
        return objects

    def layer(self, name: str, objects: list[Object], above: tuple[str, ...]) -> list[Object]:
        layer = self.layers[name]
        self.consumed.add(name)
        self.steps += 1 + len(objects)
        if name in above or len(above) >= MAX_LAYERS or self.steps > MAX_STEPS:
            self._mark_unread(name, layer, "these overlays include each other, or are too many")
            return objects
        objects = list(objects)
        for entry in layer.get("resources").items + layer.get("bases").items:
            if (found := self._follow(name, entry)) in self.layers:
                objects += self.layer(found, [], (*above, name))
            elif found:
                objects += self.objects(found)
                self.steps += len(self.documents[found])
        objects += [self._config_map(name, g) for g in layer.get("configMapGenerator").items]
        for entry in layer.get("components").items:
            if (found := self._follow(name, entry)) in self.layers:
                objects = self.layer(found, objects, (*above, name))
        for field in ("patchesStrategicMerge", "patches", "patchesJson6902"):
            for entry in layer.get(field).items:
                for patch in self._patches(name, entry):
                    self._patch(name, objects, entry.get("target"), patch)
        for field in filter(layer.get, _NOT_FOLLOWED):
            self._mark_unread(name, layer.get(field), f"Kustomize's `{field}` are not applied")
        return [_transform(item, layer) for item in objects]

    def _mark_unread(self, name: str, tree: Tree, problem: str) -> None:
        self.readings[name].mark_unread(tree.at, problem, _BUILD)

    def _follow(self, name: str, entry: Tree) -> str | None:
        if found := self.locate(name, entry.text):
            self.consumed.add(found)
        else:
            self._mark_unread(name, entry, "this part of the overlay is not among the inputs")
        return found

    def _config_map(self, name: str, generator: Tree) -> Object:
        pairs = ((item, *item.text.partition("=")) for item in generator.get("literals").items)
        data = {key: item.holding(value.strip("\"'")) for item, key, _, value in pairs}
        tree = put(generator.holding(None), "kind", generator.holding("ConfigMap"))
        tree = put(put(tree, "metadata.name", generator.get("name")), "data", tree.holding(data))
        return Object(tree, name, partial="files" in generator or "envs" in generator)

    def _patches(self, name: str, entry: Tree) -> list[Tree]:
        inline = entry if "\n" in entry.text else entry.get("patch")
        if not inline.text:
            found = self._follow(name, entry.get("path") or entry)
            return self.documents[found] if found else []
        try:
            return embedded(inline)
        except InputError:
            self._mark_unread(name, inline, "this patch is not valid YAML")
            return []

    def _patch(self, name: str, objects: list[Object], target: Tree, patch: Tree) -> None:
        if not target:
            fields = {"kind": patch.get("kind"), "name": patch.get("metadata", "name")}
            target = patch.holding(fields)
        self.steps += len(objects) // 100
        matches = [i for i, item in enumerate(objects) if _selects(target, item)]
        if not matches:
            tree = put(target.holding(None), "kind", target.get("kind") or patch.get("kind"))
            tree = put(tree, "metadata.name", target.get("name"))
            file = patch.source.name if patch.source.name in self.readings else name
            objects.append(Object(tree, file, partial=True, open_args=bool(patch.items)))
            matches = [len(objects) - 1]
        for index in reversed(matches):
            item = objects[index]
            if patch.get("$patch").text == "delete":
                del objects[index]
                continue
            tree = item.tree
            if patch.fields:
                tree = put(merge(tree, patch), "metadata.name", tree.get("metadata", "name"))
            for operation in patch.items:
                try:
                    tree = apply(tree, operation, partial=item.partial)
                except PatchError:
                    self._mark_unread(
                        name, operation.get("op"), "this operation could not be applied"
                    )
            objects[index] = replace(item, tree=tree)


def embedded(scalar: Tree) -> list[Tree]:
    """The documents written within a string, placed on the outer file's lines."""
    documents = load(scalar.source.name, scalar.text)
    fact, outer = scalar.fact, scalar.source
    trees = {id(t): t for d in documents for tree in d.walk() for t in (tree, tree.key or tree)}
    for tree in trees.values():
        at = narrow(fact, tree.start, max(tree.end, tree.start + 1))
        tree.source, tree.start = outer, max(outer.offset(at.line, at.start), scalar.start)
        tree.end = tree.start + at.end - at.start + len(at.rest)
    return documents


def _selects(target: Tree, item: Object) -> bool:
    kind, name = target.get("kind").text, target.get("name").text
    if kind and not _matches(kind, item.kind):
        return False
    if name and not any(_matches(name, own) for own in item.names):
        return False
    labels = item.tree.get("metadata", "labels")
    for term in filter(None, target.get("labelSelector").text.replace(" ", "").split(",")):
        key, operator, value = (*re.split(r"(!=|==?)", term, maxsplit=1), "", "")[:3]
        holds = (labels.get(key).text == value) != (operator == "!=") if operator else key in labels
        if not holds and not item.partial:
            return False
    return True


def _matches(pattern: str, name: str) -> bool:
    """Kustomize takes a regular expression. Its usual forms are matched without running one."""
    options = pattern.strip("^$()").replace(".*", "*").replace(".+", "?*").split("|")
    return any(
        name == option or ("*" in option and fnmatchcase(name, option)) for option in options
    )


def _transform(item: Object, layer: Tree) -> Object:
    tree, name = item.tree, item.tree.get("metadata", "name")
    for entry in layer.get("replicas").items:
        if entry.get("name").text in item.names:
            tree = put(tree, "spec.replicas", entry.get("count"))
    if images := layer.get("images").items:
        tree = _with_images(tree, images, item.partial)
    if layer.get("namespace"):
        tree = put(tree, "metadata.namespace", layer.get("namespace"))
    for pairs in (layer.get("commonLabels"), *(e.get("pairs") for e in layer.get("labels").items)):
        own = tree.get("metadata", "labels").fields
        tree = put(tree, "metadata.labels", pairs.holding(own | pairs.fields)) if pairs else tree
    renamed = layer.get("namePrefix").text + name.text + layer.get("nameSuffix").text
    if renamed == name.text:
        return replace(item, tree=tree)
    return replace(
        item, tree=put(tree, "metadata.name", name.holding(renamed)), former_names=item.names
    )


def _with_images(tree: Tree, images: list[Tree], partial: bool) -> Tree:
    if tree.items:
        return tree.holding([_with_images(item, images, partial) for item in tree.items])
    if not tree.fields:
        return tree
    fields = {key: _with_images(value, images, partial) for key, value in tree.fields.items()}
    old = tree.get("image").text
    repository = re.split(r"@|:(?=[^/]*$)", old)[0]
    for entry in images:
        # llm-d's bases all name this placeholder, so a patch of one has that image.
        implied = partial and not old and tree.get("name").text == "modelserver"
        if entry.get("name").text == ("REPLACE_MODEL_SERVER_IMAGE" if implied else repository):
            tag, digest = entry.get("newTag"), entry.get("digest")
            suffix = f":{tag.text}" * bool(tag) + f"@{digest.text}" * bool(digest)
            new = (entry.get("newName").text or repository) + (suffix or old[len(repository) :])
            fields["image"] = (tag or digest or entry.get("newName")).holding(new)
    return tree.holding(fields)
