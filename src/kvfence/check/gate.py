"""The start-up gate: wait for one node, and say whether its pool holds its context."""

import time

from kvfence.check.facts import Node, Reading
from kvfence.check.rules.helpers.nodes import PAIR, role
from kvfence.check.rules.helpers.pool import (
    context_length,
    effective_pool,
    has_spare_page,
    longest_prompt,
    room_in_pages,
)
from kvfence.check.sources.live import ASK_AGAIN, read_urls
from kvfence.check.views import joined
from kvfence.errors import OutageError
from kvfence.findings import ExitStatus

REQUEST_SECONDS = 5.0
PAUSE_SECONDS = 1.0

Outcome = tuple[ExitStatus, str]


def run_gate(url: str, context: int | None, wait: float, key: str | None) -> Outcome:
    """The exit status and one line, which quotes nothing that the node sent but numbers."""
    deadline = time.monotonic() + wait
    while True:
        try:
            reading = read_urls([url], key, REQUEST_SECONDS)
        except OutageError as error:
            trouble = str(error)
        else:
            status, line = _judge(reading, context or 0)
            passing = [item.problem for item in reading.unread if item.remedy == ASK_AGAIN]
            if status is not ExitStatus.INCONCLUSIVE or not passing:
                return status, line
            trouble = passing[0]
        left = deadline - time.monotonic()
        if left <= 0:
            return ExitStatus.BAD_INPUT, f"not up after {wait:g} s: {trouble}"
        time.sleep(min(PAUSE_SECONDS, left))


def _judge(reading: Reading, asked: int) -> Outcome:
    if any(not view.url or not view.is_engine for view in reading.nodes):
        return ExitStatus.INCONCLUSIVE, "unknown: this URL fronts other nodes; give a node's own"
    if reading.nodes and (outcome := _compare(joined(reading.nodes), asked)):
        return outcome
    why = " ".join(f"{item.problem}. {item.remedy}" for item in reading.unread[:1])
    return ExitStatus.INCONCLUSIVE, f"unknown: {why or 'the node gives no pool or no context'}"


def _compare(node: Node, asked: int) -> Outcome | None:
    pool, own = effective_pool(node), context_length(node)
    needed = max(asked, own.value if own else 0)
    if pool.most is not None and pool.most < needed:
        return ExitStatus.FAILED, (
            f"fail: the pool holds {pool.most:,} tokens, below the context of {needed:,}: "
            "lower the context length or enlarge the pool"
        )
    if not own or pool.least < needed:
        return None
    if role(node) in PAIR and own.value < needed:
        return ExitStatus.FAILED, (
            f"fail: the node's context of {own.value:,} tokens is below the {needed:,} that "
            "clients may send: give both halves of the pair one context length"
        )
    sent = longest_prompt(node, own.value)
    if spare := has_spare_page(node, sent):
        return ExitStatus.CLEAN, f"pass: the pool holds the context of {needed:,} tokens"
    if spare is None or not pool.most:
        return ExitStatus.INCONCLUSIVE, (
            "unknown: the pool may lack a spare page, and /server_info did not give both sizes"
        )
    return ExitStatus.FAILED, (
        f"fail: the node accepts {sent:,} tokens, but keeps a page of its pool spare and has room "
        f"for {room_in_pages(node, pool.most):,}: enlarge the pool by two pages or lower the "
        "context length"
    )
