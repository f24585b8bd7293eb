"""One prefill rank: write a prompt's pages a batch at a time, and say when none can land."""

from dataclasses import replace

from kvfence.protocol.messages import (
    Abort,
    Cancel,
    Drained,
    Effect,
    Failed,
    Free,
    Open,
    Pages,
    Party,
    Refused,
    Reserve,
    Ticket,
    Write,
)
from kvfence.protocol.tombstones import Tombstones
from kvfence.protocol.transitions import RANK, Event, Machine, State


class Job(Machine):
    table = RANK

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        self.ticket = ticket
        self.size: int | None = None  # tokens, once admitted
        self.sources: Pages | None = None  # pinned, once computed
        self.pages: Pages | None = None  # decode's, once reserved
        self.asked = False  # decode has spoken, so there is someone to answer
        self.posted = 0  # pages
        self.batch: Write | None = None  # the latest copy of the batch that has not landed yet
        self.writes: set[Write] = set()  # every copy that can still land
        self.written: list[int] = []

    def is_stuck(self) -> bool:
        """Whether the batch has not landed, and no copy of it still can."""
        return self.batch is not None and all(w.pages != self.batch.pages for w in self.writes)


class PrefillRank:
    """Each method returns what the engine must now do, in order.

    `limit` is the longest prompt. A write carries at most `batch` pages, which bounds how long an
    abort waits, and is tried again at most `retries` times.
    """

    def __init__(self, name: Party, limit: int, batch: int = 1024, retries: int = 2) -> None:
        if batch < 1:
            raise ValueError("a batch holds at least one page")
        self.name = name
        self.limit = limit
        self.batch = batch
        self.retries = retries
        self.jobs: dict[Ticket, Job] = {}
        self._ended = Tombstones()

    def state_of(self, ticket: Ticket) -> State:
        if job := self.jobs.get(ticket):
            return job.state
        return State.ENDED if ticket in self._ended else State.NEW

    def to_compute(self, ticket: Ticket) -> int | None:
        """How many tokens the engine should compute for this ticket, if any are due."""
        job = self._find(ticket)
        return job.size if job.state is State.PREPARING and job.sources is None else None

    def receive(self, message: Open | Cancel | Reserve | Abort) -> list[Effect]:
        if message.to != self.name:
            return []  # for the rank that had this address: decode would not wait for our writes
        job = self._find(message.ticket)
        effects: list[Effect] = []
        match message:
            case Open() if job.size is None and job.move(Event.ADMIT):
                job.size = self._accept(message.size)
                if job.size is None and job.move(Event.REFUSE):
                    effects.append(Refused(job.ticket, self.name))
            case Reserve() if job.pages is None and job.move(Event.RESERVE):
                job.pages, job.asked = message.pages, True
            case Abort() if job.state is State.ENDED:
                return [Drained(job.ticket, self.name)]
            case Abort():
                job.asked = True
                job.move(Event.ABORT)
            case Cancel():
                job.move(Event.ABORT)
        return self._advance(job, effects)

    def computed(self, ticket: Ticket, sources: Pages) -> list[Effect]:
        """The prompt is in `sources`. They stay pinned until a Free returns them."""
        if self.to_compute(ticket) is None:
            pinned = set(self._find(ticket).sources or ())  # a repeated call must not free these
            spare = tuple(page for page in sources if page not in pinned)
            return [Free(ticket, spare)] if spare else []
        job = self.jobs[ticket]
        job.sources = sources
        return self._advance(job, [])

    def retry(self, ticket: Ticket) -> list[Effect]:
        """The batch is slow: post it again. The earlier copy can still land."""
        job = self._find(ticket)
        if job.state is not State.SENDING or not job.batch or job.batch.attempt >= self.retries:
            return []
        return [self._post(job, replace(job.batch, attempt=job.batch.attempt + 1))]

    def settled(self, write: Write, landed: bool) -> list[Effect]:
        """The transport is done with this copy, which has `landed` whole or never will."""
        job = self._find(write.ticket)
        if write not in job.writes:
            return []
        job.writes.remove(write)
        if landed:
            self._credit(job, write)
        elif job.state is State.SENDING and job.is_stuck():
            return self.retry(job.ticket) or self.fail(job.ticket)
        return self._advance(job, [])

    def fail(self, ticket: Ticket) -> list[Effect]:
        """The rank gives up by itself. An error from the transport does not settle a write."""
        job = self._find(ticket)
        if not job.move(Event.ABORT):
            return []
        warning: list[Effect] = [Failed(ticket, self.name)] if job.writes else []
        return self._advance(job, [*warning, Refused(ticket, self.name)])

    def _find(self, ticket: Ticket) -> Job:
        if (job := self.jobs.get(ticket)) is None:
            job = Job(ticket)
            job.state = self.state_of(ticket)
        return job

    def _accept(self, size: int) -> int | None:
        """How many tokens to compute: all of them, or None to refuse."""
        return size if size <= self.limit else None

    def _credit(self, job: Job, write: Write) -> None:
        if job.batch and job.batch.pages == write.pages:
            job.written += write.pages
            job.batch = None

    def _post(self, job: Job, write: Write) -> Write:
        job.batch = write
        job.writes.add(write)
        return write

    def _advance(self, job: Job, effects: list[Effect]) -> list[Effect]:
        if job.sources is not None and job.pages is not None:
            job.move(Event.START)
            if job.state is State.SENDING:
                effects += self._send(job, job.sources, job.pages)
        if not job.writes and job.move(Event.SETTLE) and job.asked:
            effects.append(Drained(job.ticket, self.name, tuple(job.written)))
        if job.state is State.ENDED:
            self.jobs.pop(job.ticket, None)
            self._remember(job)
            effects += self._unpin(job)
        elif job.state is not State.NEW:
            self.jobs[job.ticket] = job
        return effects

    def _send(self, job: Job, sources: Pages, pages: Pages) -> list[Effect]:
        total = min(len(sources), len(pages))
        if len(job.written) >= total:
            job.move(Event.SENT)
        elif job.batch is None:
            start, job.posted = job.posted, min(job.posted + self.batch, total)
            skip = len(sources) - total  # decode has the start of the prompt as a cached prefix
            read, filled = sources[skip + start : skip + job.posted], pages[start : job.posted]
            return [self._post(job, Write(job.ticket, self.name, read, filled))]
        return []

    def _remember(self, job: Job) -> None:
        self._ended.add(job.ticket)

    def _unpin(self, job: Job) -> list[Effect]:
        return [Free(job.ticket, job.sources)] if job.sources else []
