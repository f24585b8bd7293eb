"""The guard's hooks in the process that has `AsyncLLM`: an API server, or a program like Dynamo."""

import functools
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.vllm import refusals, releases
from kvfence.guard.vllm.cores import Cores
from kvfence.guard.vllm.seals import SCOPE_FIELD, scope_of

_HEALTH_CHECK_TOKENS = 8


@functools.cache
def install(monitor: Monitor) -> None:
    def run_output_handler(original: Original, llm: Any) -> None:
        original(llm)
        if llm.vllm_config.parallel_config.data_parallel_size > 1 and not _cores(llm):
            llm.kvfence_cores = monitor.hook(Cores)(monitor, llm.engine_core)

    async def add_request(
        original: Original, llm: Any, request_id: str, prompt: Any, params: Any, *a: Any, **kw: Any
    ) -> Any:
        llm._run_output_handler()
        if cores := _cores(llm):
            await cores.checked.wait()
        try:
            return await original(llm, request_id, prompt, params, *a, **kw)
        except Exception:
            if monitor.enforcing and Check.SEALS in monitor.checks and not refusals.over_http:
                with suppress(Exception):  # vLLM's lease frees the blocks in any case
                    await _release(llm, request_id, prompt, params, kw.get("data_parallel_rank"))
            raise

    def submit(original: Original, llm: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not refusals.over_http and _is_health_check(request):
            request.cache_salt = secrets.token_hex(16)
        return original(llm, request, *args, **kwargs)

    around(AsyncLLM, "_run_output_handler", run_output_handler)
    around(AsyncLLM, "add_request", add_request, "request_id", "prompt", "params")
    if Check.REQUIRE_SALT in monitor.checks:
        around(AsyncLLM, "_add_request", submit, "request")
    if monitor.enforcing:
        names = ("request_id", "kv_transfer_params")
        around(AsyncLLM, "notify_kv_transfer_request_rejected", _notify_prefill, *names)
        releases.raise_refusals()


def _cores(llm: Any) -> Cores | None:
    return getattr(llm, "kvfence_cores", None)


def _is_health_check(request: Any) -> bool:
    """Only its shape tells one. A caller who copies that shares no cache, and gets one token."""
    sampling = request.sampling_params
    return (
        not (request.cache_salt or request.mm_features or request.resumable)
        and request.prompt_embeds is None
        and len(request.prompt_token_ids) <= _HEALTH_CHECK_TOKENS
        and sampling is not None
        and sampling.max_tokens == 1
        and not _transfer_fields(sampling)
    )


def _transfer_fields(params: Any) -> Any:
    return (getattr(params, "extra_args", None) or {}).get("kv_transfer_params")


async def _release(llm: Any, request_id: str, prompt: Any, params: Any, rank: int | None) -> None:
    """Have prefill free the blocks of a request that was rejected, as vLLM's own server does."""
    fields = _transfer_fields(params)
    if not fields or not fields.get("do_remote_prefill") or not llm.vllm_config.kv_transfer_config:
        return
    salt = (
        prompt.get("cache_salt")
        if isinstance(prompt, Mapping)
        else getattr(prompt, "cache_salt", None)
    )
    token = refusals.current.set(refusals.RequestState(scope_of(salt)))
    try:
        await llm.notify_kv_transfer_request_rejected(request_id, fields, data_parallel_rank=rank)
    finally:
        refusals.current.reset(token)


async def _notify_prefill(
    original: Original, llm: Any, request_id: str, kv_transfer_params: Any, **kwargs: Any
) -> None:
    """After any error, vLLM has prefill free the blocks that the caller named, whoever's they are.

    The scheduler has seen to a request that reached it. For one that did not, it needs the scope.
    A notice whose request is unknown counts as that of a request with no salt.
    """
    state = refusals.current.get() or refusals.RequestState(scope_of(None))
    if not state.submitted:
        await original(llm, request_id, {**kv_transfer_params, SCOPE_FIELD: state.scope}, **kwargs)
