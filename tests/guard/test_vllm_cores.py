"""A front's survey of data-parallel engine cores, some on other machines."""

import asyncio
from types import SimpleNamespace

import pytest

from kvfence.guard import counters
from kvfence.guard.health import Health
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.vllm import cores

OBSERVING = Settings(mode=Mode.OBSERVE)  # in which a failure does not end this process


class Client:
    """Stands in for vLLM's. An engine is its answer, or the error that the call raises."""

    def __init__(self, *engines, index=0):
        self.core_engines, self.client_index = list(engines), index
        self.resources = SimpleNamespace(engine_dead=False)

    async def _call_utility_async(self, method, *, engine):
        assert method == cores.CALL
        if isinstance(engine, Exception):
            raise engine
        return engine


def core(*, remote, settings=OBSERVING, **figures):
    monitor = Monitor(settings)
    for name, value in ({"active": 1} | figures).items():
        monitor.counters[name] = value
    report = cores.report(monitor)
    if remote:
        report["folder"] = "elsewhere"
        for name in counters.NAMES:
            monitor.counters[name] = 0
    return report


def surveyed(*clients, then=()):
    """The front's monitor. `then` replaces the engines for a second survey."""

    async def run():
        for client in clients:
            watcher = cores.Cores(monitor, client)
            await watcher.checked.wait()
            if then:
                client.core_engines = then
                await watcher.survey()

    monitor = Monitor(OBSERVING)
    asyncio.run(run())
    return monitor


def test_each_core_counts_once_however_many_servers_ask():
    engines = core(remote=False, verified=1), core(remote=True, verified=2)
    assert not surveyed(Client(*engines), Client(*engines, index=1), then=engines).broken
    assert (counters.totals()["verified"], counters.totals()["active"]) == (3, 2)


def test_a_front_with_no_core_of_its_own_has_the_health_of_the_others():
    surveyed(Client(core(remote=True)))
    assert Health().unfit(asked=True) is None
    surveyed(Client(core(remote=True), core(remote=True, draining=1)))
    assert "draining" in Health().unfit(asked=True)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: Exception("object has no attribute"), "runs without the guard"),
        (lambda: core(remote=True, settings=Settings(mode=Mode.ENFORCE)), "another mode"),
        (lambda: core(remote=True, settings=Settings(Mode.OBSERVE, strict=True)), "other checks"),
    ],
)
def test_one_core_that_is_not_guarded_alike_fails_the_front(other, cause, capsys):
    assert surveyed(Client(core(remote=False), other())).broken
    assert cause in capsys.readouterr().err
    assert Health().unfit(asked=True)


def test_a_core_that_stops_later_is_left_to_vllm():
    assert not surveyed(Client(core(remote=True)), then=[Exception("shutting down")]).broken
