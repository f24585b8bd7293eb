"""Why the guard cannot run, and why it ended a request."""

from enum import StrEnum


class GuardError(Exception):
    """The guard cannot do its job here. The message says why, and holds no secret."""


class Reason(StrEnum):
    """A caller sees the value's text in `MESSAGES`, which says nothing of other requests."""

    TOO_LONG = "too_long"
    NO_SALT = "no_salt"
    DRAINING = "worker_draining"
    TRANSFER_FIELDS = "transfer_fields"
    PREFILL_HOST = "prefill_host"
    NOT_COVERED = "not_covered"
    OTHER_HALF = "other_half"
    MIXED_PAIR = "mixed_pair"
    NO_SEAL = "no_seal"
    BAD_SEAL = "bad_seal"
    STALE_TAG = "stale_tag"
    OVERWRITTEN = "overwritten"

    @property
    def is_violation(self) -> bool:
        """Whether pages were wrong, as against a request that was turned away beforehand."""
        return self in (Reason.NO_SEAL, Reason.BAD_SEAL, Reason.STALE_TAG, Reason.OVERWRITTEN)

    @property
    def message(self) -> str:
        return f"kvfence guard: {MESSAGES[self]}"


MESSAGES = {
    Reason.TOO_LONG: "the prompt is longer than the maximum context length that the KV pools hold",
    Reason.NO_SALT: "the request reached the engine with no cache_salt",
    Reason.DRAINING: "this worker is draining for a restart",
    Reason.TRANSFER_FIELDS: "the request's transfer fields are reserved or already in use",
    Reason.PREFILL_HOST: "the request names a prefill host that this node does not allow",
    Reason.NOT_COVERED: "the request uses a feature whose KV pages the guard cannot follow",
    Reason.OTHER_HALF: "the other node of the prefill and decode pair rejected the request",
    Reason.MIXED_PAIR: "prefill and decode differ in their version of the seal or their KV layout",
    Reason.NO_SEAL: "the KV transfer came with no seal",
    Reason.BAD_SEAL: "the KV transfer does not match this request",
    Reason.STALE_TAG: "a KV page of this request was freed or given to another",
    Reason.OVERWRITTEN: "a KV page of this request changed after it was sealed",
}
