"""Which checks the guard can give in each of SGLang's modes. It refuses to start without them."""

import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import sglang

from kvfence.guard.checks import ON_PAGES, ON_TRANSFERS, Check
from kvfence.guard.errors import GuardError
from kvfence.guard.settings import PREFIX, Mode, Settings
from kvfence.guard.sglang import tiers
from kvfence.guard.tiers import uncovered

TESTED = ("0.5.19", "0.5.23", "1.0.1")

_ALL = frozenset(Check)
_OFF, _ONE = (None, False, 0), (None, 1)
# A server argument, the values that are covered, and the checks that any other value stops.
# A release may lack the argument.
_ARGUMENTS: dict[str, tuple[tuple[object, ...], frozenset[Check]]] = {
    # These front ends bypass the hooks that tell a health check from a caller's request.
    "grpc_mode": (_OFF, _ALL),
    "smg_grpc_mode": (_OFF, _ALL),
    "grpc_port": (_OFF, _ALL),
    "enable_pd_role_switch": (_OFF, _ALL),
    "enable_prefill_cp": (_OFF, ON_PAGES),
    "dcp_size": (_ONE, ON_PAGES),
    "attn_cp_size": (_ONE, ON_PAGES),
    "dllm_algorithm": (_OFF, ON_PAGES),
    "enable_pdmux": (_OFF, ON_PAGES),
    "elastic_ep_backend": (_OFF, ON_PAGES),
    "enable_kv_cache_sharding": (_OFF, ON_PAGES),
    "enable_unified_memory": (_OFF, ON_PAGES),
    "enable_memory_saver": (_OFF, ON_PAGES),
    "enable_hisparse": (_OFF, ON_PAGES),
    "enable_lmcache": (_OFF, ON_PAGES),
    "enable_flexkv": (_OFF, ON_PAGES),
    "enable_unified_cache_external_linker": (_OFF, ON_PAGES),
    "radix_cache_backend": (_OFF, ON_PAGES),
    "enable_streaming_session": (_OFF, ON_PAGES),
    "disaggregation_decode_enable_offload_kvcache": (_OFF, ON_PAGES),
    "disaggregation_decode_host_receive_threshold": (_ONE, ON_PAGES),
    "disaggregation_decode_allocation_policy": ((None, "early"), ON_PAGES),
}
_VARIABLES = {"SGLANG_RUST_SERVER": _ALL}
_SINCE_1_0: dict[str, tuple[tuple[object, ...], frozenset[Check]]] = {
    "tokenizer_worker_num": (_ONE, _ALL),
    "pp_size": (_ONE, ON_PAGES),
    "enable_hierarchical_cache": (_OFF, ON_PAGES),
}


def resolved(server_args: Any) -> Any:
    """The arguments that the engine acts on. Its own record keeps them as they were typed."""
    return SimpleNamespace(**server_args.resolved_dict())


def role(arguments: Any) -> str:
    mode: str = arguments.disaggregation_mode
    return mode if mode in ("prefill", "decode") else "single"


def in_force(arguments: Any, settings: Settings) -> frozenset[Check]:
    """The checks asked for that apply to this node, so that one setting serves a whole fleet."""
    checks = settings.wanted - {
        "single": {*ON_TRANSFERS, Check.PREFILL_HOSTS},
        "prefill": {Check.SWEEP, Check.STRICT, Check.PREFILL_HOSTS},
        "decode": set(),
    }[role(arguments)]  # fmt: skip
    if settings.mode is Mode.ENFORCE:
        return checks
    return checks - {Check.QUARANTINE, Check.WIPE, Check.TIER_SALT}


def check_settings(arguments: Any, settings: Settings) -> None:
    # With no key, a half could not tell the other of a refusal, and that one would wait in silence.
    signs = role(arguments) != "single" and settings.wanted & {Check.ADMISSION, Check.SEALS}
    if (signs or arguments.nnodes > 1) and not settings.key:
        raise GuardError(f"nodes that work together need the same {PREFIX}_KEY")


def by_arguments(arguments: Any) -> dict[str, str]:
    """Each check that the arguments and the engine's variables stop, with why."""
    causes = [
        (f"--{name.replace('_', '-')} is not covered with this value", stopped)
        for name, (covered, stopped) in _ARGUMENTS.items()
        if getattr(arguments, name, None) not in covered
    ]
    causes += [
        (f"{name} is not covered", stopped)
        for name, stopped in _VARIABLES.items()
        if os.environ.get(name, "").lower() in ("1", "true", "yes", "y")
    ]
    causes += [
        (f"--{name.replace('_', '-')} is covered only from SGLang 1.0 on", stopped)
        for name, (covered, stopped) in _SINCE_1_0.items()
        if getattr(arguments, name, None) not in covered and sglang.__version__.startswith("0.")
    ]
    by_tiers = uncovered(tiers.found(arguments))
    return merged([*(dict.fromkeys(stopped, why) for why, stopped in causes), by_tiers])


def by_scheduler(arguments: Any, scheduler: Any, checks: frozenset[Check]) -> dict[str, str]:
    """Each check that the model, its pools or the transport stop, with why."""
    found: list[dict[Any, str]] = []
    if not scheduler.is_generation:
        why = "a salt cannot be required of an embedding server's requests"
        found.append({Check.REQUIRE_SALT: why})
        found.append({Check.SALT_HEADER: "an embedding server's requests cannot carry a salt"})
    if Check.TAGS in checks:
        if scheduler.model_config.is_encoder_decoder:
            found.append(dict.fromkeys(ON_PAGES, "an encoder-decoder model is not covered"))
        from kvfence.guard.sglang import pools

        found.append(pools.uncovered(scheduler))
    if Check.SEALS in checks:
        from kvfence.guard.sglang import transports

        found.append(transports.uncovered(arguments, scheduler))
    return merged(found)


def merged(findings: Iterable[dict[Any, str]]) -> dict[str, str]:
    causes: dict[str, dict[str, None]] = {}
    for finding in findings:
        for check, why in finding.items():
            causes.setdefault(check, {})[why] = None
    return {check: ", and ".join(whys) for check, whys in causes.items()}
