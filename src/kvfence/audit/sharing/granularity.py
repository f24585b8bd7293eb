"""How finely a shared cache matches, which decides what the other account can learn. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from kvfence.audit.records import Exchange, Step
from kvfence.audit.sharing.trial import Trial, clock_tests, plainly_quicker
from kvfence.stats.hits import is_hit

# Words short of the prompt's end. Neighbours tell one token from a block; the rest size the block.
CUTS = (140, 52, 20, 3, 2)
_EVIDENCE = 100


@dataclass(frozen=True)
class Granularity:
    kind: str  # token, block, prefix (of a step that is not known) or whole-prompt
    tokens: int | None = None

    def __str__(self) -> str:
        match self.kind:
            case "token":
                return "It matches to the token, so a prompt can be worked out a token at a time."
            case "block":
                return (
                    f"It matches in blocks of {self.tokens:,} tokens or a part of that, so a guess"
                    " at a whole block can be confirmed."
                )
            case "prefix":
                return (
                    "A shared prefix is enough. How fine the match is could not be measured, so"
                    " assume that a prompt can be worked out."
                )
        return "Only whole prompts were seen to match, so a guess can be confirmed but not refined."


def prefixes_match(trials: Sequence[Trial]) -> bool:
    trials = [t for t in trials if t.candidate.step is Step.PREFIX]
    timed = any(test.p_value <= 1 / _EVIDENCE for test in clock_tests(trials))
    plain = len(trials) >= 3 and plainly_quicker(trials)
    return timed or plain or any(t.counted for t in trials)


def granularity_of(trials: Sequence[Trial], cuts: Sequence[Exchange]) -> Granularity:
    frame = max(trial.frame for trial in trials)
    whole = [e for e in cuts if e.step is Step.CUT and e.ok and not e.lost_attempts]
    counts = {e.cached_tokens or 0 for e in whole}
    counts = {count for count in counts if is_hit(count, frame)}
    if not counts:
        return Granularity("prefix" if prefixes_match(trials) else "whole-prompt")
    step = gcd(*counts)
    return Granularity("token", 1) if step == 1 else Granularity("block", step)
