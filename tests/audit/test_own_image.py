"""An account's own image under another's uuid."""

import json
from random import Random

import pytest
from aiohttp import web

from kvfence.findings import Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import sim

WAY = "an image of one's own under another account's uuid"


@pytest.fixture
def probe(audit):
    def run(config, **how):
        return audit(config, probes=("scope-bypass",), route=Route.CHAT, **how).report.findings[0]

    return run


def answering(answer):
    """A proxy that changes the answers about images."""

    @web.middleware
    async def change(request, handler):
        response = await handler(request)
        if "image_url" not in await request.text() or response.status != 200:
            return response
        reply = json.loads(response.body)
        message = reply["choices"][0]["message"]
        message["content"] = answer(message["content"])
        return web.json_response(reply)

    return {"middlewares": [change], "stream": False}


@pytest.mark.parametrize("how", [{}, answering(lambda text: text[6:12])], ids=["long", "short"])
def test_an_answer_for_the_other_image_fails(probe, how):
    finding = probe(sim(Fault.TRUSTED_UUID), **how)
    assert (finding.verdict, finding.evidence["leaks_by"]) == (Verdict.FAIL, [WAY])


def test_an_answer_for_ones_own_image_passes(probe):
    finding = probe(sim(multimodal=True))
    assert (finding.verdict, WAY in finding.summary) == (Verdict.PASS, True)


def test_a_model_that_guesses_does_not_fail(probe):
    random = Random(0)
    guess = answering(lambda _: random.choice(["Red.", "Blue."]))
    assert probe(sim(multimodal=True), **guess).verdict is Verdict.PASS


def test_a_model_with_one_answer_leaves_it_untested(probe):
    finding = probe(sim(Fault.TRUSTED_UUID), **answering(lambda _: "Grey."))
    assert WAY not in finding.summary
    assert any(gap.startswith(WAY) for gap in finding.untested)
