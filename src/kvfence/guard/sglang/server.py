"""SGLang's front process: adds the guard's middleware, and marks the engine's own requests."""

import hmac
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.managers import tokenizer_manager, utils
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_disagg

from kvfence.guard.errors import Reason
from kvfence.guard.middleware import GuardMiddleware
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang import public_chats, salt_header
from kvfence.guard.sglang.embedded import Embedded, refusal
from kvfence.guard.sglang.salts import own_salt

_HEADER = "x-kvfence-own"
_REFUSALS = tuple(reason.message for reason in Reason)


def install(monitor: Monitor) -> None:
    app, mode = require(http_server, "app"), monitor.settings.mode
    if app.middleware_stack is None:
        app.add_middleware(GuardMiddleware, mode=mode)
    else:  # a tokenizer worker loads its plugins as its app starts
        app.middleware_stack = GuardMiddleware(app.middleware_stack, mode)
    marker = _InternalRequests(monitor)
    around(TokenizerManager, "generate_request", marker.generate, "obj", "request")
    if monitor.settings.salt_header:  # it runs first, so the engine's own requests keep their salt
        around(TokenizerManager, "generate_request", salt_header.generate, "obj", "request")
        logger = require(tokenizer_manager, "RequestLogger")
        around(logger, "_compute_metadata", salt_header.log_settings)
    around(TokenizerManager, "_handle_abort_finish_reason", _abort_reply, "out", "state")
    checks_length = hasattr(tokenizer_manager, "get_input_length_error")
    if checks_length and monitor.enforcing and monitor.settings.admission:
        around(tokenizer_manager, "get_input_length_error", _length_error)
        around(TokenizerManager, "_validate_one_request", _validate, "obj", "input_ids")
    if monitor.settings.public_prefixes:
        public_chats.install(monitor, http_server)
    around(http_server, "execute_warmups", marker.custom_warm_ups)
    around(http_server, "_send_disaggregation_warmup_requests", marker.pair_warm_up, "url")
    http_server.requests = _Requests(require(http_server, "requests"), marker)


class _InternalRequests:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._salt = own_salt(monitor.settings)
        self._health = require(http_server, "health_generate")
        self._health_prefix = require(utils, "HEALTH_CHECK_RID_PREFIX")
        self._before_serving = False
        self._embedded = Embedded(monitor)

    def headers(self, given: dict[str, str] | None) -> dict[str, str]:
        return {**(given or {}), _HEADER: self._salt}

    def generate(self, original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
        rids = obj.rid if isinstance(obj.rid, list) else [obj.rid]
        if self._is_own(request):
            if hasattr(obj, "cache_salt"):
                obj.cache_salt = self._salt
        # A busy scheduler drops such a request unanswered, which would strand its other half.
        elif any(str(rid).startswith(self._health_prefix) for rid in rids):
            reason = Reason.TRANSFER_FIELDS
            if self._monitor.refuses(str(rids[0]), reason):
                return refusal(reason.message)
        elif request is None and http_server.get_global_state() is None:
            return self._embedded.generate(lambda each: original(manager, each, None), obj)
        return original(manager, obj, request)

    def pair_warm_up(self, original: Original, url: str, headers: Any, **others: Any) -> Any:
        return original(url, self.headers(headers), **others)

    async def custom_warm_ups(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Those of `--warmups`, which end before the server takes a request."""
        self._before_serving = True
        try:
            return await original(*args, **kwargs)
        finally:
            self._before_serving = False

    def _is_own(self, request: Any) -> bool:
        if request is None:
            return self._before_serving
        if getattr(request, "scope", {}).get("endpoint") is self._health:
            return True
        shown = getattr(request, "headers", {}).get(_HEADER, "")
        return hmac.compare_digest(ascii(shown), ascii(self._salt))


def _length_error(original: Original, *args: Any, **kwargs: Any) -> Any:
    """From 1.0 on this process applies the pool's limit, but only a scheduler can tell its peer."""
    paired = get_disagg().disaggregation_mode in ("prefill", "decode")
    return None if paired else original(*args, **kwargs)


def _validate(original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """From 1.0 on prefill refuses a reply that its own pool could not hold, and decode waits.

    Prefill writes one token, so only the context bounds the reply, as it does on decode.
    """
    by_pool = manager.max_req_len
    if get_disagg().disaggregation_mode == "prefill":
        manager.max_req_len = manager.model_config.context_len
    try:
        return original(manager, *args, **kwargs)
    finally:
        manager.max_req_len = by_pool


def _abort_reply(original: Original, manager: Any, out: Any, state: Any, is_stream: bool) -> Any:
    """A stream that is refused before its first token can still be given the status 400."""
    reason = out["meta_info"]["finish_reason"]
    unbegun = not out["meta_info"].get("completion_tokens") and reason.get("message") in _REFUSALS
    return original(manager, out, state, is_stream and not unbegun)


class _Requests:
    """The `requests` module as the HTTP server sees it, which posts only to itself."""

    def __init__(self, module: Any, marker: _InternalRequests) -> None:
        self._module, self._marker = module, marker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def post(self, url: str, headers: dict[str, str] | None = None, **others: Any) -> Any:
        return self._module.post(url, headers=self._marker.headers(headers), **others)
