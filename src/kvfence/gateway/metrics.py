"""One worker's Prometheus metrics. They are counted in plain dicts and built when scraped."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvfence.gateway.backend import Backend
from kvfence.gateway.proof import RouteState
from kvfence.gateway.tenants import Tenants
from kvfence.gateway.usage import UsageTotals

_PREFIX = "kvfence_gateway_"
_BUCKETS = (0.01, 0.1, 0.5, 1, 2.5, 10, 30, 120, 600)


class Counts:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        self.proofs: Counter[tuple[str, str, str]] = Counter()
        self.dropped_fields: Counter[tuple[str]] = Counter()
        self.would_refuse: Counter[tuple[str, str]] = Counter()
        self.reloads: Counter[tuple[str]] = Counter()
        self.usage = UsageTotals()
        self.buckets: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def request(self, route: str | None, decision: str, seconds: float) -> None:
        route = route or "other"
        self.requests[route, decision] += 1
        self.buckets[route][bisect_left(_BUCKETS, seconds)] += 1
        self.seconds[route] += seconds

    def fields(self, route: str, entry: dict[str, Any]) -> None:
        """Count what a request's log entry says was dropped, or would have been refused."""
        self.dropped_fields[route,] += "dropped" in entry
        self.would_refuse.update({(route, each["code"]) for each in entry.get("would_refuse", ())})


@dataclass(frozen=True)
class Gauges:
    backends: Sequence[Backend]
    ready: bool
    active: int
    dropped_lines: int
    tenants: Tenants


class Metrics(Collector):
    def __init__(self, counts: Counts, status: Callable[[], Gauges]) -> None:
        self._counts = counts
        self._status = status
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counts, status = self._counts, self._status()
        for name, about, labels, values in (
            ("requests", "Requests, by decision", ["route", "decision"], counts.requests),
            ("proof_events", "Proofs' events", ["upstream", "route", "kind"], counts.proofs),
            ("requests_with_dropped_fields", "Served without", ["route"], counts.dropped_fields),
            ("would_refuse", "Served in observe mode", ["route", "code"], counts.would_refuse),
            ("reloads", "Reloads of the configuration", ["outcome"], counts.reloads),
            ("tenant_requests", "By tenant", ["tenant", "outcome"], counts.usage.requests),
            ("tenant_tokens", "As upstreams report them", ["tenant", "kind"], counts.usage.tokens),
            ("log_lines_dropped", "Lines that were not written", [], {(): status.dropped_lines}),
        ):
            counter = CounterMetricFamily(_PREFIX + name, about, labels=labels)
            for key, count in values.items():
                counter.add_metric(key, count)
            yield counter
        yield GaugeMetricFamily(f"{_PREFIX}ready", "Whether /readyz is 200", status.ready)
        yield GaugeMetricFamily(f"{_PREFIX}active_requests", "In progress", status.active)
        if (age := status.tenants.keys_age) is not None:
            stale = status.tenants.problem is not None
            yield GaugeMetricFamily(f"{_PREFIX}jwks_age_seconds", "Since the keys were read", age)
            yield GaugeMetricFamily(f"{_PREFIX}jwks_stale", "Whether the last read failed", stale)
        yield self._durations()
        yield from _upstreams(status.backends)

    def _durations(self) -> Metric:
        name, edges = f"{_PREFIX}request_seconds", [*map(str, _BUCKETS), "+Inf"]
        histogram = HistogramMetricFamily(name, "From head to last byte", labels=["route"])
        for route, buckets in self._counts.buckets.items():
            steps = list(zip(edges, accumulate(buckets), strict=True))
            histogram.add_metric([route], steps, self._counts.seconds[route])
        return histogram


def _upstreams(backends: Sequence[Backend]) -> Iterator[Metric]:
    ready = GaugeMetricFamily(f"{_PREFIX}upstream_ready", "Can serve", labels=["upstream"])
    limit = GaugeMetricFamily(f"{_PREFIX}max_input_tokens", "Longest prompt", labels=["upstream"])
    up = GaugeMetricFamily(f"{_PREFIX}upstream_up", "Answers", labels=["upstream"])
    silent = GaugeMetricFamily(f"{_PREFIX}silent_nodes", "Gave no limit", labels=["upstream"])
    routes = GaugeMetricFamily(
        f"{_PREFIX}route_state",
        "1 for the state that a route's proof is in",
        labels=["upstream", "model", "route", "shape", "state"],
    )
    for backend in backends:
        ready.add_metric([backend.name], not backend.not_ready)
        up.add_metric([backend.name], not backend.admission.down)
        silent.add_metric([backend.name], backend.admission.silent_nodes)
        if backend.admission.limit:
            limit.add_metric([backend.name], backend.admission.limit)
        for model, route, shape, now in backend.prover.states():
            for state in RouteState:
                routes.add_metric([backend.name, model, route, shape, state], state is now)
    yield from (ready, up, silent, limit, routes)
