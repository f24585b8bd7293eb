"""LiteLLM's `include`, as in proxy/common_utils/config_includes.py of 1.108.22."""

import os
import posixpath
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kvfence.check.facts import Position
from kvfence.check.sources.litellm.settings import place
from kvfence.check.sources.source import STDIN
from kvfence.check.sources.words import Files
from kvfence.check.sources.yaml_tree import Tree, load
from kvfence.errors import InputError

MAX_FILES = 1000

_MISSING = "A file that it includes was not read, and may replace any of its sections."


class File(NamedTuple):
    path: str
    tree: Tree


Finder = Callable[[str], File | None]


@dataclass
class Merged:
    tree: Tree
    parts: list[Tree]
    doubt: tuple[str, Position] | None = None  # why LiteLLM may run with other settings
    in_secret: bool = False
    chart_values: Tree | None = None  # the chart's own key, which stands beside proxy_config

    @property
    def root(self) -> Tree:
        return self.parts[0]


def merge(root: File, find: Finder) -> Merged:
    """A top-level list is extended. Any other section is replaced whole by the included one."""
    fields, parts, doubt = dict(root.tree.fields), {id(root.tree): root.tree}, None
    pending = deque([root])
    while pending:
        path, tree = pending.popleft()
        include = tree.get("include")
        for entry in include.items or filter(None, [include]):
            folders = (posixpath.dirname(each) for each in (path, root.path))
            tried = (find(posixpath.join(folder, entry.text)) for folder in folders)
            file = next(filter(None, tried), None) if include.items and entry.text else None
            if file is None or not file.tree.fields or len(parts) > MAX_FILES:
                doubt = doubt or (_MISSING, place(entry, "include"))
            elif id(file.tree) not in parts:
                parts[id(file.tree)] = file.tree
                pending.append(file)
                for key, value in file.tree.fields.items():
                    own = fields.get(key, value.holding(None))
                    extends = isinstance(own.value, list) and isinstance(value.value, list)
                    fields[key] = own.holding(own.items + value.items) if extends else value
    return Merged(root.tree.holding(fields), list(parts.values()), doubt)


def beside(name: str, inputs: dict[str, File], neighbours: Files | None) -> Finder:
    """Finds a file among the inputs, by real path, or else in the folder of the file `name`."""

    def find(path: str) -> File | None:
        if name == STDIN or "\0" in path:
            return None
        real = os.path.realpath(path)
        if real not in inputs and neighbours and (file := neighbours(real)):
            with suppress(InputError, ValueError):
                (tree,) = load(path, file[1])
                inputs[real] = File(path, tree)
        return File(path, inputs[real].tree) if real in inputs else None

    return find


def in_store(entries: Mapping[str, Tree]) -> Finder:
    def find(path: str) -> File | None:
        key = posixpath.normpath(path)
        return File(key, entries[key]) if key in entries else None

    return find
