"""What `cross-canary` sends after the sweep, and the sizes that its plan shares."""

from kvfence.audit.coverage import load_requests, tries_for_both_rows
from kvfence.audit.length_schedule import fill_requests
from kvfence.audit.lengths import TRIES
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.options import AuditOptions
from kvfence.audit.records import Exchange, Load, Step
from kvfence.audit.runner import together

SHORT_BURST = 3
LONG_BURST = 2
_MOST_SPREAD_TOKENS = 4096


def prefix_sizes(longest: int) -> tuple[int, int]:
    """A prefix for every worker and a long one, safely under a length that worked."""
    return min(longest // 2, _MOST_SPREAD_TOKENS), longest * 9 // 10


def eviction_requests(longest: int, options: AuditOptions) -> int:
    """A prefix cache outgrows the context, so twice a usual fill, unless its size is known."""
    pool = options.pool_tokens
    return options.workers * fill_requests(longest, longest, longest, pool) * (1 if pool else 2)


class OwnPrefixes:
    """The reader's hits on its own prefixes: at once, after other traffic, and after an eviction.

    The shorter prefix goes in rows, to reach every worker. The long one costs too much for that.
    """

    def __init__(self, sender: MarkerSender, longest: int) -> None:
        self._sender, self._longest = sender, longest
        spread, long = prefix_sizes(longest)
        self._spread, self._long = sender.prefix(spread, aim=spread), sender.prefix(long)

    async def prime(self) -> None:
        await self._row(Step.PRIME)

    async def hit(self) -> None:
        sender = self._sender
        await self._row(Step.HIT)
        tries = TRIES if (await self._long(Step.PRIME)).recalls("head") else 1
        await self._hit_long(tries)
        await sender.fill(self._longest // 2)
        await self._hit_long(tries)
        for _ in range(eviction_requests(self._longest, sender.runner.options)):
            if not (await sender.fill(self._longest)).ok:
                return
        await self._row(Step.HIT)
        await self._hit_long(tries)

    async def _row(self, step: Step) -> None:
        for _ in range(tries_for_both_rows(self._sender.runner.options.workers)):
            exchange = await self._spread(step)
            if exchange.foreign or not exchange.ok:
                return

    async def _hit_long(self, tries: int) -> None:
        for _ in range(tries):
            exchange = await self._long(Step.HIT)
            if exchange.recalls("head") or exchange.foreign or not exchange.ok:
                return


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
