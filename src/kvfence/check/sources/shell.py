"""Launch scripts, and the other texts that hold commands: units, Dockerfiles and pasted output."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from kvfence.check.facts import Fact, Reading
from kvfence.check.sources.launch import Budget, Context, read_command
from kvfence.check.sources.shell_dockerfile import is_dockerfile, read_dockerfile
from kvfence.check.sources.shell_run import Runner
from kvfence.check.sources.shell_scope import Scope, Script, check_size
from kvfence.check.sources.shell_words import (
    HOLE,
    SPREAD,
    Env,
    Files,
    Word,
    no_files,
    secrets_in,
    text_of,
)
from kvfence.check.sources.source import Source
from kvfence.check.sources.yaml_tree import narrow
from kvfence.errors import InputError

# A process id, then columns up to the last that is a time, then the command.
_PS = re.compile(r"^ *(?:[\w+.-]+ +)?\d+ +(?:\S+ +){0,8}[\d-]+:\d\d(?::\d\d)? +(\S.*)$", re.M)
_PS_WORD = re.compile(r"(?:--[\w-]+=)?\{.{0,2000}?\}(?= --| *$)|\S+")
_PROMPT = re.compile(r"^(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]|\$) ", re.M)
_LOGICAL_LINE = re.compile(r"(?:\\\n|[^\n])+")
_WRITTEN_SECRET = re.compile(r"""(?<![\w-])(--[\w-]+[ =]|\w+=)["']?([^\s"'$`\\;()]+)""")


def read_script(name: str, text: str, files: Files = no_files) -> Reading:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    source = Source(name, text)
    check_size(name, text)
    if is_dockerfile(text):
        reading = read_dockerfile(source, files)
    else:
        reading = _read(source, Context(name, files, Budget(name)))
    if len(reading.nodes) > 1:
        uses, seen = Counter(node.name for node in reading.nodes), Counter[str]()
        for node in (node for node in reading.nodes if uses[node.name] > 1):
            seen[node.name] += 1
            node.name += f"#{seen[node.name]}"
    reading.secrets |= _written_secrets(source)
    return reading


def run_script(
    script: Word, arguments: Sequence[Word], env: Env, context: Context, *, whole: bool = False
) -> Reading:
    """Follow a script that a command was given: a `whole` file, or a string inside another."""
    text = text_of(script).replace("\r\n", "\n")
    source = Source(script.at.file, text)
    locate = source.position if whole else partial(narrow, Fact(text, script.at))
    scope = Scope({name: [Fact(text_of(v), v.at)] for name, v in env.items()}, set(env))
    scope.values["@"] = [Fact(text_of(word), word.at) for word in arguments]
    context.budget.spend(len(text) // 100)
    reading = _run([Script(text, locate)], scope, context)
    reading.secrets |= _written_secrets(source)
    return reading


def _run(scripts: list[Script], scope: Scope, context: Context) -> Reading:
    runner = Runner(scripts[0], scope, context)
    try:
        for script in scripts:
            runner.read(script)
        return runner.finish()
    except RecursionError:
        raise InputError(f"{context.budget.name}: the script nests too deeply to follow") from None


def _read(source: Source, context: Context) -> Reading:
    text = source.text
    if re.search(r"^ExecStart=", text, re.M):
        texts = [_unit(text, r"Environment(?:File)?=-?"), _unit(text, r"ExecStart=[-@+!]*")]
    else:
        texts = [_commands(_PS.sub(lambda line: _blank(line[0]), text))]
    scope = Scope({"@": [Fact(SPREAD, source.position(0, 0))]})
    reading = _run([Script(part, source.position) for part in texts], scope, context)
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


def _written_secrets(source: Source) -> set[str]:
    """Find credentials in comments and untaken branches too."""
    at, found = source.position(0, 0), set[str]()
    for match in _WRITTEN_SECRET.finditer(source.text):
        found |= secrets_in([Fact(f"{match[1][:-1]}={match[2]}", at)], {})
    return {secret for secret in found if not secret.startswith("-")}
