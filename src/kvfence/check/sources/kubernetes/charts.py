"""Helm charts among the inputs, rendered by `helm template` where helm is installed."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvfence.check.facts import Position, UnreadInput
from kvfence.check.sources.signs import launches, mentions_engine

MAX_SECONDS = 30.0  # for one render
MAX_TOTAL_SECONDS = 300.0
MAX_OUTPUT_BYTES = 32 << 20
MAX_MEMORY_BYTES = 2 << 30

_VALUES = re.compile(r"(?:[\w.-]+[-_.])?values(?:[-_.][\w.-]+)?\.ya?ml")
_SOURCE = re.compile(r"^---\n# Source: [^/\n]+/(.+)\n", re.M)
_ENGINE_IMAGE = re.compile(r"image\W{1,4}\S{0,200}(?:vllm|sglang|llm-d)")
_REMEDY = "Render it with your values (and `helm dependency build`), and check the result."


class RenderError(Exception):
    """Why helm gave no output."""


@dataclass
class Rendered:
    # Each template's output: the input that it is credited to, the name to show, and its text.
    outputs: list[tuple[str, str, str]] = field(default_factory=list)
    replaced: set[str] = field(default_factory=set)  # inputs that the outputs stand for
    unread: list[UnreadInput] = field(default_factory=list)


def render_charts(files: Sequence[tuple[str, str]]) -> Rendered:
    """Renders each chart that mentions an engine: with its own values, and with each other set."""
    rendered, deadline = Rendered(), time.monotonic() + MAX_TOTAL_SECONDS
    roots = {Path(n).parent: n for n, _ in files if Path(n).name == "Chart.yaml"}
    if not roots or (helm := shutil.which("helm")) is None:
        return rendered
    charts: dict[Path, dict[str, str]] = defaultdict(dict)
    for name, text in files:
        if root := next((p for p in reversed(Path(name).parents) if p in roots), None):
            charts[root][name] = text
    for root, own in charts.items():
        if any(map(mentions_engine, own.values())):
            _render_chart(str(Path(helm).absolute()), roots[root], own, rendered, deadline)
    return rendered


def _render_chart(
    helm: str, chart: str, files: dict[str, str], rendered: Rendered, deadline: float
) -> None:
    root, names = Path(chart).parent, {Path(name): name for name in files}
    values = [path for path in names if path.parent == root and _VALUES.fullmatch(path.name)]
    shown, runs_engine = set[str](), False
    for extra in [None, *(path for path in values if path.name != "values.yaml")]:
        try:
            output = _template(helm, root, extra, min(MAX_SECONDS, deadline - time.monotonic()))
        except RenderError as error:
            at = Position(names[extra] if extra else chart)
            problem = f"helm could not render this chart: {error}"
            rendered.unread.append(UnreadInput(at, problem, _REMEDY))
            continue
        parts: dict[str, str] = defaultdict(str)
        pieces = _SOURCE.split(output)
        for template, text in zip(pieces[1::2], pieces[2::2], strict=True):
            parts[template] += f"---\n{text}" if parts[template] else text
        how = f"rendered with {extra.name}" if extra else "rendered"
        for template, text in parts.items():
            shown.add(owner := names.get(root / template, chart))
            rendered.outputs.append((owner, f"{root / template} ({how})", text))
        if launches(output) or _ENGINE_IMAGE.search(output):
            runs_engine = True
            rendered.replaced |= {names[extra]} if extra else set()
    for path, name in names.items() if shown else ():
        folders = path.relative_to(root).parts[:-1]
        # A pod that these values switch off may be one that other values switch on.
        idle = name not in shown and ("ontainers:" in files[name] or launches(files[name]))
        is_values = path.name == "values.yaml" and folders[:1] in ((), ("charts",))
        if name == chart or ("templates" in folders and not idle) or (is_values and runs_engine):
            rendered.replaced.add(name)


def _template(helm: str, root: Path, values: Path | None, seconds: float) -> str:
    """helm's output. It is given no cluster, plugin, repository or schema to fetch."""
    if seconds <= 0:
        raise RenderError(f"the charts before it took over {MAX_TOTAL_SECONDS:.0f} s")
    inside = root.resolve()
    links = (path for path in root.rglob("*") if path.is_symlink())
    if any(not Path(os.path.realpath(link)).is_relative_to(inside) for link in links):
        raise RenderError("it links to a file outside its folder")
    release = re.sub(r"[^a-z0-9]+", "-", (values.stem if values else inside.name).lower())
    command = [helm, "template", release[:40].strip("-") or "release", "."]
    command += ["--skip-schema-validation", "--skip-tests"]
    command += [f"--values=./{values.name}"] if values else []
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        env = {"HOME": home, "KUBECONFIG": os.devnull, "PATH": os.environ.get("PATH", "")}
        try:
            with subprocess.Popen(
                command, cwd=root, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            ) as process:
                try:
                    _limit(process.pid)
                    status = process.wait(seconds)
                finally:
                    process.kill()
        except subprocess.TimeoutExpired:
            raise RenderError(f"it took over {seconds:.0f} s") from None
        except OSError as error:
            raise RenderError(error.strerror) from None
        if os.fstat(output.fileno()).st_size > MAX_OUTPUT_BYTES:
            raise RenderError(f"its output is over {MAX_OUTPUT_BYTES >> 20} MiB")
        output.seek(0)
        errors.seek(0)
        if status:
            # Only a whole line is quoted: half a key would not be masked.
            said = re.search(
                r"^Error: (.{1,400})\n", errors.read(1 << 16).decode(errors="replace"), re.M
            )
            raise RenderError(said[1] if said else f"it exited with status {status}")
        return output.read().decode(errors="replace")


def _limit(pid: int) -> None:
    """A template can loop until memory is full. Only Linux lets a parent bound that."""
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):
            resource.prlimit(pid, resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (MAX_OUTPUT_BYTES + 1,) * 2)
