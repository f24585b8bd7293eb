"""Real vLLM on a CPU: one node, or a NIXL prefill/decode pair behind vllm-router."""

from lab.vllm.installer import install, install_with_extras
from lab.vllm.layouts import pair, single
from lab.vllm.recipe import VERSIONS

__all__ = ["VERSIONS", "install", "install_with_extras", "pair", "single"]
