"""Tells prefill of a request that decode turned away before it had found prefill's ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from typing import Any

import requests
from sglang.srt.utils.network import NetworkAddress

from kvfence.guard.errors import Reason
from kvfence.guard.sglang.channel import Channel, Kind, Message, address_of

_BACKLOG = 1024
_MOST_RANKS = 1024
_TIMEOUT = 5  # seconds


class Notices:
    """It asks the bootstrap server as the engine does, but never on the scheduler's thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._threads = ThreadPoolExecutor(4, "kvfence-notice")
        self._backlog = threading.Semaphore(_BACKLOG)

    def send(self, req: Any, reason: Reason | None) -> None:
        if self._backlog.acquire(blocking=False):
            server = req.bootstrap_host, req.bootstrap_port
            sent = self._threads.submit(self._tell, server, req.bootstrap_room, reason)
            sent.add_done_callback(lambda _: self._backlog.release())

    def _tell(self, server: tuple[str, int], room: int, reason: Reason | None) -> None:
        # If prefill cannot be reached, its own timeout ends its half.
        with suppress(OSError, ValueError, KeyError, TypeError):
            url = f"{NetworkAddress(*server).to_url()}/route"
            sizes = _route(url, -1, -1, -1)
            if sizes["dp_size"] * sizes["attn_tp_size"] > _MOST_RANKS:
                return
            for dp, tp in product(range(sizes["dp_size"]), range(sizes["attn_tp_size"])):
                rank, me = address_of(_route(url, dp, tp, 0)), self._channel.address
                self._channel.send(Message(Kind.ABORT, room, "", rank, me, reason=reason))


def _route(url: str, dp: int, tp: int, others: int) -> Any:
    ranks = {"prefill_dp_rank": dp, "target_tp_rank": tp}
    ranks |= {"prefill_cp_rank": others, "target_pp_rank": others}
    return requests.get(url, params=ranks, timeout=_TIMEOUT, allow_redirects=False).json()
