"""A script's commands: the builtins that change its variables, and the launches."""

import re
from dataclasses import replace

from tree_sitter import Node

from kvfence.check.facts import Fact, Reading
from kvfence.check.sources.programs import pinned
from kvfence.check.sources.shell.expand import integer
from kvfence.check.sources.shell.flow import Flow, Status
from kvfence.check.sources.shell.launch import LAUNCH, Context, follow, unreadable
from kvfence.check.sources.shell.scope import Field, Script, ShellScope
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import ASSIGNMENT, HOLE, SPREAD, known, secrets_in, word_at

_FED = re.compile(r"(?:^|[\s/|])(?:(?:ba|da|z)?sh|ssh)(?:\s|$)")


class Interpreter(Flow):
    def __init__(self, script: Script, scope: ShellScope, context: Context) -> None:
        super().__init__(script, scope, context.budget)
        self.context = replace(context, files=self._file)
        self.files = context.files
        self.reading = Reading()
        self.pins: dict[str, Fact[str] | None] = {}
        self.written: dict[str, Field] = {}  # here-documents saved to files
        self.never_run: dict[str, Field] = {}
        self.locals: list[dict[str, list[Field] | None]] = []
        self.called: set[str] = set()

    def read(self, script: Script) -> None:
        outer, self.script = self.script, script
        self.run(script.root)
        self.script = outer
        if script.root.has_error and (self.reading.nodes or LAUNCH.search(script.text)):
            node = script.root
            while not node.is_error and (bad := [c for c in node.children if c.has_error]):
                node = bad[0]
            remedy = "Check it with `bash -n`, or pass the node's start-up log or URL."
            self.reading.mark_unread(script.at(node), "this could not be read as shell", remedy)
            for launched in self.reading.nodes:
                launched.all_flags = launched.all_env = False

    def finish(self) -> Reading:
        # A library of functions, or one chosen by `"$1"`, still declares its launches.
        for name, (script, body) in list(self.functions.items()):
            if name not in self.called and LAUNCH.search(script.source(body)):
                self.scope.stopped, self.scope.all_env = None, False
                self._call(name, [Fact(SPREAD, script.at(body))])
        self.reading.unread += [
            unreadable(f.at) for f in self.never_run.values() if LAUNCH.search(f.value)
        ]
        return self.reading

    def _file(self, path: str) -> tuple[str, str] | None:
        if saved := self.written.get(path.removeprefix("./")):
            self.never_run.pop(path.removeprefix("./"), None)
            return saved.at.file, "\n" * (saved.at.line - 1) + saved.value
        return self.files(path) if known(path) else None

    def simple(self, node: Node) -> Status:
        if node.type == "variable_assignment":
            self._assign(node)
            return True
        if node.type in ("declaration_command", "unset_command"):
            self._declare(node)
            return True
        if node.type == "redirected_statement":
            return self._redirected(node)
        return self._command(node, []) if node.type == "command" else None

    def _set(self, name: str, items: list[Field]) -> None:
        self.scope.values[name] = items
        if self.scope.export_all:
            self.scope.exported.add(name)
        self.reading.secrets |= secrets_in(items, {name: items[0]} if items else {})

    def _assign(self, node: Node) -> str:
        name, bracket, _ = self.script.source(node.children[0]).partition("[")
        value, at = node.child_by_field_name("value"), self.script.at(node)
        adds = any(child.type == "+=" for child in node.children)
        before = self.scope.values.get(name, [Fact(SPREAD, at)]) if adds else []
        if value and value.type == "command_substitution":
            self.run(value)  # ID=$(docker run -d …)
        if bracket:
            items = [Fact(SPREAD, at)]
        elif value and value.type == "array":
            items = before + self.words([c for c in value.named_children if c.type != "comment"])
        else:
            text = "".join(item.value for item in before[:1]).replace(SPREAD, HOLE)
            items = [Fact(text + self.expand.text(value), at), *before[1:]]
        self._set(name, items)
        return name

    def _declare(self, node: Node) -> None:
        verb, options = node.children[0].type, ""
        for child in node.named_children:
            assigns = child.type == "variable_assignment"
            name = self.script.source(child.children[0]) if assigns else self.expand.text(child)
            if name.startswith("-"):
                options += name
                continue
            if given := ASSIGNMENT.fullmatch(name):  # export "A=1"
                name = given[1]
            if verb in ("local", "declare") and self.locals and "g" not in options:
                self.locals[-1].setdefault(name, self.scope.values.get(name))
            if assigns:
                self._assign(child)
            elif given:
                self._set(name, [Fact(given[2], self.script.at(child))])
            elif not known(name):  # export $(cat .env)
                self.scope.all_env = False
            elif verb == "export":
                self.scope.values.setdefault(name, [Fact(HOLE, self.script.at(child))])
            elif verb in ("unset", "local"):
                self.scope.values[name] = []
            if verb == "unset" or (verb == "export" and "n" in options):
                self.scope.exported.discard(name)
            elif known(name) and (verb == "export" or "x" in options):
                self.scope.exported.add(name)

    def _redirected(self, node: Node) -> Status:
        body, extra = node.child_by_field_name("body"), list[Node]()
        for redirect in node.children:  # the parser puts words that follow a redirection in it
            extra += redirect.children_by_field_name("destination")[1:]
        status = None
        if body:
            status = self._command(body, extra) if body.type == "command" else self.run(body)
        for redirect in node.children:
            if redirect.type == "heredoc_redirect":
                self._here_document(node, redirect)
        return status

    def _here_document(self, statement: Node, redirect: Node) -> None:
        parts = {child.type: child for child in redirect.children}
        if not (body := parts.get("heredoc_body")) or "heredoc_start" not in parts:
            return
        literal = set(self.script.source(parts["heredoc_start"])) & set("'\"\\")
        text = self.script.source(body) if literal else self.expand.text(body)
        document = Fact(text, self.script.at(body))
        head = self.script.text[statement.start_byte : body.start_byte]
        saved = re.search(r"""(?:>|\btee(?: -a)?\s)\s*["']?([^\s"'<>]+)""", head)
        if _FED.search(head):
            self._launch([Fact("sh", document.at), Fact("-c", document.at), document], self.scope)
        elif saved and not saved[1].startswith("&"):
            path = saved[1].removeprefix("./")
            self.written[path] = self.never_run[path] = document
        self.block(redirect.children_by_field_name("right"))

    def _command(self, node: Node, extra: list[Node]) -> Status:
        named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self.words(named + extra)
        self.reading.secrets |= secrets_in(words, {})
        outer = self.scope
        if prefixes := [child for child in node.children if child.type == "variable_assignment"]:
            self.scope = self._fork(outer)
            self.scope.exported.update([self._assign(child) for child in prefixes])
        status = self._dispatch(words) if words else True
        if prefixes:
            self.scope = outer
        return status

    def _dispatch(self, words: list[Field]) -> Status:
        name, texts, scope = words[0].value, [word.value for word in words[1:]], self.scope
        if name in self.functions:
            self._call(name, words[1:])
        elif name in ("exit", "return", "break", "continue"):
            scope.stopped = name
        elif name in ("true", ":", "false"):
            return name != "false"
        elif name in ("source", ".") and texts:
            self._source(texts[0])
        elif name == "shift":
            count, given = integer("".join(texts) or "1"), scope.values.get("@", [])
            sure = count is not None and not any(SPREAD in item.value for item in given[:count])
            scope.values["@"] = given[count:] if sure else [Fact(SPREAD, words[0].at)]
        elif name == "set":
            if "--" in texts:
                scope.values["@"] = words[texts.index("--") + 2 :]
            for text in texts[:1]:
                if re.fullmatch(r"[-+][a-z]*a[a-z]*", text) or "allexport" in texts:
                    scope.export_all = text[0] == "-"
        elif name in ("read", "readarray", "mapfile", "getopts"):
            scope.values |= {t: [Fact(SPREAD, words[0].at)] for t in texts if t.isidentifier()}
        elif name == "eval":
            scope.all_env &= known("".join(texts))
            self._include(Script(" ".join(texts), lambda start, end: words[-1].at))
        elif re.match(r"--[a-z]", name) and self.reading.nodes:
            self.reading.nodes[-1].all_flags = False
            remedy = "End the line before it with a backslash, with no space or comment after."
            self.reading.mark_unread(words[0].at, "this flag is cut off from its command", remedy)
        else:
            self.pins |= pinned(words)
            self._launch(words, scope)
        return None

    def _call(self, name: str, arguments: list[Field]) -> None:
        outer, context, since = self.script, self.context, len(self.parked)
        self.called.add(name)
        self.context = context.deeper()
        self.locals.append({"@": self.scope.values.get("@")})
        self.scope.values["@"] = arguments
        self.script, body = self.functions[name]
        self.run(body)
        self.resume(since, "return")
        for variable, value in self.locals.pop().items():
            self.scope.values.pop(variable, None)
            if value is not None:
                self.scope.values[variable] = value
        self.script, self.context = outer, context

    def _source(self, path: str) -> None:
        if file := self._file(path):
            text = file[1].replace("\r\n", "\n")
            self._include(Script(text, Source(file[0], text).position))
        else:
            self.scope.all_env = False

    def _include(self, script: Script) -> None:
        context, since = self.context, len(self.parked)
        self.context = context.deeper()
        self.budget.spend(len(script.text) // 100)
        self.read(script)
        self.resume(since, "return")
        self.context = context

    def _launch(self, words: list[Field], scope: ShellScope) -> None:
        self.budget.spend(len(scope.exported) // 10)
        found = follow([word_at(w.value, w.at) for w in words], scope.env(), self.context)
        for node in found.nodes:
            if node.image == self.context.image:  # not in a container of its own
                node.all_env &= scope.all_env
                node.version = self.pins.get(str(node.program), node.version)
        self.reading.absorb(found)
