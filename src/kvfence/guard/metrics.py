"""The shared counters in Prometheus's text format."""

from collections.abc import Mapping

from kvfence.guard.checks import Check
from kvfence.guard.counters import HITS
from kvfence.guard.errors import Reason
from kvfence.guard.settings import Mode

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Name, help, the label's name, and the counter for each of its values.
_METRICS: tuple[tuple[str, str, str, dict[str, str]], ...] = (
    (
        "requests_total",
        "Requests whose pages were verified, that were refused, or whose pages were quarantined.",
        "outcome",
        {name: name for name in ("verified", "refused", "quarantined")},
    ),
    (
        "violations_total",
        "Requests found with wrong pages, refused or only observed.",
        "reason",
        {reason: reason for reason in Reason if reason.is_violation},
    ),
    (
        "rejections_total",
        "Requests that fail admission, refused or only observed.",
        "reason",
        {reason: reason for reason in Reason if not reason.is_violation},
    ),
    (
        "holds_total",
        "Holds that were acknowledged in time, or timed out into quarantine.",
        "outcome",
        {name: f"holds_{name}" for name in ("acknowledged", "timeout")},
    ),
    ("screened_total", "Requests that were looked at as they came in.", "", {"": "screened"}),
    ("held_slots", "KV slots held or in quarantine.", "", {"": "held_slots"}),
    ("quarantined_slots", "KV slots in quarantine.", "", {"": "quarantined_slots"}),
    ("quarantine_budget_slots", "The most slots in quarantine.", "", {"": "budget_slots"}),
    ("draining", "Above 0 once the worker wants a restart.", "", {"": "draining"}),
    ("hook_seconds_total", "Time inside the guard's hooks.", "", {"": "hook_seconds"}),
    ("step_seconds_total", "Time in the engine's steps.", "", {"": "step_seconds"}),
    ("steps_total", "The engine's steps.", "", {"": "steps"}),
)


def is_active(figures: Mapping[str, float]) -> bool:
    return figures["active"] > 0 and not figures["failed"]


def exposition(mode: Mode, figures: Mapping[str, float]) -> str:
    lines = _head("active", "1 if the guard passed its self-test and is checking.")
    lines.append(f'kvfence_guard_active{{mode="{mode}"}} {int(is_active(figures))}')
    lines += _head("check", "1 for each check that is in force on every rank.")
    for check in Check:
        in_force = is_active(figures) and figures[f"check_{check}"] >= figures["active"]
        lines.append(f'kvfence_guard_check{{check="{check}"}} {int(in_force)}')
    for name, text, label, rows in _METRICS:
        lines += _head(name, text)
        for value, figure in rows.items():
            labels = f'{{{label}="{value}"}}' if label else ""
            lines.append(f"kvfence_guard_{name}{labels} {float(figures[figure])}")
    if prefixes := [name for name in figures if name.startswith(HITS)]:
        lines += _head("public_prefix_hits_total", "Requests that begin with each public prefix.")
    for name in prefixes:
        labels = f'{{prefix="{name.removeprefix(HITS)}"}}'
        lines.append(f"kvfence_guard_public_prefix_hits_total{labels} {float(figures[name])}")
    return "\n".join(lines) + "\n"


def _head(name: str, text: str) -> list[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    return [f"# HELP kvfence_guard_{name} {text}", f"# TYPE kvfence_guard_{name} {kind}"]
