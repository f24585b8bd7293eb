"""Starts the guard as an engine starts: refuses what is not covered, tests itself, attaches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from kvfence.guard.checks import ON_PAGES, Check
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.public.declarations import read_declarations
from kvfence.guard.vllm import cores, coverage, hooks, releases, stand_alone, tiers
from kvfence.guard.vllm.scheduler import SchedulerGuard
from kvfence.guard.vllm.seals import Sealer
from kvfence.guard.vllm.sharing import share_public_prefixes
from kvfence.guard.vllm.worker import START


def install(monitor: Monitor) -> None:
    starting: list[Any] = []

    def attempt(action: Callable[[], None]) -> None:
        """As `monitor.hook`, but the start is not a part of any step's time."""
        try:
            if not monitor.broken:
                action()
        except Exception as error:
            monitor.fail(error)

    def create_engine_config(original: Original, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        attempt(partial(_check, monitor, config))  # so as not to load the model first
        attempt(partial(_attach_front, monitor))
        return config

    # The engine's process loads its plugins from inside EngineCore.__init__, too late to wrap that.
    def initialize_kv_caches(original: Original, core: Any, config: Any) -> Any:
        attempt(partial(_check, monitor, config))
        starting[:] = [core]
        attempt(partial(await_scheduler, config))
        return original(core, config)

    def await_scheduler(config: Any) -> None:
        around(config.scheduler_config.get_scheduler_cls(), "__init__", new_scheduler)

    def new_scheduler(original: Original, scheduler: Any, *args: Any, **given: Any) -> None:
        original(scheduler, *args, **given)
        if starting:
            attempt(partial(_start, monitor, starting.pop(), scheduler, given))

    around(EngineArgs, "create_engine_config", create_engine_config)
    around(EngineCore, "_initialize_kv_caches", initialize_kv_caches, "vllm_config")
    require(Scheduler, "__init__", "vllm_config", "kv_cache_config")
    setattr(EngineCore, cores.CALL, lambda _: cores.report(monitor))


def _attach_front(monitor: Monitor) -> None:
    from kvfence.guard.vllm import front  # which the cores and ranks need not import

    front.install(monitor)


def _check(monitor: Monitor, config: Any) -> None:
    monitor.checks = coverage.in_force(config, monitor.settings)
    is_built_on_vllms = issubclass(config.scheduler_config.get_scheduler_cls(), Scheduler)
    coverage.check_modes(config, monitor.settings, is_built_on_vllms)
    if getattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", False):
        raise GuardError("not covered on vLLM: the Rust front end")
    if monitor.settings.public_prefixes:
        read_declarations(monitor.settings.public_prefixes)


def _start(monitor: Monitor, core: Any, scheduler: Any, given: dict[str, Any]) -> None:
    """`given` has the scheduler's arguments, which one of the operator's own need not keep."""
    config, block_size = given["vllm_config"], given["block_size"]
    version = vllm.__version__.partition("+")[0]
    if Check.TAGS in monitor.checks:
        cache = _follow_blocks(monitor, core, scheduler)
    else:
        limit = stand_alone.longest_prompt(config, given["kv_cache_config"], block_size)
        stand_alone.attach(monitor, scheduler, limit)
        cache = {"page_size": block_size}
    tiers.attach(monitor, config, scheduler)
    monitor.activate(
        {
            "engine": "vllm",
            "version": version if version in coverage.TESTED else f"{version}(untested)",
            "role": coverage.role(config),
            **cache,
            "scheduler": "async" if config.scheduler_config.async_scheduling else "sync",
            "public_blocks": share_public_prefixes(monitor, config, block_size),
        }
    )


def _follow_blocks(monitor: Monitor, core: Any, scheduler: Any) -> dict[str, object]:
    """Attach the checks that need tags. Returns what the log is to say of the cache."""
    settings, cache, block_size = monitor.settings, scheduler.kv_cache_config, scheduler.block_size
    try:
        layout = coverage.check_layout(cache)
    except GuardError as error:
        settings.require_covered(monitor.checks, dict.fromkeys(ON_PAGES, str(error)))
        raise
    specs = (spec for group in cache.kv_cache_groups for spec in releases.specs_of(group))
    dtypes = (getattr(spec, "dtype", None) for spec in specs)
    dtype = str(next(filter(None, dtypes), "mixed")).removeprefix("torch.")
    ranks = core.model_executor.collective_rpc(START)
    if None in ranks:
        raise GuardError("the guard did not start on every rank")
    sealer = Sealer(settings.key, f"{layout} {sorted(set(ranks))}")
    sealer.check_itself()
    guard = SchedulerGuard(monitor, scheduler, core.model_executor, sealer)
    hooks.attach(monitor, guard, core, scheduler)
    return {"layout": layout, "dtype": dtype, "page_size": block_size, "ranks": len(ranks)}
