"""Provider presets: how each endpoint wants to be spoken to. The data is in providers.toml."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal

import msgspec

from kvfence.catalog import read_data
from kvfence.errors import InputError

GENERIC = "generic"

RouteName = Literal["completions", "chat", "responses", "messages", "embeddings"]


class Preset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """providers.toml explains each field."""

    name: str
    title: str
    status: Literal["never run live", "run in the lab", "run on the simulator"] = "never run live"
    sources: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    owned_by: tuple[str, ...] = ()
    key_header: str = "Authorization"
    headers: dict[str, str] = {}
    base_path: str = "/v1"
    paths: dict[RouteName, str] = {}
    lacks: tuple[RouteName, ...] = ()
    embeds_or_generates: bool = False
    omitted_fields: tuple[str, ...] = ()
    chat_max_tokens_field: str = "max_tokens"
    least_reply_tokens: dict[RouteName, int] = {}
    cached_fields: tuple[str, ...] = ()
    cached_headers: tuple[str, ...] = ()
    smallest_prefix: int = 0
    cache_control: tuple[RouteName, ...] = ("messages",)
    affinity_header: str = ""
    affinity_fields: dict[RouteName, str] = {}
    isolation_key: str = ""
    time_fields: dict[str, Literal["s", "ms"]] = {}
    time_headers: dict[str, Literal["s", "ms"]] = {}


@cache
def presets() -> Mapping[str, Preset]:
    data = read_data("providers.toml")
    filled = (data["family"][p.pop("family")] | p if "family" in p else p for p in data["provider"])
    return {fields["name"]: msgspec.convert(fields, Preset) for fields in filled}


def named(name: str) -> Preset:
    if preset := presets().get(name.strip().lower()):
        return preset
    raise InputError(f"no such provider: choose from {', '.join(presets())}")


def by_host(host: str) -> Preset | None:
    host = host.lower().rstrip(".")
    return next((p for p in presets().values() if any(fnmatchcase(host, h) for h in p.hosts)), None)


def by_owner(owned_by: object) -> Preset | None:
    return next((p for p in presets().values() if owned_by in p.owned_by), None)
