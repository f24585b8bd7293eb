"""Tiny models, written here with no download.

Their replies depend on the KV cache, which those from an engine's dummy weights do not.
"""

import hashlib
import json
from pathlib import Path

from lab.cache import cached
from lab.tiny import weights
from lab.tiny.families import DRAFTS, FAMILIES

__all__ = ["FAMILIES", "build"]


def build(name: str) -> Path:
    """Return a folder in the hub's format that holds the tiny model `name`."""
    family = (FAMILIES | DRAFTS)[name]

    def write(folder: Path) -> None:
        for file, content in {"config.json": family.config, **family.tokenizer.files()}.items():
            (folder / file).write_text(json.dumps(content, indent=1))
        if family.tensors:
            shapes, values = family.tensors(family.config), family.values(family.config)
            weights.write(folder / "model.safetensors", shapes, values)

    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cached(name, [hashlib.sha256(source).hexdigest(), family.tokenizer.tokens], write)
