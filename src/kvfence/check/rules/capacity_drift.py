"""What has changed in the engines' capacity since a saved baseline."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.baseline import UNKNOWN, Group, grouped, read_baseline
from kvfence.check.capacity_settings import DERIVED, POOL, WEIGHTS, capacity
from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.redact import locate
from kvfence.check.rules.rule import WHOLE, Rule
from kvfence.findings import Finding, Location, Severity, Verdict

POOL_NOISE = 0.01  # free memory differs a little from one start to the next
_REVIEW = (
    "Check that the pool still holds the longest context, then accept the change with"
    " --save-baseline."
)
_SUPPLY = "Give the same kinds of input as the baseline had: start-up logs, or /server_info."


class DriftEvidence(TypedDict):
    changes: list[str]
    not_compared: list[str]


def capacity_drift(inventory: Inventory, path: Path | None) -> list[Finding]:
    if path is None:
        return [RULE.finding(Verdict.SKIPPED, WHOLE, RULE.skipped)]
    before = {(group.role, group.model): group for group in read_baseline(path)}
    now = grouped(inventory)
    findings = [_compare(before[key], key[1], now[key]) for key in now if key in before]
    gone, new = [k for k in before if k not in now], [k for k in now if k not in before]
    for role in sorted({role for role, _ in gone}):
        old, young = [k for k in gone if k[0] == role], [k for k in new if k[0] == role]
        if len(old) == len(young) == 1:  # the same nodes, under another model's name
            findings.append(_compare(before[old[0]], young[0][1], now[young[0]]))
            gone.remove(old[0])
            new.remove(young[0])
    # A node that could not be placed, or read, may be the one that seems to have come or gone.
    unsure = bool(inventory.unread) or any(UNKNOWN in key for key in (*gone, *new))
    verdict, remedy = (Verdict.INCONCLUSIVE, _SUPPLY) if unsure else (Verdict.FAIL, _REVIEW)
    for role, model in gone:
        summary = f"The baseline has {role} nodes for {model}, and the input has none."
        findings.append(RULE.finding(verdict, role, summary, remedy))
    for role, model in new:
        nodes = now[role, model]
        summary = f"The input has {role} nodes for {model}, and the baseline has none."
        places = tuple(locate(node.at, "not in the baseline") for node in nodes)
        findings.append(RULE.finding(verdict, _names(nodes), summary, remedy, places))
    return findings


def _compare(before: Group, model: str, nodes: list[Node]) -> Finding:
    known = [capacity(node) for node in nodes]
    changes, lacking = [], []
    places: list[Location] = []
    for name, old in before.facts.items():
        facts = [each[name] for each in known if name in each]
        # What the engine would choose cannot be compared with a figure.
        if DERIVED not in old:
            facts = [fact for fact in facts if fact.value != DERIVED]
        elif old == [DERIVED]:
            facts = [fact for fact in facts if fact.value == DERIVED]
        values = sorted({fact.value for fact in facts})
        strays = set(_unmatched(name, values, old))
        if len(facts) < len(nodes):
            lacking.append(name)
        if strays or (len(facts) == len(nodes) and any(_unmatched(name, old, values))):
            changes.append(f"{name} from {_listed(old)} to {_listed(values)}")
            note = f"{name} was {_listed(old)}"
            places += [locate(f.at, note) for f in facts if f.value in strays or not strays]
    if model != before.model and WEIGHTS not in before.facts:
        if UNKNOWN not in (model, before.model):
            changes.insert(0, f"model from {before.model} to {model}")
        elif model == UNKNOWN:
            lacking.append("model")
    subject, who = _names(nodes), f"{before.role} nodes for {model}"
    if changes:
        summary = f"The {who} changed since the baseline: {'; '.join(changes)}."
        finding = RULE.finding(Verdict.FAIL, subject, summary, _REVIEW, tuple(places))
        return replace(finding, evidence={**DriftEvidence(changes=changes, not_compared=lacking)})
    if lacking or not before.facts:
        what = ", ".join(lacking) or "any setting"
        summary = f"For the {who}, the input and the baseline cannot be compared on {what}."
        return RULE.finding(Verdict.INCONCLUSIVE, subject, summary, _SUPPLY)
    summary = f"The {who} match the baseline in the {len(before.facts)} settings that it has."
    return RULE.finding(Verdict.PASS, subject, summary)


def _unmatched(name: str, values: list[str], others: list[str]) -> Iterator[str]:
    pools = [int(o) for o in others if o.isdecimal() and len(o) < 20] if name == POOL else []
    exact = set(others)
    for value in values:
        size = int(value) if value.isdecimal() and len(value) < 20 else 0
        if value not in exact and not any(abs(size - p) < POOL_NOISE * max(size, p) for p in pools):
            yield value


def _listed(values: list[str]) -> str:
    return " or ".join(values[:4]) + (f" or {len(values) - 4} more" if len(values) > 4 else "")


def _names(nodes: list[Node]) -> str:
    return ", ".join(node.name for node in nodes)


RULE = Rule(
    "capacity-drift",
    Severity.MEDIUM,
    None,  # it needs the baseline too, so the run calls `capacity_drift` itself
    Explanation(
        title="Weights, quantisation, parallelism or memory changed since the saved baseline",
        text="""
        Each of these changes the size of the pool, and so can bring it below the context. The rule
        compares the nodes with a file from `--save-baseline`, given as `--baseline`.
        """,
        remedy="Check pool and context on the changed nodes, then save a new baseline.",
        controls=("CCC-06", "CCC-07", "I&S-02"),
        threats=("capacity-drift",),
        order=200,
    ),
    skipped="No --baseline was given.",
)
