"""Requests from a program that embeds `sglang.Engine`, as Dynamo does, with no HTTP server.

Such a program sends its health checks and warm-up the way it sends a caller's request, and may
pass on a caller's transfer fields. So they are known only by their shape, and a caller who copies
the shape must gain nothing.
"""

import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_disagg

from kvfence.guard.health import Health
from kvfence.guard.monitor import Monitor
from kvfence.guard.sglang.salts import own_salt

_SMALL = 8  # tokens or characters of prompt, and tokens of reply
_ROUTING = ("rid", "bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank")
_TOKEN = 0  # as in SGLang's own health check

Generate = Callable[[Any], AsyncIterator[dict[str, Any]]]


class Embedded:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._salt = own_salt(monitor.settings)
        self._health = Health()

    def generate(self, generate: Generate, obj: Any) -> AsyncIterator[dict[str, Any]]:
        paired = get_disagg().disaggregation_mode in ("prefill", "decode")
        if paired:
            is_probe = _is_small(obj, _SMALL) and obj.bootstrap_host == FAKE_BOOTSTRAP_HOST
        else:
            is_probe = _is_small(obj, 1) and not obj.cache_salt
        if self._monitor.enforcing and (why := self._health.unfit(asked=is_probe)):
            return refusal(why)
        if is_probe and paired:
            return self._probe(generate, obj)
        if is_probe and self._monitor.settings.require_salt:
            obj.cache_salt = secrets.token_hex(16)  # so it shares a cache with nobody
        return generate(obj)

    async def _probe(self, generate: Generate, obj: Any) -> AsyncIterator[dict[str, Any]]:
        """Run the guard's own request in its place, and say only whether that was answered.

        A fake transfer writes nothing, so the engine's reply may come from another's old data.
        """
        own = GenerateReqInput(
            input_ids=[_TOKEN] * len(obj.input_ids or obj.text),
            sampling_params={"max_new_tokens": 1, "temperature": 0.0},
            cache_salt=self._salt,
            log_metrics=False,
            **{name: getattr(obj, name) for name in _ROUTING},
        )
        async for reply in generate(own):
            about = {name: reply["meta_info"][name] for name in ("id", "prompt_tokens")}
            about |= {"completion_tokens": 1, "cached_tokens": 0}
            finish = reply["meta_info"]["finish_reason"]
            if finish["type"] != "abort":  # why it stopped would tell of the token
                finish = {"type": "length", "length": 1}
            yield {
                "text": "",
                "output_ids": [_TOKEN],
                "meta_info": about | {"finish_reason": finish},
            }


def _is_small(obj: Any, most_new_tokens: int) -> bool:
    if not isinstance(obj, GenerateReqInput) or not isinstance(obj.sampling_params, dict):
        return False
    prompt, new = obj.input_ids or obj.text or "", obj.sampling_params.get("max_new_tokens")
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and type(prompt[0]) is int)
    return is_one and 0 < len(prompt) <= _SMALL and type(new) is int and new <= most_new_tokens


async def refusal(message: str) -> AsyncIterator[dict[str, Any]]:
    """In place of the stream of replies. Every HTTP route turns its ValueError into a 400."""
    raise ValueError(message)
    yield
