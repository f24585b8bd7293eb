"""What a node's log and metrics show of its guard. Asking for one is not enough."""

import re

from kvfence.check.facts import EventKind, Fact, Node, Origin
from kvfence.check.rules.helpers.nodes import events
from kvfence.check.rules.helpers.settings import number, setting

OFF = ("", "0", "off")
_ON = ("1", "on", "true")
_ONCE_ALWAYS_ON = ("tags", "seals", "quarantine")
_MODES = ("observe", "enforce")  # the weaker first, should ranks differ
_VLLM_SERVED = [f"vllm:request_success_total{{finished_reason={r}}}" for r in ("stop", "length")]
_MOST_WARM_UPS = 16  # allowed where the number of data-parallel ranks is unknown


def samples(node: Node, *names: str) -> list[Fact[float]]:
    """Each series of these metrics, named without `kvfence_guard_`."""
    wanted = {f"kvfence_guard_{name}" for name in names}
    return [fact for key, fact in node.counters.items() if key.partition("{")[0] in wanted]


def guard_mode(node: Node) -> str | None:
    """The mode in which the guard is seen to verify."""
    gauges = samples(node, "active")
    if events(node, EventKind.GUARD_FAILED) or unverified(node) or not all(g.value for g in gauges):
        return None
    if gauges:
        named = (m for m in _MODES if f"kvfence_guard_active{{mode={m}}}" in node.counters)
        return next(named, None)
    # A guard that is loaded always serves its gauge, so metrics without one are of another run.
    if Origin.METRICS in node.origins:
        return None
    # So may a log be, where the environment now asks for less than it shows.
    mode, asked = logged_mode(node), asked_mode(node)
    return None if asked in OFF or (mode, asked) == ("enforce", "observe") else mode


def asked_mode(node: Node) -> str | None:
    """KVFENCE_GUARD as the guard reads it, or None if it is not given."""
    fact = node.env.get("KVFENCE_GUARD")
    return str(fact.value).strip().lower() if fact else None


def logged_mode(run: Node) -> str | None:
    """The mode in which the guard started, by this run's own log."""
    if events(run, EventKind.GUARD_FAILED):
        return None
    return next((mode for mode in _MODES if mode in logged(run, "mode")), None)


def guarded(node: Node) -> bool:
    return guard_mode(node) == "enforce"


def unverified(node: Node) -> Fact[float] | None:
    """The count of requests served, if the guard's counters show that it saw none."""
    seen = samples(node, "requests_total", "violations_total", "rejections_total")
    if not is_on(node, "tags"):  # then it verifies no pages
        seen += samples(node, "screened_total")
    if not seen or any(fact.value for fact in seen):
        return None
    if served := node.counters.get("sglang:num_requests_total"):
        # SGLang counts its own warm-up, a request for each data-parallel rank.
        return served if served.value > (number(node, "dp_size").value or _MOST_WARM_UPS) else None
    return next((f for f in map(node.counters.get, _VLLM_SERVED) if f and f.value), None)


def requires_salt(node: Node) -> bool:
    return enforces(node, "require_salt")


def takes_salt_header(node: Node) -> bool:
    """It refuses nothing, so it works in either mode."""
    return guard_mode(node) is not None and bool(is_on(node, "salt_header"))


def admits(node: Node) -> bool:
    return enforces(node, "admission")


def enforces(node: Node, *checks: str) -> bool:
    """Whether all of these checks are seen to be in force."""
    return guarded(node) and all(is_on(node, check) for check in checks)


def is_on(node: Node, check: str) -> bool | None:
    """Whether a guard has this check, in any mode. None if nothing says.

    What the guard reports outranks what it was given, but a log may be of an earlier run.
    """
    reported = [word in _ON for word in logged(node, check)]
    named = named_checks(node)
    if gauge := node.counters.get(f"kvfence_guard_check{{check={check}}}"):
        return all([gauge.value, *reported])
    if named is not None and check not in named:
        return False
    if reported:
        return all(reported)
    if named is not None:
        return True
    if check in _ONCE_ALWAYS_ON:
        return True if _predates_named_checks(node) else None
    if (variable := f"KVFENCE_GUARD_{check.upper()}") in node.env:
        return str(setting(node, variable).value).strip() == "1"
    return check == "admission" if node.all_env else None


def named_checks(node: Node) -> set[str] | None:
    """What KVFENCE_GUARD_CHECKS names, or None if it is not set."""
    fact = node.env.get("KVFENCE_GUARD_CHECKS")
    words = str(fact.value).strip().lower() if fact else ""
    return {word.strip() for word in words.split(",")} if words else None


def _predates_named_checks(node: Node) -> bool:
    """Such a guard has no gauge for each check. A later one's metrics or line may be cut short."""
    return not (samples(node, "check", "screened_total") or logged(node, "engine"))


def logged(node: Node, name: str) -> list[str]:
    """The values of `name=` in the guard's `active` lines, one for each rank that wrote one."""
    lines = (event.at.text for event in events(node, EventKind.GUARD_ACTIVE))
    return [word.lower() for line in lines for word in re.findall(rf"(?<!\S){name}=(\S+)", line)]
