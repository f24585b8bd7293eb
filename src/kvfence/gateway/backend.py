"""One upstream, with what the gateway has learnt and proved about it."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import HttpPool
from kvfence.gateway.media_hosts import MediaHosts
from kvfence.gateway.proof import ProofEvent, Prover, RouteState
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.wire.messages import Route

OnProof = Callable[[str, ProofEvent], None]


class Backend:
    def __init__(self, upstream: Upstream, key: str | None, on_proof: OnProof) -> None:
        self.upstream = upstream
        self.key = key
        self.name = upstream.name or ""
        self.pool = HttpPool(upstream.url, key=key, ca_file=upstream.ca_file)
        self.admission = Admitter(upstream, self.pool, key)
        self.media_hosts = MediaHosts(upstream)
        self.prover = Prover(upstream, key, self.admission, partial(on_proof, self.name))
        self.response_sizes: OrderedDict[str, int] = OrderedDict()  # of streams, by sealed id
        self.private: frozenset[str] = frozenset()  # every tenant's adapters
        self._tasks: list[asyncio.Task[None]] = []
        self._proving: asyncio.Task[None] | None = None
        self.pool.on_outage = lambda: self.prover.suspect_outage()
        self.pool.on_new_peer = lambda: self.prover.new_peer(self.pool.addresses)

    def start(self) -> None:
        self.prepare()
        self.prover.on_open = self.pool.renew
        self._proving = self._proving or asyncio.create_task(self.prover.run())

    def prepare(self) -> None:
        """Start to learn the upstream's models and limit."""
        self._tasks = self._tasks or [asyncio.create_task(self.admission.run())]

    def take_proofs(self, old: "Backend") -> None:
        """Carry on the proofs and the watch of the backend that this replaces."""
        old.prover.on_event = self.prover.on_event
        old.prover.configure(self.upstream, self.admission)
        self.prover, self._proving, old._proving = old.prover, old._proving, None

    def retire(self) -> None:
        """Requests under way finish on the connections that they have."""
        for task in filter(None, (*self._tasks, self._proving)):
            task.cancel()
        self.pool.retire()

    @property
    def not_ready(self) -> str | None:
        if why := self.admission.not_ready:
            return why
        if self.prover.ready:
            return None
        if not self.prover.settled:
            return "its salts are being proved"
        if self.admission.models:
            return "every route is closed"
        return "it lists no model, and none that a caller named is proven: set `models`"

    @property
    def cancels_safely(self) -> bool:
        """With no transfer, or a guard over it, an abort cannot cause a late write."""
        return self.upstream.topology != "disaggregated" or self.admission.single_node

    def takes_media_ids(self, model: str) -> bool:
        """In doubt, a server that takes `cache_salt` may be vLLM, and any other may refuse them."""
        if self.upstream.media_ids is not None:
            return self.upstream.media_ids
        owner = self.admission.models.get(model, {}).get("owned_by")
        salted = self.upstream.isolation == "salt"
        return owner == "vllm" or (salted and owner not in ("sglang", "llamacpp"))

    def base_of(self, model: str | None, loras: tuple[str, ...]) -> str | None:
        """The base model behind a name, or None if this caller is not served it here."""
        admission = self.admission
        if model is None:
            return next(iter(admission.models)) if len(admission.models) == 1 else None
        if model in self.private and model not in loras:
            return None  # an upstream may list an adapter as a model, or list nothing
        if model in admission.models:
            return model
        if model in admission.adapters:
            return admission.adapters[model] if model in loras else None
        if not admission.models and self._names_foreign_adapter(model, loras):
            return None
        base, adapter = stamp.split_adapter(model, admission.models)
        return base if admission.serves(base) and adapter in (None, *loras) else None

    def _names_foreign_adapter(self, model: str, loras: tuple[str, ...]) -> bool:
        adapter = model.partition(":")[2].strip()  # as SGLang reads it
        return adapter in self.private and adapter not in loras

    def require_open(self, model: str, route: Route, shape: str) -> None:
        """Refuse a request on a closed route. The cause is the operator's to read, in the log."""
        prover = self.prover
        if not (why := prover.closed(model, route, shape)):
            return
        state, entry = prover.state(model, route, shape), prover.entry(model, route, shape)
        if state is RouteState.ABSENT:
            raise Refusal(404, "route_absent", f"This model is not served at {route.path}.")
        # Only a route that may yet open by itself is worth a client's retries.
        unprovable = (route, shape) not in prover.kinds
        if unprovable or state is RouteState.LEAKING or (entry and entry.permanent):
            kind = f" for requests of the kind {shape}" if shape else ""
            message = f"This model is not available at {route.path}{kind}."
            raise Refusal(403, "route_closed", message, detail=why)
        message = f"This model is not available at {route.path} just now. Try again shortly."
        raise Refusal(503, "route_unproven", message, detail=why)
