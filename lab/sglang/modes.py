"""What a tiny family or a mode of serving adds to an SGLang node's start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lab import tiny
from lab.errors import LabError
from lab.models import Model

SHIMMED_VERSION = "1.0.1"


@dataclass(frozen=True)
class Mode:
    """A way to serve, as the arguments, variables and shims that it takes."""

    flags: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    shims: tuple[str, ...] | None = None
    """From `lab.sglang.cpu`. Unless None, the node also gets that plugin."""
    models: tuple[str, ...] = ()
    """The only models that it can serve, if it cannot serve all."""
    draft: str | None = None
    """The tiny model that drafts for it."""
    prefill_only: bool = False
    """Whether a pair's decode node goes without it."""
    any_release: bool = False
    """Whether its shims also fit the releases before SHIMMED_VERSION."""


AMX = "--attention-backend=intel_amx"
SEEDED = "--load-format=dummy"
CHAIN = (
    AMX,
    "--speculative-num-steps=3",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=4",
)
# Left alone, SGLang wants a NUMA node for each rank.
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
LATENT = ("tiny-glm5", "tiny-glm5-copy", "tiny-mla")

FAMILIES = {
    "tiny-glm5": Mode(
        (SEEDED, AMX, "--dtype=bfloat16"), shims=("seeded_weights", "latent", "sparse_index")
    ),
    "tiny-glm5-copy": Mode(
        (AMX, "--dtype=bfloat16"), shims=("latent", "sparse_index"), any_release=True
    ),
    "tiny-mla": Mode((SEEDED, AMX), shims=("seeded_weights", "latent")),
    "tiny-gpt-oss": Mode((SEEDED, AMX), shims=("seeded_weights",)),
    "tiny-gemma3": Mode((SEEDED, AMX), shims=("seeded_weights",)),
    "tiny-qwen3-next": Mode(
        (SEEDED, "--max-mamba-cache-size=32"), shims=("seeded_weights", "delta_net")
    ),
}

MODES = {
    "mtp": Mode(("--speculative-algorithm=EAGLE", *CHAIN), shims=(), models=LATENT),
    "eagle": Mode(
        ("--speculative-algorithm=EAGLE", "--speculative-draft-load-format=dummy", *CHAIN),
        shims=("seeded_weights",),
        models=("tiny-llama",),
        draft="tiny-llama-eagle",
    ),
    "standalone": Mode(
        ("--speculative-algorithm=STANDALONE", *CHAIN),
        shims=(),
        models=("tiny-llama",),
        draft="tiny-llama",
    ),
    "ngram": Mode(
        (
            AMX,
            "--speculative-algorithm=NGRAM",
            "--speculative-num-draft-tokens=4",
            "--speculative-ngram-max-bfs-breadth=1",
        ),
        shims=(),
    ),
    "amx": Mode((AMX,), shims=()),
    "hicache": Mode(
        (
            "--enable-hierarchical-cache",
            "--hicache-ratio=4",
            "--hicache-io-backend=direct",
            "--hicache-mem-layout=layer_first",
        ),
        shims=("hicache",),
        any_release=True,
        prefill_only=True,
    ),
    "nixl": Mode(
        ("--disaggregation-transfer-backend=nixl",),
        {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"},
        shims=("nixl",),
    ),
    "tp2": Mode(("--tp-size=2",), TWO_RANKS),
    "dp2": Mode(("--tp-size=2", "--attn-dp-size=2"), TWO_RANKS, shims=(), models=LATENT),
    "pp2": Mode(("--pp-size=2",), TWO_RANKS, shims=()),
    "cp2": Mode(
        ("--tp-size=2", "--attn-cp-size=2", "--enable-prefill-cp", "--cp-strategy=zigzag"),
        TWO_RANKS,
        shims=("context_parallel",),
        models=("tiny-llama",),
        prefill_only=True,
    ),
    "tokenizers2": Mode(
        ("--tokenizer-worker-num=2",),
        # A worker cannot answer its parent while it imports.
        {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"},
    ),
}


def select(version: str, model: Model, names: Sequence[str]) -> list[Mode]:
    """What `model` needs, then the modes of those names."""
    if isinstance(names, str):
        raise LabError(f"modes must be a sequence of names, such as [{names!r}]")
    chosen = {model.name: FAMILIES[model.name]} if model.name in FAMILIES else {}
    for name in names:
        if name not in MODES:
            raise LabError(f"unknown mode {name!r}: choose {', '.join(MODES)}")
        chosen[name] = MODES[name]
    for name, mode in chosen.items():
        if mode.shims is not None and not mode.any_release and version != SHIMMED_VERSION:
            raise LabError(f"the lab runs {name} only on SGLang {SHIMMED_VERSION}")
        if mode.models and model.name not in mode.models:
            raise LabError(f"the mode {name} needs the model {' or '.join(mode.models)}")
    return list(chosen.values())


def arguments(modes: Sequence[Mode]) -> list[str]:
    """Each once. A later one overrides an earlier one of the same name."""
    drafts = [tiny.build(mode.draft) for mode in modes if mode.draft]
    return [
        *dict.fromkeys(flag for mode in modes for flag in mode.flags),
        *(f"--speculative-draft-model-path={folder}" for folder in drafts),
    ]
