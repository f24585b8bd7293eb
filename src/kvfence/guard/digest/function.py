"""The function that every backend computes, and the weights that it draws from the key.

Each region is cut into blocks, the last padded with zeros, and the blocks are numbered through
all regions. A block's signed bytes times `matrix` give `SUMS` exact integers. The digest is the
sum of all those integers, each times its own entry of `factors`, modulo 2**64.
"""

import hashlib

import numpy as np

BLOCK = 1024  # bytes; with 7-bit weights a block's sums stay below 2**24, exact even in float32
SUMS = 5  # each misses a change with probability at most 2**-7


def matrix(key: bytes) -> np.ndarray:
    """[sum, byte], from 0 to 127: alike as int8 and uint8, and no instruction saturates."""
    drawn = np.frombuffer(_draw(key, b"matrix", SUMS * BLOCK), np.int8)
    return (drawn & 127).reshape(SUMS, BLOCK)


def factors(key: bytes, blocks: int) -> np.ndarray:
    """[block, sum], uniform over 64 bits."""
    drawn = np.frombuffer(_draw(key, b"factors", 8 * SUMS * blocks), "<i8")
    return drawn.astype(np.int64).reshape(blocks, SUMS)


def _draw(key: bytes, purpose: bytes, size: int) -> bytes:
    return hashlib.shake_128(b"kvfence digest 2 %b %b" % (purpose, key)).digest(size)
