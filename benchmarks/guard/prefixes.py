"""What isolation costs in a real engine, with and without a public prefix.

python -m lab isolated -- python -m benchmarks.guard.prefixes sglang 1.0.1

Tenants hold private conversations after one long system prompt. One guarded engine serves all three
arms, each with its own system prompt of the same length, so their requests can take turns.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from lab import LabError, plugins, sglang, vllm
from lab.deployment import Deployment
from lab.engines import ENGINES
from lab.sglang.modes import SHIMMED_VERSION
from lab.workload import WORDS

TARGET = 0.95  # of what the shared cache saves
SHARED, SALTED, DECLARED = ARMS = "shared cache", "salts alone", "salts, prefix declared"
TURNS, QUESTION, ANSWER = 3, 40, 40  # the last two in tokens
_PAGE = 32  # tokens in a block of vLLM's, the fewest that its CPU back end takes

Messages = list[dict[str, str]]


@dataclass
class Cost:
    computed: int = 0  # prompt tokens that were not cached
    seconds: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def waits(self) -> list[float]:
        """The median time to the first token, at each turn."""
        return [median(each) for each in self.seconds.values()]


def message(role: str, seed: str, tokens: int) -> dict[str, str]:
    words = random.Random(seed).choices(WORDS, k=tokens)
    return {"role": role, "content": "".join(f" {word}" for word in words)}


def conversation(tenant: int, turn: int) -> Messages:
    """The answers are fixed too, so that the arms' prompts have the same lengths."""
    turns = [("user", QUESTION), ("assistant", ANSWER)] * turn + [("user", QUESTION)]
    return [message(role, f"{tenant} {n}", tokens) for n, (role, tokens) in enumerate(turns)]


def ask(deployment: Deployment, messages: Messages, salt: str | None) -> tuple[int, float]:
    """The prompt tokens computed, and the seconds until a reply of one token has come."""
    body = {"model": deployment.model, "messages": messages, "cache_salt": salt, "max_tokens": 1}
    text, headers = json.dumps(body), {"Content-Type": "application/json"}
    try:
        with closing(HTTPConnection(urlsplit(deployment.url).netloc, timeout=600)) as connection:
            start = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", text, headers)
            response = connection.getresponse()
            reply, seconds = response.read(), time.perf_counter() - start
    except OSError as error:
        raise LabError(f"the engine did not answer: {error}") from error
    if response.status != 200:
        raise LabError(f"the engine gave HTTP {response.status}: {reply[:300]!r}")
    usage = json.loads(reply)["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return usage["prompt_tokens"] - cached, seconds


def measure(deployment: Deployment, tenants: int, system: int) -> dict[str, Cost]:
    """One request at a time, with the arms in a new order for each tenant and turn."""
    for number in range(3):  # an engine's first steps are slow
        ask(deployment, [message("user", "warm-up", system)], f"warm-up-{number}")
    costs, chance = {arm: Cost() for arm in ARMS}, random.Random(0)
    prompts = {arm: message("system", arm, system) for arm in ARMS}
    for turn in range(TURNS):
        for tenant in range(tenants):
            for arm in chance.sample(ARMS, len(ARMS)):
                salt = None if arm == SHARED else f"{arm} {tenant}"
                tokens, seconds = ask(deployment, [prompts[arm], *conversation(tenant, turn)], salt)
                costs[arm].computed += tokens
                costs[arm].seconds[turn].append(seconds)
    return costs


def kept(figures: dict[str, float]) -> float:
    """The share of the shared cache's saving that the declared prefix keeps."""
    if (saving := figures[SALTED] - figures[SHARED]) <= 0:
        raise LabError("the shared cache saved nothing, so there is nothing to compare")
    return (figures[SALTED] - figures[DECLARED]) / saving


def report(costs: dict[str, Cost]) -> bool:
    """Print the table. Returns whether the target is met, in tokens and in time."""
    peer = costs[SHARED]
    for arm, cost in costs.items():
        waits = ", ".join(
            f"{ours * 1e3:.1f} ms ({ours / theirs:.2f}x)"
            for ours, theirs in zip(cost.waits, peer.waits, strict=True)
        )
        computed = f"{cost.computed:,} ({cost.computed / peer.computed:.2f}x)"
        print(f"{arm}: prompt tokens computed {computed}; time to first token by turn {waits}")
    tokens = kept({arm: cost.computed for arm, cost in costs.items()})
    seconds = kept({arm: sum(cost.waits) for arm, cost in costs.items()})
    met = min(tokens, seconds) >= TARGET
    print(
        f"of the shared cache's saving, the prefix keeps {tokens:.1%} in tokens and {seconds:.1%} "
        f"in time: the target, {TARGET:.0%}, is {'met' if met else 'missed'}"
    )
    return met


def started(options: argparse.Namespace, folder: Path) -> AbstractContextManager[Deployment]:
    """The pool holds every arm's prompts, so no arm evicts another's."""
    prefix = {"messages": [message("system", DECLARED, options.system)]}
    (path := folder / "public.json").write_text(json.dumps({"version": 2, "prefixes": [prefix]}))
    private = 2 * TURNS * (QUESTION + ANSWER)
    context = options.system + private
    pool = (options.tenants + 6) * context + 2 * options.tenants * private
    env = plugins.environment("enforce", None, public_prefixes=path)
    common = {"model": options.model, "fork": True, "context": context, "env": env}
    if options.engine == "sglang":
        # The lab's default attention pads each query to the whole prompt, so a hit saves little.
        modes = ["amx"] if options.version == SHIMMED_VERSION else []
        chunks = ["--chunked-prefill-size=256"] if modes else []  # or a miss takes seconds
        return sglang.single(options.version, pool=pool, modes=modes, flags=chunks, **common)
    flags = f"--block-size={_PAGE}", f"--num-gpu-blocks-override={pool // _PAGE}"
    return vllm.single(options.version, flags=flags, **common)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("sglang", "vllm"))
    parser.add_argument("version")
    parser.add_argument("--model", default="tiny-llama", help="as in the lab")
    parser.add_argument("--tenants", type=int, default=32)
    parser.add_argument("--system", type=int, default=4000, help="tokens in the system prompt")
    options = parser.parse_args()
    if options.version not in (engine := ENGINES[options.engine]).versions:
        parser.error(f"{engine.title} has {', '.join(engine.versions)}")
    if options.tenants < 3 or options.system < 1:
        parser.error("--tenants must be at least 3, and --system at least 1")
    try:
        with tempfile.TemporaryDirectory() as folder, started(options, Path(folder)) as deployment:
            costs = measure(deployment, options.tenants, options.system)
        return int(not report(costs))
    except LabError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
