"""A prompt that SGLang's decode accepts, and then never finds room for."""

from collections.abc import Iterator
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.catalog.limits import room_on_sglang_decode
from kvfence.check.facts import Fact, Node, Role
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.gateways import crediting_gateways, gateway_limit
from kvfence.check.rules.helpers.guard import admits, guarded, is_on
from kvfence.check.rules.helpers.nodes import (
    NO_DECODE,
    role,
    role_unknown,
    sglang_in,
)
from kvfence.check.rules.helpers.pool import (
    LARGEST_PAGE,
    context_length,
    effective_pool,
    longest_sent,
)
from kvfence.check.rules.helpers.settings import GET_LOG, number
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity


class ReserveEvidence(TypedDict):
    room: int
    clients_may_send: int


def check(inventory: Inventory) -> Iterator[Result]:
    return crediting_gateways(inventory, _decodes)


def _decodes(deployment: Deployment, fronted: bool) -> Iterator[Result]:
    limit = gateway_limit(deployment, fronted)
    for node in sglang_in(Inventory([deployment]), Role.DECODE):
        if role(node) is not Role.DECODE:
            yield role_unknown(node)
        elif admits(node):
            yield Pass(node, "The guard refuses a prompt that leaves no room.")
        elif guarded(node) and is_on(node, "admission") is None:
            summary = "A guard enforces, and only its log line says whether it does admission."
            yield Inconclusive(node, summary, GET_LOG)
        else:
            yield _judge(node, limit)


def _judge(node: Node, limit: Fact[int] | None) -> Result:
    pool, context = effective_pool(node), context_length(node)
    reserved, page = number(node, "num_reserved_decode_tokens"), number(node, "page_size")
    if not context or not (pool.least or pool.most):
        return Inconclusive(node, "The pool or the context is unknown.", GET_LOG)
    if reserved.unknown:
        return reserved.inconclusive(node)
    sent = longest_sent(node, min(context.value, pool.most or context.value), limit)

    def room(tokens: int) -> int:
        return room_on_sglang_decode(tokens, reserved.value, page.value or 1)

    if room(pool.least) - (LARGEST_PAGE if page.unknown else 0) >= sent:
        return Pass(node, "The pool holds the longest prompt and the reserve.")
    if pool.most is None or room(pool.most) >= sent:
        summary = "The input gives only bounds on the size of the pool or of its pages."
        return Inconclusive(node, summary, GET_LOG, [pool.at])
    fits = room(pool.most)
    return Fail(
        node,
        f"Decode accepts {sent:,} tokens, but has room for {fits:,} beside the "
        f"{reserved.value:,.0f} that it keeps for a reply. A longer prompt hangs.",
        "Enlarge the pool, lower --num-reserved-decode-tokens, or set a gateway's "
        f"max_input_tokens to {fits} or less.",
        [pool.at, reserved.at],
        evidence=ReserveEvidence(room=fits, clients_may_send=sent),
    )


RULE = Rule(
    "decode-reserve",
    Severity.MEDIUM,
    check,
    Explanation(
        title="SGLang's decode accepts a prompt that it can never find room for",
        text="""
        Decode starts a transfer only when its pool has room for the prompt plus
        `--num-reserved-decode-tokens`, 512 by default. It accepts longer prompts anyway, so if the
        pool only just holds the context, the longest prompts hang. Nothing leaks.

        Behind a gateway that callers cannot go round, the longest prompt is its `max_input_tokens`.
        The rule passes if decode's guard has admission on, since the guard refuses such a prompt.
        """,
        remedy="Make decode's pool larger than the context by the reserve, or lower the reserve.",
        controls=("I&S-02",),
        threats=("lost-prompt",),
        order=20,
    ),
    skipped=NO_DECODE,
)
