"""The guard's hooks in vLLM's API server."""

from typing import Any

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.launchers.api_server import entry
from vllm.v1.engine.output_processor import RequestOutputCollector

from kvfence.guard import counters
from kvfence.guard.errors import Reason
from kvfence.guard.middleware import GuardMiddleware
from kvfence.guard.monitor import EXIT_STATUS, RESTART_STATUS, Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.vllm import refusals
from kvfence.guard.vllm.refusals import RefusalStatus, current
from kvfence.guard.vllm.seals import scope_of

_MESSAGES = frozenset(reason.message for reason in Reason)


def install(monitor: Monitor) -> None:
    def add_middleware(original: Original, args: Any, app: Any, tasks: Any) -> None:
        refusals.over_http = True
        if monitor.enforcing:
            app.add_middleware(RefusalStatus)
        original(args, app, tasks)
        app.add_middleware(GuardMiddleware, mode=monitor.settings.mode)

    around(launcher, "init_entrypoints_middleware", add_middleware, "args", "app")
    if monitor.settings.public_prefixes:
        from kvfence.guard.vllm import public_chats

        public_chats.install(monitor)
    if monitor.enforcing:
        around(entry, "run_server_worker", _exit_as_the_engine_did)
        around(RequestOutputCollector, "__init__", _note_first_output)
        around(
            GenerateBaseServing,
            "_with_kv_transfer_rejection_cleanup",
            _note_scope,
            *("awaitable", "request"),
        )


async def _exit_as_the_engine_did(original: Original, *args: Any, **kw: Any) -> None:
    """vLLM's server ends with status 0 once its engine has died, so might not be restarted."""
    await original(*args, **kw)
    figures = counters.totals()
    if figures["failed"] or figures["draining"]:
        raise SystemExit(EXIT_STATUS if figures["failed"] else RESTART_STATUS)


def _note_first_output(original: Original, collector: Any, *args: Any, **kw: Any) -> None:
    original(collector, *args, **kw)
    if (state := current.get()) is None:
        return
    state.submitted = True

    def put(output: object) -> None:
        del collector.put  # later outputs go straight to the class's method
        state.answered = True
        if isinstance(output, Exception) and str(output) in _MESSAGES:
            state.refusal = str(output)
        collector.put(output)

    collector.put = put


def _note_scope(
    original: Original, serving: Any, awaitable: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    if state := current.get():
        state.scope = scope_of(getattr(request, "cache_salt", None))
    return original(serving, awaitable, request, *args, **kw)
