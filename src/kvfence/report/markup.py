"""Keeps text as text in Markdown."""

import re

from kvfence.text import printable

# Inline markup, what starts a block, and what a renderer would turn into an entity or a link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~#$@]|&(?=\w+;)|^[-+=]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def escape(value: object) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(str(value)).strip())
    return _LIST_NUMBER.sub(r"\1\\\2", text)
