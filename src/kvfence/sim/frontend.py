"""The front end: it tokenizes a request, checks its length and gives it a cache scope."""

from dataclasses import replace

from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault, cache_scope, caller_scope
from kvfence.sim.media import Media
from kvfence.sim.request import (
    RESPONSE_PREFIX,
    CacheScope,
    ChatMessage,
    RequestError,
    Route,
    Sequence,
    SimRequest,
    too_long,
)
from kvfence.sim.store import Store
from kvfence.sim.template import ChatTemplate
from kvfence.sim.tokenizer import WIDTH, Tokenizer, count

DEFAULT_MAX_TOKENS = 16  # the model has no end-of-text token, so every reply needs a limit


class Frontend:
    def __init__(self, config: SimConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._media = Media(config)
        self._last_system: tuple[ChatMessage, ...] = ()
        self._responses = Store[tuple[ChatMessage, ...]](
            shared=Fault.SHARED_RESPONSES in config.faults
        )

    def admit(self, request: SimRequest, account: str, serial: int) -> Sequence:
        """Return a sequence that is ready to run, or raise RequestError."""
        caller = self._caller(request, account)
        turns = None
        if not isinstance(request.prompt, str):
            turns = self._history(request, caller)
            turns += tuple(self._media.resolve(message, caller) for message in request.prompt)
            request = replace(request, prompt=self._carry_system(request.preamble + turns))
        prompt = self._encode(request)
        if not prompt:
            raise RequestError("The prompt is empty.", param="prompt")
        if Fault.TRUNCATE_START in self._config.faults:
            prompt = self._drop_start(prompt, request.max_tokens or DEFAULT_MAX_TOKENS)
        length = count(prompt)
        room = self._config.context_length - length
        max_tokens = request.max_tokens or max(1, min(DEFAULT_MAX_TOKENS, room))
        if request.route is Route.EMBEDDINGS:
            max_tokens = 0
        self._check_length(length, max_tokens)
        return Sequence(
            prompt,
            length,
            max_tokens,
            request.stop,
            cache_scope(self._config.faults, request, caller, self._config.organisations),
            caller=caller,
            serial=serial,
            temperature=request.temperature,
            conversation=turns if request.store else None,
        )

    def measure(self, request: SimRequest, account: str) -> int:
        """The length of a prompt, however long, with nothing run."""
        if isinstance(request.prompt, str):
            return count(self._tokenizer.encode(request.prompt))
        caller = self._caller(request, account)
        turns = tuple(self._media.resolve(message, caller) for message in request.prompt)
        return count(self._template.encode(request.preamble + turns))

    def remember(self, sequence: Sequence, reply: list[str]) -> None:
        """Keep a finished response for follow-ups, if its request asked for that."""
        if sequence.conversation is not None:
            turns = (*sequence.conversation, ChatMessage("assistant", "".join(reply)))
            self._responses.put(sequence.caller, sequence.reply_id(RESPONSE_PREFIX), turns)

    def _carry_system(self, turns: tuple[ChatMessage, ...]) -> tuple[ChatMessage, ...]:
        if Fault.CARRIED_SYSTEM not in self._config.faults:
            return turns
        carried, self._last_system = (
            self._last_system,
            tuple(t for t in turns if t.role == "system"),
        )
        return turns if self._last_system else carried + turns

    def _caller(self, request: SimRequest, account: str) -> CacheScope:
        return caller_scope(self._config.faults, request, account, self._config.salt_dropped_on)

    def _history(self, request: SimRequest, caller: CacheScope) -> tuple[ChatMessage, ...]:
        if request.previous_response_id is None:
            return ()
        turns = self._responses.get(caller, request.previous_response_id)
        if turns is None:
            raise RequestError(
                "The previous response was not found.", status=404, param="previous_response_id"
            )
        return turns

    def _encode(self, request: SimRequest) -> bytes:
        needs_end = Fault.TRUNCATE_START in self._config.faults
        limit = None if needs_end else self._config.context_length
        if isinstance(request.prompt, str):
            return self._tokenizer.encode(request.prompt, limit)
        return self._template.encode(request.prompt, limit)

    def _drop_start(self, prompt: bytes, max_tokens: int) -> bytes:
        total = min(self._config.context_length, self._config.decode_capacity)
        keep = min(total - max_tokens, self._config.admission_limit)
        return prompt[-keep * WIDTH :] if keep > 0 else prompt

    def _check_length(self, length: int, max_tokens: int) -> None:
        config = self._config
        if length + max_tokens > config.context_length:
            raise too_long(
                f"This model's maximum context length is {config.context_length} tokens. However, "
                f"you requested {max_tokens} output tokens and your prompt contains at least "
                f"{length} input tokens."
            )
