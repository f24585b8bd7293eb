"""What the dialects share."""

from typing import Any, Protocol

from kvfence.wire.messages import Reply, Request, Turn

TOOL = {"name": "read_note", "description": "Read the note."}
TOOL_SCHEMA = {"type": "object", "properties": {}}
TOOL_CALL_ID = "call00001"  # Mistral's templates take nine letters or digits, and nothing else
TOOL_PREAMBLE = "I will read it."
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}


class MalformedReplyError(Exception):
    """The reply is not in the API's format."""


class Dialect(Protocol):
    def body(self, request: Request) -> dict[str, Any]: ...

    def read(self, document: dict[str, Any], reply: Reply) -> None:
        """Take in a whole reply."""

    def read_event(self, event: dict[str, Any], reply: Reply) -> None:
        """Take in one event of a stream. The last one sets `finish_reason`."""


def dig(document: object, *path: str | int) -> Any:
    """The value at `path`, or None where the document has another shape."""
    for step in path:
        if isinstance(document, dict):
            document = document.get(step)
        elif isinstance(document, list) and isinstance(step, int) and step < len(document):
            document = document[step]
        else:
            return None
    return document


def count(value: object) -> int | None:
    """A token count. A missing or senseless one is None, never zero."""
    return value if type(value) is int and 0 <= value < 2**40 else None


def text_of(value: object) -> str:
    if isinstance(value, list):
        return "".join(part for item in value if isinstance(part := dig(item, "text"), str))
    return value if isinstance(value, str) else ""


def lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def opening(shape: Turn) -> list[dict[str, Any]]:
    """The plain turns that come before the prompt, which every API spells alike."""
    if shape is Turn.LATER_TURN:
        return [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    return [{"role": "user", "content": "Read the note."}] if shape is Turn.TOOL_RESULT else []


def marked_blocks(request: Request) -> list[dict[str, Any]]:
    """The prompt as text blocks, the first of which asks to be cached. Empty if none is to be."""
    at = request.extras.cache_through
    if at <= 0:
        return []
    head, tail = request.prompt[:at], request.prompt[at:]
    if not (head.strip() and tail.strip()):  # Anthropic refuses a blank block
        return [{"type": "text", "text": request.prompt, **CACHE_CONTROL}]
    return [{"type": "text", "text": head, **CACHE_CONTROL}, {"type": "text", "text": tail}]
