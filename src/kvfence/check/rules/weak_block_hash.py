"""vLLM finds a cached block by its hash alone, so a collision crosses salts."""

from collections.abc import Iterator
from dataclasses import replace

from kvfence.check.facts import Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.caches import any_cache
from kvfence.check.rules.nodes import engines
from kvfence.check.rules.rule import Result, Rule
from kvfence.check.rules.settings import setting
from kvfence.findings import Severity, Verdict

_SAFE, _WEAK = ("sha256", "sha256_cbor"), ("xxhash", "xxhash_cbor", "builtin", "sha256_cbor_64bit")
_FIX = "Set --prefix-caching-hash-algo sha256."


def check(inventory: Inventory) -> Iterator[Result]:
    for node in engines(inventory, Program.VLLM):
        algorithm, cache = setting(node, "prefix_caching_hash_algo"), any_cache(node)
        if cache.value is False:
            yield Result(node, Verdict.PASS, "The prefix cache is off, so no block is shared.")
        elif algorithm.unknown:
            remedy = f"{algorithm.remedy} The hash is also in `curl http://NODE/metrics`."
            yield replace(algorithm, remedy=remedy).inconclusive(node)
        elif algorithm.value in _SAFE:
            yield Result(node, Verdict.PASS, f"Blocks are hashed with {algorithm.value}.")
        elif algorithm.value in _WEAK:
            summary = (
                f"Blocks are hashed with {algorithm.value}. A crafted collision gives one tenant "
                "another's blocks, whatever their salts."
            )
            yield Result(node, Verdict.FAIL, summary, _FIX, [algorithm.at])
        else:
            yield Result(
                node,
                Verdict.INCONCLUSIVE,
                "The block hash is not one in the catalogue.",
                _FIX,
                [algorithm.at],
            )


RULE = Rule("weak-block-hash", Severity.MEDIUM, check, "There is no vLLM node among the inputs.")
