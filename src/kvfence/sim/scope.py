"""Who a request is taken to come from, and whose cached prefixes it may use."""

from kvfence.sim.config import Fault, SimConfig
from kvfence.sim.request import CacheScope, SimRequest


def caller_scope(config: SimConfig, request: SimRequest, account: str) -> CacheScope:
    """The caller, as the gateway sees it. Stored images and responses belong to this scope."""
    faults, claims, salt = config.faults, request.claims, request.cache_salt
    if Fault.TENANT_HEADER in faults and claims.tenant:
        return CacheScope(claims.tenant)
    if Fault.EXTRA_KEY in faults and claims.extra_key:
        account = claims.extra_key
    if Fault.SALT_DROPPED in faults and request.route in config.salt_dropped_on:
        return CacheScope(account)
    if Fault.ESCAPED_KEY in faults and claims.escaped_salt is not None:
        return CacheScope(salt=claims.escaped_salt)
    if Fault.DUPLICATE_KEY in faults and claims.duplicate_salt is not None:
        return CacheScope(salt=claims.duplicate_salt)
    if Fault.EMPTY_SALT in faults and salt == "":
        return CacheScope()
    if Fault.CHOSEN_SALT in faults and salt:
        return CacheScope(salt=salt)
    return CacheScope(account, salt or "")


def cache_scope(config: SimConfig, request: SimRequest, caller: CacheScope) -> CacheScope:
    """The part of the prefix cache that the request reads and writes."""
    faults = config.faults
    turns = () if isinstance(request.prompt, str) else request.prompt
    if (
        Fault.SHARED_CACHE in faults
        or (Fault.LATER_TURN in faults and any(t.role == "assistant" and t.text for t in turns))
        or (Fault.TOOL_RESULT in faults and any(t.role == "tool" for t in turns))
        or (Fault.FOLLOW_UP in faults and request.previous_response_id is not None)
    ):
        return CacheScope()
    if Fault.ORGANISATION_CACHE in faults and caller.account in config.organisations:
        return CacheScope(salt=caller.salt, organisation=config.organisations[caller.account])
    return caller
