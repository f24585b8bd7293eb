"""The engines and layouts that the command line offers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from lab import dynamo, envoy, litellm, llamacpp, lmcache, sglang, smg, vllm
from lab.deployment import Deployment
from lab.errors import LabError

Layout = Callable[..., AbstractContextManager[Deployment]]


@dataclass(frozen=True)
class Engine:
    title: str
    versions: Sequence[str]
    """If there are any, `install` and each layout take one as their first argument."""
    install: Callable[..., Path]
    layouts: Sequence[Layout]


ENGINES = {
    "sglang": Engine(
        "SGLang",
        sglang.VERSIONS,
        sglang.install_with_extras,
        (sglang.single, sglang.routed, sglang.pair),
    ),
    "vllm": Engine("vLLM", vllm.VERSIONS, vllm.install_with_extras, (vllm.single, vllm.pair)),
    "llamacpp": Engine("llama.cpp", (), llamacpp.install, (llamacpp.single,)),
    "dynamo": Engine("Dynamo", (), dynamo.install, (dynamo.single, dynamo.pair)),
    "litellm": Engine("LiteLLM", (), litellm.install, ()),  # a proxy, started only from Python
    "lmcache": Engine("LMCache", (), lmcache.install, ()),  # a tier for vLLM, likewise
    "smg": Engine("smg", (), smg.install, ()),  # a router for SGLang, likewise
    "envoy": Engine("Envoy", (), envoy.install, ()),  # a proxy, which its recipe starts
}


def releases(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Read `sglang 0.5.19 0.5.23 llamacpp` as a (name, version) or a (name,) for each install."""
    found: list[tuple[str, ...]] = []
    left = list(words)
    while left:
        name = left.pop(0)
        if name not in ENGINES:
            raise LabError(f"invalid choice {name!r}: the lab has {choices()}")
        known, versions = ENGINES[name].versions, []
        while left and left[0] in known:
            versions.append(left.pop(0))
        if known and not versions and (not left or left[0] in ENGINES):
            raise LabError(f"{name} needs a version: {' or '.join(known)}")
        found += [(name, version) for version in versions] if known else [(name,)]
    return found


def choices() -> str:
    return ", ".join(" ".join([name, *engine.versions]) for name, engine in ENGINES.items())
