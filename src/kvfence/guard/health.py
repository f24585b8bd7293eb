"""Whether a node is fit to serve, as its front end reads that from the shared counters."""

from kvfence.guard import counters
from kvfence.guard.errors import Reason
from kvfence.guard.metrics import is_active


class Health:
    def __init__(self) -> None:
        self._attached = False

    def unfit(self, *, asked: bool) -> str | None:
        """Why not. Once the guard has attached, the counters are read only for a health check."""
        if self._attached and not asked:
            return None
        figures = counters.totals()
        self._attached = is_active(figures)
        if not self._attached:
            return "kvfence guard: not active in the scheduler"
        return Reason.DRAINING.message if figures["draining"] and asked else None
