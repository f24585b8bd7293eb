"""Puts this checkout's guard, and the lab's faults, on an engine's path as installed plugins."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from lab.cache import cached

ROOT = Path(__file__).resolve().parent.parent
KEY = "the lab's key, which is no secret"

_FAULTS = {
    "sglang.srt.plugins": {"lab_faults": "lab_faults.sglang:install"},
    "vllm.general_plugins": {"lab_faults": "lab_faults.vllm:install"},
}


def environment(
    guard: str | None = None, faults: Path | None = None, **settings: object
) -> dict[str, str]:
    """The `env` of a layout. `strict=1` sets KVFENCE_GUARD_STRICT; `faults` is their mailbox."""
    folders, variables = [], {}
    if guard:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        folders.append(distribution("kvfence", ROOT / "src/kvfence", project["entry-points"]))
        variables["KVFENCE_GUARD"] = guard
        for name, value in {"key": KEY, **settings}.items():
            variables[f"KVFENCE_GUARD_{name.upper()}"] = str(value)
    if faults:
        folders.append(distribution("lab_faults", ROOT / "lab/faults", _FAULTS))
        variables["LAB_FAULTS"] = str(faults)
    return {**variables, "PYTHONPATH": ":".join(map(str, folders))} if folders else {}


def distribution(name: str, package: Path, entry_points: Mapping[str, Mapping[str, str]]) -> Path:
    """A folder for PYTHONPATH in which `package` is installed under `name`."""

    def build(folder: Path) -> None:
        (folder / name).symlink_to(package)
        info = folder / f"{name}-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(
            "".join(
                f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in points.items())
                for group, points in entry_points.items()
            )
        )

    return cached(f"plugin-{name}", [str(package), entry_points], build)
