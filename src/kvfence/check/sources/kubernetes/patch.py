"""Strategic merge and JSON patches. Both copy what they change, as aliases share values."""

from kvfence.check.bulk import INERT_KINDS
from kvfence.check.sources.yaml_tree import MAX_DEPTH, Tree

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "ports": "containerPort",
    "volumes": "name",
    "volumeMounts": "mountPath",
}


class PatchError(Exception):
    """A change that does not fit the object, or that is not modelled."""


def merge(base: Tree, patch: Tree) -> Tree:
    """A controller's merge of two pod templates, or of parts of them."""
    return base if patch.value is None else _merge(base, patch, _MERGE_KEYS, strict=False)


def strategic_merge(base: Tree, patch: Tree) -> Tree:
    """Kustomize's merge. A custom resource has no schema, so its lists are replaced whole."""
    directives = (key for tree in patch.walk() for key in tree.fields if key.startswith("$"))
    if set(directives) - {"$patch"}:
        raise PatchError
    group = base.get("apiVersion").text.rpartition("/")[0]
    keys = {} if "." in group and not group.endswith(".k8s.io") else _MERGE_KEYS
    is_service = base.get("kind").text == "Service"
    return _merge(base, patch, {"ports": "port"} if is_service else keys, strict=True)


def _merge(base: Tree, patch: Tree, keys: dict[str, str], field: str = "", *, strict: bool) -> Tree:
    if isinstance(patch.value, dict):
        fields = {} if patch.get("$patch").text == "replace" else dict(base.fields)
        for name, value in patch.fields.items():
            if value.value is None or _deletes(value):
                fields.pop(name, None)
            elif name != "$patch":
                fields[name] = _merge(base.get(name), value, keys, name, strict=strict)
        return (base or patch).holding(fields)
    if not (key := keys.get(field)) or not isinstance(patch.value, list):
        return patch
    if any(item.get("$patch").text == "replace" and key not in item for item in patch.items):
        return patch.holding([item for item in patch.items if key in item])
    old, new = ({item.get(key).text: item for item in tree.items} for tree in (base, patch))
    repeated = (len(old), len(new)) != (len(base.items), len(patch.items))
    replaces = any(item.get("$patch").text == "replace" for item in patch.items)
    if strict and (replaces or (repeated and field != "ports")):
        raise PatchError
    nothing = patch.holding(None)
    merged = {n: _merge(old.get(n, nothing), item, keys, strict=strict) for n, item in new.items()}
    # Kustomize puts the patch's items first, which matters to `$(NAME)` and to paths by index.
    items = (merged | old if strict else old) | merged
    return (base or patch).holding([i for n, i in items.items() if not _deletes(new.get(n, i))])


def _deletes(tree: Tree) -> bool:
    return tree.get("$patch").text == "delete"


def put(tree: Tree, path: str, value: Tree) -> Tree:
    """A copy with `value` at the dotted path."""
    name, _, rest = path.partition(".")
    return tree.holding(tree.fields | {name: put(tree.get(name), rest, value) if rest else value})


def apply(tree: Tree, operation: Tree, *, partial: bool) -> Tree:
    """One RFC 6902 operation. In a partial object, what the path passes through is made up."""
    if tree.get("kind").text in INERT_KINDS:  # its body was dropped before parsing
        return tree
    verb = operation.get("op").text
    steps = operation.get("path").text.split("/")[1:]
    if verb == "test":
        return tree
    value = operation.get("value")
    if verb not in ("add", "replace", "remove") or not steps:
        raise PatchError
    if len(steps) + _height(value) > MAX_DEPTH:
        raise PatchError
    steps = [step.replace("~1", "/").replace("~0", "~") for step in steps]
    return _edit(tree, steps, verb, value, partial)


def _height(tree: Tree) -> int:
    return 1 + max(map(_height, tree.items or tree.fields.values()), default=0)


def _edit(tree: Tree, steps: list[str], verb: str, value: Tree, partial: bool) -> Tree:
    step, rest = steps[0], steps[1:]
    is_index = step == "-" or (step.isdecimal() and len(step) < 9)
    if is_index and not isinstance(tree.value, dict):
        items = list(tree.items)
        index = len(items) if step == "-" else int(step)
        if index >= len(items) + (verb == "add" and not rest):
            if not partial:
                raise PatchError
            index = len(items)
        old = items[index] if index < len(items) else value.holding(None)
        if rest:
            items[index : index + 1] = [_edit(old, rest, verb, value, partial)]
        else:
            items[index : index + (verb != "add")] = [] if verb == "remove" else [value]
        return tree.holding(items)
    if tree.items or (rest and step not in tree and not partial and verb != "add"):
        raise PatchError
    fields = dict(tree.fields)
    if rest:
        fields[step] = _edit(fields.get(step, value.holding(None)), rest, verb, value, partial)
    elif verb == "remove":
        fields.pop(step, None)
    else:
        fields[step] = value
    return tree.holding(fields)
