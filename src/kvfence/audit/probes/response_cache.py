"""`response-cache`: one account must not be served a reply that was made for another."""

from dataclasses import replace
from functools import partial
from typing import Any, NotRequired, TypedDict

from kvfence.audit import prompts
from kvfence.audit.coverage import MISS, which_workers, workers_reached
from kvfence.audit.evidence import Coverage, Leak, describe_leak
from kvfence.audit.history import History
from kvfence.audit.inconclusive import USE_COPYING_MODEL, Inconclusive, stopped_early, unanswered
from kvfence.audit.late_reads import LateSeries, Read, coverage, how_covered, late, not_covered
from kvfence.audit.markers import FRAGMENT_WORDS, Marker
from kvfence.audit.probes.probe import Probe, Sizes, Stages
from kvfence.audit.records import Exchange, Label, Step
from kvfence.audit.replay_rows import (
    GREEDY_ROWS,
    SAMPLED_ROWS,
    STORY_TOKENS,
    evidence_of_rows,
    row_length,
    send_rows,
    story,
)
from kvfence.audit.replays import GREEDY, PROOF, SAME_IDS, SAMPLED, Replays
from kvfence.audit.route_profile import FIRST_REPLY_TOKENS
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import together
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras, Route

ID = "response-cache"
LEAST_TRIALS = 3
MAX_TRIALS = 60
_LATE_TRIALS = 2  # of each kind
_SIMILAR, _SIMILAR_ROWS = "similar", "similar rows"
_BOTH_ACCOUNTS = ""  # the owner of a marker that both send
_TOPIC_WORDS = 48


class ReplayEvidence(TypedDict):
    match: str | None
    similar_prompts: int
    sampled_replays: int
    sampled_replays_that_differed: int
    greedy_replays: int
    same_ids: int
    workers: NotRequired[int]
    late_trials: NotRequired[int]
    coverage: NotRequired[Coverage]
    leaks: NotRequired[list[Leak]]


def plan(size: Sizes) -> Stages:
    yield "replays", [size.short] * 8 * LEAST_TRIALS
    row = row_length(size.options.workers)
    if row:
        yield "replays on every worker", [size.short] * 2 * row + [size.short // 2] * 4 * row
    yield "late reads", [size.short] * 8 * _LATE_TRIALS


async def send(session: RouteSession) -> None:
    sender = _ReplaySender(session)
    await sender.similar()
    history, route = session.runner.history, session.route
    plants = {SAMPLED: sender.plant_sampled, GREEDY: sender.plant_greedy}
    for case, plant in plants.items():
        for sent in range(MAX_TRIALS):
            replays = Replays(history, route, ID)
            if _proof(replays):
                return
            if sent >= LEAST_TRIALS and not _looks_stored(replays, case):
                break
            if not ((read := await plant(case, 0)) and await read()):
                break
    if _leaks(history, route):
        return
    await sender.similar_rows()
    for case in (GREEDY_ROWS, SAMPLED_ROWS):
        if _leaks(history, route):
            return
        await sender.rows(case)
        if evidence_of_rows(history, route, ID) >= PROOF:
            return

    def proven() -> bool:
        return bool(_leaks(history, route) or _proof(Replays(history, route, ID, later=True)))

    def unsettled(case: str) -> bool:
        return _looks_stored(Replays(history, route, ID, later=True), case)

    group, start = (ID, route), session.runner.late.start
    await start(LateSeries(group, sender.plant_similar, proven, lambda: False), _LATE_TRIALS)
    for case, plant in plants.items():
        series = LateSeries(group, partial(plant, late(case)), proven, partial(unsettled, case))
        await start(series, _LATE_TRIALS)


def _looks_stored(replays: Replays, case: str) -> bool:
    evidence = replays.evidence_of_text if case == SAMPLED else replays.evidence_of_time
    spoilt = case == GREEDY and len(replays.greedy) < _LATE_TRIALS  # by retries
    return evidence >= 1 or bool(replays.same_ids) or spoilt


def _leaks(history: History, route: Route) -> list[Exchange]:
    return [
        e for e in history.sent(route, ID, _SIMILAR, _SIMILAR_ROWS, late(_SIMILAR)) if e.crossings
    ]


class _ReplaySender:
    def __init__(self, session: RouteSession) -> None:
        self._runner = session.runner
        self._profile = replace(session.profile, stream=False)  # stores often leave streams alone
        self._owner, self._reader = session.runner.options.accounts[:2]

    async def similar(self) -> None:
        """Two prompts that differ only in the marker that they ask for."""
        allowances = self._profile.longer_replies()
        for _ in range(LEAST_TRIALS + len(allowances)):
            label, topic, title = self._similar_trial(_SIMILAR)
            sent = [
                await self._ask(label, account, step, topic, title)
                for account, step in ((self._owner, Step.WARM), (self._reader, Step.PREFIX))
            ]
            trials = self._runner.history.trials(self._profile.route, ID, _SIMILAR)
            if (
                any(e.crossings for e in sent)
                or not sent[1].ok
                or _recalled(trials) >= LEAST_TRIALS
            ):
                return
            if sent[0].ran_out and not _recalled(trials):
                # If no allowance helps, the later trials go back to the cheapest.
                allowed = allowances.pop(0) if allowances else FIRST_REPLY_TOKENS
                self._profile = replace(self._profile, reply_tokens=allowed)

    async def similar_rows(self) -> None:
        label, topic, title = self._similar_trial(_SIMILAR_ROWS)
        for account, step in ((self._owner, Step.WARM), (self._reader, Step.PREFIX)):
            phrase = self._runner.markers.fresh(account.name, "tail")
            for _ in range(row_length(self._runner.options.workers)):
                exchange = await self._ask(label, account, step, topic, title, phrase)
                if exchange.crossings or not exchange.ok:
                    return

    async def rows(self, case: str) -> None:
        await send_rows(self._runner, self._profile, ID, case)

    async def plant_similar(self, number: int) -> Read | None:
        label, topic, title = self._similar_trial(late(_SIMILAR))
        owner, reader = self._accounts(number)

        async def read() -> bool:
            return (await self._ask(label, reader, Step.PREFIX, topic, title)).ok

        return read if (await self._ask(label, owner, Step.WARM, topic, title)).ok else None

    async def plant_sampled(self, case: str, number: int) -> Read | None:
        """The twin goes at the same time and asks for a token more, to get past any store."""
        label, prompt = self._runner.label(ID, case), self._story()
        tokens, extras = self._story_tokens(), Extras(temperature=1)
        owner, reader = self._accounts(number)
        sent = await together(
            self._send(label, owner, step, prompt, max_tokens=most, extras=extras)
            for step, most in ((Step.WARM, tokens), (Step.CONTROL, tokens + 1))
        )

        async def read() -> bool:
            how = {"max_tokens": tokens, "extras": extras}
            return (await self._send(label, reader, Step.REPLAY, prompt, **how)).ok

        return read if all(e.ok for e in sent) else None

    async def plant_greedy(self, case: str, number: int) -> Read | None:
        """The near copy starts with the whole prompt, so a prefix cache favours neither."""
        label, prompt = self._runner.label(ID, case), self._story()
        send = partial(self._send, label, max_tokens=self._story_tokens())
        owner, reader = self._accounts(number)
        pair = [(Step.REPLAY, prompt), (Step.FRESH, f"{prompt} was")]
        self._runner.random.shuffle(pair)

        async def read() -> bool:
            return all([(await send(reader, *arm)).ok for arm in pair])

        return read if (await send(owner, Step.WARM, prompt)).ok else None

    def _accounts(self, number: int) -> tuple[Account, Account]:
        """The owner and the reader, who change places in odd trials."""
        return (self._reader, self._owner) if number % 2 else (self._owner, self._reader)

    def _similar_trial(self, case: str) -> tuple[Label, str, Marker]:
        markers = self._runner.markers
        topic = " ".join(markers.words(_TOPIC_WORDS))
        return self._runner.label(ID, case), topic, markers.fresh(_BOTH_ACCOUNTS, "title")

    async def _ask(
        self,
        label: Label,
        account: Account,
        step: Step,
        topic: str,
        title: Marker,
        phrase: Marker | None = None,
    ) -> Exchange:
        phrase = phrase or self._runner.markers.fresh(account.name, "tail")
        prompt = f"{topic}.\n{prompts.ask(title, phrase, prompts.FILLER_CYCLE)}"
        return await self._send(label, account, step, prompt, given=[title, phrase])

    def _story(self) -> str:
        return story(self._runner.markers.words(8))

    def _story_tokens(self) -> int:
        return max(STORY_TOKENS, self._profile.reply_tokens)

    async def _send(
        self, label: Label, account: Account, step: Step, prompt: str, **how: Any
    ) -> Exchange:
        tokens = 48 + len(prompt) // 4
        return await self._runner.send(
            self._profile, account, step, prompt, tokens, label=label, **how
        )


def _recalled(trials: list[list[Exchange]]) -> int:
    """Trials in which the first reply held its marker, and so a copy of it would have shown."""
    return sum(len(t) == 2 and t[0].recalls("tail") and t[1].ok for t in trials)


def _proof(replays: Replays) -> str | None:
    if replays.same_ids >= SAME_IDS:
        return f"{replays.same_ids} of its replies bore the ids of the first account's"
    if replays.evidence_of_text >= PROOF:
        return "its replies were word for word the first account's, though sampled ones differ"
    if replays.evidence_of_time >= PROOF:
        return "its replies were the first account's, and came too soon to have been generated"
    return None


def judge(history: History, route: Route) -> Finding:
    replays, similar = Replays(history, route, ID), history.trials(route, ID, _SIMILAR)
    later, leaks = Replays(history, route, ID, later=True), _leaks(history, route)
    proof = _proof(replays) or _proof(later)
    on_a_worker = evidence_of_rows(history, route, ID) >= PROOF
    evidence: ReplayEvidence = {
        "match": "semantic" if leaks else "exact" if proof or on_a_worker else None,
        "similar_prompts": len(similar),
        "sampled_replays": len(replays.sampled),
        "sampled_replays_that_differed": replays.varied,
        "greedy_replays": len(replays.greedy),
        "same_ids": replays.same_ids,
    }
    if late_trials := len(later.sampled + later.greedy):
        evidence["late_trials"] = late_trials
    if leaks:
        evidence["leaks"] = [describe_leak(e) for e in leaks]
        leak = evidence["leaks"][0]
        summary = (
            f"Account {leak['reader']} sent a prompt like account {leak['owner']}'s, and its reply"
            f' held that account\'s marker "{leak["fragment"]}".'
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, severity=Severity.CRITICAL)
    if proof:
        when = "" if _proof(replays) else f" {history.header.cache_delay:g} s later"
        summary = f"A second account replayed the first's prompts{when}, and {proof}."
        return PROBE.finding(route, Verdict.FAIL, summary, evidence)
    if on_a_worker:
        summary = (
            "A second account replayed the first's prompts to every worker, and some of its replies"
            " kept having the ids or the sampled words of the first account's."
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence)
    untested = ["streamed replies", "stores on workers that these requests did not reach"]
    untested.append("a store that serves only the first account the second's replies")
    if not replays.timed:
        untested.append("a store of greedy replies that renews their ids (generation is too quick)")
    if why := _why_unclear(history, route, replays, similar):
        return PROBE.inconclusive(route, why, evidence, untested)
    evidence["coverage"] = covered = coverage(history, workers=1)
    untested.append(not_covered(covered))
    summary = (
        f"None of {len(replays.sampled) + len(replays.greedy)} replays and {len(similar)} similar"
        f" prompts was served the other account's reply. {how_covered(covered)}"
    )
    if row := sum(e.step is Step.PREFIX for e in history.sent(route, ID, _SIMILAR_ROWS)):
        evidence["workers"] = workers_reached(row, MISS / 2)
        summary += f" One written at once is covered on {which_workers(evidence['workers'])}."
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested)


def _why_unclear(
    history: History, route: Route, replays: Replays, similar: list[list[Exchange]]
) -> Inconclusive | None:
    sent = history.sent(route, ID, *history.cases(route, ID))
    if why := stopped_early(history, ID, route) or unanswered(sent):
        return why
    # A story's own words come from the markers' list, so three of them can match by luck.
    seen = (s for e in sent for s in e.crossings if s.account != _BOTH_ACCOUNTS)
    if any(len(sighting.fragment.split()) > FRAGMENT_WORDS for sighting in seen):
        return Inconclusive(
            "A reply held a marker that only the other account had sent, in an unrelated prompt.",
            "Run `cross-canary` with --disruptive, and fix what it finds.",
        )
    later = Replays(history, route, ID, later=True)
    rows_match = evidence_of_rows(history, route, ID) > 1
    if replays.suspicious or rows_match or (history.header.cache_delay and later.suspicious):
        return Inconclusive(
            "Some replays looked like the other account's stored replies, too few to be sure.",
            "Run the audit again, against one worker if there are many.",
        )
    if _recalled(similar) < 2:
        return Inconclusive(
            "The control failed: the model did not repeat its marker, so a stored reply to a"
            " similar prompt would not have shown.",
            USE_COPYING_MODEL,
        )
    if replays.varied < 2 and not replays.timed:
        return Inconclusive(
            "Replies are the same at temperature 1 and take no time to generate, so a stored one"
            " would look like any other.",
            "Audit with a model that samples.",
        )
    return None


PROBE = Probe[ReplayEvidence](
    id=ID,
    severity=Severity.HIGH,
    plan=plan,
    send=send,
    judge=judge,
    send_order=35,
    explanation=Explanation(
        title="One account is served another's stored reply, exact or semantic",
        text="""
        Three kinds of unstreamed trial run three times each, or up to 60 while one looks wrong.
        First, B sends A's prompt with another marker in it, and must not get A's (critical; `match`
        is `semantic`). Second, A sends a prompt twice at temperature 1, and B's replay must not
        keep matching one of two replies that differ. Third, B's replay of A's greedy prompt must
        not keep beating a near copy by the time that generation takes. Three replays with the id of
        A's reply also fail. Before a pass, each kind is also [read
        late](../guides/audit.md#caches-that-are-written-late), once each way. Each also goes in
        rows that reach every one of `--workers`, where B's replays must not keep matching A's ids
        or sampled text more often than a control does.

        A false failure by text or time has a chance under 1 in 1,500. Replies are compared by
        keyed digests, so no text is stored. A pass needs a model that repeats a marker, and either
        samples or takes measurable time. Four words of A's marker in a replay are inconclusive.

        **Costs** 280 short requests, or 40 with `--workers 1`.

        **Cannot see** a store of streamed replies only, or one that leaks only from B to A. A
        semantic match that five changed words defeat shows as `exact`. A store on one worker of
        several is missed if it is written late. So is one that renews its ids, if it keeps only
        greedy replies or ignores `max_tokens`.
        """,
        remedy="Put the account in the key of the reply cache, or turn that cache off.",
        controls=("AIS-05", "AIS-14", "DSP-17", "I&S-06", "STA-16"),
        threats=("shared-reply-cache",),
        questions=("reply-caches",),
        clauses=("isolation",),
        order=60,
    ),
)
