"""The tiny models' tokenizers: byte-level BPE in which each word of a list is one token."""

from collections.abc import Iterable
from typing import Any

from lab.workload import WORDS

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Byte-level BPE spells a printable byte as itself, and the 68 others as U+0100 onwards.
_BYTES = [chr(code) for code in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144))]
_SPACE = chr(0x100 + ord(" "))


class Tokenizer:
    """Each of `words` is a token, with the space that it starts with."""

    def __init__(self, words: Iterable[str], chat_template: str) -> None:
        spelt = [word.replace(" ", _SPACE) for word in words]
        # A word is merged a letter at a time, so each of its beginnings is a token too.
        pieces = {word[:end] for word in spelt for end in range(2, len(word) + 1)}
        # Those with a space merge first, or " the" would become a space and "the".
        self._pieces = sorted(pieces, key=lambda piece: (piece[0] != _SPACE, piece))
        self._chat_template = chat_template
        self.tokens = [*_BYTES, *self._pieces, START, END]
        """In the order of their ids."""
        self.word_ids = range(len(_BYTES), len(_BYTES) + len(pieces))

    def config(self) -> dict[str, int]:
        """Its part of a model's `config.json`."""
        return {
            "vocab_size": len(self.tokens),
            "bos_token_id": self.tokens.index(START),
            "eos_token_id": self.tokens.index(END),
        }

    def files(self) -> dict[str, Any]:
        """The JSON of each file that a tokenizer is loaded from."""
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "tokenizer.json": {
                "version": "1.0",
                "added_tokens": [
                    {"id": self.tokens.index(token), "content": token, "special": True, **exact}
                    for token in (START, END)
                ],
                "pre_tokenizer": byte_level,
                "decoder": byte_level,
                "model": {
                    "type": "BPE",
                    "vocab": {token: index for index, token in enumerate(self.tokens)},
                    "merges": [f"{piece[:-1]} {piece[-1]}" for piece in self._pieces],
                },
            },
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": START,
                "eos_token": END,
                "chat_template": self._chat_template,
            },
        }


FOR_THE_LOAD = Tokenizer((f" {word}" for word in (*WORDS, "a")), CHATML)
"""Of every model with seeded weights."""
TOKENS = FOR_THE_LOAD.tokens
