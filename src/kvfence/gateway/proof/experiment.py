"""One experiment: warm a random prompt, then read it under its own salt and under fresh ones."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from kvfence.gateway.proof.sheet import Reader, Reading, Sheet, reads_to_reach
from kvfence.stats import HalfEffectTest, SequentialTest
from kvfence.stats.hits import FAINT, counts_show_sharing

MAX_READS = 600
MAX_ROUNDS = 120
MAX_WORKERS = 32
_FUTILE_ROUNDS = 10
# A time can show at most a few workers: noise makes an owner's hit look like a miss.
_MOST_TIMED_WORKERS = 8
# Closing a route by mistake is an outage, and the question is put every few minutes.
_TIMED_LEAK_ALPHA = 1e-5

Ask = Callable[[Reader], Awaitable[Reading]]


class Result(Enum):
    SOUND = auto()
    LEAK = auto()
    NO_HIT = auto()  # not even the owner hits
    UNSTEADY = auto()  # the owner hits, but not reliably
    SUSPECT = auto()  # a fresh salt seemed to hit, and that was neither confirmed nor explained


@dataclass(frozen=True)
class Rigour:
    doubt: float  # the chance of calling a lost salt sound
    owners: int  # the fewest hits by the owner since it last missed
    strangers: int  # the fewest reads by strangers in that time
    proves: bool = True  # false: it only looks for a leak, on a route that has the evidence


FULL = Rigour(1e-3, 7, 10)
# A leaking route is tried again and again, and each try is one more chance to be wrong.
AFTER_LEAK = Rigour(1e-6, 14, 20)
SPOT = Rigour(0.1, 0, 2, proves=False)


class Experiment:
    """`patience` is how often the owner may miss at first; `workers`, how many are known of.

    A `cramped` pool holds so few prompts that a run of strangers would evict the owner's.
    """

    def __init__(
        self,
        ask: Ask,
        sheet: Sheet,
        rigour: Rigour,
        random: Random,
        patience: int,
        workers: int,
        cramped: bool = False,
    ) -> None:
        self.sheet = sheet
        self._ask = ask
        self._rigour = rigour
        self._random = random
        self._patience = patience
        self._known_workers = workers
        self._cramped = cramped and rigour.proves
        self._leak = SequentialTest()

    async def run(self) -> Result:
        sheet = self.sheet
        for _ in range(self._patience):
            reading = await self._read(Reader.OWNER)
            if sheet.counted([reading]):
                return await self._by_counts()
            if len(sheet.quick(sheet.own)) >= 3:
                break
        if min(r.seconds for r in sheet.own) >= sheet.first.seconds * 0.99:
            return Result.NO_HIT
        return await self._by_times()

    async def _read(self, reader: Reader) -> Reading:
        reading = await self._ask(reader)
        self.sheet.add(reader, reading)
        if self._cramped and reader is not Reader.OWNER:
            # Once or twice, or a round-robin could send every stranger to one worker.
            for _ in range(self._random.randint(1, 2)):
                await self._read(Reader.OWNER)
        return reading

    async def _shuffled(self, *readers: Reader) -> list[float]:
        """Each reader's seconds. The timing tests are valid only if the order is random."""
        order = self._random.sample(readers, len(readers))
        seconds = {reader: (await self._read(reader)).seconds for reader in order}
        return [seconds[reader] for reader in readers]

    def _strangers_needed(self, workers: int) -> int:
        """Enough to meet one leaking worker among sound ones."""
        rigour, workers = self._rigour, max(workers, self._known_workers)
        if workers == 1:
            return rigour.strangers
        # One more, since the owner never misses on a leaking worker that a stranger has warmed.
        # And on a cold worker, it takes one stranger to warm it and another to hit.
        return max(rigour.strangers, reads_to_reach(workers + 1, rigour.doubt) + workers)

    async def _by_counts(self) -> Result:
        sheet, rigour = self.sheet, self._rigour
        for _ in range(MAX_READS):
            owners, strangers = sheet.streak
            short = strangers < self._strangers_needed(sheet.workers)
            if not rigour.proves:
                if not short:
                    return Result.SOUND
                reader, tossed = Reader.STRANGER, False
            elif sheet.evidence < 1 / rigour.doubt:
                reader, tossed = self._random.choice((Reader.OWNER, Reader.STRANGER)), True
            elif owners < rigour.owners:
                reader, tossed = Reader.OWNER, False
            elif short:
                reader, tossed = Reader.STRANGER, False
            else:
                return Result.SOUND
            reading = await self._read(reader)
            sheet.reads.append((reader, reading))
            if tossed:
                sheet.tossed.append((reader, reading))
            if sheet.suspicious and (result := await self._inquire()):
                return result
            if not sheet.counted(sheet.own):  # it was the frame that the owner hit
                return await self._by_times()
            if sheet.workers > MAX_WORKERS:
                break
        return Result.UNSTEADY

    async def _inquire(self) -> Result | None:
        """Set strangers beside decoys until a seeming hit is confirmed, or explained (None)."""
        for _ in range(MAX_ROUNDS):
            self._leak.add(*await self._shuffled(Reader.STRANGER, Reader.DECOY))
            if self._confirmed():
                return Result.LEAK
            if not self.sheet.suspicious and self._leak.evidence < FAINT:
                return None
        return Result.SUSPECT

    def _confirmed(self) -> bool:
        sheet = self.sheet
        hits = sheet.counted(sheet.strangers)
        # A shallow hit could be the frame, on a worker that the decoys have not met yet.
        matched, deep = min(len(hits), len(sheet.decoys)), sum(map(sheet.deep, hits))
        return counts_show_sharing(matched, deep) or self._leak.p_value <= _TIMED_LEAK_ALPHA

    async def _by_times(self) -> Result:
        sheet, rigour = self.sheet, self._rigour
        control, apart, half = SequentialTest(), SequentialTest(), HalfEffectTest()
        for rounds in range(1, MAX_ROUNDS + 1):
            own, stranger, decoy = await self._shuffled(*Reader)
            self._leak.add(stranger, decoy)
            control.add(own, decoy)
            apart.add(own, stranger)
            # The two savings must not share a miss, so the owner's takes the round before's.
            other = sheet.decoys[-2] if rounds > 1 else sheet.first
            half.add(own, other.seconds, stranger, decoy)
            if self._confirmed():
                return Result.LEAK
            if sheet.suspicious or self._leak.evidence >= FAINT:
                continue
            if rounds >= _FUTILE_ROUNDS and control.evidence < 1:
                return Result.NO_HIT
            if rounds < self._strangers_needed(min(sheet.workers, _MOST_TIMED_WORKERS)):
                continue
            if not rigour.proves and len(sheet.quick(sheet.own)) >= rounds:
                return Result.SOUND
            if max(apart.p_value, half.p_value) <= rigour.doubt:
                return Result.SOUND
        doubtful = sheet.suspicious or self._leak.evidence >= FAINT
        return Result.SUSPECT if doubtful else Result.UNSTEADY
