"""Lets the ranks that serve the same requests act on the same findings in the same turn."""

import hmac
import pickle
import secrets
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as distributed
import zmq
from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver
from sglang.srt.utils.network import get_local_ip_auto

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.salts import secret

_T = TypeVar("_T")
_LONGEST_EVENT = 1 << 24  # bytes


class Event(NamedTuple):
    """An announcement, as it travels among the scheduler's inputs."""

    kind: str
    payload: tuple[Any, ...]


class Ranks:
    """The group: a data-parallel replica's tensor and context ranks, on every pipeline stage.

    Any rank sends an event to the first, which adds it to the inputs that the engine broadcasts
    and relays to later stages anyway. So a turn with no event costs no collective.
    """

    def __init__(self, monitor: Monitor, scheduler: Any) -> None:
        self._monitor, self._scheduler = monitor, scheduler
        tensor, context = (require(scheduler, f"attn_{each}_cpu_group") for each in ("tp", "cp"))
        pipeline = require(scheduler, "pp_group").cpu_group
        self._stage = [each for each in (tensor, context) if distributed.get_world_size(each) > 1]
        self._groups = [*self._stage, pipeline]
        self.rank, self.size = 0, 1  # in the whole group
        for group in self._groups:
            self.rank += self.size * distributed.get_rank(group)
            self.size *= distributed.get_world_size(group)
        self.stage: int = distributed.get_rank(pipeline)
        self.stages: int = distributed.get_world_size(pipeline)
        self._handlers: dict[str, Callable[..., object]] = {}
        self._lock = threading.Lock()
        self._sent, self._received = 0, [0] * self.size
        self._key = b""
        self._inbox: Any = None
        self._outbox: Any = None

    def connect(self, across_machines: bool) -> None:
        """Agree on where events go. All ranks call it together, before any event."""
        context: zmq.Context[Any] = zmq.Context()
        nonce, address = secrets.token_bytes(16), "inproc://events"
        agreed = [nonce, self._listen(context, address, across_machines) if not self.rank else ""]
        for group in self._groups:
            if distributed.get_world_size(group) > 1:
                first = distributed.get_global_rank(group, 0)
                distributed.broadcast_object_list(agreed, first, group, torch.device("cpu"))
        label = b"kvfence ranks 1" + agreed[0]  # type: ignore[operator]
        self._key = hmac.digest(secret(self._monitor.settings), label, "sha256")
        self._outbox = context.socket(zmq.PUSH)
        self._outbox.sndhwm, self._outbox.linger, self._outbox.ipv6 = 0, 0, "[" in str(agreed[1])
        self._outbox.connect(agreed[1] if self.rank else address)
        around(self._scheduler, "process_input_requests", self._process, "recv_reqs")
        around(SchedulerRequestReceiver, "_split_work_and_control_reqs", _as_work, "recv_reqs")

    def subscribe(self, kind: str, handler: Callable[..., object]) -> None:
        """The handler runs on every rank's scheduler thread, in one order, after a turn's input."""
        self._handlers[kind] = self._monitor.hook(handler)

    def announce(self, kind: str, *payload: Any) -> None:
        """From any thread of any rank. It never waits, and one rank's events keep their order."""
        with self._lock:
            self._sent += 1
            body = pickle.dumps((self.rank, self._sent, Event(kind, payload)))
            self._outbox.send(hmac.digest(self._key, body, "sha256") + body)

    def gather(self, found: Iterable[_T]) -> list[_T]:
        """What the ranks of this stage found, in one order. A collective: all must call it."""
        mine = list(found)
        for group in self._stage:
            total = torch.tensor(len(mine), device="cpu")
            distributed.all_reduce(total, group=group)
            if total:
                everyone: list[list[_T]] = [[] for _ in range(distributed.get_world_size(group))]
                distributed.all_gather_object(everyone, mine, group=group)
                mine = [each for theirs in everyone for each in theirs]
        return mine

    def _listen(self, context: Any, own_address: str, across_machines: bool) -> str:
        """On the first rank. Returns the address at which the others reach it."""
        inbox = self._inbox = context.socket(zmq.PULL)
        inbox.linger, inbox.maxmsgsize = 0, _LONGEST_EVENT
        inbox.bind(own_address)
        if self.size > 1:
            host = get_local_ip_auto() if across_machines else "127.0.0.1"
            inbox.ipv6 = ":" in host
            inbox.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        if poller := getattr(self._scheduler.idle_sleeper, "poller", None):
            poller.register(inbox, zmq.POLLIN)
        around(SchedulerRequestReceiver, "_broadcast_reqs_across_ranks", self._add, "recv_reqs")
        return str(inbox.last_endpoint.decode())

    def _add(self, original: Original, receiver: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
        while self._inbox.getsockopt(zmq.EVENTS):
            if event := self._open(self._inbox.recv()):
                inputs = [*inputs, event]
        return original(receiver, inputs, *args, **kw)

    def _open(self, message: bytes) -> Event | None:
        """Only what a rank has signed is unpickled, and only once."""
        signature, body = message[:32], message[32:]
        if not hmac.compare_digest(signature, hmac.digest(self._key, body, "sha256")):
            return None
        rank, number, event = pickle.loads(body)
        if number <= self._received[rank]:
            return None
        self._received[rank] = number
        return Event(*event)

    def _process(self, original: Original, recv_reqs: list[Any]) -> None:
        """The list is left as it is, since the engine goes on to relay it to the next stage."""
        if not recv_reqs or not (events := [each for each in recv_reqs if type(each) is Event]):
            original(recv_reqs)
            return
        original([each for each in recv_reqs if type(each) is not Event])
        for kind, payload in events:
            self._handlers[kind](*payload)


def _as_work(original: Original, receiver: Any, recv_reqs: list[Any]) -> Any:
    """With data-parallel attention, work stays in its replica while control goes to them all."""
    work, control = original(receiver, recv_reqs)
    events = [each for each in control if type(each) is Event]
    return [*work, *events], [each for each in control if type(each) is not Event]
