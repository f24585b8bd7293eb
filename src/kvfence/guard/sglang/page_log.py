"""Carries the engine's page ids from its device to the tags on the host, without waiting."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvfence.guard.tags import Ids

# What to call, with which arguments, and then with which ids once they are on the host.
_Entry = tuple[Callable[..., object], tuple[Any, ...], torch.Tensor | None]


@dataclass
class _Part:
    step: int
    entries: list[_Entry]
    ids: Ids  # of all its entries, end to end
    copied: Any  # an event, or None if the ids were on the host already

    def calls(self) -> Iterator[tuple[Callable[..., object], tuple[Any, ...]]]:
        if self.copied is not None:
            self.copied.synchronize()
        start, flat = 0, None if self.ids is None else self.ids.astype(np.int64, copy=False)
        for action, arguments, ids in self.entries:
            if ids is None or flat is None:
                yield action, arguments
            else:
                end = start + ids.shape[0]
                yield action, (*arguments, flat[start:end])
                start = end


class PageLog:
    """What happened to the pools, in order. It is sent in one copy, and replayed later.

    `step` is the number of the next launch. While a part is replayed, `replaying` is the step that
    it was written for, so that ranks act on a finding together whenever each one reads it.
    """

    def __init__(self) -> None:
        self.step = self.replaying = 0
        self._entries: deque[_Entry] = deque()  # the host tier's threads add to it too
        self._sent: deque[_Part] = deque()

    def add(
        self, action: Callable[..., object], *arguments: Any, ids: torch.Tensor | None = None
    ) -> None:
        """`ids` is flat, and must not be written to again."""
        self._entries.append((action, arguments, ids))

    def send(self) -> None:
        """Begin the copy. Queued before a forward pass, it is done before that pass's result."""
        if not self._entries:
            return
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        tensors = [ids for _, _, ids in entries if ids is not None]
        ids, copied = _download(tensors) if tensors else (None, None)
        self._sent.append(_Part(self.step, entries, ids, copied))

    def replay(self, step: int) -> None:
        """Apply all that was sent for this step and earlier ones."""
        while self._sent and self._sent[0].step <= step:
            self._apply()

    def replay_arrived(self) -> None:
        """Apply what needs no wait."""
        self.send()
        while self._sent and (self._sent[0].copied is None or self._sent[0].copied.query()):
            self._apply()

    def replay_until(self, done: Callable[[], bool]) -> None:
        while self._sent and not done():
            self._apply()

    def replay_all(self) -> None:
        """This waits for the device, so it is for a step with something to report."""
        self.send()
        self.replay(self.step)

    def waiting(self, action: Callable[..., object]) -> list[Ids]:
        """The ids of this action's entries that are yet to be replayed. It waits, too."""
        self.send()
        return [given[-1] for part in self._sent for each, given in part.calls() if each == action]

    def _apply(self) -> None:
        part = self._sent.popleft()
        self.replaying = part.step
        for action, arguments in part.calls():
            action(*arguments)


def _download(tensors: list[torch.Tensor]) -> tuple[Ids, Any]:
    ids = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    if ids.is_cpu:
        return ids.numpy(), None
    host = ids.to("cpu", non_blocking=True)
    return host.numpy(), torch.get_device_module(ids.device).current_stream().record_event()


def upload(values: Ids, device: torch.device) -> torch.Tensor:
    """A plain copy to an accelerator waits for the stream, as may any from unpinned memory."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
