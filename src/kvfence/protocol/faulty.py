"""Faulty variants, each the sound class with one decision changed. Never serve with them."""

from kvfence.protocol.decode import DecodeNode, Transfer
from kvfence.protocol.ledger import PageLedger
from kvfence.protocol.messages import Effect, Free, Page, Pages, Party, Scope, Write
from kvfence.protocol.prefill import Job, PrefillRank
from kvfence.protocol.router import Pair, Router
from kvfence.protocol.transitions import Event


class TrustsDone(DecodeNode):
    def _covers(self, transfer: Transfer, written: Pages) -> bool:
        return bool(written)


class CountsTokens(DecodeNode):
    def _covers(self, transfer: Transfer, written: Pages) -> bool:
        return len(written) >= len(transfer.pages)


class ChecksSentPages(DecodeNode):
    def _covers(self, transfer: Transfer, written: Pages) -> bool:
        return bool(written) and set(written).issubset(transfer.pages)


class ChecksTagsOnly(DecodeNode):
    def _covers(self, transfer: Transfer, written: Pages) -> bool:
        return bool(written) and not self.ledger.stale(transfer.ticket)


class FreesOnAbort(DecodeNode):
    def _review(self, transfer: Transfer) -> None:
        self._acknowledge(transfer)


class ReleasesOnTimeout(DecodeNode):
    def _overdue(self, transfer: Transfer) -> list[Effect]:
        self._acknowledge(transfer)
        return []


class HeedsOneRank(DecodeNode):
    def _review(self, transfer: Transfer) -> None:
        if len(transfer.pending) < transfer.ranks:
            self._acknowledge(transfer)


class FreesOnFailure(DecodeNode):
    def _failed(self, transfer: Transfer) -> list[Effect]:
        effects = self._refuse(transfer)
        self._acknowledge(transfer)
        return effects


class SendsPlaceholder(PrefillRank):
    def _accept(self, size: int) -> int:
        return size if size <= self.limit else 1


class Truncates(PrefillRank):
    def _accept(self, size: int) -> int:
        return min(size, self.limit)


class CountsCopies(PrefillRank):
    def _credit(self, job: Job, write: Write) -> None:
        job.written += write.pages
        if job.batch and job.batch.pages == write.pages and not job.writes:
            job.batch = None


class ForgetsEarlyAbort(PrefillRank):
    def _remember(self, job: Job) -> None:
        if job.pages is not None:
            super()._remember(job)


class UnpinsWhenPosted(PrefillRank):
    def _send(self, job: Job, sources: Pages, pages: Pages) -> list[Effect]:
        effects = super()._send(job, sources, pages)
        if effects and self._all_posted(job):
            effects.append(Free(job.ticket, sources))
        return effects

    def _unpin(self, job: Job) -> list[Effect]:
        return [] if self._all_posted(job) else super()._unpin(job)

    def _all_posted(self, job: Job) -> bool:
        return 0 < job.posted == min(len(job.sources or ()), len(job.pages or ()))


class CancelsOneHalf(Router):
    def _to_cancel(self, pair: Pair, event: Event) -> tuple[Party, ...]:
        return () if event is Event.REFUSE else super()._to_cancel(pair, event)


class EvictsWhileCopying(PageLedger):
    def _in_use(self, page: Page) -> bool:
        return page in self._readers


class LendsToAnyScope(PageLedger):
    def may_borrow(self, page: Page, scope: Scope) -> bool:
        return page in self.cached
