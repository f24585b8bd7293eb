"""Bash's expansions, as far as a script's own text decides them."""

import operator
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from tree_sitter import Node

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.shell.scope import HERE, Budget, Field, Script, ShellScope
from kvfence.check.sources.words import HOLE, SPREAD, known

_PARAMETER = re.compile(r"\$\{?(\w+|[@*#])(?:\[([@*]|\d{1,6})\])?(:?[-=+?]|##?|%%?|,,|\^\^|\}?\Z)")
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SET_BY_ARITHMETIC = re.compile(r"\b(\w+) *(?:\+\+|--|\[|[-+*/%&|^<>]{0,2}=(?!=))|[-+]{2} *(\w+)")
_SEVERAL_WORDS = re.compile(r"[*?]|\{[^{},]*,[^{}]*\}|\{\w+\.\.[\w.]+\}")
_RANGE = re.compile(r"\{(0|[1-9]\d{0,8})\.\.([1-9]\d{0,8})\}")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
# Text, whether it is quoted, and where it was written if elsewhere. None ends a word.
Piece = tuple[str, bool, Position | None] | None


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", lambda match: match[1] or "", text)


def integer(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) else None


class Expander:
    def __init__(self, script: Script, scope: ShellScope, budget: Budget) -> None:
        self.script, self.scope, self.budget = script, scope, budget

    def text(self, node: Node | None) -> str:
        """Expand without splitting, as for an assignment."""
        return self._joined(self._pieces(node, True)) if node else ""

    def fields(self, node: Node) -> list[Field]:
        here, found = self.script.at(node), list[Field]()
        source = self.script.source(node)
        if (bounds := _RANGE.fullmatch(source)) and int(bounds[1]) <= int(bounds[2]):
            self.budget.spend(int(bounds[2]) - int(bounds[1]))
            return [Fact(str(n), here) for n in range(int(bounds[1]), int(bounds[2]) + 1)]
        joined = node.children if node.type == "concatenation" else [node]
        bare = (
            self.script.source(p) if p.type in ("word", "brace_expression") else "x" for p in joined
        )
        if _SEVERAL_WORDS.search(re.sub(r"\\.", "x", "".join(bare))):  # a glob, or braces
            return [Fact(self.text(node) + SPREAD, here)]
        current: str | None = None
        at = here
        for piece in [*self._pieces(node, False), None]:
            text, quoted, origin = piece or (" ", False, None)
            if piece and origin and not quoted and self.scope.values.get("IFS"):
                text = SPREAD
            parts = [text] if quoted else re.split(r"\s+", text.replace(HOLE, SPREAD))
            self.budget.spend(len(parts) - 1)
            for index, part in enumerate(parts):
                if index and current is not None:
                    found.append(Fact(current, at))
                    current, at = None, here
                if part or quoted:
                    if origin and not current and (quoted or len(parts) > 1):
                        at = origin if quoted else _within(origin, part)
                    current = (current or "") + part
        return found

    def arithmetic(self, source: str, at: Position) -> None:
        """Allow for the assignments in an arithmetic expression."""
        self.scope.blur([a or b for a, b in _SET_BY_ARITHMETIC.findall(source)], at)

    def _joined(self, pieces: Iterator[Piece]) -> str:
        return "".join(piece[0] if piece else " " for piece in pieces).replace(SPREAD, HOLE)

    def _pieces(self, node: Node, quoted: bool) -> Iterator[Piece]:
        self.budget.spend()
        source, kind = self.script.source(node), node.type
        if kind in ("concatenation", "command_name", "translated_string"):
            yield from self._operand(node.children, quoted)
        elif kind in ("string", "heredoc_body"):
            yield from self._string(node)
        elif kind == "raw_string":
            # Within "${X:-'a'}" the quotes are text, and what is between them is expanded.
            within = quoted and node.parent and node.parent.type == "expansion"
            yield HOLE if within else source[1:-1], True, None
        elif kind == "ansi_c_string":
            yield HOLE if "\\" in source else source[2:-1], True, None
        elif source.strip() in ("$PWD", "${PWD}", "$(pwd)", "`pwd`") and not self.scope.directory:
            yield HOLE + HERE * ("PWD" not in self.scope.values), True, None
        elif kind in ("simple_expansion", "expansion"):
            yield from self._parameter(node, source.strip(), quoted)
        elif kind == "arithmetic_expansion":
            number = self._number(node)
            self.arithmetic(source, self.script.at(node))
            yield HOLE if number is None else str(number), True, None
        elif kind in ("command_substitution", "process_substitution", "ERROR"):
            yield HOLE, quoted, None
        else:  # only an operand, as in ${X:-a b}, has bare spaces
            yield _unescape(source, "."), quoted or "\\" in source, None

    def _string(self, node: Node) -> Iterator[Piece]:
        quotes = node.type == "string"
        start, escapable = node.start_byte + quotes, r'[$`"\\]' if quotes else r"[$`\\]"
        children = [child for child in node.named_children if not child.type.endswith("content")]
        for child in children:
            source = self.script.source(child)  # the parser counts leading blanks into it
            stop = child.start_byte + len(source) - len(source.lstrip())
            if start < stop:
                yield _unescape(self.script.text[start:stop], escapable), True, None
            yield from self._pieces(child, True)
            start = child.end_byte
        if (tail := self.script.text[start : node.end_byte - quotes]) or not children:
            yield _unescape(tail, escapable), True, None

    def _lookup(self, name: str, index: str | None) -> list[Field] | None:
        if name in "@*":
            name, index = "@", "@"
        elif name.isdigit():
            name, index = "@" if name != "0" else "", str(int(name[:6]) - 1)
        items = self.scope.values.get(name)
        if items is None and self.scope.opaque:
            items = [Fact(SPREAD, self.script.locate(0, 0))]
        if items is None or index in ("@", "*"):
            return items
        wanted = int(index or 0)
        if spread := [item for item in items[: wanted + 1] if SPREAD in item.value]:
            return [Fact(HOLE, spread[0].at)]
        return items[wanted : wanted + 1]

    def _parameter(self, node: Node, source: str, quoted: bool) -> Iterator[Piece]:
        if not (match := _PARAMETER.match(source)):
            if "=" in source or "++" in source:  # ${!name:=x}, ${a[i++]}
                self.scope.forget(self.script.at(node))
            yield SPREAD if "@" in source else HOLE, quoted, None
            return
        name, index, action = match.groups()
        items, many = self._lookup(name, index), "@" in (name, index)
        value = " ".join(item.value for item in items or ())
        self.budget.spend(len(value) // 100 + len(items or ()))
        operand = [
            c
            for c in node.children[:-1]
            if c.start_byte >= node.end_byte - len(source) + match.end()
        ]
        if action[-1:] in ("-", "=", "+"):
            unset = not items or (action[0] == ":" and not value)
            # `${X:-}` of an outside variable only quiets `set -u`: it is no default.
            outside = items is None and (action[-1] == "+" or not any(map(self.text, operand)))
            if outside or (value and not value.strip(HOLE + SPREAD + " ")):
                if "=" in source:  # the operand may be expanded, and may assign
                    self.scope.blur(re.findall(r"\$\{(\w+):?=", source), self.script.at(node))
                yield SPREAD if many else HOLE, quoted, None
                return
            if unset != (action[-1] == "+"):
                pieces = self._operand(operand, quoted)
                if action[-1] == "=":
                    at = self.script.at(node)
                    self.scope.assign(name, [Fact(self._joined(iter(pieces)), at)], at)
                    pieces = [(self.scope.values[name][0].value, quoted, at)]
                yield from pieces
                return
            items = [] if action[-1] == "+" else items
        elif action[:1] in ("#", "%", ",", "^"):
            pattern = "".join(map(self.text, operand))
            plain = not set("'\"\\[(") & set(source + pattern) and not self.scope.values.get("IFS")
            edited = _edit(value, action, pattern) if items and plain else HOLE
            yield SPREAD if many else edited, quoted, None
            return
        if items is None:
            yield SPREAD if many else HOLE, quoted, None
        elif not items and not many:
            yield "", quoted, None
        for number, item in enumerate(items or ()):
            if number:
                yield None if many else (" ", quoted, None)
            yield item.value, quoted, item.at if many or not quoted else None

    def _operand(self, nodes: list[Node], quoted: bool) -> list[Piece]:
        pieces: list[Piece] = []
        for before, node in zip([None, *nodes], nodes, strict=False):
            if before and before.end_byte < node.start_byte:
                pieces.append((" ", quoted, None))
            pieces += self._pieces(node, quoted)
        return pieces

    def _number(self, node: Node) -> int | None:
        parts = node.children
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and len(parts) == 3:
            return self._number(parts[1])
        if node.type == "binary_expression" and len(parts) == 3 and parts[1].type in _ARITHMETIC:
            left, right = self._number(parts[0]), self._number(parts[2])
            if left is None or right is None:
                return None
            return integer(str(_ARITHMETIC[parts[1].type](left, right)))
        if node.type == "variable_name":
            items = self._lookup(self.script.source(node), None)
            return integer(items[0].value) if items else None
        simple = node.type in ("number", "simple_expansion", "expansion")
        return integer(self.text(node)) if simple else None


def _within(at: Position, text: str) -> Position:
    """Find one word of a variable's value where the variable was set."""
    whole = at.text + at.rest
    if (found := whole.find(text, at.start)) < 0 or len(whole) > 20_000:
        return at
    left = whole.rfind("\n", 0, found) + 1
    line, start = at.line + whole.count("\n", 0, found), found - left
    shown = whole[left:].partition("\n")[0]
    return replace(at, line=line, text=shown, start=start, end=start + len(text), rest="")


def _edit(value: str, action: str, pattern: str) -> str:
    if not known(value + pattern) or len(value + pattern) > 300:
        return HOLE
    if action in (",,", "^^"):
        return HOLE if pattern else value.lower() if action == ",," else value.upper()
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if len(action) == 2 else sizes:
        cut = size if action[0] == "#" else len(value) - size
        gone, kept = (value[:cut], value[cut:])[:: 1 if action[0] == "#" else -1]
        if fnmatchcase(gone, pattern):
            return kept
    return value
