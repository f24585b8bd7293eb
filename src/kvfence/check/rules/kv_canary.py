"""SGLang's own check of KV slots, wanted where no guard does that."""

import re
from collections.abc import Iterator

from kvfence.catalog import engines as catalog
from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import EventKind, Node, Position, Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import enforces
from kvfence.check.rules.helpers.nodes import device, engines, events, has_started
from kvfence.check.rules.helpers.settings import GET_LOG, Flag, has, known_version, label, setting
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

CANARY = Flag(Program.SGLANG, "kv_canary", default="none")  # server_args.py
_GUARD = "the kvfence guard (KVFENCE_GUARD=enforce) with its tags"


def check(inventory: Inventory) -> Iterator[Result]:
    return map(_judge, engines(inventory, Program.SGLANG))


def _judge(node: Node) -> Result:
    if enforces(node, "tags"):
        return Pass(node, "A guard is in force, so the canary is not needed.")
    mode, kind = CANARY.read(node), device(node)
    installed = events(node, EventKind.CANARY_INSTALLED)
    if not kind.unknown and kind.value != "cuda":
        where = "a CPU" if kind.value == "cpu" else "this device"
        return Fail(node, f"The KV canary cannot run on {where}.", f"Run {_GUARD}.", [kind.at])
    if not (installed and has_started(node)) and (mla := _mla(node)):
        summary = "The KV canary does not cover this model, which has an MLA pool."
        return Fail(node, summary, f"Run {_GUARD}.", [mla])
    if has(node, "kv-canary") is False:
        remedy = f"Upgrade to 0.5.23 or later and add --kv-canary raise, or run {_GUARD}."
        return Fail(node, f"{label(node)} has no KV canary.", remedy, [known_version(node).at])
    if mode.unknown:
        return mode.inconclusive(node)
    if mode.value not in ("log", "raise"):
        remedy = f"Add --kv-canary raise, or run {_GUARD}."
        return Fail(node, "The KV canary is off.", remedy, [mode.at])
    if kind.unknown or not has_started(node):
        summary = "The canary is asked for, but the node is not seen to start with it."
        return Inconclusive(node, summary, GET_LOG, [mode.at])
    only = ", and only logs a violation" if mode.value == "log" else ""
    return Pass(node, f"The KV canary is on{only}.")


def _mla(node: Node) -> Position | None:
    if re.search(r"(?i)deepseek-?v4", str(setting(node, "model_path").value)):
        return None  # its pool has an adapter, whatever the attention backend
    facts = (node.model, node.flags.get("model_path"), node.flags.get("attention_backend"))
    pattern = catalog.engines().mla
    return next(
        (
            f.at
            for f in facts
            if f and isinstance(f.value, str) and re.search(pattern, f.value[-256:])
        ),
        None,
    )


RULE = Rule(
    "kv-canary",
    Severity.LOW,
    check,
    Explanation(
        title="With no guard in force, the KV canary is off or cannot run",
        text="""
        From 0.5.13, SGLang can tag KV slots and verify the tags as it reads them. It needs a CUDA
        device and an MHA, sliding-window or DeepSeek-V4 pool. It does not cover MLA models, which
        the rule recognises by name and by attention backend. Only a node that has started can pass.
        """,
        remedy="Add `--kv-canary raise`.",
        controls=("DSP-23", "LOG-03"),
        threats=("unnoticed-corruption",),
        questions=("detection",),
        order=110,
    ),
    skipped="There is no SGLang node among the inputs.",
)
