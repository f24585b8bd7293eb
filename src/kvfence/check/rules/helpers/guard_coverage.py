"""Whether the guard covers an SGLang pair, so that the engine's own defences are not needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvfence.catalog import engines as catalog
from kvfence.check.facts import Node, Program, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import enforces, guard_mode, guarded, logged, logged_mode
from kvfence.check.rules.helpers.nodes import PAIR, role, sglang_in
from kvfence.check.rules.helpers.settings import version
from kvfence.check.rules.rule import Pass, Result
from kvfence.findings import Verdict

NEVER_RUN = "the guard on a GPU or over RDMA, where it was never run"
_TRANSFERS = ("seals", "quarantine")


@dataclass(frozen=True)
class GuardCoverage:
    """Whether the guard covers every transfer of a deployment."""

    covered: bool = False
    why_not: str = ""  # empty where there is no guard to speak of

    def explain(self, result: Result) -> Result:
        if result.verdict is Verdict.PASS or not self.why_not:
            return result
        return replace(result, summary=f"{result.summary} {self.why_not}")

    def apply(self, result: Result, how: str) -> Result:
        """`how` says what the guard does about the rule's fault."""
        if not self.covered:
            return self.explain(result)
        untested = (NEVER_RUN, "nodes that are not among the inputs")
        return Pass(result.node, how, untested=untested)


def with_coverage(inventory: Inventory, *roles: Role) -> Iterator[tuple[Node, GuardCoverage]]:
    """The SGLang nodes that have one of these roles, or may have."""
    for deployment in inventory.deployments:
        alone = Inventory([deployment])
        coverage = _coverage(list(sglang_in(alone, *PAIR)))
        yield from ((node, coverage) for node in sglang_in(alone, *roles))


def admits_for_both(pair: Sequence[Node]) -> bool:
    """Whether a prompt that one role cannot hold is ended on both.

    The halves tell each other only where they seal, and on vLLM not at all.
    """
    return _is_whole(pair) and all(
        node.program is Program.SGLANG and enforces(node, "admission", *_TRANSFERS) for node in pair
    )


def guarded_by_log(run: Node) -> bool:
    """Whether a past run was guarded, by its own log. Metrics tell only of today's process."""
    bare = not logged(run, "engine")  # otherwise the line says of each check whether it is on
    sealed = all(set(logged(run, check) or ["1"] * bare) == {"1"} for check in _TRANSFERS)
    return logged_mode(run) == "enforce" and sealed and _was_tried(run)


def guarded_between(node: Node, start: str, end: str) -> bool:
    """Whether the node's log reaches from `start` to `end`, and each run in it was guarded."""
    runs = node.runs
    if max(run.last_seen or "" for run in runs) < end:
        return False
    begun = [at for at, run in enumerate(runs) if run.started and run.started <= start]
    return bool(begun) and all(
        guarded_by_log(run) for run in runs[begun[-1] :] if (run.started or "") <= end
    )


def _coverage(pair: Sequence[Node]) -> GuardCoverage:
    if not any(guard_mode(node) or logged_mode(node) for node in pair):
        return GuardCoverage()
    if not (_is_whole(pair) and all(map(guarded, pair))):
        why = "it is not seen to enforce on every prefill and decode node"
    elif not all(enforces(node, *_TRANSFERS) for node in pair):
        why = "its seals and quarantine are not seen to be in force on every node"
    elif not all(map(_was_tried, pair)):
        tried = " and ".join(catalog.engines().guard_tried)
        why = f"it was shown to stop this only on SGLang {tried}"
    else:
        return GuardCoverage(covered=True)
    return GuardCoverage(why_not=f"The guard gets no credit: {why}.")


def _is_whole(pair: Sequence[Node]) -> bool:
    return {role(node) for node in pair} == set(PAIR)


def _was_tried(run: Node) -> bool:
    """Whether the guard was tested on this release. Its log outranks a tag or the user's word."""
    return set(logged(run, "version") or [str(version(run))]) <= set(catalog.engines().guard_tried)
