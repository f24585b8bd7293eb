"""The engines of the matrix. Each is a prefill and decode pair behind its own router."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from lab import sglang, vllm
from lab.deployment import Deployment

LLAMA, GLM5 = "tiny-llama-copy", "tiny-glm5-copy"


@dataclass(frozen=True)
class Setup:
    title: str
    start: Callable[..., AbstractContextManager[Deployment]]
    guard: Mapping[str, int]
    """The guard's settings, as `lab.plugins.environment` takes them."""
    sharing_context: int


def _sglang(version: str, title: str, model: str, *modes: str) -> Setup:
    # A hit on a short prompt saves the small Llama too little time for the audit to judge.
    pool, sharing = (1536, 832) if model == LLAMA else (1024, 384)
    pair = partial(sglang.pair, context=2048, prefill_pool=pool, decode_pool=4096)
    start = partial(pair, version, model=model, modes=modes)
    # Its router loses a chat's salt, and forwards the gateway's header.
    guard = {"require_salt": 1, "salt_header": 1}
    return Setup(f"SGLang {version}, {title}", start, guard, sharing)


SETUPS = {
    "glm5-0.5.19": _sglang("0.5.19", "GLM-5", GLM5),
    "glm5-1.0.1": _sglang("1.0.1", "GLM-5 with MTP and HiCache", GLM5, "mtp", "hicache"),
    **{f"sglang-{version}": _sglang(version, "Llama", LLAMA) for version in sglang.VERSIONS},
    # vLLM does not start with a pool below its context, so it has no such mismatch to show.
    # The lab's other releases of it each take minutes to build, and `make matrix` installs none.
    "vllm-0.33.0": Setup(
        "vLLM 0.33.0, Llama",
        partial(vllm.pair, "0.33.0", model=LLAMA, context=2048),
        {"require_salt": 1},
        2048,
    ),
}
