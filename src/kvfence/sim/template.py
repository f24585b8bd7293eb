"""The chat template."""

from collections.abc import Iterable

from kvfence.sim.request import ROLES, ChatMessage
from kvfence.sim.tokenizer import Tokenizer, count


class ChatTemplate:
    """Encodes each message as `<|role|>`, a newline, text and `<|end|>`, then `<|assistant|>`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._roles = {role: tokenizer.add_control_token(role) for role in ROLES}
        self._end = tokenizer.add_control_token("end")
        self._newline = tokenizer.encode("\n")

    def encode(self, messages: Iterable[ChatMessage], limit: int | None = None) -> bytes:
        tokens = bytearray()
        for message in messages:
            tokens += self._roles[message.role] + self._newline
            tokens += self._tokenizer.encode(message.text + message.calls, limit) + self._end
            if limit is not None and count(tokens) > limit:
                break
        return bytes(tokens + self._roles["assistant"])
