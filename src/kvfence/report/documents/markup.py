"""Keeps text as text in Markdown."""

import re

from kvfence.text import printable

# Inline markup, then what a renderer would turn into an entity or a bare link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~#$@]|&(?=\w+;)|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape(text: str) -> str:
    """Return `text` as inert Markdown, for any place but the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
