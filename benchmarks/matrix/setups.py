"""The engines of the matrix. Each is a prefill and decode pair behind its own router."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from lab import sglang, vllm
from lab.deployment import Deployment


@dataclass(frozen=True)
class Setup:
    title: str
    start: Callable[..., AbstractContextManager[Deployment]]


def _sglang(version: str) -> Setup:
    start = partial(sglang.pair, version, context=2048, prefill_pool=512, decode_pool=2048)
    return Setup(f"SGLang {version}", start)


SETUPS = {
    # vLLM does not start with a pool below its context, so it has no such mismatch to show.
    # The lab's other releases of it each take minutes to build, and `make matrix` installs none.
    "vllm-0.33.0": Setup("vLLM 0.33.0", partial(vllm.pair, "0.33.0", context=512)),
    **{f"sglang-{version}": _sglang(version) for version in sglang.VERSIONS},
}
