"""Known faults, and the releases that have them. The data is in advisories.toml."""

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

import msgspec
from packaging.version import Version

from kvfence.catalog import read_data
from kvfence.catalog.engines import Span, engines, release

Engine = Literal["sglang", "vllm"]
Text = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=4000)]
Line = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=200)]


class Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A test that one of `flags` must meet. With no `contains` or `above`, it is that it is on."""

    flags: Annotated[tuple[Line, ...], msgspec.Meta(min_length=1)]
    contains: Line | None = None  # in any case
    above: int | None = None
    unset: bool = False  # whether a flag that is not given meets it

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[a-z][a-z0-9_]*|[A-Z][A-Z0-9_]*", name) for name in self.flags):
            raise ValueError("write a flag as pipeline_parallel_size, and a variable in capitals")
        if self.contains and self.above is not None:
            raise ValueError("give `contains` or `above`, not both")

    def __str__(self) -> str:
        names = " or ".join(n if n.isupper() else f"--{n.replace('_', '-')}" for n in self.flags)
        if self.contains:
            return f"{self.contains} in {names}"
        if self.above is not None:
            return f"{names} above {self.above}"
        return f"{names} not off" if self.unset else names


class Affected(Span, frozen=True):
    """Releases that have a fault, and the set-up that it needs. With no `before`, none fixes it."""

    disaggregated: bool = False
    backends: tuple[Line, ...] = ()
    when: tuple[Condition, ...] = ()

    def __post_init__(self) -> None:
        ends = [_release(end) for end in (self.since, self.before) if end]
        if len(ends) == 2 and ends[0] >= ends[1]:
            raise ValueError("`since` must be an earlier release than `before`")
        if self.backends and not self.disaggregated:
            raise ValueError("`backends` needs `disaggregated = true`")

    def __str__(self) -> str:
        needs = list(filter(None, (" or ".join(self.backends), *map(str, self.when))))
        parts = (
            self.since and f"from {self.since}",
            f"before {self.before}" if self.before else "(no fix is known)",
            "when disaggregated" if self.disaggregated else "",
            f"with {' and '.join(needs)}" if needs else "",
        )
        return " ".join(filter(None, parts))


class Advisory(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9.-]{0,79}\Z")]
    program: Engine
    severity: Literal["critical", "high", "medium", "low"]
    title: Line
    text: Text
    source: Text
    affected: Annotated[tuple[Affected, ...], msgspec.Meta(min_length=1)]
    guard_stops: bool = False

    def __post_init__(self) -> None:
        if self.program == "vllm" and any(span.backends for span in self.affected):
            raise ValueError("`backends` is SGLang's: name vLLM's connector in `when`")

    @property
    def releases(self) -> str:
        return f"{self.program} {'; '.join(map(str, self.affected))}"


class CatalogueFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The format of advisories.toml, and of a user's own."""

    version: int
    date: datetime.date
    newest: dict[Engine, str] = {}
    advisory: tuple[Advisory, ...] = ()

    def __post_init__(self) -> None:
        for number in self.newest.values():
            _release(number)
        seen = set()
        for advisory in self.advisory:
            if advisory.id.lower() in seen:
                raise ValueError(f"{advisory.id} is there twice")
            seen.add(advisory.id.lower())


@dataclass(frozen=True)
class Catalogue:
    """The advisories that a check goes by."""

    date: datetime.date
    newest: Mapping[str, Version]  # the last release of each engine that it speaks for
    advisories: tuple[Advisory, ...]
    changed: tuple[str, ...] = ()  # those of kvfence's own that a user's file states otherwise


@cache
def built_in() -> Catalogue:
    file = msgspec.convert(read_data("advisories.toml"), CatalogueFile)
    newest = {name: Version(number) for name, number in engines().newest.items()}
    return Catalogue(file.date, newest, file.advisory)


def advisories() -> tuple[Advisory, ...]:
    return built_in().advisories


def _release(text: str) -> Version:
    if (number := release(text)) is None:
        raise ValueError("a release is a number such as 0.5.23")
    return number
