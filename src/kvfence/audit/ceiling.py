"""The most that an audit spends: its plan, and what the costliest condition adds to that.

A dry run cannot tell whether an endpoint is noisy, balanced or slow to answer. So each of those
has an allowance, worked out from the limits that the probes keep to.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvfence.audit.budget import Usage
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import PLAN_MARGIN, PlanStage, expected, plan, route_sizes
from kvfence.audit.probes import continuation, prefix_sharing, response_cache, scope_bypass
from kvfence.audit.probes.probe import Sizes
from kvfence.audit.replay_rows import PROOF_TRIALS, row_length
from kvfence.audit.sharing.experiment import WARMING, warming_for
from kvfence.audit.sharing.pair_limits import comparison_pairs
from kvfence.audit.sharing.trial_counts import QUICK
from kvfence.wire.messages import Route

TRIAL_PROBES = (prefix_sharing.ID, scope_bypass.ID, continuation.ID)
_TRIAL_REQUESTS = WARMING[0] + 2  # then the same prompt again, and a fresh one
# Half of the reserve is kept for proving a leak, which needs no control trial.
_RESERVE_TRIALS = 1.5
_REASONING_TOKENS = 2048
_NARROWING_PROMPTS = 64  # a dozen lengths, each with its fills and repeats
_UNLISTED_CONTEXTS = 3  # so many times the assumed context
# Retries, replies that are asked for again, and replays that look stored.
_SPARE_REQUESTS = 600
_SLOW_REQUEST_SECONDS, _SLOW_TOKENS_A_SECOND = 1.0, 500
_SLOW_ROUTE_SECONDS = 2 * 3600  # waiting out a rate limit, or for long replies
_LATE_WAITS = 8  # the batches of late reads that one case can take


@dataclass(frozen=True)
class Ceiling:
    limit: Usage
    cause: str  # what sets its tokens, in words


def ceiling(
    options: AuditOptions, routes: Sequence[Route], context: int | None, smallest_prefix: int = 0
) -> Ceiling:
    """A `--budget` replaces the tokens. A higher one raises requests and time in proportion."""
    most, extras = Usage(), defaultdict[str, Usage](Usage)
    for route in routes:
        size = route_sizes(options, route, context, smallest_prefix)
        stages = plan(options, [route], context, smallest_prefix)
        most += expected(stages) + Usage(1, size.short) * _SPARE_REQUESTS
        for condition, extra in _allowances(size, stages, listed=context is not None):
            extras[condition] += extra
    cause = max(extras, key=lambda condition: extras[condition].tokens)
    # Short prompts let conditions combine within the tokens, so the requests allow for them all.
    most += Usage(sum(extra.requests for extra in extras.values()), extras[cause].tokens)
    seconds = most.requests * _SLOW_REQUEST_SECONDS + most.tokens / _SLOW_TOKENS_A_SECOND
    seconds += _SLOW_ROUTE_SECONDS * len(routes) + _LATE_WAITS * options.cache_delay
    tokens = options.budget or math.ceil(most.tokens)
    raised = max(1, tokens / math.ceil(most.tokens))
    limit = Usage(math.ceil(most.requests * raised), tokens, 60 * math.ceil(seconds * raised / 60))
    return Ceiling(limit, "--budget" if options.budget else cause)


def _allowances(
    size: Sizes, stages: Sequence[PlanStage], listed: bool
) -> Iterator[tuple[str, Usage]]:
    """Each condition, and what it can add to one route's plan."""
    options = size.options
    trials = expected(stage for stage in stages if stage.probe in TRIAL_PROBES)
    others = expected(stage for stage in stages if stage.probe not in TRIAL_PROBES)
    yield "the plan's own margin", (trials + others) * (PLAN_MARGIN - 1)
    if trials.requests:
        pairs = comparison_pairs(QUICK)
        requests = trials.requests * pairs.most / pairs.expected
        requests += options.timing_pairs * _RESERVE_TRIALS * _TRIAL_REQUESTS
        # Noise drives the trials to their largest size.
        noisy = Usage(1, size.cached[-1]) * requests
        yield "noisy timing (--timing-pairs)", noisy + trials * -1
        warmed = PLAN_MARGIN * (warming_for(options.workers) + 2) / _TRIAL_REQUESTS
        yield f"a balancer with {options.workers} workers (--workers)", trials * (warmed - 1)
    if any(stage.probe == response_cache.ID for stage in stages):
        replays = 3 * PROOF_TRIALS * row_length(options.workers)
        yield "proving that one worker stores replies", Usage(1, size.short) * replays
    if size.route.generates:
        reply = min(_REASONING_TOKENS, size.context // 2)
        yield f"a model that reasons for {reply:,} tokens", Usage(0, others.requests * reply)
        if options.disruptive:
            yield "narrowing down a fault", Usage(1, size.longest) * _NARROWING_PROMPTS
        if not listed:
            yield "an unknown context (--context-length)", others * (_UNLISTED_CONTEXTS - 1)
