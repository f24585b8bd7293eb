"""The upstreams, and which of them may take a request."""

from collections.abc import Iterable
from typing import Any

from kvfence.gateway.backend import Backend, OnProof
from kvfence.gateway.config import Config
from kvfence.gateway.tenants import Principal


class Fleet:
    def __init__(self, config: Config, on_proof: OnProof, before: Iterable[Backend] = ()) -> None:
        """An upstream whose settings are as `before` keeps its proofs and its connections."""
        kept = {(backend.upstream, backend.key): backend for backend in before}
        self.backends = []
        for upstream in config.settings.upstream:
            key = config.upstream_keys[upstream.name or ""]
            self.backends.append(kept.get((upstream, key)) or Backend(upstream, key, on_proof))
        self._shared = [b for b in self.backends if not b.upstream.dedicated_to]
        self.extra_fields = frozenset(n for b in self.backends for n in b.upstream.extra_fields)
        self._private = frozenset(n for tenant in config.settings.tenant for n in tenant.loras)

    def start(self) -> None:
        for backend in self.backends:
            backend.private = self._private
            backend.start()

    def candidates(self, tenant: str, dedicated: bool) -> list[Backend]:
        """In the configuration's order. A dedicated class never gets shared capacity."""
        if dedicated:
            return [b for b in self.backends if tenant in b.upstream.dedicated_to]
        return self._shared

    def models(self, principal: Principal, dedicated: bool) -> dict[str, dict[str, Any]]:
        """What this caller may ask for, each with the smallest limit of those that serve it."""
        listed: dict[str, dict[str, Any]] = {}
        for backend in self.candidates(principal.tenant, dedicated):
            models = dict(backend.admission.models) if backend.admission.limit else {}
            for name, base in backend.admission.adapters.items():
                if name in principal.loras and base in models:
                    models[name] = models[base] | {"id": name, "parent": base}
            for name, model in models.items():
                if name not in listed or _length(model) < _length(listed[name]):
                    listed[name] = model
        hidden = self._private.difference(principal.loras)
        return {
            name: model
            for name, model in listed.items()
            if name not in hidden and principal.may_use(name, model.get("parent"))
        }


def _length(model: dict[str, Any]) -> float:
    return float(model.get("max_model_len", "inf"))
