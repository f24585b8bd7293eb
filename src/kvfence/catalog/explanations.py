"""What each rule, probe, claim and advisory means. The texts are in explanations.toml."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

from kvfence.catalog import read_data
from kvfence.catalog.advisories import advisories


@dataclass(frozen=True)
class Explanation:
    id: str
    kind: Literal["rule", "probe", "claim", "advisory"]
    title: str
    text: str  # Markdown paragraphs


@cache
def explanations() -> Mapping[str, Explanation]:
    data = read_data("explanations.toml")
    kinds: tuple[Literal["rule", "probe", "claim"], ...] = ("rule", "probe", "claim")
    every = [
        Explanation(name, kind, entry["title"], entry["text"].strip())
        for kind in kinds
        for name, entry in data[kind].items()
    ]
    for a in advisories():
        affected = "; ".join(map(str, a.affected))
        body = f"{a.text}\n\n**Affects** {a.program} {affected}.\n\n**Source.** {a.source}."
        every.append(Explanation(a.id, "advisory", a.title, body))
    return {entry.id: entry for entry in every}
