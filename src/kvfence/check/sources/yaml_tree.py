"""YAML and JSON as trees that know their place in the file. Scalars stay as they were spelt."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import yaml

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.source import Source
from kvfence.errors import InputError

MAX_CHARACTERS = 64 << 20
MAX_DEPTH = 100
MAX_VALUES = 3_000_000
# What aliases may add to a file, in characters: this, and a hundred times the file's own size.
MAX_ALIASED = 2_000_000

_JSON_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{}]|[^\s,:\[\]{}"]+')
_SPACE = re.compile(r"\s*")
_TOKEN = re.compile(r"[\w.-]+")
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(slots=True, eq=False)
class Tree:
    """One value. Asking it for the wrong shape gives an empty answer, never an exception."""

    value: "str | list[Tree] | dict[str, Tree] | None"
    source: Source = field(repr=False)
    start: int = 0
    end: int = 0
    key: "Tree | None" = field(default=None, repr=False)  # in the mapping that holds it
    tag: str | None = None

    def __bool__(self) -> bool:
        return bool(self.value)

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def get(self, *path: str) -> "Tree":
        """The value at that path; if there is none, a null placed where the path ended."""
        tree = self
        for key in path:
            if key not in tree:
                return tree.holding(None)
            tree = tree.fields[key]
        return tree

    def holding(self, value: "str | list[Tree] | dict[str, Tree] | None") -> "Tree":
        """Another value in this one's place."""
        return Tree(value, self.source, self.start, self.end, self.key)

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def items(self) -> "list[Tree]":
        return self.value if isinstance(self.value, list) else []

    @property
    def fields(self) -> "dict[str, Tree]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def at(self) -> Position:
        """A scalar's own place; a collection's key, if it has one."""
        if self.key is not None and not isinstance(self.value, str):
            return self.key.at
        return self.source.position(self.start, self.end)

    @property
    def fact(self) -> Fact[str]:
        return Fact(self.text, self.at)

    def walk(self) -> "Iterator[Tree]":
        """This value and all below it."""
        stack = [self]
        while stack:
            yield (tree := stack.pop())
            if not isinstance(tree.value, str):
                stack += reversed(tree.items or tree.fields.values())

    def plain(self) -> Any:
        """Dicts, lists, strings and None."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value


def load(name: str, text: str, shown: str | None = None) -> list[Tree]:
    """Each document that is not empty. Of two equal keys the last counts, as with kubectl.

    Positions quote `shown`, if `text` is a copy of it with some parts masked.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name}: larger than the {MAX_CHARACTERS >> 20} MiB allowed for YAML")
    builder = _TreeBuilder(Source(name, text.removeprefix("\ufeff")))
    if _is_json(builder.source):
        builder.read_json(0, len(builder.source.text))
    else:
        builder.read_yaml()
    if shown is not None:
        builder.source.text = shown.removeprefix("\ufeff")
    return [document for document in builder.documents if document.value is not None]


def load_json(source: Source, start: int, end: int) -> Tree:
    """The one JSON value, known to be valid, in that stretch of a file."""
    builder = _TreeBuilder(source)
    builder.read_json(start, end)
    return builder.documents[0]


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


def narrow(scalar: Fact[str], start: int, end: int) -> Position:
    """Where `scalar.value[start:end]` stands in the file, however it was folded or escaped.

    Text that the file does not hold, such as a variable's value, gets the place of what precedes.
    """
    source, offsets, places = _alignment(scalar.value, scalar.at)
    found = _TOKEN.search(scalar.value, start, end)
    index = bisect_right(offsets, found.start() if found else start) - 1
    if index < 0:
        return replace(scalar.at, rest="")
    left, right = places[index]
    piece, guess = scalar.value[start:end], max(left + start - offsets[index], 0)
    if source.text.startswith(piece, guess):
        left, right = guess, guess + len(piece)
    elif (last := places[max(bisect_right(offsets, end - 1) - 1, index)][1]) > right:
        right = last
    at = source.position(left, right)
    return replace(at, line=scalar.at.line + at.line - 1)


@lru_cache(maxsize=16)
def _alignment(value: str, at: Position) -> tuple[Source, list[int], list[tuple[int, int]]]:
    """Pairs the nth use of each word in a value with its nth use in the file's text."""
    raw = at.text + at.rest
    visible = re.sub(r"\\.", "  ", raw) if raw.startswith('"', at.start) else raw
    uses: dict[str, list[tuple[int, int]]] = defaultdict(list)
    # A block's first line holds only its indicators, such as `>-`, and perhaps a comment.
    begin = len(at.text) if at.rest and raw.startswith(("|", ">"), at.start) else at.start
    for match in reversed(list(_TOKEN.finditer(visible, begin))):
        uses[match[0]].append(match.span())
    offsets, places = [], []
    for match in _TOKEN.finditer(value):
        if uses[match[0]]:
            offsets.append(match.start())
            places.append(uses[match[0]].pop())
    return Source(at.file, raw), offsets, places


def _is_json(source: Source) -> bool:
    """libyaml stumbles on JSON's surrogate pairs, long keys and documents in a row."""
    text = source.text.strip()
    if not text.startswith(("{", "[")):
        return False
    decoder = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
    end = 0
    try:
        while end < len(text):
            end = decoder.raw_decode(text, end)[1]
            end = next(_SPACE.finditer(text, end)).end()
    except (ValueError, RecursionError):
        return False
    return True


@dataclass(slots=True)
class _Open:
    tree: Tree
    anchor: str | None
    weight_before: int
    children: list[Tree] = field(default_factory=list)
    height: int = 0


class _TreeBuilder:
    """Builds trees without recursion, and counts an alias as all that it stands for."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.documents: list[Tree] = []
        self.stack: list[_Open] = []
        self.anchors: dict[str, tuple[Tree, int, int]] = {}  # with weight and height
        self.values = 0
        self.weight = 0

    def read_json(self, start: int, end: int) -> None:
        for match in _JSON_TOKEN.finditer(self.source.text, start, end):
            token = match[0]
            if token in ("{", "["):
                self._open(Tree({} if token == "{" else [], self.source, *match.span()), None)
            elif token in ("}", "]"):
                self._close()
            elif token[0] == '"':
                value = token[1:-1]
                if "\\" in token:  # half a surrogate pair could not be printed
                    value = json.loads(token).encode(errors="replace").decode()
                self._add(Tree(value, self.source, *match.span()))
            else:
                self._add(Tree(None if token == "null" else token, self.source, *match.span()))

    def read_yaml(self) -> None:
        for event in self._events():
            start, end = event.start_mark.index, event.end_mark.index
            if isinstance(event, yaml.ScalarEvent):
                null = event.value in _NULLS and not event.style
                tree = Tree(None if null else event.value, self.source, start, end, tag=event.tag)
                self.weight += len(event.value)
                self._add(tree)
                if event.anchor:
                    self.anchors[event.anchor] = (tree, len(event.value), 0)
            elif isinstance(event, yaml.CollectionStartEvent):
                mapping = isinstance(event, yaml.MappingStartEvent)
                tree = Tree({} if mapping else [], self.source, start, end, tag=event.tag)
                self._open(tree, event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                self._close()
            elif isinstance(event, yaml.AliasEvent):
                self._alias(event.anchor or "", start)

    def _events(self) -> Iterator[Any]:
        try:
            yield from yaml.parse(self.source.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            # The pure-Python parser goes on to quote the input.
            cause = re.split(r",? but | character '| handle '", error.problem or "")[0]
            index = error.problem_mark.index if error.problem_mark else 0
            if "nesting depth" in cause:  # newer libyaml has a limit of its own
                raise self._refusal(index, f"nested more than {MAX_DEPTH} deep") from None
            raise self._refusal(index, f"not valid YAML or JSON: {cause}") from None
        except (yaml.YAMLError, ValueError):
            bad = yaml.reader.Reader.NON_PRINTABLE.search(self.source.text)
            cause = "not valid YAML or JSON: it holds a character that YAML forbids"
            raise self._refusal(bad.start() if bad else 0, cause) from None

    def _alias(self, anchor: str, start: int) -> None:
        if anchor not in self.anchors:
            raise self._refusal(start, "an alias names no anchor that ends before it")
        tree, weight, height = self.anchors[anchor]
        self.weight += weight
        if self.weight > MAX_ALIASED + min(100 * len(self.source.text), MAX_CHARACTERS):
            raise self._refusal(start, "aliases expand to more than 100 times the file's size")
        self._add(replace(tree), height)

    def _open(self, tree: Tree, anchor: str | None) -> None:
        if len(self.stack) >= MAX_DEPTH:
            raise self._refusal(tree.start, f"nested more than {MAX_DEPTH} deep")
        self.stack.append(_Open(tree, anchor, self.weight))

    def _close(self) -> None:
        done = self.stack.pop()
        tree = done.tree
        tree.value = _mapping(done.children) if isinstance(tree.value, dict) else done.children
        if done.anchor:
            self.anchors[done.anchor] = (tree, self.weight - done.weight_before, done.height + 1)
        self._add(tree, done.height + 1)

    def _add(self, tree: Tree, height: int = 0) -> None:
        self.values += 1
        self.weight += 8
        if self.values > MAX_VALUES:
            raise self._refusal(tree.start, f"holds more than {MAX_VALUES:,} values")
        if not self.stack:
            self.documents.append(tree)
            return
        parent = self.stack[-1]
        parent.children.append(tree)
        if height > parent.height:
            parent.height = height
            if len(self.stack) + height > MAX_DEPTH:
                raise self._refusal(tree.start, f"nested more than {MAX_DEPTH} deep")

    def _refusal(self, index: int, cause: str) -> InputError:
        return InputError(f"{self.source.name}:{self.source.position(index, index).line}: {cause}")


def _mapping(children: list[Tree]) -> dict[str, Tree]:
    own: dict[str, Tree] = {}
    merged: dict[str, Tree] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if key.value == "<<":
            for other in reversed(value.items or [value]):
                merged.update(other.fields)
        else:
            value.key = key
            own[key.text] = value
    return merged | own if merged else own
