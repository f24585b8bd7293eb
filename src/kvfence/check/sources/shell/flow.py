"""A script's control flow. Where a condition cannot be decided, every branch is followed."""

import operator
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase

from tree_sitter import Node

from kvfence.check.facts import Fact
from kvfence.check.sources.shell.expand import Expander, integer
from kvfence.check.sources.shell.scope import Budget, Field, Script, ShellScope, join
from kvfence.check.sources.words import HOLE, known

Status = bool | None  # whether a command succeeds, if that can be told
_COMPARE = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Flow(ABC):
    def __init__(self, script: Script, scope: ShellScope, budget: Budget) -> None:
        self.script, self.scope, self.budget = script, scope, budget
        self.functions: dict[str, tuple[Script, Node]] = {}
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
                status = self.run(node)
        return status

    def run(self, node: Node) -> Status:
        self.budget.spend()
        kind = node.type
        if kind == "function_definition":
            name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
            if name and body:
                self.functions[self.script.source(name)] = (self.script, body)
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
            outer = self.scope
            for part in [[c] for c in node.children] if kind == "pipeline" else [node.children]:
                self.scope = self._fork(outer)
                self.block(part)
            self.scope = outer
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
        for item in (child for child in node.children if child.type == "case_item"):
            self.scope = self._fork(before)
            labels = item.children_by_field_name("value")
            patterns = [self.expand.text(label) for label in labels]
            sure = known(value + "".join(patterns)) or "*" in patterns
            if sure and not any(fnmatchcase(value, pattern) for pattern in patterns):
                continue
            self.block([child for child in item.children if child not in labels])
            ends.append(self.scope)
            if sure and not item.child_by_field_name("fallthrough"):
                break
        else:
            ends.append(before)
        self._settle(ends)

    def _loop(self, node: Node) -> None:
        variable, since = node.child_by_field_name("variable"), len(self.parked)
        body, listed = node.children_by_field_name("body"), node.children_by_field_name("value")
        items = self.words(listed) if listed else self.scope.values.get("@", [])
        if variable and all(known(item.value) for item in items):
            for item in items:
                self.scope.values[self.script.source(variable)] = [item]
                self.block(body)
                self.resume(since, "continue")
        else:  # any number of rounds, so one stands for all, and what it sets is unsure after
            self.block(node.children_by_field_name("condition"))
            before = self._fork(self.scope)
            if variable:
                self.scope.values[self.script.source(variable)] = [Fact(HOLE, self.script.at(node))]
            self.block(body)
            self._settle([before, self.scope])
        self.resume(since, "break", "continue")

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
            if check in ("=", "==", "!=") and not set(right) & set("*?[$"):
                return (left == right) == (check != "!=")
            if check in _COMPARE and None not in (integer(left), integer(right)):
                return bool(_COMPARE[check](int(left), int(right)))
        return None
