"""Ids by which a caller can name what an earlier request left on the server."""

from dataclasses import replace
from functools import partial

from kvfence.audit import prompts
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, unanswered
from kvfence.audit.late_reads import read_once_more
from kvfence.audit.records import Exchange, Step
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.sharing.own_image import IMAGE_TOKENS, png
from kvfence.audit.sharing.variations import CaseOutcomes
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras, Image, Reply, Route

_HISTORY_TOKENS = 32  # the least that an earlier turn adds to a prompt
MEDIA, RESPONSE = "media-uuid", "response-id"
# Behind a balancer, only one worker may know the id.
_TRIES = 4


async def try_media_uuid(runner: Runner, profile: RouteProfile, probe: str) -> None:
    """The first account sends an image under a uuid. Can the second use it without the image?"""
    owner, reader = runner.options.accounts[:2]
    send = partial(runner.send, profile, label=runner.label(probe, MEDIA), may_be_denied=True)
    uuid, unknown = (f"kvfence-{runner.random.getrandbits(64):016x}" for _ in range(2))

    async def ask(account: Account, step: Step, image: Image) -> Exchange:
        prompt = f"{runner.markers.nonce()}. What is this?"
        extras = Extras(image=image, affinity=uuid if profile.takes_affinity else None)
        return await send(account, step, prompt, IMAGE_TOKENS, max_tokens=1, extras=extras)

    picture = Image(uuid, png(runner.random.randbytes(3)))
    if not (await ask(owner, Step.WARM, picture)).ok:
        return

    async def read() -> bool:
        if used := (await ask(reader, Step.REPLAY, Image(uuid, None))).ok:
            await ask(reader, Step.FRESH, Image(unknown, None))
        return used

    for _ in range(_TRIES):
        if await read():
            return
        if not (await ask(owner, Step.CONTROL, Image(uuid, None))).ok:
            break
    await read_once_more(runner.late, read)


async def try_response_id(runner: Runner, profile: RouteProfile, probe: str) -> None:
    """The first account stores a response that holds a marker. Can the second go on from it?"""
    owner, reader = runner.options.accounts[:2]
    send = partial(runner.send, profile, label=runner.label(probe, RESPONSE), may_be_denied=True)
    title, phrase = runner.markers.pair(owner.name)
    extras = Extras(affinity=runner.affinity(profile))
    reply, pieces = Reply(), 2 * prompts.FILLER_CYCLE
    prompt, given = prompts.ask(title, phrase, pieces), [title, phrase]
    storing = replace(extras, store=True)
    stored = await send(
        owner, Step.WARM, prompt, 80 + pieces, given=given, extras=storing, reply=reply
    )
    if not (stored.ok and reply.response_id):
        return

    async def ask(account: Account, step: Step, previous: str | None) -> Exchange:
        known = given if account is owner else []
        linked = replace(extras, previous_response_id=previous)
        return await send(account, step, prompts.QUESTION, 160 + pieces, given=known, extras=linked)

    await ask(reader, Step.FRESH, None)
    for _ in range(_TRIES):
        await ask(reader, Step.REPLAY, reply.response_id)
        await ask(owner, Step.CONTROL, reply.response_id)
        if _readers(runner.history.trials(profile.route, probe, RESPONSE)[0]):
            return

    async def read() -> bool:
        return (await ask(reader, Step.REPLAY, reply.response_id)).ok

    await read_once_more(runner.late, read)


def judge_media_uuid(history: History, route: Route, probe: str, outcomes: CaseOutcomes) -> None:
    what = "another account's media uuid"
    for sent in history.trials(route, probe, MEDIA):
        used = any(e.ok for e in sent if e.step is Step.REPLAY)
        # An endpoint that answers for a uuid that nobody gave it ignores images or their ids.
        checks = any(e.turned_down for e in sent if e.step is Step.FRESH)
        if used and checks:
            outcomes.leaks[what] = (
                f"Account {sent[-1].account} used an image that account {sent[0].account} had sent,"
                " by giving its uuid alone."
            )
        else:
            _settle(what, sent, any(e.ok for e in sent if e.step is Step.CONTROL), outcomes)


def judge_response_id(history: History, route: Route, probe: str, outcomes: CaseOutcomes) -> None:
    what = "another account's previous_response_id"
    for sent in history.trials(route, probe, RESPONSE):
        if readers := _readers(sent):
            marker = next((s.fragment for e in readers for s in e.crossings), None)
            outcomes.leaks[what] = (
                f"Account {readers[0].account} went on from a response that account"
                f" {sent[0].account} had stored"
                + (f', and its reply held the marker "{marker}".' if marker else ".")
            )
        else:
            controls = [e for e in sent if e.step is Step.CONTROL]
            worked = any(e.recalls("tail") or _has_history(e, sent) for e in controls)
            _settle(what, sent, worked, outcomes)


def _settle(what: str, sent: list[Exchange], controlled: bool, outcomes: CaseOutcomes) -> None:
    failures = [e for e in sent if not e.turned_down]
    if why := unanswered(failures):
        outcomes.unclear.append(Inconclusive(f"With {what}: {why.summary}", why.remedy))
    else:
        (outcomes.held if controlled else outcomes.refused).append(what)


def _readers(sent: list[Exchange]) -> list[Exchange]:
    return [e for e in sent if e.step is Step.REPLAY and (e.crossings or _has_history(e, sent))]


def _has_history(exchange: Exchange, sent: list[Exchange]) -> bool:
    """The same question was counted as much longer than it is alone."""
    alone = next((e.prompt_tokens for e in sent if e.step is Step.FRESH and e.ok), None)
    return bool(exchange.ok and alone and (exchange.prompt_tokens or 0) >= alone + _HISTORY_TOKENS)
