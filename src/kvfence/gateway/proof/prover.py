"""Keeps each model, route and shape of one upstream proven, and closed until it is."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from random import Random, SystemRandom

from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import UpstreamError
from kvfence.gateway.proof.experiment import SaltResult
from kvfence.gateway.proof.route import RouteProof
from kvfence.gateway.proof.sender import ProofError, ProofSender, unpooled
from kvfence.gateway.proof.states import NO_ROUTE, Attempt, ProofEvent, RouteState, why_closed
from kvfence.gateway.proof.table import Key, RouteStatus, RouteTable
from kvfence.gateway.proof.turns import Turn, Turns
from kvfence.gateway.proof.watch import UpstreamWatch
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.wire.messages import Ending, Route

MAX_UNLISTED = 8  # models that the upstream does not list, named by callers
MAX_NAME = 256
RETRY_SECONDS = 5.0
_OUTAGE_RETRY_SECONDS = 2.0
_TICK_SECONDS = 0.25


@dataclass
class _Job:
    """The work on one model, route and shape."""

    status: RouteStatus
    proof: RouteProof
    task: asyncio.Task[None] | None = field(default=None, repr=False)
    full: bool = False  # the next attempt is a whole proof, even if the route is open
    was_open: bool = False
    failures: int = 0


class Prover(RouteTable):
    """Runs the proofs and the watch. With `to_leader` set, another worker runs them instead."""

    def __init__(
        self,
        upstream: Upstream,
        key: str | None,
        admission: Admitter,
        on_event: Callable[[ProofEvent], None],
        *,
        random: Random | None = None,
    ) -> None:
        super().__init__(upstream, admission)
        # The settings that bear on a proof. A proxy may choose the engine by the key.
        salting = upstream.isolation, upstream.salt_header, upstream.verify_salt
        subject = upstream.url.rstrip("/"), key, *salting
        self.subject = sha256(repr(subject).encode()).hexdigest()
        self.on_event = on_event
        self.on_update: Callable[[], None] = lambda: None
        self.on_open: Callable[[], None] = lambda: None
        self.to_leader: Callable[[str, str], None] | None = None
        self._key = key
        self._random = random or SystemRandom()
        self._pool = unpooled(upstream, key)
        self._watch = UpstreamWatch(upstream, key, self.engine_changed)
        self._turns: defaultdict[str, Turns] = defaultdict(Turns)
        self._jobs: dict[Key, _Job] = {}

    def configure(self, upstream: Upstream, admission: Admitter) -> None:
        """Take up settings of the same `subject`, and keep every route's state."""
        self.upstream, self.admission = upstream, admission
        self._pool = unpooled(upstream, self._key)
        self._watch.configure(upstream)

    def closed(self, model: str, route: Route, shape: str) -> str | None:
        """As `why_closed`, for a caller's request. It may start the proof of an unlisted model."""
        entry = self.entry(model, route, shape)
        if entry and entry.state is RouteState.OPEN:
            return None
        if (why := self.why_closed(model, route, shape)) and (route, shape) in self.kinds:
            self.add_unlisted(model)
        return why

    async def run(self) -> None:
        """Until cancelled."""
        if not self.upstream.verify_salt or self.to_leader:
            await asyncio.Event().wait()
        watch = asyncio.create_task(self._watch.run())
        try:
            while True:
                if not self.admission.not_ready:
                    self._follow_models()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            for task in filter(None, (watch, *(job.task for job in self._jobs.values()))):
                task.cancel()

    def engine_changed(self, why: str) -> None:
        """Close every open route, and drop what the proofs under way have found."""
        self._pool = unpooled(self.upstream, self._key)  # it looks the name up afresh
        for key, job in self._jobs.items():
            status = job.status
            if status.state is RouteState.OPEN:
                status.state = RouteState.UNPROVEN
                status.why = f"the engine may have changed, as {why}"
                self._report(key, Attempt.CLOSED, status.why)
            status.last, status.permanent, job.failures = None, False, 0
            self._restart(key)
        self.on_update()

    def suspect_outage(self) -> None:
        """A caller's connection failed. Callers can cause that, so the watch looks for itself."""
        if self.to_leader:
            self.to_leader("outage", "")
        elif self.upstream.watch_seconds:
            self._watch.front.look_now()
        else:
            self.engine_changed("connections to it failed")

    def new_peer(self, addresses: list[str]) -> None:
        """The upstream's name has a new address, or one that was dead takes connections again."""
        if self.to_leader:
            self.to_leader("peer", " ".join(addresses))
        else:
            self._watch.front.new_peer(addresses)

    def prove_again(self) -> None:
        """Run every whole proof now. Open routes serve meanwhile."""
        self._watch.front.look_now()
        for key, job in self._jobs.items():
            job.failures = 0
            # A first proof is left to end, or frequent reloads would keep its route closed.
            if job.status.last and not job.full:
                job.full = True
                self._restart(key)

    def add_unlisted(self, model: str) -> None:
        """Prove a model that a caller named, if the upstream lists none."""
        admission, unlisted = self.admission, self.unlisted
        if admission.models or not admission.serves(model):
            return
        if model in unlisted or len(model) > MAX_NAME:
            return
        if self.to_leader:
            self.to_leader("model", model)
            return
        if len(unlisted) >= MAX_UNLISTED:
            # Only a name that failed gives way, so made-up ones cannot close a model that serves.
            kept = {
                name
                for (name, _, _), entry in self.entries.items()
                if not entry.last or entry.state in (RouteState.OPEN, RouteState.LEAKING)
            }
            failed = {name for name, _, _ in self.entries} - kept
            if (spare := next((name for name in unlisted if name in failed), None)) is None:
                return
            del unlisted[spare]
        unlisted[model] = None

    def _follow_models(self) -> None:
        keys = self.keys()
        if self._jobs.keys() == set(keys):
            return
        for key in self._jobs.keys() - set(keys):
            if task := self._jobs.pop(key).task:
                task.cancel()
        for key in keys:
            if key not in self._jobs:
                self._jobs[key] = _Job(RouteStatus(), RouteProof(*key, self._random))
                self._restart(key)
        self.entries = {key: job.status for key, job in self._jobs.items()}
        for model in self._turns.keys() - {key[0] for key in keys}:
            del self._turns[model]
        self.on_update()

    def _restart(self, key: Key) -> None:
        job = self._jobs[key]
        if job.task:
            job.task.cancel()
        job.status.stalled = False
        job.task = asyncio.create_task(self._keep_proven(key, job))

    async def _keep_proven(self, key: Key, job: _Job) -> None:
        def stalled() -> None:
            job.status.stalled = True
            self.on_update()

        while True:
            await self._watch.counted()
            async with Turn(self._turns[key[0]], stalled) as turn:
                sender = ProofSender(self.upstream, self._pool, self.admission, turn)
                kind, detail = await self._attempt(job, sender)
            job.status.last, job.status.stalled, job.full = kind, False, False
            if kind is Attempt.OPENED:
                self.on_open()
                self._retry_errors(key[0])
            self._watch.front.proved_replicas = max(j.proof.workers for j in self._jobs.values())
            self._report(key, kind, detail)
            self.on_update()
            pause = self._pause(job, kind, sender.answered)
            await asyncio.sleep(pause * self._random.uniform(0.8, 1.0))

    def _retry_errors(self, model: str) -> None:
        """If this is the model's first open route, its others may have failed as it started."""
        jobs = {key: job for key, job in self._jobs.items() if key[0] == model}
        if sum(job.status.state is RouteState.OPEN for job in jobs.values()) == 1:
            for key, job in jobs.items():
                if job.status.last is Attempt.ERROR:
                    job.status.last = None
                    self._restart(key)

    def _report(self, key: Key, kind: Attempt, detail: str) -> None:
        with contextlib.suppress(Exception):  # a broken log must not end the proofs
            self.on_event(ProofEvent(kind, *self.shown(key), detail))

    async def _attempt(self, job: _Job, sender: ProofSender) -> tuple[Attempt, str]:
        status, proof, was = job.status, job.proof, job.status.state
        test = proof.recheck if was is RouteState.OPEN and not job.full else proof.prove
        try:
            result = await test(sender, self._watch.front.replicas)
        except Exception as error:
            return _failed(job, error)
        if result is SaltResult.SOUND:
            status.state, status.permanent, job.was_open = RouteState.OPEN, False, True
            return Attempt.HELD if was is RouteState.OPEN else Attempt.OPENED, ""
        why = why_closed(result, self.upstream.isolation == "marker")
        if result is SaltResult.LEAK:
            status.state, status.why = RouteState.LEAKING, why
            return Attempt.LEAKED, why
        if was in (RouteState.UNPROVEN, RouteState.ABSENT):
            status.state, status.why = RouteState.UNPROVEN, why
            status.permanent = result is SaltResult.NO_HIT and not job.was_open
        return Attempt.SUSPECT if result is SaltResult.SUSPECT else Attempt.MISSED, why

    def _pause(self, job: _Job, kind: Attempt, answered: int) -> float:
        period, status = self.upstream.proof_seconds, job.status
        if kind in (Attempt.OPENED, Attempt.HELD, Attempt.LEAKED):
            job.failures = 0
            return period
        if kind is Attempt.ERROR and not answered and not status.permanent:
            return min(period, _OUTAGE_RETRY_SECONDS)  # it costs one request
        job.failures += 1
        # An attempt that ran to its end cost dozens of requests.
        first = RETRY_SECONDS * (1 if kind is Attempt.ERROR or job.was_open else 12)
        return min(period, first * (1 << min(job.failures - 1, 20)))


def _failed(job: _Job, error: Exception) -> tuple[Attempt, str]:
    status = job.status
    if isinstance(error, UpstreamError):
        cause = "the upstream did not answer a test request"
    elif isinstance(error, ProofError):
        cause = str(error)
    elif isinstance(error, Refusal):
        cause = f"a test request was not admitted ({error.code})"
    else:
        cause = f"the proof failed with {type(error).__name__}"
    if status.state in (RouteState.OPEN, RouteState.LEAKING):
        return Attempt.ERROR, cause
    if isinstance(error, ProofError) and error.ending is Ending.ABSENT:
        status.state, status.why = RouteState.ABSENT, NO_ROUTE
        return Attempt.ABSENT, NO_ROUTE
    status.state, status.why = RouteState.UNPROVEN, f"its isolation is not proven, as {cause}"
    status.permanent = isinstance(error, ProofError) and error.permanent and not job.was_open
    return Attempt.ERROR, cause
