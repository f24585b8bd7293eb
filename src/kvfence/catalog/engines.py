"""Each release's defaults and abilities. The data is in engines.toml."""

from functools import cache, lru_cache
from typing import Literal

import msgspec
from packaging.version import InvalidVersion, Version

from kvfence.catalog import read_data

Scalar = bool | int | float | str


@lru_cache(maxsize=1024)
def release(text: str) -> Version | None:
    """The release in a version. None for a tag, or the 0.0.0 or 0.1.dev of an untagged build."""
    try:
        version = Version(Version(text).public)
    except (InvalidVersion, ValueError):
        return None
    untagged = not any(version.release) or (version.is_devrelease and version.release == (0, 1))
    return None if untagged else version


class Span(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A half-open range of releases."""

    since: str = ""
    before: str = ""

    def covers(self, version: Version, *, early: bool = False) -> bool:
        """With `early`, builds that lead up to `since` count: a fault may be in them already."""
        start = Version(version.base_version) if early else version
        return (not self.since or start >= Version(self.since)) and (
            not self.before or version < Version(self.before)
        )

    def may_cover(self, program: str, version: Version | None) -> bool:
        """A release that is unknown, or newer than the catalogue, may be like any that was read."""
        return version is None or is_newer(program, version) or self.covers(version)


class Feature(Span, frozen=True):
    source: str


class Default(Span, frozen=True):
    program: str
    source: str
    values: dict[str, Scalar]


class RouterBehaviour(Span, frozen=True):
    program: str
    source: str
    mini_lb: bool = False
    cancels: bool | None = None
    only: str = ""  # the requests that it fails to cancel, if not all
    drops: tuple[str, ...] | None = None
    salt_header: tuple[str, ...] = ()  # the releases seen to forward the guard's salt header


class Tier(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    program: str
    title: str
    flag: str
    source: str
    names: str = ""
    salt: Literal["kept", "dropped", "untraced"] = "untraced"
    fixed: str = ""
    since: str = ""
    guard: bool = False


class TierSigns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Patterns that tell whether something that the catalogue lacks may be a cache tier."""

    transfer_only: str
    flag: str
    harmless_flags: tuple[str, ...]
    variables: dict[str, str]


class Engines(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mla: str
    guard_tried: tuple[str, ...]
    newest: dict[str, str]
    feature: dict[str, Feature]
    default: tuple[Default, ...]
    tier: tuple[Tier, ...]
    tier_signs: TierSigns
    router: tuple[RouterBehaviour, ...]


@cache
def engines() -> Engines:
    return msgspec.convert(read_data("engines.toml"), Engines)


def since(feature: str) -> str:
    return engines().feature[feature].since


@lru_cache(maxsize=1024)
def is_newer(program: str, version: Version) -> bool:
    """Whether it is past the last release that was read."""
    newest = engines().newest.get(program)
    return newest is None or Version(version.base_version) > Version(newest)


@lru_cache(maxsize=1024)
def default(program: str, name: str, version: Version | None) -> Scalar | None:
    """A flag's default. None if the catalogue has none, or several that this release may have."""
    rows = (row for row in engines().default if row.program == program and name in row.values)
    values = {row.values[name] for row in rows if row.may_cover(program, version)}
    return values.pop() if len(values) == 1 else None
