"""The hooks that LiteLLM's proxy calls for each request."""

from typing import Any

import litellm
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy import proxy_server
from litellm.proxy._types import ProxyException

from kvfence.gateway.refusal import Refusal
from kvfence.litellm.binding import ROUTES, bind_call, is_bound, tenant_of

_PASS_THE_SALT = ("openai", "text-completion-openai", "hosted_vllm")


class Callback(CustomLogger):  # type: ignore[misc]
    """Binds each call to its key's tenant: by a salt if there is a secret, or else by a header."""

    def __init__(self, secret: bytes | None) -> None:
        super().__init__()
        self._secret = secret

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: object, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        """Runs before a deployment is chosen, so a refusal cools none down."""
        # With such mappings, LiteLLM overwrites the key's user with a header of the caller's.
        mapped = proxy_server.general_settings.get("user_header_mappings")
        user = None if mapped else user_api_key_dict.user_id
        try:
            tenant = tenant_of(user_api_key_dict.team_id, user)
            bound = bind_call(data, call_type, tenant, self._secret, _cache_namespace())
        except Refusal as refusal:
            raise ProxyException(
                refusal.message, refusal.code, refusal.param, refusal.status
            ) from None
        # In place, since not every route uses what a hook returns.
        data.clear()
        data.update(bound)
        return data

    async def async_pre_call_deployment_hook(
        self, kwargs: dict[str, Any], call_type: object
    ) -> None:
        """Stop a caller's request that went round the first hook, or would lose its salt."""
        # A pass-through route skips the first hook, and does not say that it has a caller.
        if "proxy_server_request" not in kwargs and getattr(call_type, "value", "") in ROUTES:
            return  # LiteLLM's own call, such as a health check
        salted = self._secret is not None
        if not is_bound(kwargs, salted=salted) or (salted and not _passes_salt(kwargs)):
            # A 400 is not retried, and cools no deployment down.
            message = "This request cannot be kept to one tenant on this route and model."
            raise litellm.BadRequestError(message, kwargs.get("model"), "kvfence")


def _cache_namespace() -> str:
    if litellm.cache is None:
        return ""
    if "semantic" in str(litellm.cache.type).lower():
        raise Refusal(503, "semantic_cache", "A semantic cache cannot be kept to one tenant.")
    return litellm.cache.namespace or ""


def _passes_salt(kwargs: dict[str, Any]) -> bool:
    provider = kwargs.get("custom_llm_provider") or str(kwargs.get("model")).partition("/")[0]
    # A deployment that lists this endpoint gets messages as they came, without `extra_body`.
    native = "/v1/messages" in ((kwargs.get("model_info") or {}).get("supported_endpoints") or ())
    return provider in _PASS_THE_SALT and not native and not _drops_salt(kwargs)


def _drops_salt(kwargs: dict[str, Any]) -> bool:
    dropped = kwargs.get("additional_drop_params") or ()
    return any(name.startswith(("extra_body", "cache_salt")) for name in dropped)
