"""Flags that a later, unknown run of words may give again, as in `--flag x $EXTRA_ARGS`."""

from collections.abc import Callable, Sequence

from kvfence.catalog.flags import FlagTable
from kvfence.check.facts import Fact, Node, Unresolved
from kvfence.check.sources.flags import parse_flags
from kvfence.check.sources.shell.docker import is_loopback
from kvfence.check.sources.words import SPREAD, Word, text_of

# The last of two equal flags counts. A value that would clear a node must be sure, whereas one
# that shows a fault is worth reporting as written.
_CLEARS: dict[str, Callable[[object], bool]] = {
    "prefix_caching_hash_algo": lambda value: str(value).startswith("sha256"),
    "enable_prefix_caching": lambda value: value is False,
    "host": lambda value: is_loopback(str(value)),
}


def doubt_overridable(node: Node, words: Sequence[Word], table: FlagTable) -> None:
    spreads = [index for index, word in enumerate(words) if SPREAD in text_of(word)]
    final = parse_flags(words[spreads[-1] :], table).flags if spreads else node.flags
    for name, clears in _CLEARS.items():
        if (flag := node.flags.get(name)) and name not in final and clears(flag.value):
            node.flags[name] = Fact(Unresolved("unknown words after it may replace it"), flag.at)
