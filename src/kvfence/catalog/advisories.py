"""Known faults, and the releases that have them. The data is in advisories.toml."""

from functools import cache
from typing import Literal

import msgspec

from kvfence.catalog import read_data
from kvfence.catalog.engines import Span


class Affected(Span, frozen=True):
    disaggregated: bool = False
    backends: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = (
            self.since and f"from {self.since}",
            f"before {self.before}",
            "when disaggregated" if self.disaggregated else "",
            f"with {' or '.join(self.backends)}" if self.backends else "",
        )
        return " ".join(filter(None, parts))


class Advisory(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    program: Literal["sglang", "vllm"]
    severity: Literal["critical", "high", "medium", "low"]
    title: str
    text: str
    source: str
    affected: tuple[Affected, ...]
    guard_stops: bool = False

    @property
    def releases(self) -> str:
        return f"{self.program} {'; '.join(map(str, self.affected))}"


@cache
def advisories() -> tuple[Advisory, ...]:
    return msgspec.convert(read_data("advisories.toml")["advisory"], tuple[Advisory, ...])
