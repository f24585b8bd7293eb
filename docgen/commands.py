"""The reference to the commands, drawn from their own help."""

import re
from collections.abc import Iterator
from typing import Any

from typer import Context
from typer.main import get_command

from docgen.markdown import table
from kvfence.cli import app


def reference() -> Iterator[str]:
    contexts = list(_walk(Context(get_command(app), info_name="kvfence")))
    purposes = {_name(context): _help(context).partition("\n\n")[0] for context in contexts[1:]}
    rows = ((f"[`{name}`](#{name.replace(' ', '-')})", text) for name, text in purposes.items())
    yield from table(("Command", "Purpose"), rows)
    for context in contexts:
        yield from _section(context)


def _walk(context: Context) -> Iterator[Context]:
    yield context
    for name, command in getattr(context.command, "commands", {}).items():
        if not command.hidden:
            yield from _walk(Context(command, context, name))


def _name(context: Any) -> str:
    return f"{_name(context.parent)} {context.info_name}" if context.parent else context.info_name


def _help(context: Context) -> str:
    return context.command.help or ""


def _section(context: Context) -> Iterator[str]:
    arguments, rows = [], []
    for parameter in context.command.params:
        if not (record := parameter.get_help_record(context)):
            continue
        name, meaning = record
        # Typer shows Python's types, as in `url <str>` and `--route <list[chat|messages]>`.
        if parameter.param_type_name == "argument":
            name = parameter.metavar or str(parameter.name).upper()
            arguments.append(name)
        name = re.sub(r"<list\[(.*)\]>", r"<\1>", name)
        rows.append((f"`{name}`", _literal(meaning)))
    options = ["[OPTIONS]"] if len(rows) > len(arguments) else []
    commands = ["[COMMAND]"] if hasattr(context.command, "commands") else []
    usage = " ".join([_name(context), *options, *arguments, *commands])
    yield f"\n## {_name(context)}\n\n{_help(context)}\n\n```text\n{usage}\n```"
    if rows:
        yield from ["", *table(("Argument or option", "Meaning"), rows)]


def _literal(text: str) -> str:
    """Escape what Markdown would read as a tag or as emphasis, outside code spans."""
    return re.sub(r"`[^`]*`|([<*])", lambda m: f"\\{m[1]}" if m[1] else m[0], text)
