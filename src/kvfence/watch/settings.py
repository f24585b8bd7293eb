"""What the user asked of a watch, beyond what they asked of each audit."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvfence.errors import InputError

DAY = 86_400.0
_UNITS = {"s": 1.0, "m": 60.0, "h": 3600.0, "d": DAY}


@dataclass(frozen=True)
class WatchSettings:
    every: float = 3600.0  # seconds, as is `hold`
    hold: float = DAY
    daily_budget: int = 5_000_000
    runs: int | None = None
    history_dir: Path | None = None
    keep: int = 48

    def __post_init__(self) -> None:
        if not 1 <= self.every <= 30 * DAY:
            raise InputError("--every must be from 1s to 30d")
        if not 0 <= self.hold <= 365 * DAY:
            raise InputError("--hold must be from 0s to 365d")
        for flag, value, most in (
            ("--daily-budget", self.daily_budget, 10**15),
            ("--runs", self.runs, 10**9),
            ("--keep", self.keep, 10_000),
        ):
            if value is not None and not 1 <= value <= most:
                raise InputError(f"{flag} must be from 1 to {most:,}, not {value}")


def parse_duration(flag: str, text: str) -> float:
    """Seconds. A bare number is refused: a guess at its unit could spend 60 times too much."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([smhd])", text, re.ASCII)
    if not match:
        raise InputError(f"{flag} takes a duration such as 90s, 15m, 6h or 1d, not {text[:40]!r}")
    return float(match[1]) * _UNITS[match[2]]


def parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]{1,253})):(\d{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65_535:
        raise InputError(
            f"--listen takes HOST:PORT, such as 127.0.0.1:9464 or [::1]:0, not {text[:40]!r}"
        )
    return match[1] or match[2], int(match[3])
