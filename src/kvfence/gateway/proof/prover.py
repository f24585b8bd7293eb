"""Keeps each model, route and shape of one upstream proven, and closed until it is."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from random import Random, SystemRandom

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import HttpPool, UpstreamError
from kvfence.gateway.proof.experiment import SaltResult
from kvfence.gateway.proof.route import RouteProof
from kvfence.gateway.proof.sender import ProofError, ProofSender
from kvfence.gateway.proof.states import (
    NO_PROOF,
    NO_ROUTE,
    PENDING,
    Attempt,
    ProofEvent,
    RouteState,
    why_closed,
)
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.wire.messages import Ending, Route

MAX_UNLISTED = 8  # models that the upstream does not list, named by callers
MAX_NAME = 256
RETRY_SECONDS = 5.0
_TICK_SECONDS = 0.25

Key = tuple[str, Route, str]


@dataclass
class _Status:
    proof: RouteProof
    state: RouteState = RouteState.UNPROVEN
    why: str = PENDING
    due: float = 0.0
    last: Attempt | None = None  # how its latest attempt ended
    failures: int = 0


class Prover:
    """Runs the proofs, one request at a time so that its own load does not blur the times."""

    def __init__(
        self,
        upstream: Upstream,
        pool: HttpPool,
        admission: Admitter,
        on_event: Callable[[ProofEvent], None],
        *,
        random: Random | None = None,
    ) -> None:
        self._upstream = upstream
        self._admission = admission
        self._on_event = on_event
        self._random = random or SystemRandom()
        self._sender = ProofSender(upstream, pool, admission)
        self._marker = upstream.isolation == "marker"
        self._kinds = [
            (route, shape)
            for route in upstream.routes
            for shape in (stamp.SHAPES.get(route, ()) if self._marker else ("",))
        ]
        self._entries: dict[Key, _Status] = {}
        self._unlisted: dict[str, None] = {}
        self.settled = not upstream.verify_salt  # nothing is served before the first proofs end

    def state(self, model: str, route: Route, shape: str) -> RouteState:
        if entry := self._entry(model, route, shape):
            return entry.state
        if route not in self._upstream.routes:
            return RouteState.ABSENT
        return RouteState.UNPROVEN if self._upstream.verify_salt else RouteState.UNCHECKED

    def closed(self, model: str, route: Route, shape: str) -> str | None:
        """Why such requests are refused, or None. It may start the proof of an unlisted model."""
        entry = self._entry(model, route, shape)
        if entry and entry.state is RouteState.OPEN and self.settled:
            return None
        state = self.state(model, route, shape)
        if state is RouteState.UNCHECKED:
            return None
        if entry:
            why = PENDING if entry.state is RouteState.OPEN else entry.why
        elif (route, shape) in self._kinds:
            why = PENDING
            self._add_unlisted(model)
        else:
            why = NO_ROUTE if state is RouteState.ABSENT else NO_PROOF
        kind = f" for requests of the shape {shape}" if shape else ""
        return f"{route.path} is closed{kind}: {why}."

    @property
    def any_open(self) -> bool:
        opened = (entry.state is RouteState.OPEN for entry in self._entries.values())
        return not self._upstream.verify_salt or any(opened)

    def states(self) -> list[tuple[str, Route, str, RouteState]]:
        return [(*self._shown(key), self.state(*key)) for key in self._keys()]

    async def run(self) -> None:
        """Until cancelled."""
        if not self._upstream.verify_salt:
            await asyncio.Event().wait()
        clock = asyncio.get_running_loop().time
        while True:
            if self._admission.not_ready:
                await asyncio.sleep(_TICK_SECONDS)
                continue
            self._entries = {
                key: self._entries.get(key) or _Status(RouteProof(self._sender, *key, self._random))
                for key in self._keys()
            }
            self.settled |= all(entry.last for entry in self._entries.values())
            key = min(self._entries, key=lambda key: self._entries[key].due, default=None)
            if key is None or self._entries[key].due > clock():
                await asyncio.sleep(_TICK_SECONDS)
                continue
            entry = self._entries[key]
            none_open = not self.any_open
            kind, detail = await self._attempt(entry)
            entry.last = kind
            if none_open and kind is Attempt.OPENED:
                self._start_over()
            entry.due = clock() + self._pause(entry, kind) * self._random.uniform(0.8, 1.0)
            with contextlib.suppress(Exception):  # a broken log must not end the proofs
                self._on_event(ProofEvent(kind, *self._shown(key), detail))

    def _start_over(self) -> None:
        """The upstream has come up, so what failed while it was down has yet to be tried."""
        for entry in self._entries.values():
            if entry.last is Attempt.ERROR:
                entry.last, entry.due = None, 0.0
        self.settled = all(entry.last for entry in self._entries.values())

    def _shown(self, key: Key) -> Key:
        """A name that only a caller gave is the caller's text, which no log or metric may hold."""
        model, route, shape = key
        if model not in self._admission.models:
            model = f"unlisted-{sha256(model.encode()).hexdigest()[:8]}"
        return model, route, shape

    def _entry(self, model: str, route: Route, shape: str) -> _Status | None:
        return self._entries.get((self._admission.adapters.get(model, model), route, shape))

    def _keys(self) -> list[Key]:
        return [
            (m, *kind) for m in self._admission.models or self._unlisted for kind in self._kinds
        ]

    def _add_unlisted(self, model: str) -> None:
        admission, unlisted = self._admission, self._unlisted
        if admission.models or not admission.serves(model):
            return
        if model in unlisted or len(model) > MAX_NAME:
            return
        if len(unlisted) >= MAX_UNLISTED:
            # Only a name that failed gives way, so made-up ones cannot close a model that serves.
            kept = {
                name
                for (name, _, _), entry in self._entries.items()
                if not entry.last or entry.state in (RouteState.OPEN, RouteState.LEAKING)
            }
            failed = {name for name, _, _ in self._entries} - kept
            if (spare := next((name for name in unlisted if name in failed), None)) is None:
                return
            del unlisted[spare]
        unlisted[model] = None

    async def _attempt(self, entry: _Status) -> tuple[Attempt, str]:
        was = entry.state
        try:
            result = await (
                entry.proof.recheck() if was is RouteState.OPEN else entry.proof.prove()
            )
        except Exception as error:
            return self._failed(entry, error)
        if result is SaltResult.SOUND:
            entry.state = RouteState.OPEN
            return Attempt.HELD if was is RouteState.OPEN else Attempt.OPENED, ""
        why = why_closed(result, self._marker)
        if result is SaltResult.LEAK:
            entry.state, entry.why = RouteState.LEAKING, why
            return Attempt.LEAKED, why
        if was in (RouteState.UNPROVEN, RouteState.ABSENT):
            entry.state, entry.why = RouteState.UNPROVEN, why
        return Attempt.SUSPECT if result is SaltResult.SUSPECT else Attempt.MISSED, why

    def _failed(self, entry: _Status, error: Exception) -> tuple[Attempt, str]:
        if isinstance(error, UpstreamError):
            cause = "the upstream did not answer a test request"
        elif isinstance(error, ProofError):
            cause = str(error)
        elif isinstance(error, Refusal):
            cause = f"a test request was not admitted ({error.code})"
        else:
            cause = f"the proof failed with {type(error).__name__}"
        if entry.state in (RouteState.OPEN, RouteState.LEAKING):
            return Attempt.ERROR, cause
        if isinstance(error, ProofError) and error.ending is Ending.ABSENT:
            entry.state, entry.why = RouteState.ABSENT, NO_ROUTE
            return Attempt.ABSENT, NO_ROUTE
        entry.state, entry.why = RouteState.UNPROVEN, f"its isolation is not proven, as {cause}"
        return Attempt.ERROR, cause

    def _pause(self, entry: _Status, kind: Attempt) -> float:
        period = self._upstream.proof_seconds
        if kind in (Attempt.OPENED, Attempt.HELD, Attempt.LEAKED):
            entry.failures = 0
            return period
        entry.failures += 1
        # An error costs one request. An attempt that ran to its end cost dozens.
        first = RETRY_SECONDS * (1 if kind is Attempt.ERROR or entry.state.serves else 12)
        return min(period, first * (1 << min(entry.failures - 1, 20)))
