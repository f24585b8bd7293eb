"""The manual's pages, and the code blocks and commands in them."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RECIPES = sorted(ROOT.glob("docs/recipes/*.md"))
MARKDOWN = MarkdownIt().enable("table")


class Command(NamedTuple):
    line: str
    status: int


def name(page):
    """A page's path from the repository's root, which the tests' tables use as its key."""
    return page.relative_to(ROOT).as_posix()


def blocks(text):
    """Each code block's language and content."""
    tokens = MARKDOWN.parse(text)
    return [(t.info.strip(), t.content) for t in tokens if t.type in ("fence", "code_block")]


def commands(language, block):
    """A shell block's commands. Each should exit 0, unless its comment says `exits N`."""
    for line in re.sub(r"\s*\\\n\s*", " ", block).splitlines():
        if language == "console" and not line.startswith("$ "):
            continue
        code, _, comment = f" {line.removeprefix('$ ')}".partition(" # ")
        if code.strip():
            status = re.search(r"\bexits (\d+)", comment)
            yield Command(code.strip(), int(status[1]) if status else 0)
