"""A tally in words, for the probes that use one. Pure."""

from kvfence.audit.coverage import Doubt, doubt_about_ending, doubt_about_failure
from kvfence.audit.history import History
from kvfence.audit.records import Exchange, Step
from kvfence.audit.sharing.experiment import CALIBRATION
from kvfence.audit.sharing.tally import Tally
from kvfence.audit.sharing.trial import whole_trials
from kvfence.wire.messages import Route


def how_shared(tally: Tally) -> str:
    if tally.shared_by == "counts":
        hit = max(tally.hits, key=lambda trial: trial.cached)
        return (
            f"Account {hit.reader} was told that {hit.cached:,} of {hit.candidate.sent_tokens:,}"
            f" tokens were cached, for a prompt that only account {hit.owner} had sent"
            f" ({len(tally.hits)} of {len(tally.cross)} trials)."
        )
    test, first = tally.clocks[str(tally.shared_by)].cross, tally.cross[0]
    hidden = " The cached-token counts do not show it." if _counts_shown(tally) else ""
    return (
        f"Accounts {first.owner} and {first.reader} are answered {_time(test.effect_seconds)}"
        f" sooner, by the {tally.shared_by}'s clock, for a prompt that only the other had sent"
        f" ({test.pairs} pairs, p = {test.p_value:.0e}).{hidden}"
    )


def how_isolated(tally: Tally) -> str:
    rounds = len(tally.own)
    said = []
    if tally.own_hits:
        said.append(
            f"By cached-token counts, an account hit its own prompt in {tally.own_hits} of"
            f" {rounds} trials and another's in none."
        )
    if clocks := tally.telling_clocks:
        clock = tally.clocks[clocks[0]]
        said.append(
            f"Its own prompt was answered {_time(clock.own.effect_seconds)} sooner, and half of"
            f" that is ruled out for another's ({rounds} pairs, p = {clock.half.p_value:.0e})."
        )
    else:
        said.append("Timing showed no hit of either kind.")
    return " ".join(said)


def exchanges_of(history: History, route: Route, probe: str, case: str) -> list[Exchange]:
    return [e for trial in history.trials(route, probe, case) for e in trial]


def turned_down(history: History, route: Route, tally: Tally) -> Exchange | None:
    """The refusal of a case's kind of request, if a plain one was then answered."""
    sent = exchanges_of(history, route, tally.case.probe, tally.case.name)
    refused = len(sent) >= 2 and sent[-2].turned_down and not tally.cross
    return sent[-2] if refused and sent[-1].step is Step.CALM and sent[-1].ok else None


def doubt_about(history: History, route: Route, tally: Tally) -> Doubt:
    """Why a comparison shows neither sharing nor isolation."""
    case = tally.case
    if tally.hits:
        return Doubt(
            f"The counts showed a hit across accounts in {len(tally.hits)} of {len(tally.cross)}"
            " trials, too few to be sure.",
            "Run the audit again, against one worker if there are many.",
        )
    sent = exchanges_of(history, route, case.probe, case.name)
    sent += exchanges_of(history, route, *case.control)
    if doubt := doubt_about_ending(history, case.probe, route) or doubt_about_failure(sent):
        return doubt
    if not tally.cross:
        return doubt_about_control(history, route)
    if tally.suspicious:
        p_value = min(clock.cross.p_value for clock in tally.clocks.values())
        return Doubt(
            f"Another account's prompts seem to be answered sooner (p = {p_value:.0e} after"
            f" {len(tally.cross)} pairs), which is short of proof.",
            "Run the audit again at a quiet time, or nearer to the endpoint.",
        )
    if tally.own_hits:
        return Doubt(
            f"The counts showed no sharing in {len(tally.cross)} trials, but the timing was too"
            " noisy to rule out hits that are not counted.",
            "Run the audit again at a quiet time, or nearer to the endpoint.",
        )
    return Doubt(
        f"{len(tally.cross)} trials showed no sharing, but were too noisy to rule it out.",
        "Have the endpoint report cached tokens, or run the audit at a quiet time.",
    )


def doubt_about_control(history: History, route: Route) -> Doubt:
    trials = whole_trials(history.trials(route, *CALIBRATION))
    if not trials and (doubt := doubt_about_failure(exchanges_of(history, route, *CALIBRATION))):
        return doubt
    longest = max((t.candidate.sent_tokens for t in trials), default=0)
    warming = max((len(t.warms) for t in trials), default=0)
    return Doubt(
        f"No account was seen to hit even its own cache, with prompts of up to {longest:,} tokens"
        f" sent up to {warming} times. There may be no cache, or one that the audit did not reach.",
        "Have the endpoint report cached tokens, or name its --provider. If it has no cache,"
        " leave this probe or route out.",
    )


def _counts_shown(tally: Tally) -> bool:
    return any(trial.candidate.cached_tokens is not None for trial in tally.cross)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 1 else f"{seconds * 1000:.3g} ms"
