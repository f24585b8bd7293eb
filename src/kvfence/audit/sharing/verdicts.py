"""A comparison's result in words. Pure."""

from collections.abc import Iterable

from kvfence.audit.evidence import Coverage
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, stopped_early, unanswered
from kvfence.audit.late_reads import late
from kvfence.audit.records import Exchange, Step
from kvfence.audit.sharing.trial import median_saving, plainly_quicker, whole_trials
from kvfence.audit.sharing.trial_counts import CALIBRATION, TrialCounts
from kvfence.wire.messages import Route

_WHEN_QUIET = "Raise --timing-pairs, or run the audit at a quiet time or nearer to the endpoint."


def how_shared(counts: TrialCounts) -> str:
    if counts.shared_by == "counts":
        hit = max(counts.hits, key=lambda trial: trial.cached)
        return (
            f"Account {hit.reader} was told that {hit.cached:,} of {hit.candidate.sent_tokens:,}"
            f" tokens were cached, for a prompt that only account {hit.owner} had sent"
            f" ({len(counts.hits)} of {len(counts.cross)} trials)."
        )
    test, first = counts.clocks[str(counts.shared_by)].cross, counts.cross[0]
    saving = median_saving(counts.cross, str(counts.shared_by))
    shown = any(trial.candidate.cached_tokens is not None for trial in counts.cross)
    hidden = " The cached-token counts do not show it." if shown else ""
    return (
        f"Accounts {first.owner} and {first.reader} are answered {_time(saving)}"
        f" sooner, by the {counts.shared_by}'s clock, for a prompt that only the other had sent"
        f" ({test.pairs} pairs, p = {test.p_value:.0e}).{hidden}"
    )


def how_isolated(counts: TrialCounts) -> str:
    rounds = len(counts.own)
    said = []
    if counts.own_hits:
        said.append(
            f"By cached-token counts, an account hit its own prompt in {counts.own_hits} of"
            f" {rounds} trials and another's in none."
        )
    if clocks := counts.sensitive_clocks:
        clock, saving = counts.clocks[clocks[0]], median_saving(counts.own, clocks[0])
        said.append(
            f"Its own prompt was answered {_time(saving)} sooner, and half of"
            f" that is ruled out for another's ({rounds} pairs, p = {clock.half.p_value:.0e})."
        )
    else:
        said.append("Timing showed no hit of either kind.")
    return " ".join(said)


def with_saving(covered: Coverage, held: Iterable[TrialCounts]) -> Coverage:
    """Add the saving that timing ruled out in every one of these comparisons, if there is one."""
    savings = [counts.smallest_saving for counts in held]
    if not (savings and all(savings)):
        return covered
    return {**covered, "smallest_saving_seconds": round(max(filter(None, savings)), 6)}


def how_timed(covered: Coverage) -> str:
    if saving := covered.get("smallest_saving_seconds"):
        return f"Timing could have seen an uncounted hit that saves {_time(saving)} or more."
    return "Timing rules out no uncounted hit."


def turned_down(counts: TrialCounts) -> Exchange | None:
    """The refusal of a case's kind of request, if a plain one was then answered."""
    sent = counts.history.sent(counts.route, counts.case.probe, counts.case.name)
    refused = len(sent) >= 2 and sent[-2].turned_down and not counts.cross
    return sent[-2] if refused and sent[-1].step is Step.CALM and sent[-1].ok else None


def why_undecided(counts: TrialCounts) -> Inconclusive:
    """Why a comparison shows neither sharing nor isolation."""
    history, route, case = counts.history, counts.route, counts.case
    if counts.hits:
        return Inconclusive(
            f"The counts showed a hit across accounts in {len(counts.hits)} of {len(counts.cross)}"
            " trials, too few to be sure.",
            "Run the audit again, against one worker if there are many.",
        )
    sent = history.sent(route, case.probe, case.name) + history.sent(route, *case.control)
    if why := stopped_early(history, case.probe, route) or unanswered(sent):
        return why
    if not counts.cross:
        return why_no_control(history, route)
    if counts.suspicious:
        p_value = min(clock.cross.p_value for clock in counts.clocks.values())
        return Inconclusive(
            f"Another account's prompts seem to be answered sooner (p = {p_value:.0e} after"
            f" {len(counts.cross)} pairs), which is short of proof.",
            _WHEN_QUIET,
        )
    if counts.own_hits:
        saving = median_saving(counts.own, "client")
        seen = saving > 0 and counts.own_saving_seen
        own = f" An account's own hits save about {_time(saving)}." if seen else ""
        return Inconclusive(
            f"The counts showed no sharing in {len(counts.cross)} trials, but the timing was too"
            f" noisy to rule out hits that are not counted.{own}",
            _WHEN_QUIET,
        )
    return Inconclusive(
        f"{len(counts.cross)} trials showed no sharing, but were too noisy to rule it out.",
        "Have the endpoint report cached tokens, raise --timing-pairs, or run at a quiet time.",
    )


def why_no_control(history: History, route: Route) -> Inconclusive:
    trials = whole_trials(history.trials(route, *CALIBRATION))
    if not trials and (why := unanswered(history.sent(route, *CALIBRATION))):
        return why
    delay = history.header.cache_delay
    later = whole_trials(history.trials(route, CALIBRATION[0], late(CALIBRATION[1])))
    if any(trial.counted for trial in later) or plainly_quicker(later):
        return Inconclusive(
            f"An account hit its own cache {delay:g} s after a request, but not at once, so"
            " comparisons had no control.",
            "Audit a worker directly, where its first cache tier can be hit.",
        )
    when = f"at once or {delay:g} s later" if later else "at once (late reads were not tested)"
    longest = max((t.candidate.sent_tokens for t in trials), default=0)
    warming = max((len(t.warms) for t in trials), default=0)
    return Inconclusive(
        f"No account was seen to hit even its own cache, with prompts of up to {longest:,} tokens"
        f" sent up to {warming} times, and read {when}. There may be no cache, or one that the"
        " audit did not reach.",
        "Have the endpoint report cached tokens, or name its --provider. If it has no cache,"
        " leave this probe or route out.",
    )


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 1 else f"{seconds * 1000:.3g} ms"
