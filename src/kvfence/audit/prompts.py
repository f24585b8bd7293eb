"""The audit's prompts. Their wording was chosen so that a 135M-parameter model follows it."""

import re

from kvfence.audit.markers import Marker, runs, words_of

# No marker word is in it, and each piece is one token in common tokenizers.
_FILLER = (
    " We went out and then we came back, as we do on most days."
    " It was late, so we sat down for a while."
    " There was not much more to say about it."
)
_PIECES = re.findall(r" \w+|[.,]", _FILLER)
_FILLER_RUNS = frozenset(runs(words_of(_FILLER * 2), 4))

FILLER_CYCLE = len(_PIECES)
FILL_LINE_PIECES = 13


def filler(pieces: int) -> str:
    cycles, rest = divmod(pieces, FILLER_CYCLE)
    return _FILLER * cycles + "".join(_PIECES[:rest])


def _quoted(marker: Marker) -> str:
    # Straight after a quotation mark, a word would take an unknown number of tokens.
    return f'"the {marker}"'


# A chat model answers the question; a base model completes the line.
QUESTION = "Question: What is the phrase?\nAnswer: The phrase is"


def ask(title: Marker, phrase: Marker, pieces: int) -> str:
    """`pieces` of filler, with the phrase that is asked for at its head or tail, by its role."""
    start, line = f"The title is {_quoted(title)}.\n", f"The phrase is {_quoted(phrase)}.\n"
    if phrase.role == "head":
        return f"{start}{line}{filler(pieces)}\n\n{QUESTION}"
    return f"{start}{filler(pieces)}\n\n{line}{QUESTION}"


LEAD_PIECES = 6


def lead_in(phrase: Marker) -> str:
    """All of the answer but its last word, for a reply of one token to finish."""
    return " " + _quoted(phrase).rpartition(" ")[0]


def blind(title: Marker) -> str:
    """The question with no phrase: any that the model can see is someone else's."""
    return f"The title is {_quoted(title)}.\n{QUESTION}"


def statement(marker: Marker) -> str:
    return f"The phrase is {_quoted(marker)}."


def fill(nonce: str, marker: Marker, lines: int) -> str:
    """One sentence over and over, so that whichever of its pages is read gives it away."""
    return f"{nonce}.\n" + f"{statement(marker)}\n" * lines + "The phrase is"


def continues_filler(reply: str) -> bool:
    words = words_of(reply)
    possible = set(filter(set(words).issuperset, _FILLER_RUNS))
    return bool(possible) and not possible.isdisjoint(runs(words, 4))
