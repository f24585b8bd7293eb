"""The state of each model, route and shape of one upstream, as requests and metrics read it."""

from dataclasses import dataclass
from hashlib import sha256

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.proof.states import NO_PROOF, NO_ROUTE, PENDING, Attempt, RouteState
from kvfence.gateway.settings import Upstream
from kvfence.wire.messages import Route

Key = tuple[str, Route, str]


@dataclass
class RouteStatus:
    state: RouteState = RouteState.UNPROVEN
    why: str = PENDING  # for the operator
    last: Attempt | None = None  # how its latest attempt on these engines ended
    stalled: bool = False  # a test request is long unanswered
    permanent: bool = False  # it will not open unless the operator acts


class RouteTable:
    def __init__(self, upstream: Upstream, admission: Admitter) -> None:
        self.upstream = upstream
        self.admission = admission
        self.entries: dict[Key, RouteStatus] = {}
        self.unlisted: dict[str, None] = {}  # models that only callers have named

    @property
    def kinds(self) -> list[tuple[Route, str]]:
        marker = self.upstream.isolation == "marker"
        return [
            (route, shape)
            for route in self.upstream.routes
            for shape in (stamp.SHAPES.get(route, ()) if marker else ("",))
        ]

    def keys(self) -> list[Key]:
        return [(m, *kind) for m in self.admission.models or self.unlisted for kind in self.kinds]

    def entry(self, model: str, route: Route, shape: str) -> RouteStatus | None:
        return self.entries.get((self.admission.adapters.get(model, model), route, shape))

    def state(self, model: str, route: Route, shape: str) -> RouteState:
        if route not in self.upstream.routes:
            return RouteState.ABSENT
        if entry := self.entry(model, route, shape):
            return entry.state
        return RouteState.UNPROVEN if self.upstream.verify_salt else RouteState.UNCHECKED

    def why_closed(self, model: str, route: Route, shape: str) -> str | None:
        """The operator's reason, or None if such requests are served."""
        if (state := self.state(model, route, shape)).serves:
            return None
        if state is RouteState.ABSENT:
            return NO_ROUTE
        if entry := self.entry(model, route, shape):
            return entry.why
        return PENDING if (route, shape) in self.kinds else NO_PROOF

    def states(self) -> list[tuple[str, Route, str, RouteState]]:
        return [(*self.shown(key), self.state(*key)) for key in self.keys()]

    def report(self) -> list[str]:
        """A line for each route, with the reason if it is closed."""
        return [
            f"{' '.join(filter(None, self.shown(key)))}: {self.state(*key)}"
            + (f": {why}" if (why := self.why_closed(*key)) else "")
            for key in self.keys()
        ]

    def shown(self, key: Key) -> Key:
        """A name that only a caller gave is the caller's text, which no log or metric may hold."""
        model, route, shape = key
        if model not in self.admission.models:
            model = f"unlisted-{sha256(model.encode()).hexdigest()[:8]}"
        return model, route, shape

    @property
    def opened(self) -> set[Key]:
        return {key for key, entry in self.entries.items() if entry.state is RouteState.OPEN}

    @property
    def any_open(self) -> bool:
        return not self.upstream.verify_salt or bool(self.opened)

    @property
    def settled(self) -> bool:
        """Whether every proof has been tried."""
        tried = ((entry := self.entries.get(key)) and entry.last for key in self.keys())
        return not self.upstream.verify_salt or (not self.admission.not_ready and all(tried))

    @property
    def ready(self) -> bool:
        """Whether some model has an open route, and none that is about to open."""
        entries = self.entries.items()
        opened = {model for model, _, _ in self.opened}
        pending = {key[0] for key, entry in entries if not entry.last and not entry.stalled}
        return not self.upstream.verify_salt or bool(opened - pending)
