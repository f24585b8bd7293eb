"""The tiny models' tokenizer: byte-level BPE in which each word of the lab's load is one token."""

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
# A word is merged a letter at a time, so each of its beginnings is a token too.
_PIECES = sorted({_SPACE + word[:end] for word in (*WORDS, "a") for end in range(1, len(word) + 1)})

TOKENS = [*_BYTES, *_PIECES, START, END]
"""In the order of their ids."""
WORD_IDS = frozenset(TOKENS.index(piece) for piece in _PIECES)


def files() -> dict[str, Any]:
    """The JSON of each file that a tokenizer is loaded from."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": TOKENS.index(token), "content": token, "special": True, **exact}
                for token in (START, END)
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {token: index for index, token in enumerate(TOKENS)},
                "merges": [f"{piece[:-1]} {piece[-1]}" for piece in _PIECES],
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": START,
            "eos_token": END,
            "chat_template": CHATML,
        },
    }
