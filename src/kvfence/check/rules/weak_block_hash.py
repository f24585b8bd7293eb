"""vLLM finds a cached block by its hash alone, so a collision crosses salts."""

from collections.abc import Iterator
from dataclasses import replace

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.caches import any_cache
from kvfence.check.rules.helpers.nodes import engines
from kvfence.check.rules.helpers.settings import Flag, known_version
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

# From config/cache.py in 0.33.0, 0.35.0 and 0.36.0. The start of the range was not checked.
HASH = Flag(Program.VLLM, "prefix_caching_hash_algo", default="sha256", since="0.11.0")
_SAFE, _WEAK = ("sha256", "sha256_cbor"), ("xxhash", "xxhash_cbor", "builtin", "sha256_cbor_64bit")
_FIX = "Set --prefix-caching-hash-algo sha256."
_PRESUMED = f"that this release has the default of every catalogued one, from {HASH.since} on"


def check(inventory: Inventory) -> Iterator[Result]:
    for node in engines(inventory, Program.VLLM):
        algorithm, cache = HASH.read(node), any_cache(node)
        if cache.value is False:
            yield Pass(node, "The prefix cache is off, so no block is shared.")
        elif algorithm.unknown:
            remedy = f"{algorithm.remedy} The hash is also in `curl http://NODE/metrics`."
            yield replace(algorithm, remedy=remedy).inconclusive(node)
        elif algorithm.value in _SAFE:
            presumed = algorithm.at is None and known_version(node).unknown
            untested = (_PRESUMED,) if presumed else ()
            yield Pass(node, f"Blocks are hashed with {algorithm.value}.", untested=untested)
        elif algorithm.value in _WEAK:
            summary = (
                f"Blocks are hashed with {algorithm.value}. A crafted collision gives one tenant "
                "another's blocks, whatever their salts."
            )
            yield Fail(node, summary, _FIX, [algorithm.at])
        else:
            yield Inconclusive(
                node, "The block hash is not one in the catalogue.", _FIX, [algorithm.at]
            )


RULE = Rule(
    "weak-block-hash",
    Severity.MEDIUM,
    check,
    Explanation(
        title="Cached blocks are keyed by a hash that can be made to collide",
        text="""
        vLLM finds cached blocks by hash alone, so a collision crosses salts. `sha256` and
        `sha256_cbor` are safe; `xxhash`, `xxhash_cbor` and the older `builtin` are not.
        """,
        remedy="Set `--prefix-caching-hash-algo sha256`.",
        controls=("AIS-14",),
        threats=("forged-scope",),
        order=170,
    ),
    skipped="There is no vLLM node among the inputs.",
)
