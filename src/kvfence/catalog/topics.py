"""The threats, questions and clauses of the drafted documents. The texts are in topics.toml."""

from functools import cache
from typing import Literal

import msgspec

from kvfence.catalog import read_data

TopicKind = Literal["threats", "questions", "clauses"]


class Topic(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    text: str


@cache
def topics() -> dict[TopicKind, dict[str, Topic]]:
    return msgspec.convert(read_data("topics.toml"), dict[TopicKind, dict[str, Topic]])
