"""Each API's parsing and rendering. A new route is a module here and an entry in APIS."""

from kvfence.sim.api.base import Api
from kvfence.sim.api.chat import ChatApi
from kvfence.sim.api.embeddings import EmbeddingsApi
from kvfence.sim.api.messages import MessagesApi
from kvfence.sim.api.openai import CompletionsApi
from kvfence.sim.api.responses import ResponsesApi
from kvfence.sim.request import Route

APIS: dict[Route, type[Api]] = {
    Route.COMPLETIONS: CompletionsApi,
    Route.CHAT: ChatApi,
    Route.RESPONSES: ResponsesApi,
    Route.MESSAGES: MessagesApi,
    Route.EMBEDDINGS: EmbeddingsApi,
}
