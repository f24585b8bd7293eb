"""A script's commands: its functions, the files that it reads and writes, and the launches."""

import posixpath
import re
from dataclasses import replace

from tree_sitter import Node

from kvfence.check.facts import Fact, Position, Reading
from kvfence.check.sources.programs import pinned
from kvfence.check.sources.shell.builtins import Builtins
from kvfence.check.sources.shell.flow import Status
from kvfence.check.sources.shell.launch import LAUNCH, Context, follow, unreadable
from kvfence.check.sources.shell.scope import Field, Script, ShellScope
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import HOLE, SPREAD, known, secrets_in, vocabulary, word_at

_FED = re.compile(r"(?:^|[\s/|])(?:(?:ba|da|z)?sh|ssh)(?:\s|$)")
# These change no file that they name.
_READ_ONLY = vocabulary("cat chmod grep head ls stat tail")
# Programs, whatever functions a file that was not read has defined.
_PROGRAMS = _READ_ONLY | vocabulary(
    "cp curl date docker env hostname ln mkdir mv nohup nvidia-smi pip pip3 python python3 rm "
    "sed sglang sleep tee touch uv vllm wget"
)
# Functions of a login shell, which run other scripts in it.
_ACTIVATES = re.compile(r"(?:conda|mamba|micromamba|pyenv) (?:de)?activate|(?:module|ml|spack) ")


class Interpreter(Builtins):
    def __init__(self, script: Script, scope: ShellScope, context: Context) -> None:
        super().__init__(script, scope, context.budget)
        self.context = replace(context, files=self._file)
        self.files = context.files
        self.pins: dict[str, Fact[str] | None] = {}
        self.written: dict[str, Field] = {}  # here-documents saved to files
        self.never_run: dict[str, Field] = {}
        self.called: set[str] = set()

    def read(self, script: Script) -> None:
        outer, self.script = self.script, script
        self.run(script.root)
        self.script = outer
        if script.root.has_error:
            self.scope.forget(script.at(script.root))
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
        for name, definitions in list(self.functions.items()):
            for script, body in list(definitions.values()):
                if name not in self.called and LAUNCH.search(script.source(body)):
                    self.scope.stopped, self.scope.all_env = None, False
                    self._run_function(script, body, [Fact(SPREAD, script.at(body))])
        self.reading.unread += [
            unreadable(f.at) for f in self.never_run.values() if LAUNCH.search(f.value)
        ]
        return self.reading

    def _file(self, path: str) -> tuple[str, str] | None:
        state = self.scope.values.get(f"file {posixpath.basename(path)}")
        path = posixpath.join(self.scope.directory, path)
        if state is None:
            return self.files(path) if known(path) else None
        path = posixpath.normpath(path)
        if (saved := self.written.get(path)) and [s.value for s in state] == [str(saved.at.line)]:
            self.never_run.pop(path, None)
            return saved.at.file, "\n" * (saved.at.line - 1) + saved.value
        return None

    def _changed(self, path: str, at: Position, state: str = HOLE) -> None:
        """The script may have written this file, so the copy beside it no longer counts."""
        if "." in (name := posixpath.basename(path)) or state != HOLE:
            self.scope.values[f"file {name}"] = [Fact(state, at)]

    def simple(self, node: Node) -> Status:
        if node.type == "variable_assignment":
            self.assign(node)
            return None if re.search(r"\$\(|`", self.script.source(node)) else True
        if node.type in ("declaration_command", "unset_command"):
            self.declare(node)
            return True
        if node.type == "redirected_statement":
            return self._redirected(node)
        if node.type == "command":
            return self._command(node, [])
        self.scope.forget(self.script.at(node))
        return None

    def _redirected(self, node: Node) -> Status:
        body, extra = node.child_by_field_name("body"), list[Node]()
        for redirect in node.children:  # the parser puts words that follow a redirection in it
            extra += redirect.children_by_field_name("destination")[1:]
        status = None
        if body:
            status = self._command(body, extra) if body.type == "command" else self.run(body)
        for redirect in node.children:
            if redirect.type == "file_redirect" and ">" in self.script.source(redirect):
                target = self.expand.text(redirect.child_by_field_name("destination"))
                self._changed(target, self.script.at(redirect))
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
            path = posixpath.normpath(posixpath.join(self.scope.directory, saved[1]))
            self.written[path] = self.never_run[path] = document
            whole = re.match(r"(?:sudo )?(?:cat|tee)\b", head) and not re.search(">>| -a", head)
            self._changed(path, document.at, str(document.at.line) if whole else HOLE)
        self.block(redirect.children_by_field_name("right"))

    def _command(self, node: Node, extra: list[Node]) -> Status:
        named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self.words(named + extra)
        self.reading.secrets |= secrets_in(words, {})
        before = self.scope
        if prefixes := [child for child in node.children if child.type == "variable_assignment"]:
            self.scope = self._fork(before)
        names = [self.assign(child) for child in prefixes]
        self.scope.exported.update(names if words else ())
        status = self._dispatch(words, self.script.source(node)) if words else None
        for name in names if words else ():
            if words[0].value in (*self.functions, ".", "source", "eval", ":"):
                self.scope.blur([name], words[0].at)  # shells differ on whether it lasts
                self.scope.exported.discard(name)
                self.scope.maybe_exported |= {name}
                continue
            self.scope.values.pop(name, None)
            self.scope.exported -= {name} - before.exported
            if name in before.values:
                self.scope.values[name] = before.values[name]
        return status

    def _dispatch(self, words: list[Field], source: str) -> Status:
        name, texts, scope = words[0].value, [word.value for word in words[1:]], self.scope
        if f"function {name}" in scope.values:
            self._call(name, words[1:])
        elif name in ("builtin", "command", "time") and texts and texts[0][:1] != "-":
            if f"function {texts[0]}" in scope.values or "=" in texts[0]:
                scope.forget(words[0].at)
                self._launch(words, scope)
            else:
                return self._dispatch(words[1:], source)
        elif name in ("exit", "return", "break", "continue"):
            if name in ("break", "continue") and texts not in ([], ["1"]):
                scope.forget(words[0].at)
                scope.special |= {"*"}
            scope.stopped = name
        elif name in ("true", ":", "false"):
            return name != "false"
        elif name in ("source", ".") and texts:
            self._source(words[1], words[2:])
        elif name == "eval":
            self._include(Script(" ".join(texts), lambda start, end: words[-1].at))
            if not known("".join(texts)):
                self._foreign_code(words[0].at)
        elif self.builtin(words, source):
            pass
        elif re.match(r"--[a-z]", name) and self.reading.nodes:
            self.reading.nodes[-1].all_flags = False
            remedy = "End the line before it with a backslash, with no space or comment after."
            self.reading.mark_unread(words[0].at, "this flag is cut off from its command", remedy)
        else:
            self.pins |= pinned(words)
            if not self._launch(words, scope):
                self._other_command(words)
        return None

    def _other_command(self, words: list[Field]) -> None:
        name, at = words[0].value, words[0].at
        if name not in _READ_ONLY:
            for word in words[1:]:
                self._changed(word.value, at)
        may_be_function = self.scope.foreign_code and name not in _PROGRAMS
        if ("/" not in name and (may_be_function or not known(name))) or _ACTIVATES.match(
            " ".join(word.value for word in words[:2])
        ):
            self.scope.forget(at)

    def _foreign_code(self, at: Position) -> None:
        self.scope.forget(at)
        self.scope.foreign_code = True

    def _call(self, name: str, arguments: list[Field]) -> None:
        self.called.add(name)
        definitions, before = self.functions[name], self.scope
        current = definitions.get(before.values[f"function {name}"][0].value)
        ends: list[ShellScope | None] = [] if current else [before]
        for script, body in [current] if current else list(definitions.values()):
            self.scope = self._fork(before)
            self._run_function(script, body, arguments)
            ends.append(self.scope)
        self._settle(ends)

    def _run_function(self, script: Script, body: Node, arguments: list[Field]) -> None:
        outer, context, since = self.script, self.context, len(self.parked)
        self.script, self.context = script, context.deeper()
        self.locals.append({"@": (self.scope.values.get("@"), False)})
        self.scope.values["@"] = arguments
        self.run(body)
        self.resume(since, "return")
        self.leave_function(script.at(body))
        self.script, self.context = outer, context

    def _source(self, path: Field, arguments: list[Field]) -> None:
        if not (file := self._file(path.value)):
            self._foreign_code(path.at)
            return
        text = file[1].replace("\r\n", "\n")
        if arguments:
            self.scope.values["@"] = arguments
        self._include(Script(text, Source(file[0], text).position))
        if arguments:
            self.scope.values["@"] = [Fact(SPREAD, path.at)]

    def _include(self, script: Script) -> None:
        context, since = self.context, len(self.parked)
        self.context = context.deeper()
        self.budget.spend(len(script.text) // 100)
        self.read(script)
        self.resume(since, "return")
        self.context = context

    def _launch(self, words: list[Field], scope: ShellScope) -> bool:
        self.budget.spend(len(scope.exported) // 10)
        context = replace(self.context, open_env=scope.opaque)
        found = follow([word_at(w.value, w.at) for w in words], scope.env(), context)
        for node in found.nodes:
            if node.image == self.context.image:  # not in a container of its own
                node.all_env &= scope.all_env
                node.version = self.pins.get(str(node.program), node.version)
        if not self.rehearsing:
            self.reading.absorb(found)
        return bool(found.nodes)
