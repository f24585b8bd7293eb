"""The command that starts one SGLang node, with its model's and its modes' needs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import plugins, tiny
from lab.loopback import HOST
from lab.models import Model
from lab.sglang import modes
from lab.sglang.installer import install_nixl
from lab.venv import Venv

HERE = Path(__file__).parent
LAUNCHER = ("-m", "sglang.launch_server")
# -P keeps this folder's modules off the engine's path.
FORKING_LAUNCHER = ("-P", str(HERE / "forking.py"))
ON_A_CPU = (
    "--device=cpu",
    "--attention-backend=torch_native",
    "--dtype=float32",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
    "--max-running-requests=8",
)


@dataclass(frozen=True)
class Launcher:
    """What the nodes of one deployment have in common."""

    venv: Venv
    model: Model
    fork: bool
    context: int
    cache_report: bool
    env: Mapping[str, str]
    """The variables that every process inherits. They override a mode's."""

    def command(
        self, port: int, pool: int, role: Sequence[str], chosen: Sequence[modes.Mode]
    ) -> list[str]:
        return [
            *("env", *(f"{name}={value}" for name, value in self._variables(chosen).items())),
            *(str(self.venv.python), *(FORKING_LAUNCHER if self.fork else LAUNCHER), *ON_A_CPU),
            *("--model-path", str(self.model.folder), "--served-model-name", self.model.name),
            *("--host", HOST, "--port", str(port)),
            *("--context-length", str(self.context), "--max-total-tokens", str(pool)),
            "--enable-metrics",
            *(["--enable-cache-report"] if self.cache_report else []),
            *role,
            *modes.arguments(chosen),
        ]

    def _variables(self, chosen: Sequence[modes.Mode]) -> dict[str, str]:
        variables = {name: value for mode in chosen for name, value in mode.env.items()}
        if self.fork and (family := tiny.FAMILIES.get(self.model.name)):
            # Otherwise SGLang imports each of its two hundred models, to learn their names.
            modules = {path.stem for path in self.venv.site.glob("sglang/srt/models/*.py")}
            unused = sorted(modules - {*family.sglang_modules})
            variables["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
        variables = {name: value for name, value in variables.items() if name not in self.env}
        if any(mode.shims is not None for mode in chosen):
            shims = dict.fromkeys(shim for mode in chosen for shim in mode.shims or ())
            path = [*_shim_folders(), *([install_nixl()] if "nixl" in shims else [])]
            inherited = filter(None, [self.env.get("PYTHONPATH")])
            variables["PYTHONPATH"] = os.pathsep.join([*map(str, path), *inherited])
            variables["LAB_SHIMS"] = " ".join(shims)
        return variables


def _shim_folders() -> list[Path]:
    entry_points = {"sglang.srt.plugins": {"lab_cpu": "lab_cpu:install"}}
    return [
        plugins.distribution("sgl_kernel", HERE / "kernels", {}),
        plugins.distribution("lab_cpu", HERE / "cpu", entry_points),
    ]
