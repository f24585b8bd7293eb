"""Follows a command, or a script, to the nodes that it starts."""

import re
from collections.abc import Sequence
from functools import partial

from kvfence.check.facts import Fact, Reading
from kvfence.check.sources.shell.interpreter import Interpreter
from kvfence.check.sources.shell.launch import Context, enter
from kvfence.check.sources.shell.scope import Budget, Script, ShellScope
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import Env, Files, Word, no_files, secrets_in, text_of
from kvfence.check.sources.yaml_tree import narrow
from kvfence.errors import InputError

_WRITTEN_SECRET = re.compile(r"""(?<![\w-])(--[\w-]+[ =]|\w+=)["']?([^\s"'$`\\;()]+)""")


def read_command(
    words: Sequence[Word],
    env: Env,
    *,
    name: str,
    image: Fact[str] | None = None,
    files: Files = no_files,
    all_env: bool = True,
) -> Reading:
    """Read an argument vector, or bare arguments to the entry point of `image`."""
    context = Context(name, files, Budget(name), run_script, image, open_env=not all_env)
    reading = enter(words, env, context)
    reading.secrets |= secrets_in(words, env)
    return reading


def run_script(
    script: Word, arguments: Sequence[Word], env: Env, context: Context, whole: bool
) -> Reading:
    """Follow a script that a command was given: a `whole` file, or a string inside another."""
    text = text_of(script).replace("\r\n", "\n")
    source = Source(script.at.file, text)
    locate = source.position if whole else partial(narrow, Fact(text, script.at))
    scope = ShellScope({name: [Fact(text_of(v), v.at)] for name, v in env.items()}, set(env))
    scope.opaque = context.open_env
    scope.values["@"] = [Fact(text_of(word), word.at) for word in arguments]
    context.budget.spend(len(text) // 100)
    reading = interpret([Script(text, locate)], scope, context)
    reading.secrets |= written_secrets(source)
    return reading


def interpret(scripts: list[Script], scope: ShellScope, context: Context) -> Reading:
    interpreter = Interpreter(scripts[0], scope, context)
    try:
        for script in scripts:
            interpreter.read(script)
        return interpreter.finish()
    except RecursionError:
        raise InputError(f"{context.budget.name}: the script nests too deeply to follow") from None


def written_secrets(source: Source) -> set[str]:
    """Find credentials in comments and untaken branches too."""
    at, found = source.position(0, 0), set[str]()
    for match in _WRITTEN_SECRET.finditer(source.text):
        found |= secrets_in([Fact(f"{match[1][:-1]}={match[2]}", at)], {})
    return {secret for secret in found if not secret.startswith("-")}
