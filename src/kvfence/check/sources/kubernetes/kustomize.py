"""Builds Kustomize overlays from the files at hand. A patch with no base is a partial object.

A field or a patch that is not modelled leaves the objects in its reach doubtful.
"""

import posixpath
from dataclasses import replace

from kvfence.check.bulk import INERT_KINDS
from kvfence.check.facts import Reading
from kvfence.check.sources.kubernetes.objects import Object, unlisted
from kvfence.check.sources.kubernetes.patch import PatchError, apply, put, strategic_merge
from kvfence.check.sources.kubernetes.targets import Resource, is_namesake, selects
from kvfence.check.sources.kubernetes.transformers import label, rename, scale, set_image
from kvfence.check.sources.words import vocabulary
from kvfence.check.sources.yaml_tree import Tree, embedded
from kvfence.errors import InputError

MAX_LAYERS = 30
MAX_STEPS = 200_000  # layers and objects, over all overlays

_FILES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_BUILD = "Check the output of `kustomize build` instead, or add the missing files to the inputs."
_MODELLED = vocabulary(
    "apiVersion kind metadata resources bases components configMapGenerator secretGenerator "
    "generatorOptions patches patchesStrategicMerge patchesJson6902 namespace namePrefix "
    "nameSuffix labels commonLabels commonAnnotations replicas images buildMetadata sortOptions"
)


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
    # Nothing says that a component which no overlay names applies to the files around it.
    built += [overlay(name) for name in components]
    loose = [name for name in documents if name not in builder.consumed and name not in layers]
    objects = _fold_patches([item for name in loose for item in builder.objects(name)], readings)
    for name in builder.consumed:
        readings[name].supporting = True
    return [objects, *built]


def _is_layer(name: str, document: Tree) -> bool:
    version = document.get("apiVersion").text
    return version.startswith("kustomize.config.") or posixpath.basename(name) in _FILES


def _fold_patches(objects: list[Resource], readings: dict[str, Reading]) -> list[Object]:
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
        if len(found) == 1 and found[0] not in patched and patch.namespace == found[0].namespace:
            try:
                found[0].tree = strategic_merge(found[0].tree, patch.tree)
            except PatchError:
                found[0].doubtful = True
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
        self.steps = self.missing = 0

    def locate(self, layer: str, path: str) -> str | None:
        path = posixpath.join(posixpath.dirname(layer), path)
        candidates = map(posixpath.normpath, [path, *(posixpath.join(path, f) for f in _FILES)])
        return next((self.paths[c] for c in candidates if c in self.paths), None)

    def objects(self, name: str) -> list[Resource]:
        objects = []
        for document in self.documents[name]:
            if not any("op" in item for item in document.items):
                objects += [Resource(tree, name) for tree in unlisted(document)]
                continue
            # A JSON patch that no overlay names: only its file's name tells what it is for.
            stem = posixpath.splitext(posixpath.basename(name))[0].removeprefix("patch-")
            fields = {"kind": document.holding("Deployment"), "name": document.holding(stem)}
            objects += self._patch(name, [], document.holding(fields), document)
        return objects

    def layer(self, name: str, objects: list[Resource], above: tuple[str, ...]) -> list[Resource]:
        layer = self.layers[name]
        self.consumed.add(name)
        self.steps += 1 + len(objects)
        if name in above or len(above) >= MAX_LAYERS or self.steps > MAX_STEPS:
            return self._doubt(
                name, objects, layer, "these overlays include each other, or are too many"
            )
        objects, missing = list(objects), self.missing
        for entry in layer.get("resources").items + layer.get("bases").items:
            if (found := self._follow(name, entry)) in self.layers:
                objects += self.layer(found, [], (*above, name))
            elif found:
                objects += self.objects(found)
                self.steps += len(self.documents[found])
        for kind, field in (("ConfigMap", "configMapGenerator"), ("Secret", "secretGenerator")):
            for generator in layer.get(field).items:
                objects = _generate(name, objects, kind, generator)
        for entry in layer.get("components").items:
            if (found := self._follow(name, entry)) in self.layers:
                objects = self.layer(found, objects, (*above, name))
            else:
                objects = _doubtful(objects)
        whole = missing == self.missing and bool(objects)
        for field in ("patchesStrategicMerge", "patches"):
            objects = self._patches(name, objects, layer.get(field), whole)
        objects = [label(item, layer) for item in rename(objects, layer)]
        objects = self._patches(name, objects, layer.get("patchesJson6902"), whole)
        objects = [scale(item, layer) for item in objects]
        for entry in layer.get("images").items:
            try:
                objects = [replace(o, tree=set_image(o.tree, entry, o.partial)) for o in objects]
            except PatchError:
                objects = self._doubt(name, objects, entry, "this image could not be set")
        for field, tree in layer.fields.items():
            if tree and (field not in _MODELLED or any("fields" in item for item in tree.items)):
                objects = self._doubt(name, objects, tree, f"Kustomize's `{field}` is not applied")
        return objects

    def _doubt(self, name: str, objects: list[Resource], at: Tree, problem: str) -> list[Resource]:
        self.readings[name].mark_unread(at.at, problem, _BUILD)
        return _doubtful(objects)

    def _follow(self, name: str, entry: Tree) -> str | None:
        if found := self.locate(name, entry.text):
            self.consumed.add(found)
        else:
            self.missing += 1
            self._doubt(name, [], entry, "this part of the overlay is not among the inputs")
        return found

    def _patches(
        self, name: str, objects: list[Resource], entries: Tree, whole: bool
    ) -> list[Resource]:
        """`whole` says that all bases were read, so a target that takes nothing is for nothing."""
        for entry in entries.items:
            target = entry.get("target")
            inline = entry if "\n" in entry.text else entry.get("patch")
            try:
                found = None if inline.text else self._follow(name, entry.get("path") or entry)
                patches = embedded(inline) if inline.text else self.documents.get(found or "")
                if not patches or entry.get("options"):
                    raise PatchError
                for patch in patches:
                    if not (whole and target) or any(selects(target, item) for item in objects):
                        objects = self._patch(name, objects, target, patch, whole)
            except (InputError, PatchError):
                objects = self._doubt(name, objects, entry, "this patch could not be applied")
        return objects

    def _patch(
        self, name: str, objects: list[Resource], target: Tree, patch: Tree, whole: bool = False
    ) -> list[Resource]:
        self.steps += len(objects) // 100
        if (target.get("kind") or patch.get("kind")).text in INERT_KINDS:
            return objects
        taken = {o for o in objects if (selects(target, o) if target else is_namesake(patch, o))}
        if not taken and whole:
            raise PatchError
        if not taken:
            tree = put(
                (target or patch).holding(None), "kind", target.get("kind") or patch.get("kind")
            )
            tree = put(
                tree,
                "metadata.name",
                target.get("name") if target else patch.get("metadata", "name"),
            )
            file = patch.source.name if patch.source.name in self.readings else name
            taken = {Resource(tree, file, partial=True, open_args=bool(patch.items))}
            objects = [*objects, *taken]
        if patch.get("$patch").text == "delete":
            return [item for item in objects if item not in taken]
        return [self._patched(name, item, patch) if item in taken else item for item in objects]

    def _patched(self, name: str, item: Resource, patch: Tree) -> Resource:
        tree = item.tree
        try:
            if patch.fields:
                tree = strategic_merge(tree, patch)
                for path in ("apiVersion", "kind", "metadata.name", "metadata.namespace"):
                    if (own := item.tree.get(*path.split("."))) or not item.partial:
                        tree = put(tree, path, own)  # a merge never changes what an object is
            for operation in patch.items:
                tree = apply(tree, operation, partial=item.partial)
        except PatchError:
            if item.kind in ("ConfigMap", "Secret"):  # its readers must not trust its data
                item = replace(item, tree=put(tree, "data", patch.holding(None)), partial=True)
            return self._doubt(name, [item], patch, "this patch could not be applied")[0]
        if not patch.items:
            return replace(item, tree=tree)
        former = tuple(dict.fromkeys(item.names))
        return replace(item, tree=tree, former_names=former, former_ids=item.ids)


def _doubtful(objects: list[Resource]) -> list[Resource]:
    return [replace(item, doubtful=True) for item in objects]


def _generate(file: str, objects: list[Resource], kind: str, generator: Tree) -> list[Resource]:
    """Add a generated ConfigMap or Secret, or change the one that it names."""
    name, namespace = generator.get("name"), generator.get("namespace")
    pairs = ((item, *item.text.partition("=")) for item in generator.get("literals").items)
    data = {key: item.holding(_unquoted(value)) for item, key, _, value in pairs}
    partial = "files" in generator or "envs" in generator or "env" in generator
    behavior = generator.get("behavior").text
    named = (o for o in objects if o.kind == kind and o.is_named(namespace.text, name.text))
    if not (old := next(named, None) if behavior in ("merge", "replace") else None):
        metadata = generator.holding({"name": name, "namespace": namespace})
        head = {"apiVersion": name.holding("v1"), "kind": name.holding(kind), "metadata": metadata}
        new = Resource(generator.holding(head), file, partial=partial or behavior == "merge")
    elif behavior == "merge" and not partial:
        new, data = old, old.tree.get("data").fields | data
    else:
        new = replace(old, partial=partial)
    others = [item for item in objects if item is not old]
    if kind == "Secret":  # its values stay unknown
        return others
    return [*others, replace(new, tree=put(new.tree, "data", generator.holding(data)))]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
