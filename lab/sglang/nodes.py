"""The command that starts one SGLang node, with its model's and its modes' needs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import forking, plugins, tiny
from lab.launch import NodeSettings
from lab.loopback import HOST
from lab.sglang import modes
from lab.sglang.installer import install_nixl

HERE = Path(__file__).parent
CPU_PLUGIN = {"sglang.srt.plugins": {"lab_cpu": "lab_cpu:install"}}
PRELOADED = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.models.registry",
)
ON_A_CPU = (
    "--device=cpu",
    "--attention-backend=torch_native",
    "--dtype=float32",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
    "--max-running-requests=8",
)


@dataclass(frozen=True)
class Launcher(NodeSettings):
    """Builds each node's command. The deployment's variables override a mode's."""

    def command(
        self, port: int, pool: int, role: Sequence[str], chosen: Sequence[modes.Mode]
    ) -> list[str]:
        return [
            *("env", *(f"{name}={value}" for name, value in self._variables(chosen).items())),
            *(str(self.venv.python), *(self._forked() if self.fork else ["-m"])),
            *("sglang.launch_server", *ON_A_CPU),
            *("--model-path", str(self.model.folder), "--served-model-name", self.model.name),
            *("--host", HOST, "--port", str(port)),
            *("--context-length", str(self.context), "--max-total-tokens", str(pool)),
            "--enable-metrics",
            *(["--enable-cache-report"] if self.cache_report else []),
            *role,
            *modes.arguments(chosen),
        ]

    def _variables(self, chosen: Sequence[modes.Mode]) -> dict[str, str]:
        wanted = {name: value for mode in chosen for name, value in mode.env.items()}
        variables = {name: value for name, value in wanted.items() if name not in self.env}
        shims = dict.fromkeys(shim for mode in chosen for shim in mode.shims or ())
        path = self._kernels()
        if any(mode.shims is not None for mode in chosen):
            path.append(plugins.distribution("lab_cpu", HERE / "cpu", CPU_PLUGIN))
            variables["LAB_SHIMS"] = " ".join(shims)
        if "nixl" in shims:
            path.append(install_nixl())
        folders = filter(None, [*map(str, path), self.env.get("PYTHONPATH")])
        return {**variables, "PYTHONPATH": os.pathsep.join(folders)}

    def _forked(self) -> list[str]:
        # Plugins join the path after the fork, so guarded and unguarded nodes share their imports.
        env = {**self.env, "PYTHONPATH": os.pathsep.join(map(str, self._kernels()))}
        if self.model.name in tiny.FAMILIES:
            # Otherwise SGLang imports each of its two hundred models, to learn their names.
            modules = {path.stem for path in self.venv.site.glob("sglang/srt/models/*.py")}
            for name, family in tiny.FAMILIES.items():
                needs_kernels = name in modes.FAMILIES and name != self.model.name
                if self.version == modes.SHIMMED_VERSION or not needs_kernels:
                    modules -= {*family.sglang_modules}
            env.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(sorted(modules)))
        return forking.launcher(self.venv.python, env, PRELOADED)

    def _kernels(self) -> list[Path]:
        if self.version != modes.SHIMMED_VERSION and self.model.name not in modes.FAMILIES:
            return []
        return [plugins.distribution("sgl_kernel", HERE / "kernels", {})]
