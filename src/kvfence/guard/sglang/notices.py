"""Tells prefill of a request that decode turned away before it had found prefill's ranks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from itertools import product
from typing import Any
from urllib.parse import urlencode

from kvfence.guard.errors import Reason
from kvfence.guard.handover import Envelope
from kvfence.guard.sglang.channel import Channel, party_of
from kvfence.protocol import Abort

_BACKLOG = 1024
_MOST_RANKS = 1024
_LONGEST_REPLY = 1 << 16  # bytes
_TIMEOUT = 5  # seconds


class Notices:
    """It asks the bootstrap server as the engine does, but never on the scheduler's thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._threads = ThreadPoolExecutor(4, "kvfence-notice")
        self._backlog = threading.Semaphore(_BACKLOG)

    def send(self, req: Any, reason: Reason | None) -> None:
        if self._backlog.acquire(blocking=False):
            server = req.bootstrap_host.strip("[]"), req.bootstrap_port
            sent = self._threads.submit(self._tell, server, req.bootstrap_room, reason)
            sent.add_done_callback(lambda _: self._backlog.release())

    def _tell(self, server: tuple[str, int], room: int, reason: Reason | None) -> None:
        # If prefill cannot be reached, its own timeout ends its half.
        with suppress(OSError, HTTPException, ValueError, KeyError, TypeError):
            sizes = _route(server, -1, -1, -1)
            if sizes["dp_size"] * sizes["attn_tp_size"] > _MOST_RANKS:
                return
            for dp, tp in product(range(sizes["dp_size"]), range(sizes["attn_tp_size"])):
                rank, me = party_of(_route(server, dp, tp, 0)), self._channel.name
                self._channel.send(Envelope(Abort(0, rank), room, "", rank, me, reason))


def _route(server: tuple[str, int], dp: int, tp: int, others: int) -> Any:
    ranks = {"prefill_dp_rank": dp, "target_tp_rank": tp}
    ranks |= {"prefill_cp_rank": others, "target_pp_rank": others}
    with closing(HTTPConnection(*server, timeout=_TIMEOUT)) as connection:
        connection.request("GET", f"/route?{urlencode(ranks)}")
        return json.loads(connection.getresponse().read(_LONGEST_REPLY))
