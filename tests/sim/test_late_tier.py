import asyncio

from kvfence.sim.late_tier import LateTier
from kvfence.sim.tokenizer import WIDTH

PROMPT = bytes(range(10 * WIDTH))


async def test_a_prompt_is_hit_in_whole_pages_once_it_is_written():
    prompt, slow = LateTier(0.001, 4), LateTier(3600, 4)
    for tier in prompt, slow:
        tier.insert(PROMPT)
    await asyncio.sleep(0.01)
    assert prompt.match(PROMPT) == PROMPT[: 8 * WIDTH]
    assert prompt.match(PROMPT[: 8 * WIDTH]) == PROMPT[: 4 * WIDTH]
    assert prompt.match(PROMPT[::-1]) == slow.match(PROMPT) == b""
