"""The configuration of LiteLLM's proxy, wherever it stands in a file.

`includes` merges its files as LiteLLM does, and `settings` takes from the result what bears on
tenants. `keys` finds the keys that are written out in it, and `environment` those in its variables.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kvfence.check.facts import LiteLLMConfig, Position, Reading
from kvfence.check.sources.litellm.environment import keys_in_manifest
from kvfence.check.sources.litellm.includes import File, Finder, Merged, beside, in_store, merge
from kvfence.check.sources.litellm.keys import written_keys
from kvfence.check.sources.litellm.settings import is_config, place, read_settings, secrets_of
from kvfence.check.sources.manifest_secrets import decoded
from kvfence.check.sources.signs import key_of
from kvfence.check.sources.words import Files, vocabulary
from kvfence.check.sources.yaml_tree import Tree, embedded
from kvfence.errors import InputError

MAX_EMBEDDING = 3  # documents within strings within documents

_SECTION = re.compile(r"""(?:litellm_settings|litellm_params|headers_to_llm_api)[\\"']*[ \t]*:""")
_WORDS = ("litellm_", "general_settings", "include", "Secret")
_PROSE = vocabulary("annotations description summary message notes help")
_TEMPLATE = "It is an unrendered template."
_UNPARSED = "It stands in a string that is not plain YAML, such as a template or a script."
_OVERLAY = "These values name no callbacks, and may be laid over others beside them that do."
_UNUSED = "With proxyConfigMap.create off, the chart does not use proxy_config."


def has_settings(text: str) -> bool:
    """Whether a section of LiteLLM's configuration starts anywhere but in a comment."""
    starts = (match.start() for match in _SECTION.finditer(text))
    return any("#" not in text[max(0, at - 200) : at].rpartition("\n")[2] for at in starts)


def read_litellm(
    documents: Mapping[str, Sequence[Tree]],
    templates: set[str],
    readings: Mapping[str, Reading],
    neighbours: Callable[[str], Files],
) -> None:
    """Add each configuration to its file's reading. An included file is part of its includer."""
    files = {os.path.realpath(name): File(name, t[0]) for name, t in documents.items() if t}
    found: list[tuple[str, Merged]] = []
    for name, trees in documents.items():
        if trees and "litellm" in trees[0].source.text.lower():
            readings[name].written_keys += (key for t in trees for key in keys_in_manifest(t))
        if not trees or not any(word in trees[0].source.text for word in _WORDS):
            continue
        for tree in trees:
            # Other tools have `include` too, so their files are not followed out of the inputs.
            others = neighbours(name) if is_config(tree) else None
            within = _configs(tree, beside(name, files, others), name, 0)
            found += ((name, merged) for merged in within)
    parts = {id(merged.root): {id(part) for part in merged.parts} for _, merged in found}
    included = {p for root, own in parts.items() for p in own if root not in parts.get(p, ())}
    _doubt_overlays(found)
    for name, merged in found:
        readings[name].supporting = True
        for part in merged.parts:
            readings[name].secrets |= secrets_of(part)
            if part.source.name in readings:
                readings[part.source.name].supporting = True
            if part.source.name in templates:
                merged.doubt = _TEMPLATE, Position(part.source.name)
        if id(merged.root) not in included:
            readings[name].litellm.append(_config(merged))


def _doubt_overlays(found: list[tuple[str, Merged]]) -> None:
    """Helm merges its values files key by key, and only its command says which they are."""
    values = [(name, merged) for name, merged in found if key_of(merged.root) == "proxy_config"]
    bound = {Path(name).parent for name, merged in values if _config(merged).callbacks}
    for name, merged in values:
        if Path(name).parent in bound and "callbacks" not in merged.tree.get("litellm_settings"):
            merged.doubt = _OVERLAY, place(merged.root, "proxy_config")


def _config(merged: Merged) -> LiteLLMConfig:
    config = read_settings(merged.tree, merged.parts)
    if merged.doubt:
        config.doubt = merged.doubt
    if not merged.in_secret:
        parts = filter(None, (merged.chart_values, *merged.parts))
        config.written_keys = [key for part in parts for key in written_keys(part)]
    return config


def _configs(tree: Tree, find: Finder, name: str, depth: int) -> Iterator[Merged]:
    """The configurations at or below a value. `find` gives the files that one there includes."""
    if is_config(tree) or tree.get("include").items:
        merged = merge(File(name, tree), find)
        if any(map(is_config, merged.parts)):
            yield merged
            return
    if tree.get("kind").text in ("ConfigMap", "Secret"):
        for merged in _stored(tree, depth):
            merged.in_secret |= tree.get("kind").text == "Secret"
            yield merged
        return
    if tree.text:
        yield from _written({"": tree}, depth)
    for item in tree.items:
        yield from _configs(item, in_store({}), "", depth)
    for key, child in tree.fields.items():
        for merged in () if key in _PROSE else _configs(child, in_store({}), "", depth):
            create = tree.get("proxyConfigMap", "create")
            if key == "proxy_config" and create.text.lower() in ("false", "no", "off"):
                merged.doubt = _UNUSED, place(create, "create")
            if key == "proxy_config":
                merged.chart_values = tree.holding({"masterkey": tree.get("masterkey")})
            yield merged


def _stored(store: Tree, depth: int) -> Iterator[Merged]:
    """A ConfigMap's or Secret's entries become files of one folder."""
    entries = store.get("data").fields
    if store.get("kind").text == "Secret":
        clear = decoded(store)
        entries = {key: entry.holding(clear.get(key)) for key, entry in entries.items()}
        entries |= store.get("stringData").fields
    prose = (".md", ".py")
    yield from _written({k: v for k, v in entries.items() if not k.endswith(prose)}, depth)


def _written(strings: Mapping[str, Tree], depth: int) -> Iterator[Merged]:
    """The configurations within strings, which may include each other by these names."""
    if not any(has_settings(string.text) for string in strings.values()):
        return
    parsed = {key: _parsed(string, depth) for key, string in strings.items()}
    find = in_store({key: trees[0] for key, trees in parsed.items() if trees})
    for key, string in strings.items():
        found = [merged for tree in parsed[key] for merged in _configs(tree, find, key, depth + 1)]
        yield from found
        # Guardrails have litellm_params too, and may stand in a file of their own.
        is_fragment = any("guardrails" in tree for tree in parsed[key])
        if not found and not is_fragment and has_settings(string.text):
            empty = replace(string.holding({}), key=None)
            yield Merged(empty, [empty], (_UNPARSED, place(string, "")))


def _parsed(string: Tree, depth: int) -> list[Tree]:
    try:
        return embedded(string) if string.text and depth < MAX_EMBEDDING else []
    except InputError:
        return []
