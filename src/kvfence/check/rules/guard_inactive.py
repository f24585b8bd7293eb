"""A guard that was asked for. An engine serves on when its plugin fails to load."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import EventKind, Node, Origin
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import (
    OFF,
    asked_mode,
    guard_mode,
    is_on,
    logged_mode,
    named_checks,
    samples,
    unverified,
)
from kvfence.check.rules.helpers.nodes import PAIR, engines, events, has_started, role
from kvfence.check.rules.helpers.settings import GET_LOG, setting
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_INSTALL = (
    "Install kvfence in the engine's own environment, correct any cause in its log, and restart it."
)


def check(inventory: Inventory) -> Iterator[Result]:
    return filter(None, map(_judge, engines(inventory)))


def _judge(node: Node) -> Result | None:
    asked, mode = setting(node, "KVFENCE_GUARD"), guard_mode(node)
    word = asked_mode(node)
    gauges = sorted(samples(node, "active"), key=lambda fact: fact.value)
    if failed := events(node, EventKind.GUARD_FAILED):
        return Fail(node, "The guard failed, so it verifies nothing.", _INSTALL, [failed[0].at])
    if served := unverified(node):
        summary = "The node has served requests, and the guard has verified and refused none."
        remedy = "Its hooks miss this release's request path. Run a release that the guard covers."
        return Fail(node, summary, remedy, [served.at])
    if mode == "observe" and word == "enforce":
        summary = "The guard was asked to enforce, and only observes."
        return Fail(node, summary, "Restart the node with KVFENCE_GUARD=enforce.", [asked.at])
    if mode == "observe":
        summary = "The guard observes. It refuses nothing, so no other rule counts it as in force."
        return Pass(node, summary)
    if mode:
        return _enforcing(node)
    if gauges:
        return Fail(node, "The guard is loaded and is not verifying.", _INSTALL, [gauges[0].at])
    if logged_mode(node):
        other = "metrics do" if Origin.METRICS in node.origins else "environment does"
        summary = f"The log shows a guard and the {other} not, so they may be of different runs."
        remedy = "Save the node's log and all of its /metrics again, or give its URL."
        return Inconclusive(node, summary, remedy)
    if word is None or word in OFF:
        return None
    if asked.unknown:
        return asked.inconclusive(node)
    if word not in ("enforce", "observe"):
        summary = "KVFENCE_GUARD names no mode of the guard."
        return Fail(node, summary, "Set it to enforce or observe.", [asked.at])
    if Origin.LOG in node.origins and node.started and has_started(node):
        summary = (
            "The guard was asked for, but the node started with no `kvfence guard active` line."
        )
        return Fail(node, summary, _INSTALL, [asked.at])
    summary = "The guard was asked for, and nothing shows whether it is verifying."
    remedy = f"{GET_LOG} Or add the reply to `curl http://NODE/metrics`."
    return Inconclusive(node, summary, remedy, [asked.at])


def _enforcing(node: Node) -> Result:
    usual = ["admission", "tags", *(["seals", "quarantine"] if role(node) in PAIR else [])]
    off = [check for check in (*usual, "require_salt") if is_on(node, check) is False]
    if lacking := [check for check in off if check in (named_checks(node) or ())]:
        summary = f"The guard was asked for {', '.join(lacking)}, which it does not have in force."
        at = setting(node, "KVFENCE_GUARD_CHECKS").at
        return Fail(node, summary, "Restart the node with this setting.", [at])
    if off := [check for check in off if check in usual]:
        summary = f"The guard enforces, with these checks off: {', '.join(off)}."
        return Pass(node, f"{summary} No other rule counts them as in force.")
    return Pass(node, "The guard is verifying, in enforce mode.")


RULE = Rule(
    "guard-inactive",
    Severity.HIGH,
    check,
    Explanation(
        title="The guard was asked for and is not verifying",
        text="""
        If a plugin fails to load, SGLang logs the error and serves without it. So where
        `KVFENCE_GUARD` is set, the rule looks for `kvfence guard active` in the log, or the gauge
        `kvfence_guard_active`. It fails on a gauge of 0, on `kvfence guard failed`, and on a node
        that has served requests, past SGLang's warm-up, while the guard counted none. It is
        inconclusive if the log shows a guard, but the metrics lack it or the environment now asks
        for a weaker mode. Where a program such as Dynamo embeds the engine, give the page at
        `KVFENCE_GUARD_METRICS_ADDRESS`, since the program's own metrics lack the guard's.

        A guard may run with only some of its checks. The rule then says which are off, and fails if
        `KVFENCE_GUARD_CHECKS` names one of those. Other rules count a check as **in force** only in
        the mode `enforce`. They read it from the gauge `kvfence_guard_check` and the log line, or
        else from the node's environment. Metrics with no such gauge are taken for those of an
        earlier guard, which always had tags, seals and quarantine.

        The guard **covers a pair** when both roles are among the inputs, seals and quarantine are
        in force on every prefill and decode node, and each runs SGLang 0.5.19, 0.5.23 or 1.0.1.
        Only on those was it tried against a rejected prompt and a late write, and only on a CPU.
        """,
        remedy="Correct the cause that the log gives, and restart the node.",
        controls=("DSP-23", "LOG-03"),
        threats=("unnoticed-corruption",),
        questions=("detection",),
        order=120,
    ),
    skipped="Nothing in the inputs asks for the guard.",
)
