"""Every command line in the docs is one that the CLI takes.

That covers prose and the blocks that cannot run here. `tests/docs` runs the rest.
"""

import re
import shlex
from itertools import takewhile

import pytest
from typer import BadParameter, Context
from typer.main import get_command

from kvfence.cli import app
from tests.docs.pages import PAGES, ROOT, blocks

REFERENCE = ROOT / "docs" / "reference" / "commands.md"
CLI = get_command(app)

FENCE = re.compile(r"^ *```.*?^ *```", re.M | re.S)
CALL = re.compile(
    r"(?:^ *(?:\$ |- run: )?(?:\w+=\S* )*|[|&;(] *|-- )(?:\S*bin/)?kvfence +(.*)", re.M
)
LOG_LINE = re.compile(r"guard\b|\w+:")  # as in `kvfence guard active`, `kvfence gateway: ...`
PLACEHOLDER = re.compile(r"[A-Z_.]+|.*[$…{].*")


def command_lines(page):
    """Those in code blocks, which must be whole, and those in prose, which may be a part."""
    for language, block in blocks(page):
        if language in ("", "sh", "bash", "console", "text", "yaml"):
            for line in block.replace("\\\n", " ").splitlines():
                yield from ((call, True) for call in CALL.findall(line))
    for span in re.findall(r"`([^`]+)`", FENCE.sub("", page)):
        yield from ((call, False) for call in CALL.findall(" ".join(span.split())))


def words(line):
    lexer = shlex.shlex(re.sub(r" \d>", " >", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return [word.strip("[]") for word in takewhile(lambda w: w[:1] not in "|&;<>()", lexer)]


def parse(command, arguments, whole):
    """Parse as the CLI would, and run nothing."""
    context = Context(command)
    if subcommands := getattr(command, "commands", None):
        context.allow_interspersed_args = False
        _, rest, _ = command.make_parser(context).parse_args(arguments)
        if rest and not PLACEHOLDER.fullmatch(rest[0]):
            assert rest[0] in subcommands, f"No such command: {rest[0]}"
            parse(subcommands[rest[0]], rest[1:], whole)
        return
    if not whole or any(PLACEHOLDER.fullmatch(word) for word in arguments[:1]):
        flags = {flag for p in command.get_params(context) for flag in p.opts + p.secondary_opts}
        for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
            assert flag in flags, f"No such option: {flag}"
    elif "--help" not in arguments:
        try:
            command.make_context("kvfence", arguments).close()
        except BadParameter as error:
            if not any(PLACEHOLDER.fullmatch(w) and repr(w) in str(error) for w in arguments):
                raise


def problems(page):
    found = []
    for line, whole in command_lines(page):
        try:
            if not LOG_LINE.match(line):
                parse(CLI, words(line), whole)
        except Exception as error:  # Typer exports no base class for its usage errors
            found.append(f"kvfence {line}: {error!r}")
    return found


def test_the_reference_has_subcommands_options_and_defaults():
    page = REFERENCE.read_text(encoding="utf-8")
    section = page.partition("## kvfence gateway init\n")[2].partition("\n## ")[0]
    assert re.search(r"`--upstream URL` .*default: http://127\.0\.0\.1:30000", section)


@pytest.mark.parametrize("page", sorted({*PAGES} - {REFERENCE}), ids=lambda page: page.name)
def test_the_command_lines_in_the_docs_parse(page):
    assert problems(page.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("page", "right", "wrong"),
    [
        ("Run `kvfence {}`.", "diff", "compare"),
        ("Run `kvfence check\n{}`.", "--fail-on", "--fail"),
        ("Run `kvfence gateway --config FILE {}`.", "init", "start"),
        ("```sh\nkvfence gateway {} a.toml\n```", "--config", "--settings"),
        ("```sh\ncat log | kvfence check - \\\n  {} 2>&1 | less --x\n```", "--salted", "--salt"),
        ("```console\n$ .venv/bin/kvfence diff a b --format {} # c\n```", "json", "sarif"),
        ("```sh\nKEY=1 kvfence diff {}\n```", "a b", "a"),
        ("```\nkvfence draft KIND [FILE...] [{} FILE]\n```", "--output", "--out"),
    ],
)
def test_a_wrong_command_line_is_caught(page, right, wrong):
    assert problems(page.format(right)) == []
    assert len(problems(page.format(wrong))) == 1
