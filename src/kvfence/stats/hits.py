"""What counts as a cache hit on a random prompt, for the audit and the gateway's proof."""

LEAST_SAVING_SECONDS = 0.002  # an answer that is sooner by less is not plainly quicker
# A repeated prompt can be steadily quicker with no KV hit, as in a tokenizer's or a CPU's cache.
BIAS_SECONDS = 0.00025
BIAS_SHARE = 0.05  # of what an account's own hit saves
NOISE_SHARE = 0.5  # a saving of so much of the noise is ruled out before timing is called blind
TIMING_RULES = 2  # 1 had neither that nor the fitted bet
FAINT = 3.0  # timing evidence under this is noise; at or over it, nothing is called isolated
# Under this can be chance, such as a first word in common. More would hide a short shared prefix.
_MARGIN_TOKENS = 8
_DEEP_HITS = 2
# A hit that ends near the prompt's start could be a template's own text, cached by chance.
_SHALLOW_HITS = 6


def is_hit(cached: int | None, cold: int | None) -> bool:
    """Whether a cached-token count is clear of a cold prompt's, which hits only the template."""
    return (cached or 0) >= (cold or 0) + _MARGIN_TOKENS


def is_deep(cached: int, prompt_tokens: int, words: int) -> bool:
    """Whether the count reaches a quarter into the random words, which no template explains.

    Each word is a token or more.
    """
    return cached > max(0, prompt_tokens - 0.75 * words)


def counts_show_sharing(hits: int, deep_hits: int) -> bool:
    """Whether so many hits across accounts settle it. `hits` includes the deep ones."""
    return deep_hits >= _DEEP_HITS or hits >= _SHALLOW_HITS
