"""Which of vLLM's modes the guard covers. It refuses the others at start."""

from typing import Any

from kvfence.guard.checks import ON_PAGES, ON_TRANSFERS, Check
from kvfence.guard.errors import GuardError
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.tiers import uncovered as by_tiers
from kvfence.guard.vllm import releases, tiers
from kvfence.guard.vllm.groups import KINDS

TESTED = ("0.31.0", "0.33.0", "0.36.0")
_CONNECTORS = ("NixlConnector", "NixlPullConnector")
# These drafters keep no KV, or keep it in the request's own blocks.
_SPECULATION = "ngram ngram_gpu suffix draft_model eagle eagle3 mtp dflash dspark"
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}


def in_force(config: Any, settings: Settings) -> frozenset[Check]:
    """The checks asked for that apply to this node."""
    checks = settings.wanted
    if config.kv_transfer_config is None:
        checks -= ON_TRANSFERS
    return checks if settings.mode is Mode.ENFORCE else checks - {Check.WIPE, Check.TIER_SALT}


def check_modes(config: Any, settings: Settings, known_scheduler: bool = True) -> None:
    checks, uncovered = in_force(config, settings), dict[str, str]()
    modes = _modes(config) | {"a scheduler that is not built on its own": not known_scheduler}
    if found := [name for name, is_on in modes.items() if is_on]:
        uncovered = dict.fromkeys(ON_PAGES, f"not covered on vLLM: {', '.join(found)}")
    uncovered[Check.PREFILL_HOSTS] = (
        "KVFENCE_GUARD_PREFILL_HOSTS is for SGLang only: here seals bind the host"
    )
    uncovered[Check.SALT_HEADER] = "salt_header is for SGLang only: vllm-router keeps the salt"
    if config.kv_transfer_config is not None and Check.SEALS not in checks:
        uncovered.setdefault(Check.TAGS, "on a vLLM pair, tags need seals and quarantine")
    settings.require_covered(checks, by_tiers(tiers.found(config)) | uncovered)
    if Check.SEALS in checks and not settings.key:
        raise GuardError("a prefill or decode node needs KVFENCE_GUARD_KEY, the same on all")


def _modes(config: Any) -> dict[str, object]:
    """Those in which the guard cannot follow the blocks, each with whether it is on."""
    parallel, model = config.parallel_config, config.model_config
    method = config.speculative_config and config.speculative_config.method
    modes = {
        f"speculation by {method!a}": method not in (None, *_SPECULATION.split()),
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "fault tolerance": parallel.enable_fault_tolerance,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "an executor other than uni, mp or ray": parallel.distributed_executor_backend
        not in ("uni", "mp", "ray"),
        "KV offloading": config.cache_config.kv_offloading_size is not None,
        "recurrent state in every block": config.cache_config.mamba_cache_mode == "all",
        "an encoder cache connector": config.ec_transfer_config is not None,
        "an encoder-decoder or diffusion model": model.is_encoder_decoder or model.is_diffusion,
    }
    if (transfer := config.kv_transfer_config) is None:
        return modes
    return modes | {
        "pipeline stages on a pair": parallel.pipeline_parallel_size > 1,
        f"the KV connector {transfer.kv_connector!a}": transfer.kv_connector not in _CONNECTORS
        or transfer.kv_connector_module_path,
        "bidirectional KV transfer": transfer.get_from_extra_config("bidirectional_kv_xfer", False),
        "vLLM's own KV checksums": getattr(transfer, "enable_kv_checksum", False),
        "permuting KV blocks on receipt": transfer.enable_permute_local_kv,
    }


def check_layout(cache: Any) -> str:
    """The layout's name, given the scheduler's `KVCacheConfig`."""
    groups = cache.kv_cache_groups
    names = [releases.spec_name(group) for group in groups]
    if unknown := sorted(set(names) - KINDS.keys()) if names else ["no KV cache"]:
        raise GuardError(f"this cache layout is not covered: {', '.join(unknown)}")
    _refuse(
        {
            "a KV cache in host memory": any(each.host_resident for each in groups),
            "a cache group that is never sent": not all(each.enable_kv_transfer for each in groups),
            "replaying a cached prefix": any(map(releases.replays_prefix, groups)),
        }
    )
    return "+".join(sorted({KINDS[name] for name in names}))


def role(config: Any) -> str:
    transfer = config.kv_transfer_config
    return "single" if transfer is None else _ROLES[transfer.kv_role]


def _refuse(modes: dict[str, object]) -> None:
    if found := [name for name, is_on in modes.items() if is_on]:
        raise GuardError(f"not covered on vLLM: {', '.join(found)}")
