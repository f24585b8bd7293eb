"""Changes that a weaker sum of words misses. The keys and the bytes are seeded."""

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np
import torch

from kvfence.guard.digest import Buffer, Digester, Region, function

ROWS, SIZE = 20_000, 2048


def digests(tensors, key=b"key"):
    digester = Digester(key, tensors[0].device)
    plan = digester.plan([Region(Buffer.of(each)) for each in tensors])
    return digester.start([(plan, np.arange(len(tensors[0])))]).result()[0]


def noise(device, rows=ROWS, size=SIZE):
    return torch.randint(-(2**63), 2**63 - 1, (rows, size // 8)).to(device).view(torch.uint8)


def two_places(count):
    """For each row, two different places below `count`."""
    first = torch.randint(count, (ROWS,))
    return first, (first + torch.randint(1, count, (ROWS,))) % count


def test_the_constants_give_the_stated_bound():
    matrix = function.matrix(b"key")
    assert set(matrix.ravel()) == set(range(128))
    largest_difference = function.BLOCK * 127 * 255
    first_level, second_level = 128.0**-function.SUMS, 2.0 ** (largest_difference.bit_length() - 65)
    assert first_level + second_level < 2**-34


@pytest.mark.parametrize("word", [2, 4, 8], ids=["bf16 signs", "32-bit words", "64-bit words"])
def test_flipping_the_top_bits_of_two_words_is_seen_in_every_row(device, word):
    rows = noise(device)
    before = digests([rows])
    for place in two_places(SIZE // word):
        rows[torch.arange(ROWS), place * word + word - 1] ^= 128
    assert (digests([rows]) != before).all()


@pytest.mark.parametrize("size", [4, 8, 64, function.BLOCK])
def test_swapping_two_words_or_blocks_is_seen_in_every_row(device, size):
    rows = noise(device)
    before, parts, each = digests([rows]), rows.view(ROWS, -1, size), torch.arange(ROWS)
    first, second = two_places(SIZE // size)
    parts[each, first], parts[each, second] = parts[each, second], parts[each, first]
    assert (digests([rows]) != before).all()


def test_the_same_change_to_two_blocks_or_regions_does_not_cancel(device):
    first, second = (noise(device, 1000) & 63 for _ in range(2))
    before = digests([first, second])
    assert (digests([second, first]) != before).all()
    assert (digests([first + 1, second - 1]) != before).all()
    first[:, 5] += 1
    first[:, 5 + function.BLOCK] -= 1
    assert (digests([first, second]) != before).all()


@pytest.mark.parametrize("size", [3, 1030])
def test_every_single_bit_gives_a_digest_of_its_own(device, size):
    bits = torch.arange(8 * size)
    rows = torch.zeros((8 * size + 1, size), dtype=torch.uint8)
    rows[bits, bits // 8] = (1 << bits % 8).to(torch.uint8)
    assert len(set(digests([rows.to(device)]))) == len(rows)


def test_another_key_gives_other_digests(device):
    rows = noise(device, 100)
    assert (digests([rows]) != digests([rows], b"other")).all()
