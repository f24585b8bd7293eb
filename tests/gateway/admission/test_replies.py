"""From SGLang 1.0.1, prefill counts the reply against its own pool."""

import pytest

from kvfence.gateway.refusal import Refusal
from kvfence.wire.messages import Route
from tests.gateway.admission.examples import Bound, sglang


async def admits(admission, tokens, **fields):
    bound = Bound(Route.COMPLETIONS, {"prompt": [1] * tokens, **fields})
    try:
        await admission.admit(bound)
    except Refusal:
        assert not admission.fits_by_size(bound)
        return False
    return True


@pytest.fixture
def pair(mock, learn):
    async def start(version="1.0.1", decode=2042, **upstream):
        halves = (sglang("prefill", 506, version), sglang("decode", decode, version))
        return await learn(await mock({}), nodes=[await mock(h) for h in halves], **upstream)

    return start


@pytest.mark.parametrize(
    ("tokens", "fields", "admitted"),
    [
        (400, {"max_tokens": 112}, True),
        (400, {"max_tokens": 113}, False),
        (400, {"max_tokens": 1, "max_completion_tokens": 113}, False),
        (496, {}, True),
        (497, {}, False),
        (506, {"max_tokens": 6}, True),
        (1, {"max_tokens": 10**9}, False),
    ],
)
async def test_prompt_and_reply_must_fit_a_smaller_prefill(pair, tokens, fields, admitted):
    assert await admits(await pair(), tokens, **fields) is admitted


@pytest.mark.parametrize("other", [{"version": "0.5.23"}, {"decode": 506}, {"topology": "guarded"}])
async def test_where_no_half_would_be_left_waiting_the_engine_decides(pair, other):
    assert await admits(await pair(**other), 400, max_tokens=113)
