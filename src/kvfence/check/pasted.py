"""Inputs that passed through a terminal, a chat or an editor: what is undone, and what is told."""

import re
from collections.abc import Iterator

from kvfence.check.facts import Position, UnreadInput

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_FENCE = re.compile(r"(\s*)```[\w-]*(\s*\n.*\n)[ \t]*```\s*", re.S)
_INVISIBLE = "[\u200b-\u200d\u2060\ufeff]"
# Either would make a setting's name or value another than the one that its author sees.
_MISLEADING = re.compile(
    rf"{_INVISIBLE}(?=[\w=:-])|[\u201c\u2018](?<=[=: ].)[\w.-]+[\u201d\u2019](?=[ \t]*\r?$)",
    re.ASCII | re.M,
)
# What only an input of `check` has. Each starts with plain text, which is quick to search for.
_REPLY_SIGNS = (r"max_total_num_tokens\W{1,8}\d", r"vllm_config\W{1,8}\{", r"\[\[upstream\]\]")
_SIGNS = (
    *_REPLY_SIGNS,
    r"sglang\.launch_server|sglang[\"', ]+serve\b",
    r"vllm(?:\.entrypoints\.|[\"', ]+serve\b)",
    r"image\W{1,8}\S{0,200}(?:vllm-openai|lmsysorg/sglang)",
)
# A scrape that lost its line ends is all one comment.
_SAMPLE = re.compile(r":(?:(?<=sglang:)|(?<=vllm:))\w+\{[^{}\n]{0,4096}\}\s\d")


def unwrapped(text: str) -> str:
    """Without colours, a Markdown fence or padding at the end. Each line keeps its number."""
    text = _COLOUR.sub("", text).rstrip("\0\x1a")
    return "".join(fenced.groups()) if (fenced := _FENCE.fullmatch(text)) else text


def misleading(name: str, text: str) -> UnreadInput | None:
    for match in () if text.isascii() else _uncommented(_MISLEADING, text):
        return UnreadInput(
            Position(name, text.count("\n", 0, match.start()) + 1),
            "this line has a curly quote or an invisible character, which changes its meaning",
            "Retype the line.",
        )
    return None


def describes_a_node(text: str, *, replies_only: bool = False) -> bool:
    """Whether text that no source could read is, all the same, about an engine or the gateway."""
    signs = map(re.compile, _REPLY_SIGNS if replies_only else _SIGNS)
    is_scrape = not replies_only and bool(_SAMPLE.search(text))
    return is_scrape or any(any(_uncommented(sign, text)) for sign in signs)


def _uncommented(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    for match in pattern.finditer(text):
        if "#" not in text[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]:
            yield match
