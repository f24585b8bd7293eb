"""Assignments, and the builtins that change a script's variables.

A builtin or an option that is not modelled here makes every variable unknown.
"""

import posixpath
import re
from abc import ABC

from tree_sitter import Node

from kvfence.check.facts import Fact, Position, Reading
from kvfence.check.sources.shell.expand import integer
from kvfence.check.sources.shell.flow import Flow
from kvfence.check.sources.shell.scope import Budget, Field, Script, ShellScope
from kvfence.check.sources.words import ASSIGNMENT, HOLE, SPREAD, known, secrets_in, vocabulary

DECLARATIONS = vocabulary("export declare typeset local readonly unset")
_READERS = vocabulary("read readarray mapfile getopts")
_INERT = vocabulary(
    "[ bg caller compgen dirs disown echo fg hash help history jobs kill printf pwd test times "
    "type ulimit umask unalias wait"
)
_NOT_MODELLED = DECLARATIONS | vocabulary("alias bind coproc enable fc shopt trap")
_HARMLESS = re.compile(
    r"shopt(?: -[suq]| (?:null|dot|fail)glob| globstar| inherit_errexit)*"
    r"|trap (?:-- )?\S*(?: (?:(?:SIG)?(?:EXIT|INT|TERM|HUP|QUIT)|\d+))+"
)
_OWN_FOLDER = re.compile(r"""\$\(dirname (?:-- )?"?\$\{?(?:0|BASH_SOURCE(?:\[0])?)\}?"?\)"?$""")


class Builtins(Flow, ABC):
    def __init__(self, script: Script, scope: ShellScope, budget: Budget) -> None:
        super().__init__(script, scope, budget)
        self.reading = Reading()
        self.locals: list[dict[str, tuple[list[Field] | None, bool]]] = []  # with being exported

    def _set(self, name: str, items: list[Field], at: Position) -> None:
        self.scope.assign(name, items, at)
        self.reading.secrets |= secrets_in(items, {name: items[0]} if items else {})

    def assign(self, node: Node) -> str:
        name, items = self._assignment(node)
        self._set(name, items, self.script.at(node))
        return name

    def _assignment(self, node: Node) -> tuple[str, list[Field]]:
        name, bracket, _ = self.script.source(node.children[0]).partition("[")
        value, at = node.child_by_field_name("value"), self.script.at(node)
        adds = any(child.type == "+=" for child in node.children)
        before = self.scope.values.get(name, [Fact(SPREAD, at)])
        if value and value.type == "command_substitution":
            self.run(value)  # ID=$(docker run -d …)
        if value and value.type == "array":
            parts = [child for child in value.named_children if child.type != "comment"]
            if not any(self.script.source(part).startswith("[") for part in parts):
                return name, before * adds + self.words(parts)
        elif not bracket:
            text = "".join(item.value for item in before[:adds]).replace(SPREAD, HOLE)
            return name, [Fact(text + self.expand.text(value), at), *before[1:]]
        return name, [Fact(SPREAD, at)]

    def declare(self, node: Node) -> None:
        verb, options, at = node.children[0].type, "", self.script.at(node)
        named: list[tuple[str, list[Field] | None]] = []
        for child in node.named_children:  # all are expanded before any is assigned
            if child.type == "variable_assignment":
                named.append(self._assignment(child))
                continue
            for word in self.expand.fields(child):
                if given := ASSIGNMENT.fullmatch(word.value):  # export "A=1"
                    named.append((given[1], [Fact(given[2], word.at)]))
                    if SPREAD in word.value:
                        named.append((HOLE, None))
                elif word.value.startswith("-"):
                    options += word.value.lstrip("-")
                else:
                    named.append((word.value, None))
        if verb == "local" and not self.locals:  # an error in bash, but not in every shell
            self.scope.blur((name for name, _ in named), at)
            return
        if "f" in options.lower() or "p" in options:
            for name, _ in named if verb == "unset" else ():
                self.scope.values.pop(f"function {name}", None)
            return
        if verb != "export" and ("n" in options or not known(options)):  # a name for another
            self.scope.forget(at)
            self.scope.special |= {"*"}
        for name, items in named:
            if name.isidentifier():
                self._declare(verb, options, name, items, at)
        if not all(name.isidentifier() for name, _ in named):  # export $(cat .env)
            self.scope.forget(at)

    def _declare(
        self, verb: str, options: str, name: str, items: list[Field] | None, at: Position
    ) -> None:
        scope, marker = self.scope, f"local {len(self.locals)} {name}"
        shadows = any(name in frame for frame in self.locals)
        if verb in ("local", "declare", "typeset") and self.locals and "g" not in options:
            if marker not in scope.values and items is None:
                items = [Fact(SPREAD, at)] if name in scope.env() else []
            self.locals[-1].setdefault(name, (scope.values.get(name), name in scope.exported))
            scope.values[marker] = [Fact("yes", at)]
        elif shadows and (verb == "unset" or "g" in options):
            scope.special |= {name}
        if set(options) - set("axrgnv"):  # such as -l, which changes what is assigned
            scope.special |= {name}
        if verb == "unset" or items is not None:
            self._set(name, items or [], at)
        if verb == "readonly" or "r" in options:
            scope.special |= {name}
        if verb == "unset" or (verb == "export" and "n" in options):
            scope.exported.discard(name)
        elif verb == "export" or "x" in options:
            scope.values.setdefault(name, [Fact(HOLE, at)])
            scope.exported.add(name)

    def leave_function(self, at: Position) -> None:
        scope, depth = self.scope, len(self.locals)
        for name, (value, exported) in self.locals.pop().items():
            marker = scope.values.pop(f"local {depth} {name}", [])
            sure = name == "@" or [item.value for item in marker] == ["yes"]
            if not sure or name in scope.special:
                scope.values[name] = [Fact(SPREAD, at)]
                continue
            scope.values.pop(name, None)
            scope.exported.discard(name)
            if value is not None:
                scope.values[name] = value
                scope.exported |= {name} if exported else set()

    def builtin(self, words: list[Field], source: str) -> bool:
        """Follow a builtin that starts nothing. False if this is another command."""
        (name, *texts), at, scope = [word.value for word in words], words[0].at, self.scope
        if name == "shift":
            count, given = integer("".join(texts) or "1"), scope.values.get("@")
            if count is None or any(SPREAD in item.value for item in (given or [])[:count]):
                scope.values["@"] = [Fact(SPREAD, at)]
            elif given and 0 <= count <= len(given):
                scope.values["@"] = given[count:]
        elif name == "set":
            self._options(words)
        elif name in ("cd", "pushd", "popd"):
            plain = name != "popd" and len(texts) == 1 and texts[0][:1] not in "-+~"
            if scope.directory or not _OWN_FOLDER.search(source):
                scope.directory = posixpath.join(scope.directory, texts[0]) if plain else HOLE
        elif name == "let":
            self.expand.arithmetic(" ".join(texts), at)
        elif name in _READERS or (name in ("printf", "wait") and _has_target(texts)):
            targets = texts if name != "printf" else [texts[0][2:] or "".join(texts[1:2])]
            if not known("".join(targets)):
                scope.forget(at)
            names = re.findall(r"\b[A-Za-z_]\w*", re.sub(r"(?<!\S)-\w", "", " ".join(targets)))
            scope.blur([*names, "REPLY", "OPTARG", "MAPFILE"], at)
        elif name in _NOT_MODELLED:
            shape = ["x" if name == "trap" and " " in text else text for text in texts]
            if not _HARMLESS.fullmatch(" ".join([name, *shape])):
                scope.forget(at)
                scope.special |= {"*"}  # its effect may come at any later time
        else:
            return name in _INERT
        return True

    def _options(self, words: list[Field]) -> None:
        rest, scope = words[1:], self.scope
        while rest and re.fullmatch(r"[-+][a-zA-Z]+", option := rest[0].value):
            long = "".join(word.value for word in rest[1:2]) if "o" in option else ""
            if "a" in option or long == "allexport":
                scope.export_all = option[0] == "-"
            if "k" in option or long == "keyword" or not known(long):
                scope.forget(words[0].at)
            rest = rest[1 + ("o" in option) :]
        if rest and rest[0].value[0:1] in (HOLE, SPREAD):
            scope.forget(words[0].at)
        if rest:
            scope.values["@"] = rest[rest[0].value in ("--", "-") :]


def _has_target(arguments: list[str]) -> bool:
    return bool(arguments) and arguments[0].startswith(("-v", "-p", "-np"))
