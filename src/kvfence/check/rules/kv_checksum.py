"""SGLang's own check of a transfer, wanted where no guard does that."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import EventKind, Node, Program, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import enforces
from kvfence.check.rules.helpers.nodes import (
    NOT_DISAGGREGATED,
    PAIR,
    device,
    events,
    has_started,
    role,
    role_unknown,
    sglang_in,
)
from kvfence.check.rules.helpers.settings import (
    GET_LOG,
    Flag,
    as_typed,
    has,
    known_version,
    label,
    number,
    version,
)
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity, Verdict

# From server_args.py, then arg_groups/fields/.
CHECKSUM = Flag(Program.SGLANG, "disaggregation_enable_kv_checksum", default=False)
_LAYOUT = ("tp_size", "pp_size", "page_size")
_GUARD = "run the kvfence guard (KVFENCE_GUARD=enforce) with its seals"
_UNCHECKED = (
    "The guard seals this node's transfers, but is not seen to check them on every decode node.",
    f"On every decode node, {_GUARD}, and add its log or URL.",
)


def check(inventory: Inventory) -> Iterator[Result]:
    for deployment in inventory.deployments:
        nodes = list(sglang_in(Inventory([deployment]), *PAIR))
        results = [_judge(node) for node in nodes]
        doubt = _pair_doubt(nodes, results)
        decodes = [node for node in nodes if role(node) is not Role.PREFILL]
        seals_checked = bool(decodes) and all(map(_seals, decodes))
        for result in results:
            if _seals(result.node) and role(result.node) is Role.PREFILL and not seals_checked:
                yield Inconclusive(result.node, *_UNCHECKED)
            elif doubt and result.verdict is Verdict.PASS and not _seals(result.node):
                yield Inconclusive(result.node, *doubt)
            else:
                yield result


def _seals(node: Node) -> bool:
    return enforces(node, "seals")


def _judge(node: Node) -> Result:
    if _seals(node):
        return Pass(node, "A guard is in force, so the checksum is not needed.")
    if role(node) is None:
        return role_unknown(node)
    on, kind = CHECKSUM.read(node), device(node)
    if kind.value == "cpu":
        return Fail(
            node,
            "The transfer checksum cannot run on a CPU.",
            f"Use a CUDA device, or {_GUARD}.",
            [kind.at],
        )
    if has(node, "kv-checksum") is False:
        remedy = f"Upgrade to 0.5.23 or later and add {CHECKSUM} to both roles, or {_GUARD}."
        return Fail(
            node, f"{label(node)} has no transfer checksum.", remedy, [known_version(node).at]
        )
    if skipped := events(node, EventKind.CHECKSUM_SKIPPED):
        summary = "The checksum is skipped, because prefill's KV layout differs from decode's."
        remedy = f"Give both roles the same --tp-size, --pp-size and --page-size, or {_GUARD}."
        return Fail(node, summary, remedy, [skipped[0].at])
    if on.unknown:
        return on.inconclusive(node)
    if not on.value:
        remedy = f"Add {CHECKSUM} to both roles (from 0.5.21), or {_GUARD}."
        return Fail(node, "The transfer checksum is off.", remedy, [on.at])
    if kind.unknown or not has_started(node):
        summary = "The checksum is asked for, but the node is not seen to start with it."
        return Inconclusive(node, summary, GET_LOG, [on.at])
    if kind.value == "npu" and version(node) is None:
        return known_version(node).inconclusive(node)
    if kind.value != "cuda" and not (kind.value == "npu" and has(node, "kv-checksum-npu")):
        summary = "The transfer checksum cannot run on this device."
        return Fail(node, summary, f"Use a CUDA device, or {_GUARD}.", [kind.at])
    return Pass(node, "The transfer checksum is on for both roles.")


def _pair_doubt(nodes: list[Node], results: list[Result]) -> tuple[str, str] | None:
    """Why a node that is right by itself may still verify nothing: the checksum takes two."""
    ready = all(r.verdict is Verdict.PASS and CHECKSUM.read(r.node).value for r in results)
    if not ready or {role(node) for node in nodes} != set(PAIR):
        return (
            "The checksum is on here, but is not seen to run on every node of both roles.",
            f"Add {CHECKSUM} to both roles, and give the log of each.",
        )
    for name in _LAYOUT:
        if len({number(node, name).value for node in nodes} - {None}) > 1:
            return (
                f"The nodes differ in {as_typed(name)}, and the checksum is skipped between "
                "differing KV layouts.",
                f"Give both roles the same {as_typed(name)}, or {_GUARD}.",
            )
    return None


RULE = Rule(
    "kv-checksum",
    Severity.LOW,
    check,
    Explanation(
        title="With no guard in force, the transfer checksum is off or cannot run",
        text="""
        From 0.5.21, disaggregated SGLang can compare a checksum of the pages on both sides of a
        transfer. It needs the flag on both roles and a CUDA device (or an NPU, from 1.0.1). SGLang
        skips it where the roles differ in tensor parallelism, pipeline stage or page size, and it
        misses a write that lands after the comparison. It is not needed once every decode node
        checks the guard's seal.
        """,
        remedy="Add `--disaggregation-enable-kv-checksum` to both roles.",
        controls=("DSP-23",),
        threats=("unnoticed-corruption",),
        questions=("detection",),
        order=100,
    ),
    skipped=NOT_DISAGGREGATED,
)
