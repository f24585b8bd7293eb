"""Shows at start, on the engine's own device and buffers, that each check fires and can pass."""

from collections.abc import Sequence

import numpy as np
import torch

from kvfence.guard.digest import Buffer, Digester, Region
from kvfence.guard.digest.device import TorchBackend
from kvfence.guard.errors import GuardError
from kvfence.guard.layout import Component, Entry
from kvfence.guard.manifest import Seal, Sealer, Span, Written
from kvfence.guard.sweep import PASS_STEPS, Sweep
from kvfence.guard.tags import PageTags, scope_number


def check_tags() -> None:
    stale: list[int] = []
    tags, pages = PageTags(4, stale.append), np.array([1, 2])
    tags.open(0, scope_number("scope"))
    tags.allocated(pages)
    tags.expect(0, 0, pages)
    _expect(not stale, "ownership tags")
    tags.freed(pages[1:])
    _expect(stale == [0], "ownership tags")


def check_digests(digester: Digester, buffers: Sequence[Buffer]) -> None:
    """It flips a bit in these buffers' last item and puts it back: call it before any request.

    The buffers share their item ids, as those of one pool do.
    """
    if not (buffers := [each for each in buffers if each.item_bytes and each.items]):
        return
    _check_function(digester.device)
    sweep = Sweep(digester, buffers, 1)
    page = np.array([sweep.plan.items - 1])

    def digest() -> np.ndarray:
        return digester.start([(sweep.plan, page)]).result()[0]

    def seen() -> tuple[bool, bool, bool]:
        sampled, whole = sweep.step(PASS_STEPS).result(), sweep.check(page).result()
        return bool(digest() != sound), len(sampled) > 0, len(whole) > 0

    sweep.watch(page, sound := digest())
    _expect(not any(seen()), "digest")
    with torch.inference_mode():
        byte = digester.view(Region(buffers[-1]))[int(page[0]), 0, -1:]
        byte.bitwise_xor_(1)
        try:
            in_digest, *in_sweep = seen()
        finally:
            byte.bitwise_xor_(1)
    _expect(in_digest, "digest")
    _expect(all(in_sweep) and not any(seen()), "sweep")


def check_seals(digester: Digester, binding: bytes, other_bindings: Sequence[bytes]) -> None:
    """A seal must match only its own request, first token, pages and key."""
    data = torch.arange(3 * 64, dtype=torch.uint8, device=digester.device).view(3, 64)
    own, buffers = (Component("kv", (Entry(64, 1),), 0, 1),), [[Buffer.of(data)]]
    sealer, stranger = (Sealer(key, digester, own, buffers) for key in (b"self-test", b"other"))
    pages = np.array([0, 1])
    digests = sealer.start([read] if (read := sealer.sent(sealer.layout, 0, pages)) else [])
    seals = [Seal.decode(sealer.seal(Written([Span(0, 0, 2)], digests.result()), binding, 1))]

    def passes(
        judge: Sealer = sealer, bound: bytes = binding, token: int = 1, ids: np.ndarray = pages
    ) -> bool:
        reads = judge.received(seals, [ids])
        if reads is None or not judge.covers(seals, [ids]):
            return False
        return judge.matches(seals, bound, token, judge.start(reads).result())

    wrong = [passes(stranger), passes(token=2), passes(ids=pages[::-1]), passes(ids=np.arange(3))]
    wrong += [passes(bound=each) for each in other_bindings]
    _expect(passes() and not any(wrong), "seal's binding")


def _check_function(device: torch.device) -> None:
    """The device's fast path against the plain one, since the other half may use either."""
    host = torch.device("cpu")
    data = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, 4096), dtype=np.uint8))

    def digests(digester: Digester) -> list[list[int]]:
        buffer = Buffer.of(data.to(digester.device))
        regions = Region(buffer), Region(buffer, 16, 48, 30, 128), Region(buffer, 1, 1029)
        reads = [(digester.plan([each]), np.array([2, 0])) for each in regions]
        return [digester.start([read]).result()[0].tolist() for read in reads]

    plain = Digester(b"self-test", host, TorchBackend)
    _expect(digests(Digester(b"self-test", device)) == digests(plain), "digest's arithmetic")


def _expect(holds: bool, part: str) -> None:
    if not holds:
        raise GuardError(f"the self-test of the {part} failed")
