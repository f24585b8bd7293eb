"""Watches a simulator on loopback, on a clock that jumps from one run to the next."""

from dataclasses import dataclass, field

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvfence.audit.accounts import load_accounts
from kvfence.audit.options import AuditOptions
from kvfence.sim import SimConfig, running
from kvfence.watch.clock import Clock
from kvfence.watch.metrics import WatchCollector
from kvfence.watch.settings import WatchSettings
from kvfence.watch.watcher import Watcher
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.audit.harness import SHALLOW

EPOCH = 1_800_000_000


class FakeClock(Clock):
    def __init__(self):
        self.time = 0.0
        self.sleeps = []

    def elapsed(self):
        return self.time

    def now(self):
        return EPOCH + self.time

    async def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.time += seconds


class Scrape:
    """The metrics as Prometheus would have read them when a run ended."""

    def __init__(self, watcher, line):
        registry = CollectorRegistry()
        registry.register(WatchCollector(watcher))
        self.line, self.text = line, generate_latest(registry).decode()
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def all(self, name, **labels):
        return [
            s
            for s in self.samples
            if s.name == f"kvfence_{name}" and labels.items() <= s.labels.items()
        ]

    def sum(self, name, **labels):
        assert self.all(name, **labels)
        return sum(sample.value for sample in self.all(name, **labels))

    def verdicts(self, **labels):
        return {s.labels["verdict"] for s in self.all("verdict", **labels) if s.value}


@dataclass
class Watched:
    runs: list[Scrape] = field(default_factory=list)
    status: int | None = None

    @property
    def outcomes(self):
        return [run.line.split()[3].rstrip(":") for run in self.runs]


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def watch(clock):
    async def run(*faults, proxy=None, sim=None, options=None, **settings):
        """`proxy(run, request)` may answer in the simulator's place; runs count from 0."""
        watched = Watched()

        @web.middleware
        async def front(request, handler):
            response = await proxy(len(watched.runs), request) if proxy else None
            return await handler(request) if response is None else response

        config = SimConfig(faults=frozenset(faults), **{"context_length": 512, **(sim or {})})
        async with running(config, middlewares=[front]) as simulator:
            defaults = {
                "accounts": load_accounts(salted=True),
                "salted": True,
                "probes": ("cross-canary", "length-boundary"),
                "routes": (Route.COMPLETIONS,),
                "cache_delay": 0.01,
                **SHALLOW,
            }
            watcher = Watcher(
                AuditOptions(Endpoint.parse(simulator.url), **defaults | (options or {})),
                WatchSettings(**settings),
                lambda line: watched.runs.append(Scrape(watcher, line)),
                clock,
            )
            watched.status = await watcher.run()
        return watched

    return run
