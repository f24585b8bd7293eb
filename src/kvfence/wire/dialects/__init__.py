"""How each API spells a request, and where its reply keeps the text and the counts."""

from kvfence.wire.dialects.anthropic import MessagesDialect
from kvfence.wire.dialects.base import Dialect, MalformedReplyError, count, dig
from kvfence.wire.dialects.openai import ChatDialect, CompletionsDialect, EmbeddingsDialect
from kvfence.wire.dialects.responses import ResponsesDialect
from kvfence.wire.messages import Route

__all__ = ["DIALECTS", "MalformedReplyError", "count", "dig"]

DIALECTS: dict[Route, Dialect] = {
    Route.COMPLETIONS: CompletionsDialect(),
    Route.CHAT: ChatDialect(),
    Route.RESPONSES: ResponsesDialect(),
    Route.MESSAGES: MessagesDialect(),
    Route.EMBEDDINGS: EmbeddingsDialect(),
}
