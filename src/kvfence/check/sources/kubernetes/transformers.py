"""The fields of a kustomization that change every object alike: names, labels and images."""

import re
from dataclasses import replace

from kvfence.check.sources.kubernetes.patch import PatchError, put
from kvfence.check.sources.kubernetes.targets import Resource, matches
from kvfence.check.sources.yaml_tree import Tree

_SCALED = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController")
_TEMPLATED = (*_SCALED, "DaemonSet", "Job")
_REFERENCES = {
    f"{store}{way}": kind
    for store, kind in (("configMap", "ConfigMap"), ("secret", "Secret"))
    for way in ("", "Ref", "KeyRef")
}


def rename(objects: list[Resource], layer: Tree) -> list[Resource]:
    """Apply `namespace`, `namePrefix` and `nameSuffix`, to objects and to references to them."""
    prefix, suffix = layer.get("namePrefix").text, layer.get("nameSuffix").text
    stores = {(item.kind, item.name) for item in objects}

    def referring(tree: Tree, key: str = "") -> Tree:
        name = tree.get("name")
        if (_REFERENCES.get(key), name.text) in stores:
            return put(tree, "name", name.holding(prefix + name.text + suffix))
        if tree.fields:
            return tree.holding({k: referring(value, k) for k, value in tree.fields.items()})
        return tree.holding([referring(item) for item in tree.items]) if tree.items else tree

    def changed(item: Resource, path: str, value: Tree) -> Resource:
        tree = put(item.tree, path, value)
        return replace(item, tree=tree, former_names=item.names, former_ids=item.ids)

    renamed = []
    for item in objects:
        if layer.get("namespace"):
            item = changed(item, "metadata.namespace", layer.get("namespace"))
        for before, after in ((prefix, ""), ("", suffix)):
            if before or after:
                name = item.tree.get("metadata", "name").holding(before + item.name + after)
                item = changed(item, "metadata.name", name)
        # Kustomize does not know where a custom resource names its ConfigMaps.
        if (prefix or suffix) and item.kind in (*_TEMPLATED, "Pod", "CronJob"):
            item = replace(item, tree=referring(item.tree))
        renamed.append(item)
    return renamed


def label(item: Resource, layer: Tree) -> Resource:
    tree = item.tree
    entries = [
        (e.get("pairs"), e.get("includeSelectors").text, e.get("includeTemplates").text)
        for e in layer.get("labels").items
    ]
    for pairs, selectors, templates in [*entries, (layer.get("commonLabels"), "true", "")]:
        tree = _add(tree, "metadata.labels", pairs)
        if item.kind in _TEMPLATED and "true" in (selectors, templates):
            tree = _add(tree, "spec.template.metadata.labels", pairs)
        if item.kind == "Service" and selectors == "true":
            tree = _add(tree, "spec.selector", pairs)
    return replace(item, tree=_add(tree, "metadata.annotations", layer.get("commonAnnotations")))


def _add(tree: Tree, path: str, pairs: Tree) -> Tree:
    own = tree.get(*path.split(".")).fields
    return put(tree, path, pairs.holding(own | pairs.fields)) if pairs else tree


def scale(item: Resource, layer: Tree) -> Resource:
    for entry in layer.get("replicas").items:
        if entry.get("name").text in item.names and item.kind in _SCALED:
            item = replace(item, tree=put(item.tree, "spec.replicas", entry.get("count")))
    return item


def set_image(tree: Tree, entry: Tree, partial: bool, key: str = "") -> Tree:
    """Apply one entry of `images`, which reaches only lists of containers."""
    if tree.items:
        edit = _with_image if key in ("containers", "initContainers") else set_image
        return tree.holding([edit(item, entry, partial) for item in tree.items])
    fields = {name: set_image(value, entry, partial, name) for name, value in tree.fields.items()}
    return tree.holding(fields) if fields else tree


def _with_image(container: Tree, entry: Tree, partial: bool) -> Tree:
    old = container.get("image").text
    repository = re.split(r"@|:(?=[^/]*$)", old)[0]
    # llm-d's bases all name this placeholder, so a patch of one has that image.
    if partial and not old and container.get("name").text == "modelserver":
        repository = "REPLACE_MODEL_SERVER_IMAGE"
    name, tag, digest = entry.get("name").text, entry.get("newTag"), entry.get("digest")
    if re.fullmatch(r"[\w./:@-]+", name):
        if name not in (repository, old, old.partition("@")[0]):
            return container
    elif not matches(name, repository):
        return container
    if entry.fields.keys() - {"name", "newName", "newTag", "digest"}:
        raise PatchError
    suffix = f":{tag.text}" * bool(tag) + f"@{digest.text}" * bool(digest)
    new = (entry.get("newName").text or repository) + (suffix or old[len(repository) :])
    return put(container, "image", (tag or digest or entry.get("newName")).holding(new))
