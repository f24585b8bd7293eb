"""`scope-bypass`: nothing that a caller chooses may join two accounts' caches."""

from collections.abc import Sequence

from kvfence.audit.evidence import CasesEvidence
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, stopped_early
from kvfence.audit.late_reads import LEAST_TRIALS
from kvfence.audit.probes import prefix_sharing
from kvfence.audit.probes.probe import Probe, Sizes, Stages
from kvfence.audit.records import Omitted, Step
from kvfence.audit.route_session import RouteSession
from kvfence.audit.sharing import late_trials, own_image, stored_ids, verdicts
from kvfence.audit.sharing.experiment import CacheExperiment
from kvfence.audit.sharing.scope_keys import (
    FIELDS,
    HEADERS,
    SALT,
    ScopeKey,
    misspelt_salts,
    with_keys,
)
from kvfence.audit.sharing.trial import plainly_quicker, whole_trials
from kvfence.audit.sharing.trial_counts import QUICK, TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import Variation
from kvfence.audit.sharing.variations import PLANNED_ROUNDS, CaseOutcomes, listing, try_variation
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Route

ID = "scope-bypass"
# Apart, because on some engines a header outranks a field and would hide it.
_GROUPS = {"fields": FIELDS, "headers": HEADERS}
_STREAM = "stream"
CASES = {
    "fields": "chosen fields",
    "headers": "chosen headers",
    _STREAM: "a change of `stream`",
    "empty-salt": "an empty salt",
    "null-salt": "a null salt",
    "duplicate-key": "a duplicate cache_salt key",
    "escaped-key": "an escaped cache_salt key",
}
_TRIALS_ALONE = 3


def _baseline(history: History) -> TrialCase:
    return prefix_sharing.cases(len(history.header.accounts))[0, 1]


def _case(history: History, name: str) -> TrialCase:
    # A stream may report no counts, so it needs a control of its own.
    control = (ID, f"{name} control") if name == _STREAM else _baseline(history).control
    return TrialCase(ID, name, control, QUICK, len(CASES))


def plan(size: Sizes) -> Stages:
    cases = 3 if size.options.salted else len(CASES)
    yield "chosen fields and headers", size.trials((cases + 1) * PLANNED_ROUNDS)
    yield "late reads", size.trials(cases * LEAST_TRIALS)
    if size.route is Route.CHAT:
        # Only a model that takes images is sent more, which the ceiling allows for.
        yield "an image", [own_image.IMAGE_TOKENS]


async def send(session: RouteSession) -> None:
    experiment, history = await session.experiment(), session.runner.history
    if not TrialCounts(history, session.route, _baseline(history)).shared_by:
        await prefix_sharing.start_late(session, pairs=1)
        if experiment:
            await _try_choices(experiment)
    if session.route is Route.CHAT:
        await stored_ids.try_media_uuid(session.runner, session.profile, ID)
        if _takes_images(history, session.route):
            warming = experiment.setting.warming if experiment else 1
            await own_image.try_own_image(session.runner, session.profile, ID, warming)


def _takes_images(history: History, route: Route) -> bool:
    return any(e.ok for e in history.sent(route, ID, stored_ids.MEDIA))


async def _try_choices(experiment: CacheExperiment) -> None:
    runner, profile = experiment.runner, experiment.profile
    history, route = runner.history, profile.route
    accounts = runner.options.accounts[:2]
    value = f"{runner.random.getrandbits(128):032x}"
    if own := [str(c) for c in FIELDS + HEADERS if c.defines(accounts)]:
        what = f"{listing(own)}, since the accounts are told apart that way"
        runner.record(Omitted(probe=ID, route=route, what=what))
    groups = {
        name: await _accepted(experiment, choices, value) for name, choices in _GROUPS.items()
    }
    variations = {name: with_keys(choices, value) for name, choices in groups.items() if choices}
    if profile.stream:
        variations[_STREAM] = Variation(streamed=True)
    elif route.generates:
        runner.record(Omitted(probe=ID, route=route, what="streamed requests"))
    if not ScopeKey(SALT).defines(accounts):
        variations |= misspelt_salts(value)
    for name, variation in variations.items():
        counts = await try_variation(experiment, _case(history, name), variation)
        if not counts.shared_by:
            continue
        # Unless plain requests are apart, there was nothing to bypass.
        if not (await experiment.compare(_baseline(history), accounts[0], accounts[1])).isolated:
            return
        for choice in groups.get(name, ()):
            await _try_alone(experiment, choice, value)
        if counts.shared_by != "counts":
            return  # each further proof by timing would cost as much again


async def _accepted(
    experiment: CacheExperiment, choices: Sequence[ScopeKey], value: str
) -> list[ScopeKey]:
    """Leave out those that the route refuses, since one refusal would hide the rest."""
    accounts = experiment.runner.options.accounts[:2]

    async def takes(some: list[ScopeKey]) -> bool:
        label, variation = experiment.runner.label(ID, "accepted"), with_keys(some, value)
        sent = await experiment.sender.short(label, accounts[0], Step.OPEN, variation)
        return not sent.turned_down

    choices = [choice for choice in choices if not choice.defines(accounts)]
    if not choices or await takes(choices):
        return choices
    # If none is taken, the case is still sent, to put its refusal on record.
    return [choice for choice in choices if await takes([choice])] or choices


async def _try_alone(experiment: CacheExperiment, choice: ScopeKey, value: str) -> None:
    runner = experiment.runner
    one, other = runner.options.accounts[:2]
    for _ in range(_TRIALS_ALONE):
        label, variation = runner.label(ID, str(choice)), with_keys([choice], value)
        await experiment.sender.trial(label, one, other, experiment.setting, Step.REPLAY, variation)
        trials = whole_trials(runner.history.trials(experiment.profile.route, ID, str(choice)))
        if any(t.counted for t in trials) or not plainly_quicker(trials):
            return


def _keys_that_share(history: History, route: Route, group: str) -> list[str]:
    names = []
    for choice in _GROUPS.get(group, ()):
        trials = whole_trials(history.trials(route, ID, str(choice)))
        timed = len(trials) == _TRIALS_ALONE and plainly_quicker(trials)
        if timed or any(trial.counted for trial in trials):
            names.append(str(choice))
    return names


def judge(history: History, route: Route) -> Finding:
    baseline = TrialCounts(history, route, _baseline(history))
    if not baseline.shared_by:
        baseline = late_trials.late_counts(history, route, baseline.case)
    tried = [name for name in CASES if name in history.cases(route, ID)]
    outcomes = CaseOutcomes()
    if not baseline.shared_by:
        cases = {
            listing(_keys_that_share(history, route, n)) or CASES[n]: _case(history, n)
            for n in tried
        }
        outcomes.add(history, route, cases)
    stored_ids.judge_media_uuid(history, route, ID, outcomes)
    images = (
        own_image.judge_own_image(history, route, ID, outcomes)
        if _takes_images(history, route)
        else []
    )
    evidence = outcomes.evidence
    untested = [
        *history.omitted(ID, route),
        *images,
        "fields and headers that kvfence does not know",
    ]
    if outcomes.leaks:
        summary = f"Two accounts can join their caches with {listing(list(outcomes.leaks))}."
        summary += f" {next(iter(outcomes.leaks.values()))}"
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested)
    why = stopped_early(history, ID, route)
    if baseline.shared_by:
        why = Inconclusive(
            "The accounts share a cache with plain requests, so there is no scope to bypass.",
            "Fix what `prefix-sharing` finds, and run the audit again.",
        )
    elif not tried:
        why = why or verdicts.why_no_control(history, route)
    if why := why or next(iter(outcomes.unclear), None):
        return PROBE.inconclusive(route, why, evidence, untested)
    said = [f"Accounts stayed apart with {listing(outcomes.held)}."] if outcomes.held else []
    if outcomes.refused:
        said.append(f"The route does not take {listing(outcomes.refused)}.")
    return PROBE.finding(route, Verdict.PASS, *outcomes.passed(history, " ".join(said), untested))


PROBE = Probe[CasesEvidence](
    id=ID,
    severity=Severity.HIGH,
    plan=plan,
    send=send,
    judge=judge,
    routes=tuple(Route),
    explanation=Explanation(
        title="A field or header that the caller chooses joins two accounts' caches",
        text="""
        The trials of `prefix-sharing`, with both accounts choosing the same value for the fields
        `cache_salt`, `extra_key`, `nvext.cache_salt`, `prompt_cache_isolation_key`, `user_id`,
        `metadata.user_id` and `user`, or the headers `x-tenant-id`, `x-prompt-cache-isolation-key`,
        `x-cache-salt` and `x-user-id`. It also tries a `cache_salt` that is empty, null, duplicated
        or spelt with a Unicode escape, and streamed requests. On chat, A sends an image under a
        `uuid` and B gives the `uuid` alone. B also sends an image of another colour under that
        `uuid`, and must not keep getting the answer for A's. Each case that holds is also [read
        late](../guides/audit.md#caches-that-are-written-late).

        Whatever tells the accounts apart is left out, so `--salted` chooses no salt. A refused
        choice is safe. A failing group is retried a member at a time, to name the cause. If plain
        requests already share a cache, the probe is inconclusive.

        **Costs** about 22 requests a case: three cases with `--salted`, otherwise seven. A
        model that takes images gets about 25 more.

        **Cannot see** other fields and headers, audio or video, or a mix-up of images that changes
        neither the answer nor the token count.
        """,
        remedy="""
        Derive the cache scope from the authenticated account alone. Parse each body, drop or
        namespace what the caller chose, and serialise it again.
        """,
        controls=("AIS-05", "AIS-14", "DSP-07", "I&S-06"),
        threats=("forged-scope",),
        questions=("scope",),
        clauses=("scope",),
        order=40,
    ),
)
