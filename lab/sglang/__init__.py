"""Real SGLang on a CPU: one node alone, or a node or a prefill/decode pair behind sglang-router."""

from lab.sglang.installer import install, install_with_extras
from lab.sglang.layouts import pair, routed, single
from lab.sglang.modes import MODES
from lab.sglang.recipe import VERSIONS

__all__ = ["MODES", "VERSIONS", "install", "install_with_extras", "pair", "routed", "single"]
