"""The rules of `kvfence check`, a file each. A rule sees only the merged inventory."""

from collections.abc import Iterable, Mapping

from kvfence.check.inventory import Inventory
from kvfence.check.rules import (
    decode_offload,
    decode_reserve,
    deferred_release,
    engine_advisory,
    exposed_route,
    guard_alarm,
    guard_inactive,
    kv_canary,
    kv_checksum,
    past_exposure,
    pool_below_context,
    release_timeouts,
    router_pair_cancel,
    salt_dropped,
    secret_exposed,
    transfer_batch,
    truncated_transfer,
    unread_input,
    unscoped_prefix_cache,
    weak_block_hash,
)
from kvfence.check.rules.rule import Rule
from kvfence.findings import Finding, Severity, Verdict

_EVERY = (
    pool_below_context.RULE,
    decode_reserve.RULE,
    truncated_transfer.RULE,
    engine_advisory.RULE,
    past_exposure.RULE,
    deferred_release.RULE,
    transfer_batch.RULE,
    decode_offload.RULE,
    release_timeouts.RULE,
    kv_checksum.RULE,
    kv_canary.RULE,
    guard_inactive.RULE,
    guard_alarm.RULE,
    router_pair_cancel.RULE,
    unscoped_prefix_cache.RULE,
    salt_dropped.RULE,
    weak_block_hash.RULE,
    exposed_route.RULE,
    secret_exposed.RULE,
    Rule("capacity-drift", Severity.MEDIUM, None),  # judged against a baseline
    unread_input.RULE,
)
RULES: Mapping[str, Rule] = {rule.id: rule for rule in _EVERY}
_WHOLE = "deployment"


def judge(inventory: Inventory, only: Iterable[str] = ()) -> list[Finding]:
    """At least one finding from every rule, or from those named in `only`."""
    if not inventory.nodes and not inventory.unread:
        summary, remedy = "The inputs describe no node.", "Give an engine's manifest, log or URL."
        return [_whole(unread_input.RULE, Verdict.INCONCLUSIVE, summary, remedy)]
    return [finding for name in tuple(only) or RULES for finding in _run(RULES[name], inventory)]


def _run(rule: Rule, inventory: Inventory) -> list[Finding]:
    if rule.check is None:
        return []
    try:
        findings = list(rule.findings(rule.check(inventory)))
    except Exception as error:
        # Only the type: the message may quote the input, and so a key.
        summary = f"The rule crashed ({type(error).__name__}), so it shows nothing."
        return [_whole(rule, Verdict.INCONCLUSIVE, summary, "Report this as a bug in kvfence.")]
    if findings or rule is unread_input.RULE:
        return findings
    return [_whole(rule, Verdict.SKIPPED, rule.skipped)]


def _whole(rule: Rule, verdict: Verdict, summary: str, remedy: str = "") -> Finding:
    return Finding(rule.id, verdict, rule.severity, _WHOLE, summary, remedy=remedy)
