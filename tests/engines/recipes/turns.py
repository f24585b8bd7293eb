"""Chat requests whose prompts no cache has seen."""

import random

from lab.workload import WORDS

TINY = "tiny-llama-copy"


def new_turn(model):
    """Its prompt is several of vLLM's blocks long."""
    text = " ".join(random.choices(WORDS, k=400))
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
