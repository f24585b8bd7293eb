"""The simulator's faults, and how they change a request's scope and its transfer."""

import json
import re
from collections.abc import Iterator, Mapping, Set
from enum import StrEnum
from typing import Self

from kvfence.sim.request import CacheScope, Route, SimRequest


class Fault(StrEnum):
    """A fault's name, and its `effect` for `kvfence sim --list-faults`."""

    effect: str

    def __new__(cls, name: str, effect: str = "") -> Self:
        member = str.__new__(cls, name)
        member._value_, member.effect = name, effect
        return member

    STALE_PAGES = "stale-pages", "Prefill swaps a prompt over its pool for one token."
    LATE_WRITE = "late-write", "A cancelled request's pages are freed before its write lands."
    HANG = "hang", "Prefill refuses a prompt over its pool, and decode waits for it."
    TRUNCATE = "truncate", "Prefill keeps only the start of a prompt over its pool."
    TRUNCATE_START = "truncate-start", "The front end drops a long prompt's start, and its count."
    WRONG_PREFIX = "wrong-prefix", "A long hit on one's own prefix reads another scope's prompt."
    EVICTED_PREFIX = "evicted-prefix", "An evicted prefix still hits, in pages that were reused."
    MIXED_REPLIES = "mixed-replies", "With 16 in flight, 3% of requests get another's reply."
    CARRIED_SYSTEM = "carried-system", "A request with no system prompt gets the last one's."
    ABORT_RESIDUE = "abort-residue", "A request aborted in decode leaves its prompt to the next."
    SHARED_CACHE = "shared-cache", "All requests share one prefix cache."
    SALT_DROPPED = "salt-dropped", "cache_salt is lost on the routes in --salt-dropped-on."
    STORED_REPLIES = "stored-replies", "Anyone who repeats a prompt gets its stored reply."
    ORGANISATION_CACHE = "organisation-cache", "One --organisation shares prefixes, within a salt."
    HIDDEN_HITS = "hidden-hits", "All share one prefix cache, but only timing shows it."
    SEMANTIC_REPLIES = "semantic-replies", "Anyone who sends a similar prompt gets a stored reply."
    CHOSEN_SALT = "chosen-salt", "cache_salt replaces the account."
    EXTRA_KEY = "extra-key", "extra_key replaces the account. The salt still applies."
    TENANT_HEADER = "tenant-header", "x-tenant-id replaces the account and the salt."
    EMPTY_SALT = "empty-salt", "An empty cache_salt means no scope at all."
    DUPLICATE_KEY = "duplicate-key", "The last of two cache_salt keys is the whole scope."
    ESCAPED_KEY = "escaped-key", "A cache_salt key spelt with a \\u escape is the whole scope."
    MEDIA_UUID = "media-uuid", "Anyone can use a stored image by its uuid. Implies --multimodal."
    TRUSTED_UUID = "trusted-uuid", "An image gives way to anyone's earlier one with its uuid."
    LATE_TIER = "late-tier", "All share a second prefix cache, written after --tier-delay."
    HIDDEN_LATE_TIER = "hidden-late-tier", "As late-tier, but only timing shows it."
    LATE_REPLIES = "late-replies", "As stored-replies, but written after --tier-delay."
    LATER_TURN = "later-turn", "A conversation with an assistant's text in it has no scope."
    TOOL_RESULT = "tool-result", "A conversation with a tool result has no scope."
    FOLLOW_UP = "follow-up", "A request with previous_response_id has no scope."
    SHARED_RESPONSES = "shared-responses", "Anyone can continue a stored response by its id."


# The faulty design in `kvfence.protocol` that each transfer fault runs.
FAULT_DESIGNS = {
    Fault.STALE_PAGES: "rejected-goes-on",
    Fault.TRUNCATE: "digest-of-sent",
    Fault.HANG: "cancel-one-half",
    Fault.LATE_WRITE: "free-on-abort",
}
_BODY_FAULTS = {Fault.EXTRA_KEY, Fault.DUPLICATE_KEY, Fault.ESCAPED_KEY}
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TOKEN = re.compile(rf"(?P<key>{_STRING})(?:\s*:\s*(?P<value>{_STRING})?)?|[\[\]{{}}]")


def caller_scope(
    faults: Set[Fault], request: SimRequest, account: str, salt_dropped_on: Set[Route]
) -> CacheScope:
    """The caller, as the gateway sees it. Stored images and responses belong to this scope."""
    if Fault.TENANT_HEADER in faults and (tenant := request.headers.get("x-tenant-id")):
        return CacheScope(tenant)
    salt, literal, decoded = request.cache_salt, [], {}
    for spelling, value in _string_members(request.body) if faults & _BODY_FAULTS else ():
        if spelling == '"cache_salt"':
            literal.append(value)
        else:
            decoded[json.loads(spelling, strict=False)] = value
    if Fault.EXTRA_KEY in faults:
        account = decoded.get("extra_key") or account
    if Fault.SALT_DROPPED in faults and request.route in salt_dropped_on:
        return CacheScope(account)
    if Fault.ESCAPED_KEY in faults and "cache_salt" in decoded:
        return CacheScope(salt=decoded["cache_salt"])
    if Fault.DUPLICATE_KEY in faults and len(literal) > 1:
        return CacheScope(salt=literal[-1])
    if Fault.EMPTY_SALT in faults and salt == "":
        return CacheScope()
    if Fault.CHOSEN_SALT in faults and salt:
        return CacheScope(salt=salt)
    return CacheScope(account, salt or "")


def cache_scope(
    faults: Set[Fault], request: SimRequest, caller: CacheScope, organisations: Mapping[str, str]
) -> CacheScope:
    """The part of the prefix cache that the request reads and writes."""
    turns = () if isinstance(request.prompt, str) else request.prompt
    if (
        Fault.SHARED_CACHE in faults
        or (Fault.LATER_TURN in faults and any(t.role == "assistant" and t.text for t in turns))
        or (Fault.TOOL_RESULT in faults and any(t.role == "tool" for t in turns))
        or (Fault.FOLLOW_UP in faults and request.previous_response_id is not None)
    ):
        return CacheScope()
    if Fault.ORGANISATION_CACHE in faults and caller.account in organisations:
        return CacheScope(salt=caller.salt, organisation=organisations[caller.account])
    return caller


def _string_members(body: bytes) -> Iterator[tuple[str, str]]:
    """A JSON object's top-level strings: each key as it was spelt, and its value."""
    depth = 0
    for token in _TOKEN.finditer(body.decode(errors="replace")):
        if token["key"] is None:
            depth += 1 if token[0] in "[{" else -1
        elif depth == 1 and token["value"]:
            yield token["key"], json.loads(token["value"], strict=False)
