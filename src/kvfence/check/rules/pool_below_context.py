"""A prompt that clients may send and a node cannot hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Fact, Node, Position, Program, Role
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.gateways import crediting_gateways, gateway_limit
from kvfence.check.rules.helpers.guard_coverage import admits_for_both
from kvfence.check.rules.helpers.nodes import NO_ENGINE, PAIR, engines, role
from kvfence.check.rules.helpers.pool import (
    context_length,
    effective_pool,
    has_spare_page,
    longest_prompt,
    longest_sent,
    room_in_pages,
)
from kvfence.check.rules.helpers.settings import GET_LOG, has, label
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule, Skipped
from kvfence.findings import Severity


class PoolEvidence(TypedDict):
    admits: int
    clients_may_send: int


class PoolDetail(TypedDict):
    role: Role | None
    pool: int | None
    context: int | None


@dataclass(frozen=True)
class _Demand:
    """What clients may send."""

    context: Fact[int] | None  # the largest that is known
    complete: bool  # whether every node's is
    limit: Fact[int] | None  # the gateway's
    guarded: bool  # whether a guard does admission on every node

    def met_by(self, node: Node, capacity: int) -> bool:
        if self.limit and longest_prompt(node, capacity) >= self.limit.value:
            return True
        return self.context is not None and capacity >= self.context.value


def check(inventory: Inventory) -> Iterator[Result]:
    everywhere = {(node.program, role(node)) for node in engines(inventory)}
    return crediting_gateways(inventory, partial(_judge, everywhere=everywhere))


def _judge(
    deployment: Deployment, fronted: bool, *, everywhere: set[tuple[Program | None, Role | None]]
) -> Iterator[Result]:
    for nodes, demand in _parts(deployment, gateway_limit(deployment, fronted)):
        short = defaultdict(list)
        lacking = set(PAIR) - set(map(role, nodes))
        for node in nodes:
            if capacity := _shortfall(node, demand):
                short[role(node), label(node)].append((node, capacity))
            elif node.program:
                result = _not_short(node, demand)
                if isinstance(result, Pass):
                    result = _short_of_a_page(node, demand) or result
                if role(node) in PAIR and lacking and not isinstance(result, Inconclusive):
                    result = _alone(result, any((node.program, r) in everywhere for r in lacking))
                yield _with_sizes(result)
        # Replicas' pools differ by a few tokens, and the smallest decides the fix for all.
        for group in short.values():
            group.sort(key=lambda pair: pair[1].value)
            smallest = group[0][1].value
            for node, capacity in group:
                yield _with_sizes(_failure(node, smallest, capacity.at, demand))


def _alone(result: Result, other_half_given: bool) -> Result:
    """The result on half of a pair, whose other half may take longer prompts."""
    if not other_half_given:
        return replace(result, untested=("the other half of the pair, which is not in the inputs",))
    summary = "The inputs do not show which nodes make up the other half of this pair."
    remedy = "Add the router and its Services, or check the pair's own files alone."
    return Inconclusive(result.node, summary, remedy)


def _parts(deployment: Deployment, limit: Fact[int] | None) -> Iterator[tuple[list[Node], _Demand]]:
    """A single node shares no request with a pair, so neither sets the other's context."""
    for single in (False, True):
        nodes = [node for node in deployment.engines if (role(node) is Role.SINGLE) is single]
        yield nodes, _demand(nodes, limit)


def _demand(nodes: list[Node], limit: Fact[int] | None) -> _Demand:
    contexts = [context_length(node) for node in nodes]
    return _Demand(
        max(filter(None, contexts), key=lambda fact: fact.value, default=None),
        # vLLM's nodes with no length of their own all take the model's.
        all(contexts) or (not any(contexts) and all(n.program is Program.VLLM for n in nodes)),
        limit,
        admits_for_both(nodes),
    )


def _shortfall(node: Node, demand: _Demand) -> Fact[int] | None:
    """The most that the node can hold, if that is too little."""
    pool, context = effective_pool(node), context_length(node)
    bounds = []
    if node.program is not Program.VLLM and pool.most is not None and pool.at:
        bounds.append(Fact(pool.most, pool.at))
    if context and role(node) in PAIR:
        bounds.append(context)
    bound = min(bounds, key=lambda fact: fact.value, default=None)
    return bound if bound and demand.context and not demand.met_by(node, bound.value) else None


def _not_short(node: Node, demand: _Demand) -> Result:
    pool, context = effective_pool(node), context_length(node)
    paired = role(node) is not Role.SINGLE
    if node.program is Program.VLLM:
        if role(node) in PAIR and not demand.complete:
            summary = "Only some nodes state a length, so the roles cannot be compared."
            return Inconclusive(node, summary, GET_LOG)
        result = Pass if node.pool_tokens else Skipped
        return result(node, "vLLM refuses to start with a pool below its context.")
    held = longest_prompt(node, min(pool.least, context.value)) if context else 0
    if demand.limit and held >= demand.limit.value:
        summary = f"The pool holds the {demand.limit.value:,} tokens that the gateway lets through."
        return Pass(node, summary)
    if not pool.least:
        summary = "The pool's size is known only once the node has started."
        if pool.most:
            summary += " --max-total-tokens is only an upper bound."
        remedy = "Add the node's log, or give its URL: `kvfence check http://NODE:PORT`."
        return Inconclusive(node, summary, remedy, [pool.at])
    if not context or not demand.context or (paired and not demand.complete):
        summary = "The context length of this node, or of one that it works with, is unknown."
        remedy = "Add each node's log, or its reply to `curl http://NODE/v1/models`."
        return Inconclusive(node, summary, remedy)
    if not demand.met_by(node, pool.least):
        summary = "The pool may be below the context: the input gives only bounds on its size."
        remedy = "Give --engine-version, or add the reply to `curl http://NODE/server_info`."
        return Inconclusive(node, summary, remedy, [pool.at])
    summary = f"The pool holds the context of {demand.context.value:,} tokens."
    return Pass(node, summary)


def _short_of_a_page(node: Node, demand: _Demand) -> Result | None:
    """A pool that holds the longest prompt, but not the spare page that prefill wants beside it."""
    pool, context = effective_pool(node), context_length(node)
    if demand.guarded or not context:
        return None
    sent = longest_sent(node, context.value, demand.limit)
    if spare := has_spare_page(node, sent):
        return None
    if spare is None or not pool.most:
        summary = "The pool may lack a spare page: its size or the page's is not known exactly."
        remedy = "Add the reply to `curl http://NODE/server_info`."
        return Inconclusive(node, summary, remedy, [pool.at])
    room = room_in_pages(node, pool.most)
    return Fail(
        node,
        f"The node accepts {sent:,} tokens, but keeps a page of its pool spare and has room for "
        f"{room:,}. A longer prompt can hang. Nothing leaks.",
        f"Enlarge the pool by two pages, or set a gateway's max_input_tokens to {room}.",
        [pool.at],
        Severity.MEDIUM,
        evidence=PoolEvidence(admits=room, clients_may_send=sent),
    )


def _failure(node: Node, capacity: int, at: Position, demand: _Demand) -> Result:
    sent = min(filter(None, (demand.context, demand.limit)), key=lambda fact: fact.value)
    admitted, part = longest_prompt(node, capacity), role(node)
    flag = "--max-model-len" if node.program is Program.VLLM else "--context-length"
    own = context_length(node)
    room = room_in_pages(node, capacity) if not own or capacity < own.value else capacity
    spare = max(0, admitted - room)
    remedy = (
        f"Set {flag} to {capacity - spare} on every node, or make room for {sent.value} tokens "
        f"on this one, or set a gateway's max_input_tokens to {admitted - spare}."
    )
    if part is Role.SINGLE:
        severity, effect = Severity.LOW, "A single node refuses a longer prompt; nothing leaks."
    elif node.program is Program.VLLM:
        severity, effect = Severity.MEDIUM, "One role refuses a prompt that the other accepts."
    elif demand.guarded:
        severity, effect = Severity.LOW, "The guard refuses a longer prompt on both roles."
    elif has(node, "rejection-stops-decode"):
        severity = Severity.HIGH
        effect = f"On {label(node)} one role refuses a longer prompt and the other hangs."
    else:
        severity = Severity.CRITICAL
        release = f"On {label(node)}" if node.version else "Before SGLang 0.5.20"
        effect = (
            f"{release} a prompt that prefill rejects is answered from other requests' pages, "
            "with HTTP 200."
        )
        if not node.version:
            effect += " This node's version is unknown (--engine-version)."
        remedy += " Upgrade to 0.5.23 or later."
    who = part.capitalize() if part in PAIR and part else "The node"
    summary = f"{who} admits {admitted:,} tokens, but clients may send {sent.value:,}. {effect}"
    same_line = (at.file, at.line) == (sent.at.file, sent.at.line)
    evidence = PoolEvidence(admits=admitted, clients_may_send=sent.value)
    places = [at] if same_line else [at, sent.at]
    return Fail(node, summary, remedy, places, severity, evidence=evidence)


def _with_sizes(result: Result) -> Result:
    pool, context = effective_pool(result.node), context_length(result.node)
    detail = PoolDetail(
        role=role(result.node),
        pool=pool.least or pool.most,
        context=context.value if context else None,
    )
    return replace(result, detail=detail)


RULE = Rule(
    "pool-below-context",
    Severity.HIGH,
    check,
    Explanation(
        title="A node's effective pool is below the largest context that clients may send",
        text="""
        The pool is the KV memory of a node, in tokens. If a prompt fits the context but not
        prefill's pool, prefill rejects it after decode has reserved pages for it. Before SGLang
        0.5.20, decode then answers from other requests' pages, with HTTP 200 (critical). Later
        releases hang (high). A single node only refuses the prompt (low). A prefill context below
        decode's is the same fault. vLLM refuses to start with a small pool, so it fails only where
        the two roles differ in length.

        SGLang prefills in whole pages and keeps one spare. So with pages of many tokens, as
        GLM-5's of 64, the longest prompts hang in a pool that only just holds them (medium). Such a
        pool is inconclusive if the page size is not known.

        The pool's size is read from `max_req_input_len`, or else from the log or metrics, counting
        decode context parallelism once. `--max-total-tokens` is only an upper bound: it can show a
        failure, but never a pass.

        Behind a gateway that callers cannot go round, its `max_input_tokens` counts in place of
        the context. From SGLang 1.0.1, also give that gateway its `nodes`, since prefill counts
        `max_tokens` against its pool.
        """,
        remedy="Lower the context on every node, enlarge the pool, or bound prompts at a "
        "gateway. Compare again after any change of weights, quantisation, parallelism or "
        "memory fraction.",
        controls=("AIS-14", "I&S-02"),
        threats=("stale-pages",),
        order=10,
    ),
    skipped=NO_ENGINE,
)
