"""Which files the command's arguments stand for, and what their names promise."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvfence.check.sources.source import STDIN
from kvfence.check.sources.words import vocabulary
from kvfence.errors import InputError

# In a folder, prose and code hold examples of commands, not the deployment's own.
_PROSE = vocabulary(".md .mdx .rst .adoc .tex .html")
_NOT_INPUT = vocabulary(
    ".css .scss .sarif .patch .diff .lock .sum .mod "
    ".py .pyi .pyc .ipynb .go .rs .js .mjs .jsx .ts .tsx .java .kt .scala .rb .proto .sql "
    ".c .cc .cpp .cu .cuh .h .hpp .o .a .so .whl .jar "
    ".png .jpg .jpeg .gif .webp .ico .svg .drawio .excalidraw .pdf .mp3 .mp4 .wav .ttf "
    ".woff .woff2 .npy .npz .pt .pth .pkl .joblib .onnx .safetensors .gguf .parquet"
)
_EXPORTS = (".pdf", ".parquet")  # reported if named like a log
_NOT_ENTERED = {"node_modules", "__pycache__", "site-packages"}
_LOG = re.compile(r"\.log\b|(?<![a-z])logs?(?:\b.*\.(?:zip|tar|tgz)|\.(?:pdf|parquet))\b", re.I)
_REPLY = re.compile(r"server.?info", re.I)
_BUILD = re.compile(r"makefile|dockerfile|containerfile|\.(?:mk|cmake|bzl|hcl)\Z", re.I)
_ROLE = re.compile(r"(?:prefill|decode)(?!r?[a-z])", re.I)
_SAVED_METRICS = re.compile(r"metrics[^.]*(?:\.(?:txt|prom|out))?(?:\.gz)?\Z", re.I)


def is_named_like_a_node(name: str) -> bool:
    """Whether a file in a folder ought to describe a node, to judge by its name."""
    return any(p.search(Path(name).name) for p in (_LOG, _REPLY, _ROLE, _SAVED_METRICS))


def is_named_like_a_log(name: str) -> bool:
    return bool(_LOG.search(Path(name).name))


def is_prose(name: str) -> bool:
    """Whether a file in a folder matters only if it is a saved log."""
    return Path(name).suffix.lower() in _PROSE


def is_build_file(name: str) -> bool:
    """Whether its variables are a build's, such as VLLM_VERSION, and no process's."""
    return bool(_BUILD.search(Path(name).name))


def files_in(targets: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether the user named it."""
    for target in targets:
        if target == "-":
            yield STDIN, True
        elif os.path.isdir(target):  # noqa: PTH112 (Path's raises on an over-long name)
            yield from ((str(path), False) for path in _walk(target))
        else:
            yield target, True


def _walk(root: str) -> Iterator[Path]:
    """A folder's files. A link that may hide a node is given too, so that it is reported."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    inside = Path(root).resolve()
    for folder, folders, names in os.walk(root, onerror=refuse):
        folders[:] = sorted(f for f in folders if _is_entered(f))
        subfolders = (Path(folder, name) for name in folders)
        yield from (path for path in subfolders if not _is_walked(path.resolve(), inside))
        for path in (Path(folder, name) for name in sorted(names)):
            dangling = is_named_like_a_node(path.name) and not path.exists()
            suffix = path.suffix.lower()
            exported = suffix in _EXPORTS and is_named_like_a_log(path.name)
            if (exported or suffix not in _NOT_INPUT) and (dangling or path.is_file()):
                yield path


def _is_entered(name: str) -> bool:
    return name[0] != "." and name not in _NOT_ENTERED


def _is_walked(folder: Path, root: Path) -> bool:
    return folder.is_relative_to(root) and all(map(_is_entered, folder.relative_to(root).parts))
