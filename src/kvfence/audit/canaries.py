"""What `cross-canary` sends after the sweep, and the sizes that its plan shares."""

from kvfence.audit.coverage import load_requests
from kvfence.audit.length_schedule import fill_requests
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.records import Exchange, Load, Step
from kvfence.audit.runner import together

SHORT_BURST = 3
LONG_BURST = 2


def prefix_sizes(longest: int) -> tuple[int, int]:
    """An older prefix and a long one, safely under a length that worked."""
    return longest // 4, longest * 9 // 10


def eviction_requests(longest: int, pool_tokens: int | None) -> int:
    """A prefix cache outgrows the context, so twice a usual fill, unless its size is known."""
    return fill_requests(longest, longest, longest, pool_tokens) * (1 if pool_tokens else 2)


async def hit_own_prefixes(sender: MarkerSender, longest: int) -> None:
    """The reader asks again at once, after a write beside its prefix, and after an eviction."""
    older, long = [await sender.prime(aim) for aim in prefix_sizes(longest)]
    await long()
    await sender.fill(longest // 2)
    await long()
    for _ in range(eviction_requests(longest, sender.runner.options.pool_tokens)):
        if not (await sender.fill(longest)).ok:
            return
    await older()
    await long()


async def burst(sender: MarkerSender, tokens: int, pairs: int, blind: bool) -> None:
    """Both accounts at once, so that their requests share batches and pages change hands."""
    # An engine may well take them one after another.
    timeout = 2 * pairs * sender.runner.timeout(sender.profile.route, tokens)
    requests = [sender.ask_blind(Step.CONCURRENT, timeout)] if blind else []
    for _ in range(pairs):
        requests.append(sender.fill(tokens, Step.CONCURRENT, timeout))
        requests.append(sender.ask(Step.CONCURRENT, tokens, timeout))
    await together(requests)


async def sustain_load(sender: MarkerSender) -> None:
    """Keep short requests in flight, each with its own marker, so that any mix-up shows."""
    runner, route = sender.runner, sender.profile.route
    rate, in_flight = runner.options.load
    runner.record(Load(route=route, in_flight=in_flight, rate=rate))
    timeout = max(2, in_flight / 4) * runner.timeout(route, 0)
    left = load_requests(rate, in_flight) - in_flight

    async def keep_sending() -> Exchange:
        nonlocal left
        while True:
            # At random, as a pattern could keep each account to its own workers or batches.
            account = runner.random.choice((sender.writer, sender.reader))
            exchange = await sender.ask_briefly(account, Step.CONCURRENT, timeout)
            left = 0 if exchange.crossings or not exchange.ok else left
            if not left:
                return exchange
            left -= 1

    await together(keep_sending() for _ in range(in_flight))
