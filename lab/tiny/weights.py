"""Float32 weights in a safetensors file, written without torch."""

import json
import math
import random
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from lab.tiny.checkpoints import Shapes
from lab.tiny.tokenizer import FOR_THE_LOAD

Values = Callable[[str, tuple[int, ...]], Sequence[float]]
"""Gives the tensor of a name and shape, row by row."""


def write(path: Path, shapes: Shapes, values: Values) -> None:
    index, data = {}, bytearray()
    for name, shape in shapes.items():
        start = len(data)
        data += struct.pack(f"<{math.prod(shape)}f", *values(name, shape))
        index[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **index}).encode()
    header += b" " * (-len(header) % 8)  # keeps the tensors aligned
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def seeded(name: str, shape: tuple[int, ...]) -> list[float]:
    if name.endswith(("norm.weight", "norm_f.weight")):
        return [1.0] * math.prod(shape)
    if name.endswith(".A_log"):
        return [-4.0] * math.prod(shape)  # a slow decay: recurrent state remembers a whole prompt
    # At this scale a layer's output is as large as its input, so attention decides the reply.
    chance, width = random.Random(name), shape[-1]
    values = [chance.gauss(0, width**-0.5) for _ in range(math.prod(shape))]
    if name == "lm_head.weight":
        # Greedy replies are then words: never half a character, and never an early end.
        words = FOR_THE_LOAD.word_ids
        return [value if at // width in words else 0.0 for at, value in enumerate(values)]
    return values
