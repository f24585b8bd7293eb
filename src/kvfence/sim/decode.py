"""The decode node: it runs the model on whatever its reserved pages hold."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice

from kvfence.sim.config import SimConfig
from kvfence.sim.model import CopyingModel
from kvfence.sim.pool import PagePool, Pages
from kvfence.sim.request import Sequence
from kvfence.sim.sampler import Sampler
from kvfence.sim.stop import StopFilter
from kvfence.sim.tokenizer import Tokenizer, count

_BURST = 256  # tokens in a step that takes no time, before other requests get a turn


class SimDecode:
    def __init__(self, config: SimConfig, tokenizer: Tokenizer) -> None:
        self._step_seconds = config.decode_step_seconds
        self._seed = config.seed
        self._reasoning_tokens = config.reasoning_tokens
        self._tokenizer = tokenizer
        self._model = CopyingModel(config, tokenizer)
        self.pool = PagePool(config.decode_capacity, config.page_size)

    async def run(self, sequence: Sequence, pages: Pages) -> AsyncIterator[list[str]]:
        """Yield each step's pieces of text, and record in `sequence` how the reply ended."""
        stop = StopFilter(sequence.stop)
        step_size = 1 if self._step_seconds else _BURST
        sampler = None
        if sequence.temperature:
            seed = f"{self._seed}:{sequence.serial}"
            sampler = Sampler(self._tokenizer, sequence.temperature, seed)
        # Reasoning is bland prose. It stays out of the pages, or the model would copy from it.
        # A reasoner's long reply comes in one piece a step, as from an engine ahead of its stream.
        reasoning = min(self._reasoning_tokens, sequence.max_tokens)
        prose = self._model.generate(b"") if reasoning else iter(())
        prose = sampler.vary(prose) if sampler else prose
        while sequence.completion_tokens < reasoning:
            size = min(step_size, reasoning - sequence.completion_tokens)
            sequence.completion_tokens += size
            yield [self._tokenizer.decode(b"".join(islice(prose, size)))]
            await asyncio.sleep(self._step_seconds)
        context = b""
        while True:
            length = sequence.prompt_tokens + sequence.completion_tokens - reasoning
            # Every step reads the pages, so a write that lands in mid-reply changes the rest.
            if (current := self.pool.read(pages, length)) != context:
                context, tokens = current, self._model.generate(current)
                if sampler:
                    tokens = sampler.vary(tokens)
            remaining = sequence.max_tokens - sequence.completion_tokens
            generated, pieces = bytearray(), []
            step = islice(tokens, min(step_size, remaining))
            for token in [b"".join(step)] if reasoning and not sequence.stop else step:
                generated += token
                sequence.completion_tokens += count(token)
                pieces.append(stop.feed(self._tokenizer.decode(token)))
                if stop.stopped_by:
                    sequence.finish_reason, sequence.stopped_by = "stop", stop.stopped_by
                    break
            self.pool.write(pages, bytes(generated), at=length)
            if stop.stopped_by or sequence.completion_tokens == sequence.max_tokens:
                yield [*pieces, stop.held]
                return
            context += generated
            yield pieces
            await asyncio.sleep(self._step_seconds)
