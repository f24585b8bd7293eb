"""The threats, questions and clauses in topics.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal


@dataclass(frozen=True)
class Topic:
    title: str
    text: str
    checks: tuple[str, ...]  # ids of the probes and rules that test it


@cache
def topics(kind: Literal["threat", "question", "clause"]) -> tuple[Topic, ...]:
    text = files("kvfence.report.documents").joinpath("topics.toml").read_text(encoding="utf-8")
    return tuple(
        Topic(t["title"], t["text"], tuple(t["checks"])) for t in tomllib.loads(text)[kind]
    )
