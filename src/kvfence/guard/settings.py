"""The guard's settings, all from the environment."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from kvfence.guard.errors import GuardError
from kvfence.guard.hosts import Hosts

PREFIX = "KVFENCE_GUARD"
MIN_KEY_BYTES = 16


class Mode(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Settings:
    """Each field but `mode` is the variable KVFENCE_GUARD_ and its name in capitals."""

    mode: Mode = Mode.OFF
    key: bytes = field(default=b"", repr=False)
    admission: bool = True
    require_salt: bool = False
    strict: bool = False
    wipe: bool = False
    sweep_bytes: int = 1 << 18
    hold_seconds: float = 30.0
    quarantine_budget: float = 0.25  # of the pool
    public_prefixes: Path | None = None
    prefill_hosts: Hosts | None = None  # None allows any


def read_mode(environment: Mapping[str, str] = os.environ) -> Mode:
    word = environment.get(PREFIX, "").strip().lower()
    if word in ("", "0"):
        return Mode.OFF
    try:
        return Mode(word)
    except ValueError:
        raise GuardError(f"{PREFIX} must be enforce, observe or off") from None


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """A misspelt name is an error, since it would leave a check off without a word."""
    given = {
        name.removeprefix(f"{PREFIX}_").lower(): value.strip()
        for name, value in environment.items()
        if name.startswith(f"{PREFIX}_") and value.strip()
    }
    default = Settings()

    def switch(name: str) -> bool:
        if (word := given.pop(name, None)) not in (None, "0", "1"):
            raise GuardError(f"{_variable(name)} must be 0 or 1")
        return bool(getattr(default, name)) if word is None else word == "1"

    def number(name: str, most: float) -> float:
        try:
            value = float(given.pop(name, getattr(default, name)))
        except ValueError:
            value = math.nan
        if not 0 <= value <= most:
            raise GuardError(f"{_variable(name)} must be a number from 0 to {most:,}")
        return value

    def hosts(name: str) -> Hosts | None:
        try:
            return Hosts.parse(given.pop(name)) if name in given else None
        except ValueError:
            raise GuardError(
                f"{_variable(name)} must list host names, addresses or networks such as "
                "10.0.3.0/24, with commas between them and no ports"
            ) from None

    key, prefixes = os.fsencode(given.pop("key", "")), given.pop("public_prefixes", None)
    if 0 < len(key) < MIN_KEY_BYTES:
        raise GuardError(f"{_variable('key')} must have at least {MIN_KEY_BYTES} characters")
    settings = Settings(
        mode=read_mode(environment),
        key=key,
        admission=switch("admission"),
        require_salt=switch("require_salt"),
        strict=switch("strict"),
        wipe=switch("wipe"),
        sweep_bytes=int(number("sweep_bytes", 1 << 40)),
        hold_seconds=number("hold_seconds", 86_400),
        quarantine_budget=number("quarantine_budget", 1),
        public_prefixes=Path(prefixes) if prefixes else None,
        prefill_hosts=hosts("prefill_hosts"),
    )
    if given:
        raise GuardError(f"{_variable(min(given))!r} is not a setting of the guard")
    return settings


def _variable(name: str) -> str:
    return f"{PREFIX}_{name.upper()}"
