"""Which of vLLM's KV connectors lose the salt. The example connector has it put back."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.tiers import Salt, Tier, warn

_OWN = "vllm.distributed.kv_transfer.kv_connector.v1"
# These move one request's blocks, and look nothing up by its prompt.
_NO_TIER = {
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MoRIIOConnector",
    "DecodeBenchConnector",
    "ExampleHiddenStatesConnector",
}
# These key by vLLM's block hashes, which hold the salt.
_BY_BLOCK_HASH = {
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "MooncakeStoreConnector",
    "UMBPStoreConnector",
    "HiSparseConnector",
}
_LOST = {
    "LMCacheConnectorV1": "use LMCacheMPConnector instead",
    "LMCacheConnectorV1Dynamic": "use LMCacheMPConnector instead",
    "HF3FSKVConnector": "use OffloadingConnector or MooncakeStoreConnector instead",
}


def found(config: Any) -> Iterator[Tier]:
    """`--kv-offloading-size` has by now been turned into a connector."""
    if (transfer := config.kv_transfer_config) is not None:
        yield from _of(vars(transfer))


def _of(transfer: Mapping[str, Any]) -> Iterator[Tier]:
    name, module = transfer.get("kv_connector"), transfer.get("kv_connector_module_path")
    title = f"the KV connector {name!a}"
    # Another's module may give any class a known name.
    makers = (f"{_OWN}.", "lmcache.integration.vllm.")
    if module and not str(module).startswith(makers):
        yield Tier(f"{title} of {module!a}", Salt.UNKNOWN)
    elif name == "MultiConnector":
        for inner in (transfer.get("kv_connector_extra_config") or {}).get("connectors") or ():
            yield from _of(inner)
    elif name == "ExampleConnector":
        yield Tier(title, Salt.ADDED)
    elif name in _LOST:
        yield Tier(title, Salt.LOST, _LOST[name])
    elif name == "LMCacheMPConnector":
        if not _lmcache_takes_salt():
            yield Tier(f"{title} with this LMCache", Salt.UNKNOWN, "upgrade LMCache")
    elif name is not None and name not in _NO_TIER | _BY_BLOCK_HASH:
        yield Tier(title, Salt.UNKNOWN)


def _lmcache_takes_salt() -> bool:
    try:
        module = import_module("lmcache.integration.vllm.vllm_multi_process_adapter")
        lookup = module.LMCacheMPSchedulerAdapter.maybe_submit_lookup_request
    except (ImportError, AttributeError):
        return False
    return "cache_salt" in inspect.signature(lookup).parameters


def attach(monitor: Monitor, config: Any, scheduler: Any) -> None:
    tiers = list(found(config))
    warn(monitor, tiers)
    if Check.TIER_SALT in monitor.checks and any(tier.salt is Salt.ADDED for tier in tiers):
        _salt_example_connector(scheduler.requests)


def _salt_example_connector(requests: Mapping[str, Any]) -> None:
    """Its folders are named for a prompt's tokens and media, so the salt joins the media."""

    def lookup(original: Original, connector: Any, request: Any, *args: Any, **kw: Any) -> Any:
        return original(connector, _salted(request, request.cache_salt), *args, **kw)

    def build(original: Original, connector: Any, scheduler_output: Any) -> Any:
        new = [
            _salted(each, requests[each.req_id].cache_salt)
            for each in scheduler_output.scheduled_new_reqs
        ]
        return original(connector, _View(scheduler_output, scheduled_new_reqs=new))

    example = import_module(f"{_OWN}.example_connector").ExampleConnector
    around(example, "get_num_new_matched_tokens", lookup, "request")
    around(example, "update_state_after_alloc", lookup, "request")
    around(example, "build_connector_meta", build, "scheduler_output")


def _salted(request: Any, salt: str | None) -> Any:
    if not salt:
        return request
    digest = hashlib.sha256(f"kvfence storage key 1 {salt!a}".encode()).hexdigest()
    return _View(request, mm_features=[*request.mm_features, SimpleNamespace(identifier=digest)])


class _View:
    """An object with some attributes replaced, for one reader only."""

    def __init__(self, viewed: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _viewed=viewed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)
