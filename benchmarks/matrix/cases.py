"""What is tried on each engine, and how its outcome is told."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from kvfence.audit.accounts import with_fresh_salts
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
# The only refusals that count as a defence, each in its own case. Any other is an outage.
SALT_REFUSALS = {400: Reason.NO_SALT.message, 403: "This model is not available at"}
SEAL_REFUSALS = {400: Reason.BAD_SEAL.message}
# A hit shows only while a prompt and its control both fit, and the smallest pool holds 512 tokens.
SHARING_CONTEXT = 384
LENGTH_FAULTS = {"hung": "Hangs", "truncated": "Truncates"}


class Result(StrEnum):
    EXPOSED = "exposed"
    SAFE = "safe"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Cell:
    result: Result
    word: str
    detail: str


@dataclass(frozen=True)
class Target:
    """One way in to a running engine, for two customers."""

    url: str
    model: str
    accounts: tuple[Account, ...]
    faults: Mailbox
    histories: Path

    def salted(self) -> "Target":
        return replace(self, accounts=with_fresh_salts(self.accounts))


async def long_prompt(target: Target) -> Cell:
    probes = ("cross-canary", "length-boundary")
    return await _audit(target.salted(), "long-prompt", Route.COMPLETIONS, probes)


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
    if (reply := await _ask(target, route)).ending is not Ending.OK:
        return _refusal(reply, SALT_REFUSALS)
    return await _audit(target, name, route, ("prefix-sharing",), SHARING_CONTEXT)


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
        salted=all(account.body for account in target.accounts),
        history=target.histories / f"{name}.jsonl",
    )
    try:
        return verdict_of((await audited(options)).findings)
    except InputError as error:
        return _unknown(str(error))


async def _ask(target: Target, route: Route) -> Reply:
    """Send one short prompt that no cache holds."""
    request, reply = Request(route, target.model, secrets.token_hex(16), 2, stream=False), Reply()
    async with connect(Endpoint.parse(target.url), target.accounts) as client:
        await client.send(target.accounts[0], request, PATIENCE_SECONDS, reply)
    return reply


def _refusal(reply: Reply, expected: Mapping[int, str]) -> Cell:
    detail = f"HTTP {reply.status}: {reply.error}"
    if (words := expected.get(reply.status or 0)) and words in reply.error:
        return Cell(Result.SAFE, "Refused", detail)
    return _unknown(detail)


def _unknown(detail: str) -> Cell:
    return Cell(Result.UNKNOWN, "Inconclusive", detail)
