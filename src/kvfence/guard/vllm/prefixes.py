"""The prefixes that the operator declares public, and how much of a prompt they cover."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from kvfence.guard.errors import GuardError

VERSION = 1
_MOST_BYTES = 16 << 20
_Trie: TypeAlias = dict[tuple[int, ...], "_Trie"]

_KINDS = {
    "text": "a string",
    "token_ids": "a list of whole numbers from 0",
    "messages": 'a list of objects, each with the strings "role" and "content"',
}


class PublicPrefixes:
    def __init__(self, prefixes: Iterable[Sequence[int]], block_size: int) -> None:
        self._block_size = block_size
        self._root: _Trie = {}
        self.blocks = 0
        for tokens in prefixes:
            node = self._root
            for start in range(0, len(tokens) - block_size + 1, block_size):
                block = tuple(tokens[start : start + block_size])
                self.blocks += block not in node
                node = node.setdefault(block, {})

    def leading_blocks(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's first blocks are, whole, the first blocks of a prefix."""
        node, count, size = self._root, 0, self._block_size
        while (block := tuple(prompt[count * size : (count + 1) * size])) in node:
            node, count = node[block], count + 1
        return count


def read_declarations(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise _bad(f"cannot read {str(path)!a}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise _bad(f"the file is larger than {_MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise _bad(f"not JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise _bad("the file is not JSON in UTF-8") from None
    if not isinstance(document, dict) or document.keys() != {"version", "prefixes"}:
        raise _bad('the file must be an object with only "version" and "prefixes"')
    if type(document["version"]) is not int or document["version"] != VERSION:
        raise _bad(f'"version" must be {VERSION}; a later one needs a newer kvfence')
    declarations = document["prefixes"]
    if not isinstance(declarations, list):
        raise _bad('"prefixes" must be a list')
    for number, declared in enumerate(declarations, 1):
        if not isinstance(declared, dict) or len(declared) != 1 or declared.keys() - _KINDS:
            raise _bad(f"prefix {number} must be an object with one of {', '.join(_KINDS)}")
        ((kind, value),) = declared.items()
        if not value or not _is_valid(kind, value):
            raise _bad(f"prefix {number}: {kind} must be {_KINDS[kind]}, and not empty")
    return declarations


def render(declarations: Iterable[dict[str, Any]], tokenizer: Any) -> list[list[int]]:
    """As the server does: text gets special tokens added, and a template has its own."""
    rendered = []
    for number, declared in enumerate(declarations, 1):
        try:
            if "token_ids" in declared:
                tokens = declared["token_ids"]
            elif "text" in declared:
                tokens = tokenizer.encode(declared["text"], add_special_tokens=True)
            else:
                text = tokenizer.apply_chat_template(
                    declared["messages"], tokenize=False, add_generation_prompt=False
                )
                tokens = tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # a template may raise anything
            raise _bad(
                f"the model's tokenizer cannot render prefix {number} ({type(error).__name__}); "
                "give its token_ids instead"
            ) from None
        rendered.append(list(tokens))
    return rendered


def _is_valid(kind: str, value: object) -> bool:
    if kind == "text":
        return isinstance(value, str)
    if not isinstance(value, list):
        return False
    if kind == "token_ids":
        return all(type(token) is int and token >= 0 for token in value)
    return all(
        isinstance(message, dict)
        and all(isinstance(message.get(name), str) for name in ("role", "content"))
        for message in value
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise _bad("an object has the same name twice")
    return members


def _bad(why: str) -> GuardError:
    return GuardError(f"KVFENCE_GUARD_PUBLIC_PREFIXES: {why}")
