"""Launch scripts, and the other texts that hold commands: units, Dockerfiles and pasted output."""

import re
from collections import Counter

from kvfence.check.facts import Fact, Reading
from kvfence.check.sources.shell.dockerfile import is_dockerfile, read_dockerfile
from kvfence.check.sources.shell.launch import Context
from kvfence.check.sources.shell.run import interpret, read_command, run_script, written_secrets
from kvfence.check.sources.shell.scope import Budget, Script, ShellScope, check_size
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import HOLE, Files, no_files

# A process id, then columns up to the last that is a time, then the command.
_PS = re.compile(r"^ *(?:[\w+.-]+ +)?\d+ +(?:\S+ +){0,8}[\d-]+:\d\d(?::\d\d)? +(\S.*)$", re.M)
_PS_WORD = re.compile(r"(?:--[\w-]+=)?\{.{0,2000}?\}(?= --| *$)|\S+")
_PROMPT = re.compile(r"^(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]|\$) ", re.M)
_LOGICAL_LINE = re.compile(r"(?:\\\n|[^\n])+")


def read_script(name: str, text: str, files: Files = no_files) -> Reading:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    source = Source(name, text)
    check_size(name, text)
    if is_dockerfile(text):
        reading = read_dockerfile(source, files)
    else:
        reading = _read(source, Context(name, files, Budget(name), run_script))
    if len(reading.nodes) > 1:
        uses, seen = Counter(node.name for node in reading.nodes), Counter[str]()
        for node in (node for node in reading.nodes if uses[node.name] > 1):
            seen[node.name] += 1
            node.name += f"#{seen[node.name]}"
    reading.secrets |= written_secrets(source)
    return reading


def _read(source: Source, context: Context) -> Reading:
    text = source.text
    if re.search(r"^ExecStart=", text, re.M):
        # A file's variables win over `Environment=`, wherever it stands.
        texts = [
            _unit(text, d) for d in ("Environment=", "EnvironmentFile=-?", "ExecStart=[-@+!]*")
        ]
    else:
        texts = [_commands(_PS.sub(lambda line: _blank(line[0]), text))]
    scope = ShellScope()
    reading = interpret([Script(part, source.position) for part in texts], scope, context)
    for line in _PS.finditer(text):  # ps drops the quotes, so its lines are not shell
        found = _PS_WORD.finditer(text, *line.span(1))
        words = [Fact(word[0], source.position(*word.span())) for word in found]
        process = read_command(words, {}, name=context.name, files=context.files)
        for node in process.nodes:
            node.all_env = False
        reading.absorb(process)
    return reading


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _commands(text: str) -> str:
    """Blank a pasted terminal's prompts, and the output that follows them."""
    if text.startswith("#!") or not _PROMPT.search(text):
        return text

    def keep(line: re.Match[str]) -> str:
        if prompt := _PROMPT.match(line[0]):
            return _blank(prompt[0]) + line[0][prompt.end() :].replace("\\\n> ", "\\\n  ")
        typed = re.match(r"\s*(?:--|export |\w+=|(?:python3?|vllm|sglang|docker) )", line[0])
        return line[0] if typed else _blank(line[0])

    return _LOGICAL_LINE.sub(keep, text)


def _unit(text: str, directive: str) -> str:
    """Turn one directive of a systemd unit into shell of the same length, and blank the rest."""

    def rewrite(line: re.Match[str]) -> str:
        if not (found := re.match(directive, line[0])):
            return _blank(line[0])
        verb = "set -a;." if "File" in found[0] else "export" if "Env" in found[0] else ""
        return verb.ljust(found.end()) + re.sub("%[a-zA-Z]", HOLE * 2, line[0][found.end() :])

    return _LOGICAL_LINE.sub(rewrite, text)
