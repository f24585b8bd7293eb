"""A script's parsed text, its variables, and the limits on following it."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.words import HOLE, SPREAD, Env, word_at
from kvfence.errors import InputError

MAX_SCRIPT = 1 << 20
MAX_PARSE_SECONDS = 2
MAX_STEPS = 100_000
Field = Fact[str]  # a word whose unknown parts are HOLE or SPREAD
# Follows the HOLE that stands for the working directory, as in `-v "$PWD/conf:/conf"`.
HERE = "\ue002"
_BASH = Language(tree_sitter_bash.language())


@dataclass
class Budget:
    """The steps left for one input and all that it nests, so that no loop can run long."""

    name: str
    steps: int = MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise InputError(f"{self.name}: the script takes over {MAX_STEPS:,} steps to follow")


def check_size(name: str, text: str) -> None:
    if len(text) > MAX_SCRIPT:
        raise InputError(f"{name}: a script is limited to {MAX_SCRIPT >> 20} MiB")


def _parse(name: str, text: str) -> Node:
    # One byte a character, so that the parser's offsets are the text's.
    data = re.sub(r"[^\x01-\x7f]", "x", text).encode()
    deadline = time.thread_time() + MAX_PARSE_SECONDS

    # Recovery from errors is quadratic on some texts. Starving the parser of input ends it.
    def feed(offset: int, point: object) -> bytes:
        return data[offset : offset + 256] if time.thread_time() < deadline else b""

    root = Parser(_BASH).parse(feed).root_node
    if time.thread_time() >= deadline:
        raise InputError(f"{name}: not readable as shell within {MAX_PARSE_SECONDS} s of CPU time")
    return root


class Script:
    def __init__(self, text: str, locate: Callable[[int, int], Position]) -> None:
        check_size(locate(0, 0).file, text)
        # What a word processor does to a pasted command. Lengths are kept, as offsets rely on it.
        text = re.sub("\u201c([^\u201c\u201d\n]*)\u201d", r'"\1"', text)
        text = re.sub("\u2018([^\u2018\u2019\n]*)\u2019", r"'\1'", text).replace("\xa0", " ")
        self.text, self.locate = text, locate
        self.root = _parse(locate(0, 0).file, text)

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def at(self, node: Node) -> Position:
        return self.locate(node.start_byte, node.end_byte)


@dataclass
class ShellScope:
    """The variables on one path. A scalar is a list of one, and `@` holds the arguments.

    A name with a space in it records what else differs between paths, such as `function f`.
    """

    values: dict[str, list[Field]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    maybe_exported: frozenset[str] = frozenset()
    export_all: bool = False
    all_env: bool = True
    opaque: bool = False  # any variable may have been set, so no default can be presumed
    foreign_code: bool = False  # any command may be a function that was not read
    special: frozenset[str] = frozenset()  # names whose assignments are not plain; `*` for all
    directory: str = ""  # relative to where the script started
    stopped: str | None = None  # exit, return, break or continue

    def copy(self) -> "ShellScope":
        return replace(self, values=dict(self.values), exported=set(self.exported))

    def assign(self, name: str, items: list[Field], at: Position) -> None:
        self.values[name] = [Fact(SPREAD, at)] if self.special & {name, "*"} else items
        if self.export_all:
            self.exported.add(name)

    def blur(self, names: Iterable[str], at: Position) -> None:
        """Give these variables values that are not known."""
        for name in names:
            self.assign(name, [Fact(SPREAD, at)], at)

    def forget(self, at: Position) -> None:
        """Allow for code that was not followed, and that may have set any variable."""
        self.values |= {name: [Fact(SPREAD, at)] for name in self.values if " " not in name}
        self.maybe_exported, self.exported = self.maybe_exported | self.exported, set()
        self.all_env, self.export_all, self.opaque = False, False, True

    def env(self) -> Env:
        names = sorted(self.exported | self.maybe_exported)
        firsts = ((name, first) for name in names for first in self.values.get(name, [])[:1])
        return {n: word_at(f.value if n in self.exported else HOLE, f.at) for n, f in firsts}


def join(scopes: Iterable[ShellScope | None]) -> ShellScope | None:
    """Return what is sure whichever of these paths was taken."""
    paths = [scope for scope in scopes if scope]
    if len(paths) < 2:
        return paths[0] if paths else None
    alike = len({p.export_all for p in paths}) == 1
    joined = ShellScope(
        export_all=all(p.export_all for p in paths),
        all_env=alike and all(p.all_env for p in paths),
        opaque=not alike or any(p.opaque for p in paths),
        foreign_code=any(p.foreign_code for p in paths),
        special=frozenset().union(*(p.special for p in paths)),
        directory=paths[0].directory if len({p.directory for p in paths}) == 1 else HOLE,
    )
    joined.exported = set.intersection(*(p.exported for p in paths))
    joined.maybe_exported = frozenset().union(*(p.maybe_exported | p.exported for p in paths))
    for name in set().union(*(p.values for p in paths)):
        options = [p.values.get(name) for p in paths]
        if any(options) or None not in options:
            joined.values[name] = _common(options)
        else:  # unset on one path, and the caller's on another
            joined.values[name] = [Fact(SPREAD, Position(""))]
    return joined


def _common(options: list[list[Field] | None]) -> list[Field]:
    longest = max((option or [] for option in options), key=len)
    if not longest or all(option is longest for option in options):
        return longest
    texts = [[item.value for item in option or ()] for option in options]
    if all(text == texts[0] for text in texts):
        return longest
    if all(
        len(text) == 1 and SPREAD not in text[0] for text in texts
    ):  # ARGS="$ARGS --more" keeps its first words
        words = [text[0].split(" ") for text in texts]
        return [Fact(" ".join([*words[0][: _shared(words)], HOLE]), longest[0].at)]
    return [*longest[: _shared(texts)], Fact(SPREAD, longest[-1].at)]


def _shared(rows: list[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))
