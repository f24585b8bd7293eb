"""Which objects a Kustomize patch is for."""

import re
from dataclasses import dataclass

from kvfence.check.sources.kubernetes.objects import Object
from kvfence.check.sources.kubernetes.patch import PatchError
from kvfence.check.sources.yaml_tree import Tree

MAX_NAME = 253

# Go and Python agree on these patterns. No group repeats, so that none takes long.
_PATTERN = re.compile(r"(?:(?:[\w.-]|\\[.d-]|\[\^?[\w-]+\])[*+?]?|[()|^$]){1,200}", re.A)
_REQUIREMENT = re.compile(
    r" *(?:!(?P<absent>[\w./-]+)|(?P<key>[\w./-]+)"
    r"(?: *(?P<sign>!=|==?) *(?P<value>[\w.-]*)| +(?P<verb>in|notin) *\((?P<set>[\w., -]+)\))?) *"
)
_SELECTORS = {"labelSelector": "labels", "annotationSelector": "annotations"}


@dataclass(eq=False)
class Resource(Object):
    """An object on its way through overlays."""

    former_ids: tuple[tuple[str, str], ...] = ()  # namespace and name, the original first

    @property
    def ids(self) -> tuple[tuple[str, str], ...]:
        return (*self.former_ids, (self.namespace or "default", self.name))

    def is_named(self, namespace: str, name: str) -> bool:
        return name in self.names if self.partial else (namespace or "default", name) in self.ids


def is_namesake(patch: Tree, item: Resource) -> bool:
    """Whether a patch with no target is for this object."""
    version, metadata = patch.get("apiVersion").text, patch.get("metadata")
    return (
        patch.get("kind").text == item.kind
        and item.tree.get("apiVersion").text in (version, "")
        and item.is_named(metadata.get("namespace").text, metadata.get("name").text)
    )


def selects(target: Tree, item: Resource) -> bool:
    """Whether a `target` takes this object. Raises PatchError if that cannot be told."""
    group, _, version = item.tree.get("apiVersion").text.rpartition("/")
    namespaces, names = zip(item.ids[0], item.ids[-1], strict=True)
    own = {"group": [group], "version": [version], "kind": [item.kind]}
    own |= {"namespace": list(namespaces), "name": list(names)}
    if target.fields.keys() - own.keys() - _SELECTORS.keys():
        raise PatchError
    for key in ("kind", "name") if item.partial else own:
        pattern = target.get(key).text
        if pattern and not any(matches(pattern, text) for text in own[key]):
            return False
    return item.partial or all(
        _holds(requirement, item.tree.get("metadata", field))
        for key, field in _SELECTORS.items()
        for requirement in re.findall(r"(?:[^,(]|\([^()]*\)?)+", target.get(key).text)
    )


def matches(pattern: str, text: str) -> bool:
    if pattern == text and "." not in pattern:
        return True
    costly = sum(map(pattern.count, "*+?")) > 2 or pattern.count("(") > 3 or len(text) > MAX_NAME
    if costly or not _PATTERN.fullmatch(pattern):
        raise PatchError
    try:
        return bool(re.fullmatch(pattern, text))
    except re.error:
        raise PatchError from None


def _holds(requirement: str, pairs: Tree) -> bool:
    if not (parts := _REQUIREMENT.fullmatch(requirement)):
        raise PatchError
    key = parts["absent"] or parts["key"]
    if not (parts["sign"] or parts["verb"]):
        return (key in pairs) != bool(parts["absent"])
    values = parts["set"].replace(" ", "").split(",") if parts["verb"] else [parts["value"]]
    found = key in pairs and pairs.get(key).text in values
    return found != (parts["sign"] == "!=" or parts["verb"] == "notin")
