"""An SGLang plugin that lets today's families and modes run on a CPU.

It changes how layers compute and how memory is registered. The pools, allocators, caches and
transfers stay the engine's own. LAB_SHIMS names what a model or a mode needs beyond the basics.
"""

import os

from . import layers, platform, weights

SHIMS = {
    "context_parallel": layers.attend_across_ranks,
    "delta_net": layers.gate_norm_in_torch,
    "hicache": platform.leave_host_memory_unpinned,
    "latent": layers.use_plain_rope,
    "nixl": platform.register_kv_as_host_memory,
    "seeded_weights": weights.seed_dummy_weights,
    "sparse_index": layers.fill_sparse_index,
}


def install() -> None:
    platform.keep_amx_backend()
    platform.interpret_triton()
    for name in os.environ["LAB_SHIMS"].split():
        SHIMS[name]()
