"""The command that starts one vLLM node."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import forking, plugins
from lab.launch import NodeSettings
from lab.loopback import HOST

ON_A_CPU = (
    "--dtype=float32",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={512 * 2**20}",
    # On a CPU this is the share of RAM that must be free at the start.
    "--gpu-memory-utilization=0.1",
)
PRELOADED = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
)
CPU_PLUGIN = {"vllm.general_plugins": {"lab_vllm": "lab_vllm:install"}}
SHIMS = {("0.33.0", "tiny-nemotron-h"): "mamba"}


@dataclass(frozen=True)
class Launcher(NodeSettings):
    """Builds each node's command. Its `own` variables override the deployment's."""

    triton: Path | None
    """A folder that holds Triton. With it, vLLM takes the V2 model runner."""

    def command(self, port: int, own: Mapping[str, str], keys: Sequence[str] = ()) -> list[str]:
        variables = {**self._variables(), **own}
        return [
            *("env", *(f"{name}={value}" for name, value in variables.items())),
            *self._program(),
            *("serve", str(self.model.folder), "--served-model-name", self.model.name),
            *(["--api-key", *keys] if keys else []),
            *("--host", HOST, "--port", str(port), "--max-model-len", str(self.context)),
            *(*ON_A_CPU, "--enable-prefix-caching"),
            *(["--enable-prompt-tokens-details"] if self.cache_report else []),
        ]

    def _variables(self) -> dict[str, str]:
        path, variables = [self.triton, self.env.get("PYTHONPATH")], {}
        if shims := self.env.get("LAB_SHIMS") or SHIMS.get((self.version, self.model.name)):
            path.append(
                plugins.distribution("lab_vllm", Path(__file__).with_name("cpu"), CPU_PLUGIN)
            )
            variables["LAB_SHIMS"] = shims
        return {**variables, "PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}

    def _program(self) -> list[str]:
        if not self.fork:
            return [str(self.venv.folder / "bin/vllm")]
        # Plugins join the path after the fork, so guarded and unguarded nodes share their imports.
        env = {**self.env, "PYTHONPATH": str(self.triton or "")}
        forked = forking.launcher(self.venv.python, env, PRELOADED)
        return [str(self.venv.python), *forked, "vllm.entrypoints.cli.main"]
