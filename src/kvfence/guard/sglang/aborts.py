"""Ends a request with a 400, and keeps what it has not yet sent from its caller."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.managers.scheduler import FINISH_ABORT, AbortReq
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around


def is_aborted(req: Any) -> bool:
    return isinstance(req.finished_reason or req.to_finish, FINISH_ABORT)


class Aborts:
    """The engine's own paths end the request and free its pages. Only its last word is changed."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._reasons: WeakKeyDictionary[Any, Reason] = WeakKeyDictionary()
        self._censored = monitor.hook(self._censor)
        self.on_end: Callable[[Any, bool], object] | None = None  # with whether it was aborted
        around(SchedulerOutputStreamer, "stream_output", self._stream, "reqs")
        around(SenderWrapper, "send_output", self._send, "output", "recv_obj")

    def __contains__(self, req: Any) -> bool:
        return req in self._reasons

    def refuse(self, req: Any, reason: Reason) -> bool:
        """Record the first reason for a request. True if the caller is now to end it."""
        if req in self._reasons:
            return False
        if self._monitor.enforcing or reason.is_violation:  # an observer goes on checking it
            self._reasons[req] = reason
        return self._monitor.refuses(req.rid, reason)

    def abort(self, req: Any) -> Any:
        """What a refused request finishes with."""
        return FINISH_ABORT(self._reasons[req].message, HTTPStatus.BAD_REQUEST, "BadRequestError")

    def to_relay(self, req: Any) -> Reason | None:
        """What the other half of an aborted request should tell its caller, if it is a 400."""
        if self._is_refused(req):
            return self._reasons[req]
        status = getattr(req.finished_reason, "status_code", None)
        return Reason.OTHER_HALF if status == HTTPStatus.BAD_REQUEST else None

    def _is_refused(self, req: Any) -> bool:
        return self._monitor.enforcing and req in self._reasons

    def _stream(
        self, original: Original, streamer: Any, reqs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._reasons and self._monitor.enforcing:
            reqs = self._censored(reqs) or []
        if self.on_end:
            for req in reqs:
                if req.finished_reason is not None and not req.finished_output:
                    self.on_end(req, is_aborted(req))
        return original(streamer, reqs, *args, **kwargs)

    def _censor(self, reqs: list[Any]) -> list[Any]:
        for req in reqs:
            if req in self._reasons and req.finished():
                req.finished_reason = self.abort(req)
                req.finished_len = req.send_token_offset
                req.return_logprob = req.return_hidden_states = req.return_sampling_mask = False
        return [req for req in reqs if req.finished() or req not in self._reasons]

    def _send(self, original: Original, sender: Any, output: Any, recv_obj: Any = None) -> Any:
        """A request that is aborted in a queue, or between two chunks, leaves this way."""
        if isinstance(output, AbortReq) and hasattr(recv_obj, "origin_input_ids"):
            if self._is_refused(recv_obj):
                output.finished_reason = self.abort(recv_obj).to_json()
            if self.on_end:
                self.on_end(recv_obj, True)
        return original(sender, output, recv_obj)
