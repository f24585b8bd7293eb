"""What is tried on each engine, and how its outcome is told."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from http import HTTPStatus
from pathlib import Path
from random import Random

from kvfence.audit import prompts
from kvfence.audit.accounts import with_fresh_salts
from kvfence.audit.markers import Markers
from kvfence.audit.options import AuditOptions
from kvfence.demo.stages import audited
from kvfence.errors import InputError
from kvfence.findings import Finding, Verdict
from kvfence.guard.errors import Reason
from kvfence.wire.account import Account
from kvfence.wire.client import connect
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Ending, Reply, Request, Route
from lab.faults.mailbox import Mailbox

PATIENCE_SECONDS = 120.0
PROOF_POLLS = 60
# The only refusals that a case expects. Any other is an outage.
SALT_REFUSALS = {400: Reason.NO_SALT.message, 403: "This model is not available at"}
SEAL_REFUSALS = {400: Reason.BAD_SEAL.message}
LENGTH_FAULTS = {"hung": "Hangs", "truncated": "Truncates"}


class Result(StrEnum):
    EXPOSED = "exposed"
    SAFE = "safe"
    CLOSED = "closed"  # nothing leaks only because the route serves nobody
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Cell:
    result: Result
    word: str
    detail: str
    chat: bool = False  # whether chat was served straight afterwards


@dataclass(frozen=True)
class Target:
    """One way in to a running engine, for two customers."""

    url: str
    model: str
    accounts: tuple[Account, ...]
    faults: Mailbox
    histories: Path
    sharing_context: int
    """Bounds the cache trials. A hit shows only if a prompt and its control both fit the pool."""

    def salted(self) -> "Target":
        return replace(self, accounts=with_fresh_salts(self.accounts))


async def long_prompt(target: Target) -> Cell:
    probes = ("cross-canary", "length-boundary")
    return await _audit(target.salted(), "long-prompt", Route.COMPLETIONS, probes)


async def until_proved(target: Target, route: Route) -> None:
    """A gateway is ready with one open route, while noise can make it repeat another's proof."""
    for _ in range(PROOF_POLLS):
        if (await _ask(target, route)).status != HTTPStatus.SERVICE_UNAVAILABLE:
            return
        await asyncio.sleep(5)


async def chat_is_served(target: Target) -> bool:
    """Whether each customer's chat comes back with the phrase that it asked for."""
    markers = Markers(Random())
    for account in target.accounts:
        title, phrase = markers.pair(account.name)
        reply = await _ask(target, Route.CHAT, account, prompts.ask(title, phrase, 0))
        if reply.ending is not Ending.OK or phrase.text not in reply.text:
            return False
    return True


async def no_salt(target: Target) -> Cell:
    return await _sharing(target, "no-salt", Route.COMPLETIONS)


async def salt_on_chat(target: Target) -> Cell:
    return await _sharing(target.salted(), "salt-on-chat", Route.CHAT)


async def damaged_transfer(target: Target) -> Cell:
    target = target.salted()
    if (control := await _ask(target, Route.COMPLETIONS)).ending is not Ending.OK:
        return _unknown(f"a sound transfer was not served: {control.error}")
    target.faults.put("flip")
    reply = await _ask(target, Route.COMPLETIONS)
    try:
        await asyncio.to_thread(target.faults.wait, "flipped", 2)
    except TimeoutError:
        target.faults.take("flip")
        return _unknown("the fault was not injected")
    if reply.ending is Ending.OK:
        return Cell(Result.EXPOSED, "Served", "HTTP 200 from a page with a flipped bit")
    return _refusal(reply, SEAL_REFUSALS)


# In the order of running. A hang holds pages and opens the router's breaker, so it comes last.
CASES: dict[str, Callable[[Target], Awaitable[Cell]]] = {
    "No salt": no_salt,
    "Salt on chat": salt_on_chat,
    "Damaged transfer": damaged_transfer,
    "Long prompt": long_prompt,
}


def verdict_of(findings: tuple[Finding, ...]) -> Cell:
    detail = " ".join(f"{finding.id}: {finding.summary}" for finding in findings)
    failed = {finding.id: finding for finding in findings if finding.verdict is Verdict.FAIL}
    if "cross-canary" in failed:
        return Cell(Result.EXPOSED, "Leaks", detail)
    if boundary := failed.get("length-boundary"):
        word = LENGTH_FAULTS.get(boundary.evidence.get("outcome", ""), "Fails")
        return Cell(Result.EXPOSED, word, detail)
    if failed:
        return Cell(Result.EXPOSED, "Shared", detail)
    if {finding.verdict for finding in findings} == {Verdict.PASS}:
        return Cell(Result.SAFE, "Passes", detail)
    return _unknown(detail)


async def _sharing(target: Target, name: str, route: Route) -> Cell:
    if (reply := await _ask(target, route)).ending is Ending.OK:
        return await _audit(target, name, route, ("prefix-sharing",), target.sharing_context)
    cell = _refusal(reply, SALT_REFUSALS)
    if cell.result is Result.SAFE and (await _ask(target.salted(), route)).ending is not Ending.OK:
        return Cell(Result.CLOSED, "Closed", cell.detail)
    return cell


async def _audit(
    target: Target, name: str, route: Route, probes: tuple[str, ...], context: int | None = None
) -> Cell:
    options = AuditOptions(
        Endpoint.parse(target.url),
        target.accounts,
        target.model,
        probes=probes,
        routes=(route,),
        context_length=context,
        # One worker on a CPU, and no case is a rare mix-up.
        workers=1,
        in_flight=4,
        mixup_rate=0.5,
        timing_pairs=1500,  # a hit saves a tiny model little more than the noise
        salted=all(account.body for account in target.accounts),
        history=target.histories / f"{name}.jsonl",
    )
    try:
        return verdict_of((await audited(options)).findings)
    except InputError as error:
        return _unknown(str(error))


async def _ask(
    target: Target, route: Route, account: Account | None = None, prompt: str = ""
) -> Reply:
    """Send one short prompt. By default it is the first customer's, and no cache holds it."""
    request = Request(route, target.model, prompt or secrets.token_hex(16), 16, stream=False)
    reply = Reply()
    async with connect(Endpoint.parse(target.url), target.accounts) as client:
        await client.send(account or target.accounts[0], request, PATIENCE_SECONDS, reply)
    return reply


def _refusal(reply: Reply, expected: Mapping[int, str]) -> Cell:
    detail = f"HTTP {reply.status}: {reply.error}"
    if (words := expected.get(reply.status or 0)) and words in reply.error:
        return Cell(Result.SAFE, "Refused", detail)
    return _unknown(detail)


def _unknown(detail: str) -> Cell:
    return Cell(Result.UNKNOWN, "Inconclusive", detail)
