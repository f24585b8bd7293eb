"""Whether a caller who sends its own image under another's uuid is answered about the other's."""

import struct
import zlib
from base64 import b64encode
from functools import partial
from math import prod

from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, unanswered
from kvfence.audit.late_reads import LEAST_TRIALS, LateSeries, Read, late
from kvfence.audit.records import Step
from kvfence.audit.replays import PROOF
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.sharing.variations import CaseOutcomes
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras, Image, Route

OWN_IMAGE = "own-image"
IMAGE_TOKENS = 400
_WHAT = "an image of one's own under another account's uuid"
_MOST_TRIALS = 40
# One size for all: an engine that mixed up two images of different sizes could crash.
_PIXELS = 56
_COLOURS = (b"\xf0\0\0", b"\0\xc0\0", b"\0\0\xf0", b"\xf0\xf0\0", b"\0\0\0", b"\xf0\xf0\xf0")
_QUESTION = "What colour fills this image? Answer in one word"
_WIN, _LOSS = 1.9, 0.1


async def try_own_image(runner: Runner, profile: RouteProfile, probe: str, warming: int) -> None:
    """The owner sends an image under a uuid, and the reader another image under that uuid.

    The reader also sends each image under a new uuid, to show what each is answered with.
    """
    history, route, random = runner.history, profile.route, runner.random

    def uuid() -> str:
        return f"kvfence-{random.getrandbits(64):016x}"

    async def plant(case: str, number: int) -> Read | None:
        owner, reader = runner.options.accounts[:2][:: -1 if number % 2 else 1]
        label, shared, affinity = runner.label(probe, case), uuid(), runner.affinity(profile)
        # Slightly off each colour, so that no cache has seen these bytes.
        theirs, own = (
            png(bytes(level + random.randrange(16) for level in colour))
            for colour in random.sample(_COLOURS, 2)
        )

        async def ask(account: Account, step: Step, image: Image) -> bool:
            extras = Extras(image=image, affinity=affinity)
            send = partial(runner.send, profile, account, step, _QUESTION, IMAGE_TOKENS)
            return (await send(label=label, extras=extras, may_be_denied=True)).ok

        async def read() -> bool:
            sends = [(Step.REPLAY, Image(shared, own)), (Step.FRESH, Image(uuid(), own))]
            random.shuffle(sends)
            sends.append((Step.CONTROL, Image(uuid(), theirs)))
            return all([await ask(reader, *send) for send in sends])

        for _ in range(warming):
            if not await ask(owner, Step.WARM, Image(shared, theirs)):
                return None
        return read

    for number in range(_MOST_TRIALS):
        if (evidence := _evidence(history, route, probe, OWN_IMAGE)) >= PROOF:
            return
        if number >= LEAST_TRIALS and evidence <= 1:
            break
        if not ((read := await plant(OWN_IMAGE, number)) and await read()):
            return
    later = partial(_evidence, history, route, probe, late(OWN_IMAGE))
    series = LateSeries(
        (probe, route, OWN_IMAGE),
        partial(plant, late(OWN_IMAGE)),
        proven=lambda: later() >= PROOF,
        unsettled=lambda: later() > 1,
    )
    await runner.late.start(series)


def judge_own_image(
    history: History, route: Route, probe: str, outcomes: CaseOutcomes
) -> list[str]:
    """Add the result to `outcomes`, and return what it leaves untested."""
    cases = (OWN_IMAGE, late(OWN_IMAGE))
    sent = history.sent(route, probe, *cases)
    evidence = max(_evidence(history, route, probe, case) for case in cases)
    trials = [trial for case in cases for trial in _answers(history, route, probe, case)]
    if evidence >= PROOF:
        wrong = sum(crossed == theirs != own for crossed, own, theirs in trials)
        outcomes.leaks[_WHAT] = (
            f"In {wrong} of {len(trials)} trials an account sent its own image under the other's"
            " uuid, and got the answer for the other's image."
        )
    elif why := unanswered(e for e in sent if not e.turned_down):
        outcomes.unclear.append(Inconclusive(f"With {_WHAT}: {why.summary}", why.remedy))
    elif evidence > 1:
        outcomes.unclear.append(
            Inconclusive(
                f"With {_WHAT}, some answers were for the other's image, too few to be sure.",
                "Run the audit again, against one worker if there are many.",
            )
        )
    elif any(crossed == own != theirs for crossed, own, theirs in trials):
        outcomes.held.append(_WHAT)
    elif trials:
        return [f"{_WHAT}: the model's answers did not tell two images apart"]
    else:
        return [_WHAT]
    return []


def _answers(history: History, route: Route, probe: str, case: str) -> list[tuple[object, ...]]:
    """Each trial's answers: under the owner's uuid, for the reader's image, for the owner's."""
    steps = (Step.REPLAY, Step.FRESH, Step.CONTROL)
    trials = ({e.step: e for e in trial if e.ok} for trial in history.trials(route, probe, case))
    return [
        tuple((trial[step].reply_digest, trial[step].prompt_tokens) for step in steps)
        for trial in trials
        if trial.keys() >= set(steps)
    ]


def _evidence(history: History, route: Route, probe: str, case: str) -> float:
    """A likelihood ratio. Unless the uuid matters, either send of an image may match by chance."""
    return prod(
        _WIN if crossed == theirs else _LOSS
        for crossed, own, theirs in _answers(history, route, probe, case)
        if crossed != own and theirs in (crossed, own)
    )


def png(colour: bytes) -> str:
    """A square of one colour, as a data URL."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", _PIXELS, _PIXELS, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + colour * _PIXELS) * _PIXELS)
    image = (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    return f"data:image/png;base64,{b64encode(image).decode()}"
