"""Prometheus text from an engine or a router, or a scrape that holds several of them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from kvfence.check.facts import Fact, Node, Origin, Position, Program, Reading, UnreadInput, role_of
from kvfence.check.sources.engine_info import VLLM_FLAG_NAMES, as_size, from_python
from kvfence.check.sources.source import Source

MAX_LINE = 16_384

POOL, CONTEXT = "sglang:max_total_num_tokens", "sglang:context_len"
CACHE, GUARD, CHECK = "vllm:cache_config_info", "kvfence_guard_active", "kvfence_guard_check"
# Each with the one label that matters.
_COUNTERS = {
    "sglang:decode_deferred_kv_release_total": "outcome",
    "sglang:num_decode_deferred_kv_release_reqs": "",
    "sglang:num_requests_total": "",
    "vllm:request_success_total": "finished_reason",
    GUARD: "mode",
    CHECK: "check",
    "kvfence_guard_screened_total": "",
    "kvfence_guard_requests_total": "outcome",
    "kvfence_guard_violations_total": "reason",
    "kvfence_guard_rejections_total": "reason",
    "kvfence_guard_draining": "",
}
_NAMES = (POOL, CONTEXT, CACHE, "sglang:num_running_reqs", "vllm:num_requests_running", *_COUNTERS)
_ROUTERS = {
    "sgl_router_": Program.SGLANG_ROUTER,
    "vllm_router_": Program.VLLM_ROUTER,
    "smg_": Program.OTHER_ROUTER,  # smg's, and also sglang-router 0.3's
    "dynamo_frontend_": Program.DYNAMO,
}
# Some collectors turn the colon into an underscore.
_WANTED = re.compile(
    rf"^({'|'.join(n.replace(':', '[:_]') for n in _NAMES)}|(?:{'|'.join(_ROUTERS)})\w++)"
    r"(?=\{| +[-+\dN])[^\r\n]*",
    re.MULTILINE,
)
# Labels that a scraper adds to tell its targets apart.
_TARGET = ("namespace", "pod", "instance")


@dataclass(frozen=True)
class _Sample:
    name: str
    labels: dict[str, str]
    value: float
    at: Position


def read_metrics(name: str, text: str) -> Reading:
    reading = Reading()
    targets: dict[str, list[_Sample]] = defaultdict(list)
    for sample in _samples(Source(name, text.removeprefix("\ufeff")), reading.unread):
        targets["/".join(filter(None, map(sample.labels.get, _TARGET)))].append(sample)
    for target, samples in targets.items():
        label = next(filter(None, map(samples[0].labels.get, ("pod", "instance"))), target or name)
        reading.nodes += _nodes(label, samples)
    return reading


def _samples(source: Source, unread: list[UnreadInput]) -> Iterator[_Sample]:
    for match in _WANTED.finditer(source.text):
        line, name = match[0], re.sub(r"^(sglang|vllm)_(?!router_)", r"\1:", match[1])
        at = source.position(*match.span())
        try:
            # An engine ends every line, so a bare number at the very end may have lost digits.
            cut = match.end() == len(source.text) and not re.search(r"\.0$|e\+\d\d$", line)
            if len(line) > MAX_LINE or (
                cut and name in (POOL, CONTEXT) and "# TYPE" in source.text
            ):
                raise ValueError
            (family,) = text_string_to_metric_families(line)
            (sample,) = family.samples
            value = float(sample.value)
            if name in _NAMES and not 0 <= value < math.inf:
                raise ValueError
        except (ValueError, IndexError, OverflowError):
            if name in _NAMES and not unread:
                problem = f"a sample of {name} is cut short or broken"
                remedy = "Save /metrics again with `curl -f -o FILE`, or give the node's URL."
                unread.append(UnreadInput(Position(at.file, at.line), problem, remedy))
        else:
            yield _Sample(
                name, sample.labels, value, Position(at.file, at.line, line, 0, len(line))
            )


def _nodes(name: str, samples: list[_Sample]) -> list[Node]:
    # Scrapes that were joined into one file have no target's labels, but differ in these.
    engines: dict[tuple[str, ...], list[_Sample]] = defaultdict(list)
    for sample in samples:
        if sample.name.startswith("sglang:"):
            key = sample.labels.get("engine_type", ""), sample.labels.get("model_name", "")
            engines[key].append(sample)
        elif sample.name.startswith("vllm:"):
            engines["vllm",].append(sample)
    guard = [sample for sample in samples if sample.name.startswith("kvfence_guard_")]
    if len(engines) == 1:  # among several, nothing says whose the guard is
        next(iter(engines.values())).extend(guard)
    elif guard and not engines:  # the guard serves its metrics even where the engine's are off
        engines["guard",] = guard
    names = [name] if len(engines) == 1 else [f"{name}#{n + 1}" for n in range(len(engines))]
    nodes = [_engine(*pair) for pair in zip(names, engines.values(), strict=True)]
    for prefix, program in _ROUTERS.items():
        if first := next((s for s in samples if s.name.startswith(prefix)), None):
            name += "#router" if nodes else ""
            return [*nodes, Node.router(name, first.at, Origin.METRICS, program)]
    return nodes


def _engine(name: str, samples: list[_Sample]) -> Node:
    first = samples[0]
    program = {"vllm": Program.VLLM, "sglang": Program.SGLANG}.get(first.name.partition(":")[0])
    node = Node(name, first.at, {Origin.METRICS}, program)
    node.role = role_of(_label(first, "engine_type"))
    node.model = next(filter(None, (_label(s, "model_name") for s in samples)), None)
    pools = [Fact(int(s.value), s.at) for s in samples if s.name == POOL and s.value >= 1]
    contexts = [Fact(int(s.value), s.at) for s in samples if s.name == CONTEXT and s.value >= 1]
    for sample in samples:
        if sample.name in _COUNTERS:
            _count(node, sample)
        elif sample.name == CACHE:
            _take_cache_config(node, sample)
            pools += filter(None, [as_size(_label(sample, "kv_cache_size_tokens"))])
    node.pool_tokens = min(pools, key=lambda fact: fact.value, default=None)
    node.context_length = max(contexts, key=lambda fact: fact.value, default=None)
    return node


def _take_cache_config(node: Node, sample: _Sample) -> None:
    for key in sample.labels.keys() - {*_TARGET, "job", "engine"}:
        if not key.startswith("_") and (fact := _label(sample, key)):
            flag = VLLM_FLAG_NAMES.get(key, key)
            node.flags.setdefault(flag, Fact(from_python(fact.value), fact.at))


def _count(node: Node, sample: _Sample) -> None:
    label = _COUNTERS[sample.name]
    key = sample.name + (f"{{{label}={sample.labels[label]}}}" if label in sample.labels else "")
    now, before = Fact(sample.value, sample.at), node.counters.get(key)
    if before and sample.name in (GUARD, CHECK):  # a sum would hide a rank that it does not cover
        now = min(before, now, key=lambda fact: fact.value)
    elif before:
        now = Fact(before.value + now.value, before.at if before.value else now.at)
    node.counters[key] = now


def _label(sample: _Sample, name: str) -> Fact[str] | None:
    value, at = sample.labels.get(name), sample.at
    if not value:
        return None
    match = re.search(rf'\b{re.escape(name)}="[^"]*"', at.text)
    return Fact(value, Position(at.file, at.line, at.text, *match.span()) if match else at)
