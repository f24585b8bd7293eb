"""The guard's settings, all from the environment."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from kvfence.guard.checks import NEEDS, listed, without
from kvfence.guard.checks import Check as Check
from kvfence.guard.errors import GuardError
from kvfence.guard.hosts import Hosts

PREFIX = "KVFENCE_GUARD"
MIN_KEY_BYTES = 16
# The settings that turn one check on or off, each of which KVFENCE_GUARD_CHECKS must agree with.
_SWITCHES = {
    Check.ADMISSION: "admission",
    Check.SWEEP: "sweep_bytes",
    Check.STRICT: "strict",
    Check.WIPE: "wipe",
    Check.REQUIRE_SALT: "require_salt",
    Check.PREFILL_HOSTS: "prefill_hosts",
    Check.SALT_HEADER: "salt_header",
}


class Mode(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Settings:
    """Each field from `key` to `checks` is the variable KVFENCE_GUARD_ and its name in capitals."""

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
    salt_header: bool = False  # since a proxy that salts the body may pass on a caller's header
    metrics_address: tuple[str, int] | None = None
    checks: frozenset[Check] | None = None  # None asks for all that the switches leave on
    given: frozenset[str] = field(default=frozenset(), compare=False)  # the fields that were set

    @property
    def wanted(self) -> frozenset[Check]:
        """The checks asked for. Some do not apply to a node's role."""
        if self.checks is not None:
            return self.checks
        off = {check for check, name in _SWITCHES.items() if not getattr(self, name)}
        return frozenset(Check) - (off - {Check.SWEEP} if self.strict else off)

    def require_covered(self, checks: frozenset[Check], uncovered: Mapping[str, str]) -> None:
        """Refuse if any of a node's checks is not covered, and give the setting that starts."""
        by_cause: dict[str, list[Check]] = {}
        for check in checks & uncovered.keys():
            by_cause.setdefault(uncovered[check], []).append(Check(check))
        if not by_cause:
            return
        causes = "; ".join(
            f"{why} (stops {listed(stopped, ', ')})" for why, stopped in sorted(by_cause.items())
        )
        left = without(self.wanted, checks & uncovered.keys())
        if not left & checks:
            raise GuardError(f"{causes}. None of the checks that were asked for can run here")
        advice = f"set {_variable('checks')}={listed(left)}"
        for check in sorted(self.wanted - left):
            if _SWITCHES.get(check) in self.given:
                advice += f" and unset {_variable(_SWITCHES[check])}"
        raise GuardError(f"{causes}. To start with the other checks, {advice}")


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
    default, names = Settings(), frozenset(given)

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
        salt_header=switch("salt_header"),
        strict=switch("strict"),
        wipe=switch("wipe"),
        sweep_bytes=int(number("sweep_bytes", 1 << 40)),
        hold_seconds=number("hold_seconds", 86_400),
        quarantine_budget=number("quarantine_budget", 1),
        public_prefixes=Path(prefixes) if prefixes else None,
        prefill_hosts=hosts("prefill_hosts"),
        metrics_address=_read_address(given.pop("metrics_address", "")),
        checks=_read_checks(given.pop("checks")) if "checks" in given else None,
        given=names,
    )
    if given:
        raise GuardError(f"{_variable(min(given))!r} is not a setting of the guard")
    return settings if settings.checks is None else _switched(settings, settings.checks)


def _read_address(text: str) -> tuple[str, int] | None:
    if not text:
        return None
    found = re.fullmatch(r"(?:([\w.-]+)|\[([0-9A-Fa-f:.]+)\]):(\d{1,5})", text, re.ASCII)
    if not found or not 0 < int(found[3]) < 1 << 16:
        raise GuardError(f"{_variable('metrics_address')} must be HOST:PORT, as in 127.0.0.1:9400")
    return found[1] or found[2], int(found[3])


def _read_checks(text: str) -> frozenset[Check]:
    try:
        checks = frozenset(Check(word.strip().lower()) for word in text.split(","))
    except ValueError:
        raise GuardError(
            f"{_variable('checks')} must list, with commas between, some of {listed(Check, ', ')}"
        ) from None
    for check in sorted(checks):
        if lacking := NEEDS.get(check, frozenset()) - checks:
            raise GuardError(
                f"{_variable('checks')} names {check}, which needs {listed(lacking, ' and ')}"
            )
    return checks


def _switched(settings: Settings, checks: frozenset[Check]) -> Settings:
    """The settings with each switch as the named checks have it."""
    for check, name in _SWITCHES.items():
        is_on = bool(getattr(settings, name))
        if check is Check.SWEEP and Check.STRICT in checks:
            continue  # which reads every page, whatever the sweep's share
        if name in settings.given and is_on != (check in checks):
            raise GuardError(
                f"{_variable(name)} turns {check} {'on' if is_on else 'off'}, but "
                f"{_variable('checks')} {'leaves it out' if is_on else 'names it'}"
            )
    if Check.PREFILL_HOSTS in checks and settings.prefill_hosts is None:
        raise GuardError(
            f"{_variable('checks')} names prefill_hosts, which needs {_variable('prefill_hosts')}"
        )
    return replace(
        settings,
        admission=Check.ADMISSION in checks,
        require_salt=Check.REQUIRE_SALT in checks,
        salt_header=Check.SALT_HEADER in checks,
        strict=Check.STRICT in checks,
        wipe=Check.WIPE in checks,
        sweep_bytes=settings.sweep_bytes if Check.SWEEP in checks else 0,
    )


def _variable(name: str) -> str:
    return f"{PREFIX}_{name.upper()}"
