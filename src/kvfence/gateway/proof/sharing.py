"""Shares proofs between worker processes: the first proves and watches, and the others follow."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from kvfence.gateway.proof.prover import Prover
from kvfence.gateway.proof.states import RouteState
from kvfence.gateway.proof.table import Key, RouteStatus

_LINE_BYTES = 2**28
_MOST_UNSENT_BYTES = 2**16

Tables = dict[str, list[tuple[Key, RouteStatus]]]  # by the prover's subject
Hint = tuple[str, str, str]  # a subject, a kind and its value


class Leader:
    """Sends every route's state to the other workers whenever one changes."""

    def __init__(self, followers: Sequence[socket.socket] = ()) -> None:
        self._sockets = followers
        self._provers: Sequence[Prover] = ()
        self._updated: list[asyncio.Event] = []

    def attach(self, provers: Sequence[Prover]) -> None:
        self._provers = provers
        for prover in provers:
            prover.on_update = self._update
        self._update()

    async def run(self) -> None:
        await asyncio.gather(*map(self._serve, self._sockets))

    def _update(self) -> None:
        for event in self._updated:
            event.set()

    async def _serve(self, follower: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=follower)
        sender = asyncio.create_task(self._send(writer))
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    self._take(*msgspec.json.decode(line, type=Hint))
        finally:
            sender.cancel()
            writer.close()

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        self._updated.append(updated := asyncio.Event())
        with suppress(ConnectionError):
            while not writer.is_closing():
                updated.clear()
                tables: Tables = {}
                for prover in self._provers:
                    tables.setdefault(prover.subject, []).extend(prover.entries.items())
                writer.write(msgspec.json.encode(tables) + b"\n")
                await writer.drain()
                await updated.wait()

    def _take(self, subject: str, kind: str, value: str) -> None:
        for prover in self._provers:
            if prover.subject != subject:
                continue
            if kind == "model":
                prover.add_unlisted(value)
            elif kind == "peer":
                prover.new_peer(value.split())
            else:
                prover.suspect_outage()


class Follower:
    """Serves by the leader's states, and tells it what only this worker's requests have shown."""

    def __init__(self, leader: socket.socket) -> None:
        self._socket = leader
        self._provers: Sequence[Prover] = ()
        self._tables: Tables = {}
        self._writer: asyncio.StreamWriter | None = None

    def attach(self, provers: Sequence[Prover]) -> None:
        self._provers = provers
        for prover in provers:
            prover.to_leader = partial(self._tell, prover.subject)
        self._apply()

    async def run(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_LINE_BYTES)
        try:
            with suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    self._tables = msgspec.json.decode(line, type=Tables)
                    self._apply()
        finally:
            self._writer.close()
            self._tables = {}  # nobody watches the engines any more
            self._apply()

    def _apply(self) -> None:
        for prover in self._provers:
            rows, kinds = self._tables.get(prover.subject, []), set(prover.kinds)
            # Two upstreams may have one subject. The closed state comes last, and wins.
            rows = sorted(rows, key=lambda row: row[1].state is not RouteState.OPEN)
            before = prover.opened
            prover.entries = {key: status for key, status in rows if key[1:] in kinds}
            prover.unlisted = dict.fromkeys(key[0] for key in prover.entries)
            if prover.opened - before:
                prover.on_open()

    def _tell(self, subject: str, kind: str, value: str) -> None:
        writer = self._writer
        if not writer or writer.is_closing():
            return
        if kind != "model" or writer.transport.get_write_buffer_size() < _MOST_UNSENT_BYTES:
            writer.write(msgspec.json.encode((subject, kind, value)) + b"\n")
