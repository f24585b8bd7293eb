"""A counterexample's trace: each move as a sentence, and as an arrow of a sequence diagram."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvfence.protocol import (
    DECODE,
    ROUTER,
    Abort,
    Cancel,
    Commit,
    Drained,
    Failed,
    Finished,
    Free,
    Message,
    Open,
    Refused,
    Reserve,
    Restart,
    State,
    Write,
)
from kvfence.protocol.messages import Page, Party, Ticket
from kvfence.verify import diagnosis
from kvfence.verify.world import Move, System, World


@dataclass(frozen=True)
class TraceStep:
    """One step: a sentence, and an arrow with its label. A step at one party has no `target`."""

    text: str
    source: Party
    label: str
    target: Party | None = None
    faulty: bool = False  # the sound design would not have done this


def describe(system: System, world: World, moves: Iterable[Move]) -> list[TraceStep]:
    lines = []
    for move in moves:
        system.log = []
        after = system.apply(world, move)
        results = [(party, result) for party, result in system.log if isinstance(result, list)]
        system.log = None
        line = _event(system, world, move)
        outcome = [text for party, effects in results for text in _outcome(party, effects)]
        outcome += _notable(system, world, after, move)
        wrong = list(diagnosis.of_move(system, world, after, move))
        for party, effects in results:
            wrong += (text for each in effects for text in diagnosis.of_effect(after, party, each))
        outcome += (f"the fault: {text}" for text in dict.fromkeys(wrong))
        text = ". ".join(_capital(part) for part in (line.text, *outcome))
        lines.append(TraceStep(f"{text}.", line.source, line.label, line.target, bool(wrong)))
        world = after
    return lines


def ending(text: str, label: str = "violation", party: Party = DECODE) -> TraceStep:
    return TraceStep(text, party, label)


def foreign_read(reader: Ticket, page: Page, author: Ticket | None) -> TraceStep:
    whose = "an earlier customer" if author is None else _name(author)
    text = f"Decode reads page {page} for {_name(reader)}, and it holds {whose}'s data."
    return ending(text, f"{_name(reader)} reads {whose}'s data")


def lost(party: Party, page: Page) -> TraceStep:
    text = f"Nothing more can happen, and {party}'s page {page} never comes back."
    return ending(text, f"page {page} is lost", party)


def unexplained(changed: Iterable[tuple[Any, ...]]) -> TraceStep:
    facts = ", ".join(sorted(f"{name}{tuple(row)}" for name, *row in changed))
    return ending(f"No step of the proved model changes just these facts: {facts}.")


def faults(dropped: frozenset[object], dead: Party | None) -> list[TraceStep]:
    lines = [TraceStep(f"{_capital(dead)} crashes.", dead, "crash")] if dead else []
    if dropped:
        lines.append(TraceStep("Every message between decode and a rank is lost.", DECODE, "loss"))
    return lines


def _event(system: System, world: World, move: Move) -> TraceStep:
    match move:
        case ("deliver", message, _):
            return _arrival(message)
        case ("reserve", ticket, pages, prefix):
            text = f"decode reserves {_pages(pages)} for {_name(ticket)}"
            text += f", and lends it the cached {_pages(prefix)}" if prefix else ""
            return TraceStep(text, DECODE, f"reserve {_name(ticket)}")
        case ("compute", rank, ticket, pages):
            size = system.scenario.requests[ticket].pages
            part = f"only {len(pages)} of {size} tokens of " if len(pages) < size else ""
            text = f"{rank} computes {part}{_name(ticket)} into source {_pages(pages)}"
            return TraceStep(text, rank, f"compute {_name(ticket)}")
        case ("land", write):
            text = f"{_write(write)} lands"
            return TraceStep(
                text, write.rank, f"{_name(write.ticket)} into {_pages(write.pages)}", DECODE
            )
        case ("settle", write, landed):
            word = "complete" if landed else "given up"
            return TraceStep(f"{_write(write)} is reported {word}", write.rank, f"write {word}")
        case ("call", party, method, ticket, *_):
            text = _CALLS[method].format(party=party, name=_name(ticket))
            return TraceStep(text, party, f"{method.replace('_', ' ')} {_name(ticket)}")
        case ("grow", ticket, page):
            text = f"decode generates {_name(ticket)}'s reply into page {page}"
            return TraceStep(text, DECODE, f"grow {_name(ticket)}")
        case ("restore", (_, prefix), page):
            text = f"decode restores the host copy into page {page}, as {_name(prefix.author)}'s"
            return TraceStep(text, DECODE, f"restore page {page}")
        case (kind, page):
            return TraceStep(
                _CACHE[kind].format(page), DECODE, f"{kind.replace('_', ' ')} page {page}"
            )
    return TraceStep("decode restarts, so no earlier write can land", DECODE, "restart")


_CALLS = {
    "cancel": "{name}'s client leaves",
    "abort": "decode gives up on {name}",
    "time_out": "the hold on {name}'s pages times out",
    "fail": "{party} sees an error in {name}'s transfer",
    "retry": "{party} finds {name}'s write slow",
    "finish": "decode finishes {name}",
    "publish": "decode caches {name}'s page as a prefix",
}
_CACHE = {
    "evict": "decode evicts the cached page {}",
    "begin_offload": "decode starts to copy page {} to host memory",
    "end_offload": "the copy of page {} ends, with what the page holds now",
}


def _arrival(message: Message) -> TraceStep:
    name = _name(message.ticket)
    match message:
        case Open():
            sender, what = ROUTER, f"request {name}, of {_count(message.size, 'token')}"
        case Cancel():
            sender, what = ROUTER, f"the router's cancellation of {name}"
        case Reserve():
            sender, what = DECODE, f"{name}'s reservation"
        case Abort():
            sender, what = DECODE, f"the abort of {name}"
        case Finished():
            sender, what = DECODE, f"{name}'s reply"
        case Refused():
            sender, what = message.sender, f"{message.sender}'s refusal of {name}"
        case Failed():
            sender, what = message.sender, f"word that {name} failed on {message.sender}"
        case Drained():
            sender, written = message.sender, _pages(message.written)
            what = f"word that {sender} has drained {name}, having written {written}"
    receiver = "the router" if message.to == ROUTER else message.to
    return TraceStep(
        f"{receiver} gets {what}", sender, f"{type(message).__name__} {name}", message.to
    )


def _outcome(party: Party, effects: Sequence[object]) -> list[str]:
    texts = []
    for effect in effects:
        match effect:
            case Write():
                again = " again" if effect.attempt else ""
                texts.append(f"{party} posts the write to {_pages(effect.pages)}{again}")
            case Commit():
                texts.append(f"decode starts {_name(effect.ticket)}")
            case Free():
                kind = "" if party == DECODE else "source "
                texts.append(f"{party} frees {kind}{_pages(effect.pages)}")
            case Refused() if len(effects) == 1:
                texts.append(f"{party} refuses it")
            case Restart():
                texts.append("decode asks for a restart")
    return texts


def _notable(system: System, before: World, after: World, move: Move) -> list[str]:
    """What a step did that its effects do not show."""
    old, new = system.decode(before), system.decode(after)
    texts = [
        f"decode holds {_pages(transfer.pages)}"
        for ticket, transfer in new.transfers.items()
        if transfer.state is State.HELD and old.state_of(ticket) is not State.HELD
    ]
    if move[0] == "deliver" and isinstance(move[1], Abort):
        sent = after.network - before.network
        texts += ("it answers that it has drained" for each in sent if isinstance(each, Drained))
    return texts


def _write(write: Write) -> str:
    copy = "repeated write" if write.attempt else "write"
    return f"{write.rank}'s {copy} for {_name(write.ticket)} to {_pages(write.pages)}"


def _name(ticket: Ticket) -> str:
    return chr(ord("A") + ticket)


def _pages(pages: Sequence[Page]) -> str:
    if not pages:
        return "nothing"
    if len(pages) == 2 and pages[0] == pages[1]:
        return f"page {pages[0]} twice"
    return f"page{'s' * (len(pages) > 1)} {' and '.join(map(str, pages))}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
