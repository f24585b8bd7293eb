"""The sound design and each faulty one, by name."""

from dataclasses import dataclass

from kvfence.protocol import faulty
from kvfence.protocol.decode import DecodeNode
from kvfence.protocol.ledger import PageLedger
from kvfence.protocol.prefill import PrefillRank
from kvfence.protocol.router import Router


@dataclass(frozen=True)
class Design:
    name: str
    summary: str
    remedy: str = ""
    decode: type[DecodeNode] = DecodeNode
    rank: type[PrefillRank] = PrefillRank
    router: type[Router] = Router
    ledger: type[PageLedger] = PageLedger


SOUND = Design("sound", "Decode reads only covered pages, and holds pages until every rank drains.")

_COVER = "Start decode only when the set of written pages covers the reservation."
_HOLD = "Hold the pages until every rank has drained, or the worker is fenced."

FAULTY = (
    Design(
        "rejected-goes-on",
        "Prefill swaps a prompt that is too long for one token, and decode trusts its 'done'.",
        f"End a rejected request on both halves. {_COVER}",
        decode=faulty.TrustsDone,
        rank=faulty.SendsPlaceholder,
    ),
    Design(
        "free-on-abort",
        "Decode frees an aborted request's pages at once.",
        _HOLD,
        decode=faulty.FreesOnAbort,
    ),
    Design(
        "release-on-timeout",
        "Decode holds an aborted request's pages, but frees them when the hold times out.",
        "Let a timeout start a quarantine and then a fence, never a release.",
        decode=faulty.ReleasesOnTimeout,
    ),
    Design(
        "counting-tokens",
        "Both halves count what arrived, so a batch that lands twice stands in for another.",
        _COVER,
        decode=faulty.CountsTokens,
        rank=faulty.CountsCopies,
    ),
    Design(
        "digest-of-sent",
        "Prefill truncates a long prompt, and decode checks only the pages that were sent.",
        "Compute the digest over the pages that were reserved, and bind it to the request.",
        decode=faulty.ChecksSentPages,
        rank=faulty.Truncates,
    ),
    Design(
        "allocator-tags",
        "Decode checks only its allocator's tags, which match whether or not a page was written.",
        f"Keep the tags for use after free. {_COVER}",
        decode=faulty.ChecksTagsOnly,
        rank=faulty.SendsPlaceholder,
    ),
    Design(
        "single-rank-ack",
        "Decode frees held pages when the first rank acknowledges.",
        _HOLD,
        decode=faulty.HeedsOneRank,
    ),
    Design(
        "free-on-failure",
        "Decode frees the pages when prefill reports a failure.",
        f"A failed write can still land. {_HOLD}",
        decode=faulty.FreesOnFailure,
    ),
    Design(
        "forgotten-abort",
        "A rank acknowledges an abort that overtook its reservation, and then forgets it.",
        "Remember every ended ticket, also one that was never reserved.",
        rank=faulty.ForgetsEarlyAbort,
    ),
    Design(
        "cancel-one-half",
        "When one half refuses a request, the router leaves the other running.",
        "Cancel both halves whenever a pair ends without a reply.",
        router=faulty.CancelsOneHalf,
    ),
    Design(
        "early-source-reuse",
        "A rank frees its source pages once the last write is posted.",
        "Pin source pages until every write that reads them has settled.",
        rank=faulty.UnpinsWhenPosted,
    ),
    Design(
        "early-offload-reuse",
        "A cached page is evicted while it is being copied to host memory.",
        "Pin a page until its copy has ended.",
        ledger=faulty.EvictsWhileCopying,
    ),
    Design(
        "unscoped-prefix",
        "A cached prefix is lent to a request of any scope.",
        "Lend a prefix only inside its own scope, unless that scope is the public one.",
        ledger=faulty.LendsToAnyScope,
    ),
)

DESIGNS = {design.name: design for design in (SOUND, *FAULTY)}
