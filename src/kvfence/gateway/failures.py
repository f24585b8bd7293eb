"""What a caller is told when upstreams fail or refuse. It says nothing of the deployment."""

from kvfence.gateway.http import HttpOutcome
from kvfence.gateway.refusal import Refusal

FAILED = "The model did not answer."


def unanswered(outcome: HttpOutcome) -> Refusal:
    status = 504 if outcome is HttpOutcome.TIMEOUT else 502
    detail = "it refused the gateway's key" if outcome is HttpOutcome.DENIED else None
    return Refusal(status, f"upstream_{outcome}", FAILED, detail=detail)


class Refusals:
    """Why each upstream was passed over, reduced to the one reason that the caller gets."""

    worst: Refusal | None = None
    _unsure: Refusal | None = None

    def add(self, refusal: Refusal, *, models_known: bool = True) -> None:
        """An upstream whose models are unknown may not have this one, so its failure ranks low."""
        if refusal.status >= 500 and not models_known:
            self._unsure = _worse(self._unsure, refusal)
        else:
            self.worst = _worse(self.worst, refusal)

    def take(self, class_name: str) -> Refusal:
        """It is not kept, or the cycle with the frame that raises it would hold the body."""
        worst, unsure, self.worst, self._unsure = self.worst, self._unsure, None, None
        if unsure and (worst is None or worst.status == 404):
            return unsure
        message = f"Your requests of the class {class_name} are not served here."
        return worst or Refusal(403, "no_upstream_for_class", message)


def _worse(before: Refusal | None, refusal: Refusal) -> Refusal:
    """Worth a retry comes first, then the word of an upstream that has the model."""
    refusal.__traceback__ = refusal.__context__ = None  # they hold the body
    if before is None or before.status == 404 or before.status < 500 <= refusal.status:
        return refusal
    return before
