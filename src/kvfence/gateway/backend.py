"""One upstream, with what the gateway has learnt and proved about it."""

import asyncio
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
        self.prover = Prover(upstream, self.pool, self.admission, partial(on_proof, self.name))
        self.media_hosts = MediaHosts(upstream)
        self.private: frozenset[str] = frozenset()  # every tenant's adapters
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = self._tasks or [
            asyncio.create_task(self.admission.run()),
            asyncio.create_task(self.prover.run()),
        ]

    def retire(self) -> None:
        """Requests under way finish on the connections that they have."""
        for task in self._tasks:
            task.cancel()
        self.pool.retire()

    @property
    def not_ready(self) -> str | None:
        if why := self.admission.not_ready:
            return why
        if not self.prover.settled:
            return "its salts are being proved"
        if self.prover.any_open:
            return None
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
        if why := self.prover.closed(model, route, shape):
            # Only a route that may yet open is worth a client's retries.
            match self.prover.state(model, route, shape):
                case RouteState.ABSENT:
                    raise Refusal(404, "route_absent", why)
                case RouteState.LEAKING:
                    raise Refusal(403, "route_closed", why)
            raise Refusal(503, "route_unproven", why)
