"""`kvfence check` on 1,000 nodes against 100: python -m benchmarks.check_nodes"""

import sys
import tempfile
import time
from pathlib import Path

from kvfence.check.run import CheckOptions, run_check
from kvfence.report import json

TARGET = 12
ROUNDS = 5

_WORKLOAD = """\
apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}}}
spec:
  template:
    spec:
      containers:
        - name: engine
          image: lmsysorg/sglang:v0.5.19
          command: [python3, -m, sglang.launch_server]
          args: [--model-path, org/model, --disaggregation-mode, {role}, --api-key, key-of-{name}]
---
"""
_LOG = """\
[2026-09-01 10:00:00] server_args={{'model_path': 'org/model', 'disaggregation_mode': '{role}'}}
[2026-09-01 10:01:00] max_total_num_tokens={pool}, chunked_prefill_size=8192, \
max_prefill_tokens=16384, max_running_requests=64, context_len=1048576, available_gpu_mem=9.00 GB
"""


def _write(folder: Path, nodes: int) -> None:
    """A workload and a log for each node, with a pool of its own so that no findings merge."""
    workloads = []
    for number in range(nodes):
        role = ("prefill", "decode")[number % 2]
        name = f"{role}-{number}"
        workloads.append(_WORKLOAD.format(name=name, role=role))
        (folder / f"{name}-7d9f.log").write_text(_LOG.format(role=role, pool=681_280 + number))
    (folder / "workloads.yaml").write_text("".join(workloads))


def _seconds(folder: Path, nodes: int) -> float:
    started = time.process_time()
    report = run_check(CheckOptions([str(folder)]))
    json.render(report)
    spent = time.process_time() - started
    if len(report.target["nodes"]) != nodes:
        sys.exit(f"{nodes} nodes were read as {len(report.target['nodes'])}")
    return spent


def main() -> int:
    best = {}
    for nodes in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder), nodes)
            best[nodes] = min(_seconds(Path(folder), nodes) for _ in range(ROUNDS))
        print(f"{nodes:>5,} nodes: {best[nodes]:.3f} CPU s")
    ratio = best[1000] / best[100]
    print(f"ratio {ratio:.1f}, against a target of {TARGET}")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
