"""Weights that make a two-layer model copy, worked out here and not trained.

The model finds the earlier place where its last four tokens stood, and says what came next. That
is enough to repeat the audit's markers, and it reads nothing but the KV cache to do so.

Each token has a random code. The first layer's four heads fetch the codes of the four tokens
before it, by position alone. One head of the second layer matches those against the query's own
last four, and fetches the code of the token that it lands on.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lab import workload
from lab.hub import PLAIN_TEMPLATE
from lab.tiny import weights
from lab.tiny.checkpoints import Config
from lab.tiny.tokenizer import Tokenizer

CODE, HEADS, HIDDEN = 24, 4, 192
MATCHED = CODE * HEADS
"""The width of a head that matches codes, and must not rotate with position."""

_AUDIT = Path(__file__).parents[2] / "src/kvfence/audit"
_PROMPTS = """The title is phrase What We went out and then we came back as do on most days It was
late so sat down for a while There not much more to say about it the"""
_LISTS = (path.read_text() for path in _AUDIT.glob("*words.txt"))
_WORDS = [*workload.WORDS, *" ".join([_PROMPTS, *_LISTS]).split()]
_UNSPACED = ("The", "the", "Question", "Answer")
TOKENIZER = Tokenizer([*(f" {word}" for word in (*_WORDS, '"')), *_UNSPACED], PLAIN_TEMPLATE)

# The residual stream holds a constant, then codes: this token's, the four before, and the answer's.
_CONSTANT, _OWN, _ANSWER = 0, 0, HEADS + 1
_ROTATING_PAIRS = 16
# An engine's stand-in for no token. It has no code, or a reply that starts with it repeats it.
_PADDING = 0
# Large enough that a head attends to one token, and that sampling is all but greedy.
_BY_POSITION, _BY_CODE, _LOGIT = 24.0, 120.0, 100.0
_FADE = 0.7  # what a token counts for in a match, against the one after it

Entries = dict[tuple[int, int], float]  # of a matrix, by row and column


def llama(config: Config) -> weights.Values:
    """Its rotary base must be so high that all but the first pairs of a head stand still."""
    width = config["head_dim"]
    pairs = [(pair, pair + width // 2) for pair in range(_ROTATING_PAIRS)]
    still = [row for row in range(width) if row % (width // 2) >= _ROTATING_PAIRS]
    tensors: dict[str, Entries] = {}
    for layer, (query, key, value, output) in enumerate(_layers(config, width, pairs, still)):
        projections = {"q": query, "k": key, "v": value, "o": output}
        for name, entries in projections.items():
            tensors[f"model.layers.{layer}.self_attn.{name}_proj.weight"] = entries
    return _values(tensors)


def latent(config: Config) -> weights.Values:
    """For MLA. The query's and the cache's latents are the residual stream itself."""
    plain, width = config["qk_nope_head_dim"], config["v_head_dim"]
    pairs = [(plain + 2 * pair, plain + 2 * pair + 1) for pair in range(_ROTATING_PAIRS)]
    same = {(row, row): 1.0 for row in range(HIDDEN)}
    tensors: dict[str, Entries] = {}
    for layer, (query, key, value, output) in enumerate(
        _layers(config, width, pairs, range(plain))
    ):
        rotary = {
            (config["kv_lora_rank"] + row - plain, column): entry
            for (row, column), entry in key.items()
            if row >= plain
        }
        head = {(row, column): entry for (row, column), entry in key.items() if row < plain}
        head |= {(plain + row, column): entry for (row, column), entry in value.items()}
        projections = {
            "q_a_proj": same,
            "q_b_proj": query,
            "kv_a_proj_with_mqa": same | rotary,
            "kv_b_proj": {
                (index * (plain + width) + row, column): entry
                for index in range(HEADS)
                for (row, column), entry in head.items()
            },
            "o_proj": output,
        }
        for name, entries in projections.items():
            tensors[f"model.layers.{layer}.self_attn.{name}.weight"] = entries
    return _values(tensors)


def _layers(
    config: Config, value_width: int, pairs: Sequence[tuple[int, int]], still: Sequence[int]
) -> Iterator[tuple[Entries, Entries, Entries, Entries]]:
    """Each layer's queries, and the key and value that its heads share, and its output."""
    rotary = config.get("qk_rope_head_dim") or config["head_dim"]
    width = config.get("qk_nope_head_dim", 0) + rotary
    undo_scale = math.sqrt(width)
    value = {(at, _slot(_OWN) + at): 1.0 for at in range(CODE)}

    query: Entries = {}
    output: Entries = {}
    for head in range(HEADS):
        for index, pair in enumerate(pairs):
            angle = -(head + 1) * config["rope_theta"] ** (-2 * index / rotary)
            for row, part in zip(pair, (math.cos(angle), math.sin(angle)), strict=True):
                query[head * width + row, _CONSTANT] = part * _BY_POSITION * undo_scale
        output |= {(_slot(head + 1) + at, head * value_width + at): 1.0 for at in range(CODE)}
    yield query, {(row, _CONSTANT): 1.0 for row, _ in pairs}, value, output

    yield (
        {
            (still[at], _slot(_OWN) + at): _FADE ** (at // CODE) * _BY_CODE * undo_scale
            for at in range(MATCHED)
        },
        {(still[at], _slot(_OWN + 1) + at): 1.0 for at in range(MATCHED)},
        value,
        {(_slot(_ANSWER) + at, at): 1.0 for at in range(CODE)},
    )


def _slot(index: int) -> int:
    return _CONSTANT + 1 + index * CODE


def _values(tensors: Mapping[str, Entries]) -> weights.Values:
    embedding: Entries = {}
    head: Entries = {}
    for index, token in enumerate(TOKENIZER.tokens):
        embedding[index, _CONSTANT] = 1.0
        if index == _PADDING:
            continue
        chance = random.Random(token)
        code = [chance.gauss(0, 1) for _ in range(CODE)]
        for at, part in enumerate(code):
            embedding[index, _slot(_OWN) + at] = part / math.hypot(*code)
            head[index, _slot(_ANSWER) + at] = part / math.hypot(*code) * _LOGIT
    # A reply then never ends early.
    head = {at: entry for at, entry in head.items() if at[0] < TOKENIZER.word_ids.stop}
    matrices = {**tensors, "model.embed_tokens.weight": embedding, "lm_head.weight": head}

    def values(name: str, shape: tuple[int, ...]) -> list[float]:
        if name.startswith("model.layers.2."):  # an MTP head
            return weights.seeded(name, shape)
        if name.endswith("norm.weight"):
            # Undoes the norm: the stream holds this many vectors of length one.
            held = 2 if name.startswith("model.layers.0.") else 2 + HEADS
            return [math.sqrt(held / shape[0])] * shape[0]
        tensor = [0.0] * math.prod(shape)
        for (row, column), entry in matrices.get(name, {}).items():
            tensor[row * shape[1] + column] = entry
        return tensor

    return values
