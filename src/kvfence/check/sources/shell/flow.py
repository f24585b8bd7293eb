"""A script's control flow. Where a condition cannot be decided, every branch is followed."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from tree_sitter import Node

from kvfence.check.facts import Fact
from kvfence.check.sources.shell.expand import Expander, integer
from kvfence.check.sources.shell.scope import Budget, Field, Script, ShellScope, join
from kvfence.check.sources.words import SPREAD, known

Status = bool | None  # whether a command succeeds, if that can be told
MAX_REHEARSALS = 4
_COMPARE = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Flow(ABC):
    def __init__(self, script: Script, scope: ShellScope, budget: Budget) -> None:
        self.script, self.scope, self.budget = script, scope, budget
        self.functions: dict[str, dict[str, tuple[Script, Node]]] = {}  # each definition
        self.rehearsing = False  # only to learn what a loop changes, so nothing is launched
        # Paths that left early, until their loop or function ends.
        self.parked: list[ShellScope] = []

    @abstractmethod
    def simple(self, node: Node) -> Status:
        """Follow a command, an assignment or a declaration."""

    @property
    def expand(self) -> Expander:
        return Expander(self.script, self.scope, self.budget)

    def words(self, nodes: list[Node]) -> list[Field]:
        return [field for node in nodes for field in self.expand.fields(node)]

    def block(self, nodes: list[Node]) -> Status:
        status: Status = None
        for node in nodes:
            if node.is_named and node.type != "comment" and not self.scope.stopped:
                if node.next_sibling and node.next_sibling.type == "&":
                    with self._subshell():
                        self.run(node)
                    status = True
                else:
                    status = self.run(node)
        return status

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        outer, since = self.scope, len(self.parked)
        self.scope = self._fork(outer)
        yield
        self.scope, self.parked = outer, self.parked[:since]

    def run(self, node: Node) -> Status:
        self.budget.spend()
        kind = node.type
        if kind != "c_style_for_statement" and node.children and node.children[0].type == "((":
            self.expand.arithmetic(self.script.source(node), self.script.at(node))
        elif kind == "function_definition":
            name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
            if name and body:
                called, key = self.script.source(name), f"{id(self.script)}:{node.start_byte}"
                self.functions.setdefault(called, {})[key] = (self.script, body)
                self.scope.values[f"function {called}"] = [Fact(key, self.script.at(name))]
        elif kind == "list":
            return self._list(node)
        elif kind == "if_statement":
            self._if(node)
        elif kind == "case_statement":
            self._case(node)
        elif kind in ("for_statement", "while_statement", "c_style_for_statement"):
            self._loop(node)
        elif kind == "test_command":
            inner = node.named_children
            return self._test(inner[0]) if len(inner) == 1 else None
        elif kind == "negated_command":
            status = self.block(node.children)
            return None if status is None else not status
        elif kind in ("subshell", "pipeline", "command_substitution"):
            for part in [[c] for c in node.children] if kind == "pipeline" else [node.children]:
                with self._subshell():
                    self.block(part)
        elif kind in ("program", "compound_statement", "do_group", "variable_assignments", "ERROR"):
            return self.block(node.children)
        else:
            return self.simple(node)
        return None

    def resume(self, since: int, *reasons: str) -> None:
        """Take up again the paths that left for one of `reasons`."""
        paths, self.parked = [self.scope, *self.parked[since:]], self.parked[:since]
        for path in paths:
            path.stopped = None if path.stopped in reasons else path.stopped
        self._settle(list(paths))

    def _fork(self, scope: ShellScope) -> ShellScope:
        self.budget.spend(len(scope.values) // 10)
        return scope.copy()

    def _going(self, scopes: list[ShellScope | None]) -> ShellScope | None:
        self.parked += [s for s in scopes if s and s.stopped not in (None, "exit")]
        return join(s for s in scopes if s and not s.stopped)

    def _settle(self, scopes: list[ShellScope | None]) -> None:
        self.scope = self._going(scopes) or ShellScope(stopped="exit")

    def _split(self, status: Status) -> tuple[ShellScope | None, ShellScope | None]:
        """Return the paths on which the last command succeeded and failed."""
        if status is None and not self.scope.stopped:
            return self.scope, self._fork(self.scope)
        return (self.scope, None) if status else (None, self.scope)

    def _list(self, node: Node) -> Status:
        steps: list[tuple[str, Node]] = []
        while node.type == "list" and node.child_count >= 3:
            steps.append((node.children[1].type, node.children[-1]))
            node = node.children[0]
        passed, failed = self._split(self.run(node))
        for joiner, step in reversed(steps):
            if scope := self._going([passed if joiner == "&&" else failed]):
                self.scope = scope
                good, bad = self._split(self.run(step))
            else:
                good = bad = None
            if joiner == "&&":
                passed, failed = good, self._going([failed, bad])
            else:
                passed, failed = self._going([passed, good]), bad
        self._settle([passed, failed])
        return None if bool(passed) == bool(failed) else bool(passed)

    def _if(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        ends: list[ShellScope | None] = []
        rest: ShellScope | None = self.scope
        for clause in [node, *clauses]:
            if rest is None:
                break
            self.scope = rest
            parts = [child for child in clause.children if not child.type.endswith("_clause")]
            then = next((i for i, part in enumerate(parts) if part.type == "then"), 0)
            taken, rest = self._split(self.block(parts[:then]) if then else True)
            if taken:
                self.scope = taken
                self.block(parts[then:])
                ends.append(self.scope)
        self._settle([*ends, rest])

    def _case(self, node: Node) -> None:
        value = self.expand.text(node.child_by_field_name("value"))
        before, ends = self.scope, list[ShellScope | None]()
        items = [child for child in node.children if child.type == "case_item"]
        falls = any(child.type in (";&", ";;&") for item in items for child in item.children)
        for item in items:
            self.scope = self._fork((falls and self._going([before, *ends])) or before)
            labels = item.children_by_field_name("value")
            patterns = [self.expand.text(label) for label in labels]
            written = [self.script.source(label) for label in labels]
            plain = all(re.fullmatch(r"""[\w*?.=/-]+|(["'])[\w .=/-]*\1""", w) for w in written)
            sure = not falls and plain and (known(value) or "*" in patterns)
            if sure and not any(fnmatchcase(value, pattern) for pattern in patterns):
                continue
            self.block([child for child in item.children if child not in labels])
            ends.append(self.scope)
            if sure:
                break
        else:
            ends.append(before)
        self._settle(ends)

    def _loop(self, node: Node) -> None:
        variable, since = node.child_by_field_name("variable"), len(self.parked)
        body, listed = node.children_by_field_name("body"), node.children_by_field_name("value")
        at, name = self.script.at(node), self.script.source(variable) if variable else ""
        items = self.words(listed) if listed else self.scope.values.get("@", [Fact(SPREAD, at)])
        if name and node.children[0].type == "for" and all(known(item.value) for item in items):
            for item in items:
                self.scope.assign(name, [item], at)
                self.block(body)
                self.resume(since, "continue")
            self.resume(since, "break")
            return

        def one_round() -> None:
            if node.type == "c_style_for_statement" and body:
                self.expand.arithmetic(self.script.text[node.start_byte : body[0].start_byte], at)
            start = self._fork(self.scope)
            if node.type == "while_statement":
                self.block([child for child in node.children if child not in body])
            skipped = self._fork(self.scope)
            self.scope.blur([name] if name else [], at)
            self.block(body)
            self._settle([start, skipped, self.scope])
            self.resume(since, "break", "continue")

        # Any number of rounds: one stands for all, once all that a round changes is unknown.
        rehearsing, self.rehearsing = self.rehearsing, True
        for _ in range(MAX_REHEARSALS):
            before = _state(self.scope)
            one_round()
            if _state(self.scope) == before:
                break
        else:
            self.scope.forget(at)
        self.rehearsing = rehearsing
        if not rehearsing:
            one_round()

    def _test(self, node: Node) -> Status:
        parts = node.children
        if node.type == "unary_expression" and len(parts) == 2:
            check = self.script.source(parts[0])
            if check == "!":
                status = self._test(parts[1])
                return None if status is None else not status
            text = self.expand.text(parts[1])
            if check in ("-z", "-n") and known(text) and not parts[1].type.endswith("expression"):
                return bool(text) == (check == "-n")
        elif node.type == "binary_expression" and len(parts) == 3:
            check = self.script.source(parts[1])
            if check in ("&&", "||"):
                sides, decisive = {self._test(parts[0]), self._test(parts[2])}, check == "||"
                return decisive if decisive in sides else None if None in sides else not decisive
            left, right = self.expand.text(parts[0]), self.expand.text(parts[2])
            if any(p.type.endswith("expression") for p in parts) or not known(left + right):
                return None
            if check in ("=", "==", "!=") and not set(right) & set("*?[$("):
                return (left == right) == (check != "!=")
            if check in _COMPARE and None not in (integer(left), integer(right)):
                return bool(_COMPARE[check](int(left), int(right)))
        return None


def _state(scope: ShellScope) -> object:
    """What a scope holds, apart from where it was written."""
    values = {name: [item.value for item in items] for name, items in scope.values.items()}
    return vars(scope.copy()) | {"values": values}
