"""A vLLM plugin that fills the gaps in its CPU back end. LAB_SHIMS names those to fill.

It changes how layers compute. The block pool, the scheduler and the transfers stay vLLM's own.
"""

import functools
import os

from . import mamba, parallel

SHIMS = {
    "mamba": mamba.keep_checkpoints,
    "stages": parallel.allocate_stage_inputs,
    "experts": parallel.exchange_uneven_batches,
}


@functools.cache
def install() -> None:
    for name in os.environ["LAB_SHIMS"].split():
        SHIMS[name]()
