"""The first stage of `make demo-sglang`, with a simulator in the engine's place."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from demos import sglang as demo
from kvfence.demo.stages import LEAKING, PROBES, audited
from kvfence.sim import SimConfig, running
from kvfence.wire.endpoint import Endpoint


@pytest.mark.parametrize(
    ("leaks", "shown"), [((True,), True), ((False, True), True), ((False, False), False)]
)
def test_a_leak_that_the_first_audit_misses_gets_one_disruptive_audit(leaks, shown, monkeypatch):
    sent = []

    async def on_a_simulator(options):
        config = LEAKING if leaks[len(sent)] else SimConfig(context_length=512)
        sent.append((options.probes, options.disruptive))
        async with running(config) as simulator:
            endpoint = Endpoint.parse(simulator.url)
            return await audited(replace(options, endpoint=endpoint, seed=0))

    monkeypatch.setattr(demo, "audited", on_a_simulator)
    stage = demo.leak(SimpleNamespace(url="http://127.0.0.1:1"))
    assert stage.as_expected is shown
    assert sent == [(PROBES, False), (("cross-canary",), True)][: len(leaks)]
    assert ("--disruptive" in stage.setting) is (len(leaks) == 2)
