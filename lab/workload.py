"""A seeded load of completions that a CPU engine can serve in minutes."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import quantiles

from lab.completions import Call, Reply, complete, get, model_name
from lab.errors import LabError

# With a space before it, each is one token, so that a length in words is one in tokens.
_TEXT = """the of and to in is that for it as with was on be by at this from or an are not but
have all one new more time water light house world city river tree book road night small"""
WORDS = _TEXT.split()
ABORTED, LONG = 0.1, 0.02  # shares of the requests
_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*(?:\{.*\})?) +(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    outcomes: Counter[str]
    """By `Reply.outcome`, and `unsent` for those that the time limit left out."""
    cached_tokens: int
    reply_tokens: int
    latencies: list[float]
    """In seconds, of the requests that ended `ok`."""
    seconds: float
    errors: list[str]
    """What the endpoint said of each request that ended neither `ok` nor `aborted`."""

    @property
    def p99(self) -> float:
        if len(self.latencies) < 2:
            raise LabError(f"too few requests were served to give a latency: {self.outcomes}")
        return quantiles(self.latencies, n=100, method="inclusive")[-1]


def mixed(
    url: str,
    requests: int = 500,
    seed: int = 0,
    *,
    prefix: int = 32,
    fresh: tuple[int, int] = (2, 8),
    reply: tuple[int, int] = (2, 8),
    longest_prompt: int = 300,
    longest_reply: int = 48,
    long: float = LONG,
    aborted: float = ABORTED,
    tenants: int = 3,
    concurrency: int = 8,
    seconds: float = 240,
    timeout: float = 60,
) -> Result:
    """Send each tenant's `prefix` and some `fresh` tokens. vLLM on a CPU hits from `prefix=128`.

    A share `long` has the longest prompt and as many have the longest reply. Half of the `aborted`
    hang up without reading, and half after the first token. Nothing is sent after `seconds`.
    """
    chance = random.Random(seed)
    prefixes = [_words(chance, prefix) for _ in range(tenants)]
    calls = []
    for _ in range(requests):
        tenant, new = chance.randrange(tenants), chance.randint(*fresh)
        tokens, stream = chance.randint(*reply), chance.random() < 0.5
        if chance.random() < long:
            new = max(new, longest_prompt - prefix)
        if chance.random() < long:
            tokens = longest_reply
        prompt, salt = prefixes[tenant] + _words(chance, new), f"load-{seed}-tenant-{tenant}"
        if chance.random() < aborted:
            after = chance.uniform(0.005, 0.15) if chance.random() < 0.5 else None
            calls.append(Call(prompt, salt, longest_reply, True, abort=True, abort_after=after))
        else:
            calls.append(Call(prompt, salt, tokens, stream))
    model, start = model_name(url), time.monotonic()

    def send(call: Call) -> Reply:
        late = time.monotonic() - start > seconds
        return Reply("unsent") if late else complete(url, model, call, timeout)

    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(send, calls))
    return Result(
        Counter(r.outcome for r in replies),
        sum(r.cached_tokens for r in replies),
        sum(r.tokens for r in replies),
        [r.seconds for r in replies if r.outcome == "ok"],
        time.monotonic() - start,
        [r.error for r in replies if r.error],
    )


def greedy(
    url: str, count: int = 8, *, prefix: int = 32, tokens: int = 8, timeout: float = 60
) -> list[str]:
    """Replies to fixed prompts, sent one at a time. Each second one shares the last's prefix."""
    chance, model, texts, shared = random.Random(0), model_name(url), [], ""
    # A salt of its own, so that what was sent before cannot change which tokens are hits.
    salt = f"greedy-{time.time_ns()}"
    for index in range(count):
        shared = shared if index % 2 else _words(chance, prefix)
        reply = complete(url, model, Call(shared + _words(chance, 6), salt, tokens), timeout)
        if reply.outcome != "ok":
            raise LabError(f"greedy prompt {index} ended as {reply.outcome}: {reply.error}")
        texts.append(reply.text)
    return texts


def metrics(url: str) -> dict[str, float]:
    """A node's samples, named as on its page: `kvfence_guard_requests_total{outcome="refused"}`."""
    return {name: float(value) for name, value in _SAMPLE.findall(get(url, "/metrics"))}


def _words(chance: random.Random, count: int) -> str:
    return "".join(f" {word}" for word in chance.choices(WORDS, k=count))
