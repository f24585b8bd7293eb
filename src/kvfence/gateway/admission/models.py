"""The models that one upstream serves, and the longest prompt that each can take."""

from kvfence.gateway.admission.node import Json
from kvfence.gateway.admission.node_limits import NodeLimits
from kvfence.gateway.settings import Upstream
from kvfence.gateway.stamp import split_adapter

_SHOWN = ("id", "object", "created", "owned_by")  # others can hold the server's paths


class ModelTable:
    """What the nodes have reported, read together with the operator's settings."""

    def __init__(self, upstream: Upstream, known: NodeLimits) -> None:
        self._upstream = upstream
        self._known = known
        self._own_limits = {model.name: model.max_input_tokens for model in upstream.model}
        self.models: dict[str, Json] = {}
        self.adapters: dict[str, str] = {}
        self._publish()

    @property
    def limit(self) -> int | None:
        known, given = self._known, self._upstream.max_input_tokens
        if given is None:
            return known.limit
        ceiling = known.ceiling if known.nodes else known.limit
        return given if ceiling is None else min(given, ceiling)

    def limit_of(self, model: object) -> int | None:
        """The limit for the model that a request names. An adapter has its base model's."""
        limit = self.limit
        if limit is None or (len(self.models) < 2 and not self._own_limits):
            return limit
        if not isinstance(model, str):
            if len(self.models) != 1:
                return limit
            (model,) = self.models
        base = self.adapters.get(model) or split_adapter(model, self.models or self._own_limits)[0]
        given = self._own_limits.get(base, self._upstream.max_input_tokens)
        return min(n for n in (given, self._known.ceiling_of(base)) if n is not None)

    @property
    def misconfigured(self) -> bool:
        """Whether it is not ready, and waiting alone will not change that."""
        if self._known.down:
            return False
        unknown = self.limit is None and self._known.needs_setting
        return unknown or self.limit == 0

    @property
    def single_node(self) -> bool:
        return self._known.single_node

    @property
    def down(self) -> bool:
        return self._known.down

    @property
    def silent_nodes(self) -> int:
        return self._known.silent

    @property
    def not_ready(self) -> str | None:
        """Why not, for the operator."""
        limit = self.limit
        if self._known.down:
            return "it does not answer"
        if limit is None:
            return (
                f"the longest safe prompt is unknown, as {self._known.problem}: set "
                "`max_input_tokens`, or list every prefill and decode node in `nodes`"
            )
        if limit == 0:
            return "a node can hold no prompt: enlarge its pool past num_reserved_decode_tokens"
        if not (self.models or self._known.lists_nothing):
            return "the upstream has listed no model at /v1/models: start it, or set `models`"
        return None

    def serves(self, model: str | None) -> bool:
        """Whether `model` is a base model here. With no list at all, any name is."""
        return model in self.models or (not self.models and self._known.lists_nothing)

    @property
    def _total(self) -> int | None:
        # The guard lifts that bound from prefill.
        return None if self._upstream.topology == "guarded" else self._known.total

    def _publish(self) -> None:
        known, given = self._known, self._upstream.models
        listed = known.listed or {}
        # A router lists base models only.
        cards = {k: v for node in known.nodes.values() for k, v in node.models.items()} | listed
        parents = {
            name: entry["parent"]
            for name, entry in cards.items()
            if isinstance(entry.get("parent"), str) and entry["parent"] not in ("", name)
        }
        self.models = {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "kvfence"}
            | {k: v for k, v in listed.get(name, {}).items() if k in _SHOWN}
            for name in given or [name for name in listed if name not in parents]
        }
        self.adapters = {name: base for name, base in parents.items() if base in self.models}
        for name, card in self.models.items():
            if (limit := self.limit_of(name)) is not None:
                card["max_model_len"] = limit
