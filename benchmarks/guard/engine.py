"""The guard's cost in a real engine, against the same load with no guard.

python -m lab isolated -- python -m benchmarks.guard.engine sglang 0.5.23 pair --variant strict
"""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from lab import LabError, plugins
from lab.deployment import Deployment
from lab.engines import ENGINES
from lab.workload import Result, metrics, mixed

TARGET = 0.01  # of step time, with the default settings
VARIANTS = ("strict", "wipe")


@dataclass(frozen=True)
class Measure:
    load: Result
    shares: dict[str, float]  # of step time spent in hooks, by node

    @property
    def throughput(self) -> float:
        return self.load.reply_tokens / self.load.seconds


def load(url: str, requests: int, seed: int) -> Result:
    """Prompts of about 100 tokens and replies of about 32, four at a time."""
    result = mixed(
        url, requests, seed, fresh=(52, 84), reply=(24, 40), long=0, aborted=0, concurrency=4
    )
    if set(result.outcomes) != {"ok"}:
        raise LabError(f"not all were served: {dict(result.outcomes)} {result.errors[:1]}")
    return result


def hook_share(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    def change(name: str) -> float:
        return after.get(f"kvfence_guard_{name}", 0) - before.get(f"kvfence_guard_{name}", 0)

    if not (change("step_seconds_total") and change('requests_total{outcome="verified"}')):
        raise LabError("a node's guard timed no step or verified no request, so it is not at work")
    return change("hook_seconds_total") / change("step_seconds_total")


def measure(deployment: Deployment, requests: int, *, guarded: bool) -> Measure:
    load(deployment.url, 2, seed=1)  # an engine's first steps are slow
    nodes = deployment.nodes if guarded else {}
    before = {name: metrics(url) for name, url in nodes.items()}
    result = load(deployment.url, requests, seed=0)
    return Measure(result, {n: hook_share(before[n], metrics(url)) for n, url in nodes.items()})


def describe(found: Measure, peer: Measure) -> str:
    hooks = ", ".join(f"{name} {share:.2%}" for name, share in found.shares.items())
    return (
        f"hooks as a share of step time: {hooks}; throughput "
        f"{found.throughput / peer.throughput:.2f} times, p99 {found.load.p99 / peer.load.p99:.2f}"
        " times the unguarded run's"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("sglang", "vllm"))
    parser.add_argument("version")
    parser.add_argument("layout")
    parser.add_argument("--variant", action="append", choices=VARIANTS, default=[])
    parser.add_argument("--requests", type=int, default=32, help="for each variant")
    options = parser.parse_args()
    engine = ENGINES[options.engine]
    layouts = {layout.__name__: layout for layout in engine.layouts}
    if options.version not in engine.versions or options.layout not in layouts:
        parser.error(f"{engine.title} has {', '.join(engine.versions)}, as {', '.join(layouts)}")
    if options.requests < 2:
        parser.error("--requests must be at least 2")

    def run(env: dict[str, str]) -> Measure:
        with layouts[options.layout](options.version, env=env) as deployment:
            return measure(deployment, options.requests, guarded=bool(env))

    try:
        peer = run({})
        print(f"no guard: {peer.throughput:.1f} tokens/s, p99 {peer.load.p99:.2f} s", flush=True)
        default = run(plugins.environment("enforce"))
        print(f"default: {describe(default, peer)}", flush=True)
        for variant in dict.fromkeys(options.variant):
            found = run(plugins.environment("enforce", None, **{variant: 1}))
            print(f"{variant}: {describe(found, peer)}", flush=True)
    except LabError as error:
        parser.exit(2, f"{error}\n")
    met = max(default.shares.values()) < TARGET
    print(f"the target, under {TARGET:.0%} by default, is {'met' if met else 'missed'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
